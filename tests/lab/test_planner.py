"""The planner, against the search that it shows and against the code that it prints."""

import json
from dataclasses import replace
from datetime import datetime

import pytest

import lab
import simulators as sim
from simulators import context, planning
from simulators.errors import InvalidFormat, InvalidShape, TopologyError
from simulators.planning import Transformer

TINY = Transformer(layers=2, width=64, heads=4, vocabulary=128, sequence=32, name="tiny")
CONFIG = {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 128, "n_positions": 32}
FEW = {"tp": 2, "pp": [1, 2], "micro_batch": 1, "virtual_stages": 1, "recompute": "none", "top": 3}
FEW["sharding"] = ["none", "zero1"]


def planner_of(model=TINY, *arguments, **options):
    return lab.Planner(model, *arguments, **FEW | options)


def table(planner):
    return planner._scene["comparison"]


def click(planner, row, title=None):
    planner._clicked(None, {"title": title or planner._scene["title"], "row": row}, None)


def upload(planner, name, content):
    about = {"name": name, "type": "", "size": len(content), "last_modified": datetime.now()}
    planner._models.upload.value = (about | {"content": memoryview(content.encode())},)


@pytest.fixture
def planner():
    return planner_of()


def test_the_rows_are_the_searchs_predictions_with_their_parts_and_their_error(planner):
    found = planning.search(TINY, sim.Topology.preset("dgx-h100"), 16, **FEW)
    assert [each.layout for each in planner.ranking] == [each.layout for each in found]
    for row, each in zip(table(planner)["rows"], found, strict=True):
        assert sum(row["times"]) == pytest.approx(each.seconds)
        assert sum(row["held"]) == each.peak_memory
        assert row["duration"].endswith(f"± {each.expected_error:.0%}")
        assert row["figures"][-1] == each.bottleneck
        assert len(row["timeline"]["ranks"]) == each.layout.pp
    assert found[0].caveats()[0] in " ".join(repr(planner).split())
    assert len(planner.figure().axes) == 3


def test_a_click_chooses_the_prediction_and_the_code_that_repeats_it(planner):
    click(planner, 2)
    click(planner, 1, title="an earlier search")
    assert planner.prediction is planner.ranking[2]
    variables = {}
    exec(planner.code, variables)
    assert variables["prediction"].seconds == planner.prediction.seconds


def test_a_control_starts_no_search_and_the_button_does(planner):
    before = planner.ranking
    planner.controls["nodes"].value, planner.controls["sequence"].value = 2, "1,024"
    planner.controls["fused"].value = True
    assert planner.ranking is before
    assert "settings have changed" in planner._remark.value
    tasks = []
    planner._bar.observe(lambda change: tasks.append(change.new), "description")
    planner._button.click()
    step = planner.prediction
    assert (step.run.world_size, step.model.sequence, step.layout.fused) == (16, 1024, True)
    assert (planner._remark.value, planner._bar.layout.visibility) == ("", "hidden")
    assert "Simulating the best" in tasks


@pytest.mark.parametrize(
    ("control", "value", "words"),
    [
        ("global_batch", 3, "global_batch=3 is no multiple of"),
        ("nodes", 0, "nodes must be 1 or more"),
        ("sequence", "long", "whole number of tokens"),
    ],
)
def test_a_failed_search_says_why_and_loses_nothing(planner, control, value, words):
    click(planner, 1)
    chosen, old = planner.prediction, planner.controls[control].value
    planner.controls[control].value = value
    planner.search()
    assert words in table(planner)["alerts"][0]
    assert words in planner._scene_widget._scene
    assert (planner.prediction, planner.controls[control].value) == (chosen, value)
    planner.controls[control].value = old
    planner.search()
    assert (planner.error, table(planner)["alerts"]) == (None, [])


def test_an_interrupt_loses_nothing(planner, monkeypatch):
    def interrupted(**_):
        context.batch_progress.get()("Estimating layouts", 1, 2)
        raise KeyboardInterrupt

    chosen = planner.prediction
    monkeypatch.setattr(planning, "search", interrupted)
    with pytest.raises(KeyboardInterrupt):
        planner.search()
    assert "Interrupted." in repr(planner)
    assert planner.prediction is chosen
    assert (planner._button.disabled, planner._bar.layout.visibility) == (False, "hidden")


def test_an_impossible_first_search_leaves_a_view_that_names_the_sizes(tmp_path):
    planner = planner_of(tp=8)
    assert isinstance(planner.error, InvalidShape)
    assert "tp=8 does not divide the model's 4 heads" in repr(planner)
    assert (planner.ranking, planner.prediction, planner.code) == ([], None, "")
    planner.save_html(tmp_path / "page.html")


def test_the_nearest_layout_is_shown_if_none_fits():
    cluster = sim.Topology.preset("dgx-a100")
    small = replace(cluster, gpu=replace(cluster.gpu, memory=1e6))
    planner = planner_of(TINY, small)
    assert planner.prediction is planner.ranking.nearest is not None
    assert "(does not fit)" in repr(planner)
    assert "Nothing fits" in repr(planner)
    assert "First set cluster" in planner.code
    assert planner.controls["nodes"].disabled


def test_a_path_is_read_at_each_search_and_its_warnings_are_shown(tmp_path):
    (path := tmp_path / "config.json").write_text("{")
    planner = planner_of(path)
    assert isinstance(planner.error, InvalidFormat)
    path.write_text(json.dumps(CONFIG | {"sliding_window": 8}))
    planner.search()
    assert planner.prediction.model.width == 64
    assert "a sliding window" in table(planner)["alerts"][0]

    planner._models.path.value = str(tmp_path / "missing.json")
    planner.search()
    assert "missing.json" in table(planner)["alerts"][0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[]", "mine.json holds a list"),
        (json.dumps(CONFIG | {"tie_word_embeddings": "yes"}), "mine.json does not describe"),
        (json.dumps(CONFIG | {"sliding_window": 8}), "Warning: mine.json describes a sliding"),
    ],
    ids=["list", "word", "warning"],
)
def test_a_message_about_an_upload_has_its_own_name(planner, content, words):
    upload(planner, "mine.json", content)
    planner.search()
    assert table(planner)["alerts"][0].startswith(words)
    assert planner.controls["model"].label == "mine.json (uploaded)"


def test_rows_that_differ_only_in_a_rare_setting_are_told_apart():
    planner = planner_of(pp=1, sharding="zero1", dtype=iter(["bf16", "fp32"]))
    planner.search()
    details = sorted(row["detail"] for row in table(planner)["rows"])
    assert details == ["micro-batch 1, dtype=bf16", "micro-batch 1, dtype=fp32"]


@pytest.mark.parametrize(
    ("wrong", "error", "words"),
    [
        ({"model": "lama3-8b"}, ValueError, "llama3-8b"),
        ({"model": 7}, TypeError, "a preset's name"),
        ({"cluster": "dgx"}, TopologyError, "no preset"),
        ({"cluster": sim.Topology.switch(4), "nodes": 2}, ValueError, "has its own"),
        ({"batch": 8}, TypeError, "global_batch"),
        ({"stages": 2}, TypeError, "no argument 'stages'"),
    ],
)
def test_a_mistake_in_the_call_is_raised(wrong, error, words):
    with pytest.raises(error, match=words):
        planner_of(**wrong)


@pytest.mark.slow
def test_the_default_has_several_layouts_that_fit_and_its_code_names_the_preset():
    planner = lab.Planner()
    assert len(planner.ranking) > 3
    assert "Transformer.preset('llama2-7b', sequence=4096)" in planner.code
