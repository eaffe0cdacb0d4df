import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import simulators as sim
from simulators import dist, errors, faults, nn, optim, parallel
from simulators.parallel import FullyShardedDataParallel as FSDP
from simulators.parallel import load_sharded, save_sharded

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
WRAPS = {
    "plain": lambda model: model,
    "ddp": parallel.DistributedDataParallel,
    "stage 1": lambda model: FSDP(model, stage=1),
    "stage 3": FSDP,
    "one unit": lambda model: FSDP(model, units=[]),
    "hybrid": lambda model: FSDP(model, device_mesh=parallel.init_device_mesh("cpu", (2, 2))),
}


def start(wrap="stage 3", *middle):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), *middle, nn.Linear(3, 3), nn.Linear(3, 1))
    model[-2].weight = model[0].weight
    model = WRAPS[wrap](model)
    return model, optim.AdamW(model.parameters(), lr=0.05, eps=1e-5)


def learn(model, optimizer, steps, noise=lambda: 0):
    for _ in range(steps):
        x = sim.linspace(-1, 2, 36).view(12, 3)[dist.get_rank() :: dist.get_world_size()]
        optimizer.zero_grad()
        (model(x + noise()) - 1).square().mean().backward()
        optimizer.step()


def weights(model):
    return np.concatenate([x.numpy().ravel() for x in model.state_dict().values()])


def test_resuming_gives_the_same_bits(tmp_path, device):
    def program(rank, resume):
        model, optimizer = start("stage 3", nn.Dropout(0.3), nn.BatchNorm1d(3))
        noise = lambda: np.random.randn() + random.gauss(0, 1)  # noqa: E731
        if resume:
            extra = load_sharded(tmp_path, model, optimizer)
            assert (extra["rank"].item(), extra["rank"].device) == (rank, sim.device())
        else:
            optimizer.param_groups[0]["lr"] = 0.02
            learn(model, optimizer, 1, noise)
            save_sharded(tmp_path, model, optimizer, extra={"rank": sim.tensor(rank)})
        learn(model, optimizer, 2, noise)
        return weights(model).tobytes()

    whole = sim.run(program, 3, args=(False,), device=device).results
    assert sim.run(program, 3, args=(True,), seed=1, device=device).results == whole


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((3, "stage 3"), (2, "stage 1")),
        ((2, "stage 1"), (6, "one unit")),
        ((4, "hybrid"), (1, "plain")),
        ((1, "plain"), (4, "hybrid")),
        ((2, "ddp"), (3, "stage 3")),
    ],
)
def test_training_goes_on_in_another_layout(tmp_path, before, after):
    def first(rank):
        model, optimizer = start(before[1])
        learn(model, optimizer, 2)
        save_sharded(tmp_path, model, optimizer, extra=1)
        learn(model, optimizer, 1)
        return weights(model)

    def second(rank):
        model, optimizer = start(after[1])
        learn(model, optimizer, load_sharded(tmp_path, model, optimizer))
        return weights(model)

    expected = sim.run(first, before[0]).results[0]
    for result in sim.run(second, after[0], seed=1).results:
        np.testing.assert_allclose(result, expected, 0, 1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_still_loads(version):
    """Three ranks saved it, after one step of SGD with momentum on the sum of the outputs."""
    model = nn.Linear(3, 2)
    optimizer = optim.SGD(model.parameters())
    path = FIXTURES / f"sharded-checkpoint-v{version}"
    assert load_sharded(path, model, optimizer) == {"step": 1}
    assert model.weight.tolist() == [[-0.5, 0, 0.5], [2.5, 3, 3.5]]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 2, 3]] * 2
    assert optimizer.param_groups[0]["lr"] == 0.5


def save_version(rank, path, version, extra=None):
    model = FSDP(nn.Linear(2, 2))
    for shard in model.parameters():
        nn.init.constant_(shard, version)
    sim.compute(f"{rank + 1} ms")  # so that some have written while others have not begun
    save_sharded(path, model, extra=extra[rank] if extra else version)


def version_in(path):
    version = load_sharded(path, model := nn.Linear(2, 2))
    assert set(weights(model)) == {version}
    return version


@pytest.fixture
def saved(tmp_path):
    sim.run(save_version, 2, args=(tmp_path / "job", 1))
    return tmp_path / "job"


@pytest.mark.parametrize("victim", [0, 1])
def test_a_crash_at_any_moment_leaves_a_whole_checkpoint(saved, tmp_path, victim):
    calls = sim.run(save_version, 2, args=(tmp_path / "rehearsal", 2)).calls
    calls = [c for c in calls if c["rank"] == victim and c["start"] >= 0.001]
    edges = np.unique([[c["start"], c["end"]] for c in calls])
    moments = [0.0005, *edges, *(edges[1:] + edges[:-1]) / 2]
    commit = max(c["end"] for c in calls if "shards written" in c["name"])
    found = set()
    for number, moment in enumerate(moments):
        path = shutil.copytree(saved, tmp_path / str(number))
        crash = faults.Crash(victim, at=moment)
        sim.run(save_version, 2, args=(path, 2), faults=[crash], check=False)
        found.add(version := version_in(path))
        assert version == 1 or moment >= commit
    assert found == {1, 2}


def test_an_error_on_one_rank_reaches_all_and_spoils_nothing(saved):
    def program(rank):
        with pytest.raises(errors.NotSupported, match="never code"):
            save_version(rank, saved, 2, extra=[2, print])

    sim.run(program, 2)
    assert version_in(saved) == 1


KILLED = """
import os, signal, sys
import simulators as sim
from simulators import nn, parallel

def program(rank):
    parallel.save_sharded(sys.argv[1], parallel.FullyShardedDataParallel(nn.Linear(2, 2)))

flushes = iter(range(int(sys.argv[2]), -1, -1))
os.fsync = lambda _: next(flushes) or os.kill(os.getpid(), signal.SIGKILL)
sim.run(program, 2)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("files_written", [1, 2])  # it dies in the second shard, or the manifest
def test_a_killed_process_spoils_nothing(saved, files_written):
    done = subprocess.run([sys.executable, "-c", KILLED, saved, str(files_written)])
    assert done.returncode == -signal.SIGKILL
    assert version_in(saved) == 1
    sim.run(save_version, 2, args=(saved, 3))
    assert (version_in(saved), len(list(saved.glob("shards-*")))) == (3, 1)


def test_other_files_are_left_alone(saved):
    (old,) = saved.glob("shards-*")
    others = [old / "notes.txt", saved / "rank-0.safetensors", saved / "shards-best"]
    for file in others:
        file.write_text("mine")
    sim.run(save_version, 2, args=(saved, 2))
    assert [file.read_text() for file in others] == ["mine"] * 3
    assert list(old.iterdir()) == others[:1]

    (saved / "checkpoint.json").write_text("{}")
    with pytest.raises(errors.FileError, match="Move it away"):
        sim.run(save_version, 2, args=(saved, 3))
    assert (saved / "checkpoint.json").read_text() == "{}"


def flip_last_byte(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (Path.unlink, errors.FileError),
        (flip_last_byte, errors.InvalidFormat),
        (lambda file: file.write_bytes(file.read_bytes()[:99]), errors.InvalidFormat),
        (lambda f: shutil.copy(f.with_name("rank-0.safetensors"), f), errors.InvalidFormat),
    ],
)
def test_a_bad_shard_is_named_on_every_rank_and_nothing_loads(saved, damage, error):
    damage(*saved.glob("*/rank-1.safetensors"))

    def program(rank):
        before = weights(model := FSDP(nn.Linear(2, 2)))
        with pytest.raises(error, match=r"rank-1\.safetensors"):
            load_sharded(saved, model)
        assert (weights(model) == before).all()

    sim.run(program, 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 4}, "Upgrade"),
        ({"folder": "../elsewhere"}, "'folder'"),
        ({"world_size": 1}, "'pieces' of weight"),
        ({"parameters": {"bias": {"shape": [2], "pieces": [[0, 1, 0]]}}}, "'pieces' of bias"),
        ({"parameters": {"bias": {}}}, "lacks the field 'pieces'"),
        ({"parameters": 3}, "damaged"),
    ],
)
def test_a_bad_manifest_is_named(saved, change, words):
    file = saved / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(errors.InvalidFormat, match=rf"checkpoint\.json.*{words}"):
        version_in(saved)


def test_another_model_or_optimizer_is_refused(saved):
    with pytest.raises(errors.ShapeMismatch, match="weight has shape"):
        load_sharded(saved, nn.Linear(1, 4))
    with pytest.raises(errors.InvalidOperation, match="bias is in the checkpoint only"):
        load_sharded(saved, nn.Linear(2, 2, bias=False))
    with pytest.raises(errors.InvalidOperation, match="without an optimizer"):
        load_sharded(saved, model := nn.Linear(2, 2), optim.SGD(model.parameters()))
    with pytest.raises(errors.FileError, match=r"checkpoint\.json"):
        load_sharded(saved / "nowhere", model)


def test_different_values_under_one_name_are_refused(tmp_path):
    with pytest.raises(errors.InvalidOperation, match="different values as weight"):
        sim.run(lambda rank: save_sharded(tmp_path, nn.Linear(2, 2)), 2)
    with pytest.raises(errors.DataError):
        sim.run(lambda rank: save_sharded(tmp_path, nn.Linear(2, 2)), 2, device="meta")


def test_no_flipped_bit_of_the_manifest_loads(saved):
    file = saved / "checkpoint.json"
    whole = file.read_bytes()
    for index, byte in enumerate(whole):
        for mask in (1, 2):
            file.write_bytes(whole[:index] + bytes([byte ^ mask]) + whole[index + 1 :])
            with pytest.raises(errors.InvalidFormat, match=r"checkpoint\.json"):
                version_in(saved)


def test_pieces_that_fit_but_are_swapped_do_not_load(saved):
    file = saved / "checkpoint.json"
    fields = json.loads(file.read_text())
    first, second, *_ = fields["parameters"]["weight"]["pieces"]
    first[2], second[2] = second[2], first[2]
    file.write_text(json.dumps(fields))
    with pytest.raises(errors.InvalidFormat, match="crc32"):
        version_in(saved)


SAVER = """
import sys
from simulators import nn, parallel
from simulators import fileio

path, version, pauses_before = sys.argv[1:]
write = fileio.write

def pausing(file, data):
    if file.name == pauses_before:
        print("paused", flush=True)
        input()
    write(file, data)

fileio.write = pausing
model = nn.Linear(2, 2)
for parameter in model.parameters():
    nn.init.constant_(parameter, int(version))
parallel.save_sharded(path, model, extra=int(version))
"""


@pytest.mark.parametrize("pauses_before", ["rank-0.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_job_that_saves_meanwhile_leaves_one_whole_checkpoint(tmp_path, pauses_before, is_killed):
    command = [sys.executable, "-c", SAVER, tmp_path, "7", pauses_before]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline().strip() == b"paused"
        sim.run(save_version, 2, args=(tmp_path, 8))
        assert version_in(tmp_path) == 8
        if is_killed:
            other.kill()
            other.wait()
            sim.run(save_version, 2, args=(tmp_path, 9))
        else:
            other.communicate(b"\n")
    assert version_in(tmp_path) == (9 if is_killed else 7)
    assert len(list(tmp_path.iterdir())) == 2  # the manifest and its folder
