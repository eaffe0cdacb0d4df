"""The comparison of strategies, against closed forms and against the code that it prints."""

from dataclasses import replace

import pytest

import lab
import simulators as sim
from lab.examples.strategies import STRATEGIES
from lab.scenes.strategies import MODELS, Workload, fold_of, outcome
from simulators.errors import AllocationError

pytestmark = pytest.mark.slow

DEFAULT = Workload("30M", 8, 512, "dgx-a100", 1)
BLOCKS = 8 * 12 * 512**2  # the weights of their matrices
PARAMETERS = BLOCKS + 8 * 13 * 512 + (8192 + 512 + 2) * 512
TOKENS = 8 * 512


def repeated(row):
    variables = {}
    exec(row["code"], variables)
    return variables["run"]


def test_traffic_is_that_of_one_step():
    all_reduce = 2 * 7 * 4  # bytes that all 8 ranks send for each element
    expected = {
        "data parallel": all_reduce * PARAMETERS,
        "ZeRO-1": all_reduce * PARAMETERS,
        "ZeRO-2": all_reduce * PARAMETERS,
        "ZeRO-3": 1.5 * all_reduce * PARAMETERS,
        "tensor parallel": 4 * 8 * all_reduce * TOKENS * 512,
        "pipeline": 2 * 7 * 4 * TOKENS * 512 + 2 * 4 * 8192 * 512,  # and the tied weights' gradient
    }
    sent = {name: outcome(name, DEFAULT)["sent"] for name in expected}
    assert sent == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_is_credited_with_the_models_flops_and_no_more(name):
    step = outcome(name, DEFAULT)["step"]
    products = 6 * TOKENS * (BLOCKS + 8192 * 512)
    attention = 8 * 12 * TOKENS * 512 * 512  # with no saving from the causal mask
    assert products < step["mfu"] * step["time"] * 8 * 156e12 < 1.02 * (products + attention)
    assert step["compute"] + step["exposed"] + step["idle"] == pytest.approx(step["time"])


def test_memory_is_that_of_a_step_by_category():
    whole, sharded = (outcome(name, DEFAULT)["held"] for name in ("data parallel", "ZeRO-1"))
    assert (whole[0], whole[2]) == (4 * PARAMETERS, 8 * PARAMETERS)
    assert sharded[2] == pytest.approx(PARAMETERS, rel=1e-3)


def test_departures_from_the_formulas_are_explained_with_the_runs_figures():
    row = outcome("ZeRO-1", DEFAULT)
    assert row["held"][0] == pytest.approx(4 * PARAMETERS + 4 * PARAMETERS / 8, rel=1e-3)
    assert f"extra shard of them ({4 * PARAMETERS / 8e6:.4g} MB)" in row["remark"]
    assert f"(p−1)/(m+p−1) gives {7 / 15:.0%}" in outcome("pipeline", DEFAULT)["remark"]
    assert f"(p−1)/(m+p−1) gives {1 / 5:.0%}" in outcome("mixed", DEFAULT)["remark"]
    tiny = " ".join(repr(lab.StrategyComparison(batch=1, length=128, cluster="ethernet")).split())
    assert "MFU 0%" not in tiny
    assert "MFU is under 1% for tensor parallel" in tiny


def test_the_code_repeats_the_run():
    row = outcome("mixed", DEFAULT)
    expected = tuple((row["step"] | {"mfu": 0}).values())
    assert repeated(row).step._replace(mfu=0) == pytest.approx(expected)


@pytest.mark.parametrize(
    "workload",
    [
        Workload("124M", 16, 256, "dgx-a100", 2),  # its 12 heads do not divide among 16 ranks
        Workload("30M", 8, 512, "dgx-1", 1),  # its links are unequal
        Workload("30M", 32, 128, "pcie", 2),  # all ranks of a node share one NIC
    ],
    ids=lambda workload: workload.cluster,
)
@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "pipeline"])
def test_folding_leaves_the_figures_as_they_are(name, workload, monkeypatch):
    monkeypatch.setitem(MODELS, workload.model, replace(MODELS[workload.model], layers=2))
    monkeypatch.setattr("lab.scenes.strategies._model_time", lambda workload: 1.0)
    folded = outcome.__wrapped__(name, workload)
    if fold := fold_of(name, workload):
        assert len(folded["timeline"]["ranks"]) <= fold[0]
        assert f"fold={fold}" in folded["code"]
    monkeypatch.setattr("lab.scenes.strategies.fold_of", lambda *_: None)
    whole = outcome.__wrapped__(name, workload)
    for figure in ("step", "held", "sent"):
        assert folded[figure] == pytest.approx(whole[figure], rel=0.005, abs=1e-8)


def test_out_of_memory_is_a_result_that_the_real_gpu_bears_out():
    row = outcome("data parallel", Workload("30M", 1024, 2048, "dgx-1", 1))
    assert (row["verdict"], outcome("data parallel", DEFAULT)["verdict"]) == ("out of memory", None)
    assert sum(row["held"]) > sim.Topology.preset("dgx-1").gpu.memory
    with pytest.raises(AllocationError):
        repeated(row)


def test_a_strategy_that_cannot_apply_says_why():
    assert "8 layers" in outcome("pipeline", DEFAULT._replace(nodes=2))["refusal"]
    view = lab.StrategyComparison(batch=1)
    assert "ZeRO-3: A batch of 1 sequence does not divide among 8 replicas" in repr(view)
    assert len(view.figure().axes) == 2


def test_the_picture_has_every_strategy_and_the_chosen_timeline():
    view = lab.StrategyComparison(strategy="pipeline")
    times, _, timeline = view.figure().axes
    assert [label.get_text() for label in times.get_yticklabels()] == list(STRATEGIES)
    assert "B7" in [text.get_text() for text in timeline.texts]
    assert "sim.run(pipeline, 8" in view.code


@pytest.mark.parametrize(
    "wrong",
    [{"model": "70B"}, {"batch": 3}, {"nodes": 10**6}, {"cluster": ["pcie"]}, {"strategy": "ddp"}],
)
def test_a_choice_that_is_not_offered_is_refused_with_those_that_are(wrong):
    with pytest.raises(ValueError, match=f"takes a {next(iter(wrong))} from "):
        lab.StrategyComparison(**wrong)
