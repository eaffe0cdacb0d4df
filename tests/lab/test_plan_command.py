"""`collective-lab plan`."""

import json
from shlex import split

import pytest

import simulators as sim
from lab.cli import main
from simulators.planning import Layout, Transformer, simulate_step

FIXED = split("--tp 2 --pp 1 --micro-batch 1 --recompute none")


def test_one_layout_prints_what_the_library_does(capsys, tmp_path):
    words = split("plan gpt2 --gpus 4 --global-batch 2 --sequence 256 --sharding zero1 --fused")
    assert main([*words, *FIXED, "--save", str(tmp_path / "step.run")]) == 0
    layout = Layout(tp=2, global_batch=2, sharding="zero1", sequence_parallel=True, fused=True)
    cluster = sim.Topology.preset("dgx-h100").resized(gpus_per_node=4)
    step = simulate_step(Transformer.preset("gpt2", sequence=256), layout, cluster)
    assert capsys.readouterr().out.startswith(f"{step}\nWrote")
    assert sim.load_run(tmp_path / "step.run").time == step.seconds


def test_a_config_is_searched(capsys, tmp_path):
    config = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 999, "sliding_window": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", str(tmp_path), "--global-batch", "4", *FIXED]) == 0
    printed = capsys.readouterr()
    assert all(word in printed.out for word in ("zero1", "zero3", "limited by", "Expect an error"))
    assert "sliding window" in printed.err


def test_the_status_is_1_if_nothing_fits(capsys):
    assert main(["plan", "llama3-70b", "--global-batch", "4", *FIXED]) == 1
    assert "does not fit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("lama3-8b", "Did you mean 'llama3-8b'"),
        ("missing.json", "missing.json"),
        ("gpt2 --gpus 12", "--gpus 12 does not fill whole nodes"),
        ("gpt2 --tp 8", "tp=8 does not divide the model's 12 heads"),
        ("gpt2 --sharding fsdp", "Choose from: none, zero1"),
    ],
)
def test_a_wrong_argument_is_named(words, complaint, capsys):
    assert main(["plan", *words.split(), "--global-batch", "8"]) == 2
    assert complaint in capsys.readouterr().err
