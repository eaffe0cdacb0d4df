"""Mistakes and faults in PyTorch programs: what is said of them, and what is left behind."""

import os
import threading
import time
from datetime import timedelta
from importlib import metadata

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import simulators as sim
from lab import Dashboard
from simulators import errors, faults
from simulators.processes import launching, servers

pytestmark = pytest.mark.pytorch


def train(rank, steps=(3, 3), wrap=nn.parallel.DistributedDataParallel):
    dist.init_process_group("nccl", timeout=timedelta(seconds=2))
    torch.cuda.set_device(rank)
    torch.manual_seed(0)
    model = wrap(nn.Linear(64, 64).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps[rank]):
        loss = model(torch.ones(8, 64, device="cuda") * rank).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def line_of(text):
    with open(__file__) as lines:
        return f"test_failures.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.parametrize(
    ("wrap", "call"),
    [(nn.parallel.DistributedDataParallel, "loss.backward()"), (fully_shard, "loss = model(")],
)
def test_uneven_batches_are_diagnosed_at_the_users_line(wrap, call, tmp_path):
    with pytest.raises(
        errors.Deadlock, match=f"(?s){line_of(call)}.*rank 1 made 3 calls"
    ) as caught:
        sim.pytorch.run(train, 2, args=((4, 3), wrap))
    assert isinstance(caught.value, dist.DistBackendError)
    run = caught.value.run
    run.save(tmp_path / "run.zip")
    assert type(sim.load_run(tmp_path / "run.zip").error) is errors.Deadlock
    run.export_chrome_trace(tmp_path / "trace.json")
    Dashboard(run).save_html(tmp_path / "run.html")
    assert line_of(call) in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda r: dist.all_reduce(torch.ones(r + 1)), errors.SizeMismatch, "different sizes"),
        (lambda r: dist.broadcast(torch.ones(1), r), errors.SimulatorError, "src=0"),
        (lambda r: dist.send(torch.ones(1), 1 - r), errors.Deadlock, "send to rank 1"),
        (lambda r: dist.new_group([r]), errors.RankError, "new_group"),
        (lambda r: dist.TCPStore("localhost", 1).get("x"), errors.Deadlock, "No rank sets that"),
        (lambda r: r or dist.barrier(), errors.Deadlock, "rank 1 returned"),
    ],
)
def test_a_mistake_is_named(mistake, error, text):
    def program(rank):
        dist.init_process_group("gloo")
        mistake(rank)

    with pytest.raises(error, match=text) as caught:
        sim.pytorch.run(program, 2)
    assert "test_failures.py:" in str(caught.value)


def test_a_rank_that_never_joins_is_named():
    with pytest.raises(errors.SimulatorError, match="init_process_group"):
        sim.pytorch.run(lambda rank: rank or dist.init_process_group("gloo"), 2)


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda: dist.all_reduce(torch.ones(1)), "no tensor on the CPU"),
        (lambda: dist.all_reduce(torch.ones(4, 4).cuda()[:, 0]), "only contiguous"),
        (lambda: dist.all_reduce(torch.ones(1).int().cuda(), dist.ReduceOp.BOR), "no BOR"),
    ],
)
def test_what_nccl_would_refuse_gets_a_warning(mistake, text):
    def program(rank):
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank)
        mistake()

    with pytest.warns(sim.warnings.NotOnNccl, match=text):
        sim.pytorch.run(program, 2)


def test_another_thread_cannot_communicate():
    def program(rank):
        def call():
            with pytest.raises(errors.InProcessError, match="main thread"):
                dist.barrier()
            refused.append(True)

        dist.init_process_group("gloo")
        refused, thread = [], threading.Thread(target=call)
        thread.start()
        thread.join()
        return refused

    assert sim.pytorch.run(program, 1).results == [[True]]


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_shard])
def test_every_fault_strikes(wrap):
    def under(*chosen, **options):
        options["op_costs"] = "roofline"  # or the launches would hide a slow link
        return sim.pytorch.run(train, 2, args=((3, 3), wrap), faults=chosen, check=False, **options)

    clean = under()
    half, switch = clean.time / 2, clean.links[0]["dst"]
    assert (under().calls, under().spans) == (clean.calls, clean.spans)
    for delay in (
        faults.Straggler(1, 1000),
        faults.Freeze(1, at=half, duration="1 s"),
        faults.SlowLink(0, switch, 1000),
        faults.Delay(0, 1, 3),
    ):
        run = under(delay)
        assert (run.results, run.time > 1.1 * clean.time) == (clean.results, True), delay
    for fault, error in (
        (faults.Crash(1, at=half), errors.ChannelClosed),
        (faults.Freeze(1, at=half), errors.Timeout),
        (faults.CutLink(0, switch, at=half), errors.SimulatorError),
        (faults.Partition([1], at=half), errors.SimulatorError),
        (faults.Drop(0, 1, 3), errors.Timeout),
        (faults.SocketFailure(0, 1, 3), errors.TransportError),
        (faults.KernelFailure(1, at=half), torch.AcceleratorError),
        (faults.OutOfMemory(1, at=half), torch.OutOfMemoryError),
        (faults.CudaFailure(1, at=half), errors.CudaError),
    ):
        assert isinstance(under(fault).error, error), fault
    corruption = faults.NaN(0, 1, 4)
    assert under(corruption).results != clean.results
    assert isinstance(under(corruption, checksums=True).error, errors.ChecksumMismatch)


def test_a_program_catches_a_crash_as_it_would_on_a_cluster():
    def program(rank):
        dist.init_process_group("gloo")
        time.sleep(1)
        try:
            dist.barrier()
        except RuntimeError:
            survivors = dist.new_group([0, 2], use_local_synchronization=True)
            dist.all_reduce(x := torch.ones(1), group=survivors)
            return x.item()

    assert sim.pytorch.run(program, 3, faults=[faults.Crash(1, at=0.5)]).results == [2, None, 2]


def test_an_abort_reaches_the_other_members():
    def program(rank):
        dist.init_process_group("gloo")
        group = dist.new_group([0, 1])
        if rank == 0:
            group.abort()
        else:
            with pytest.raises(RuntimeError, match="Rank 0 aborted the group"):
                dist.all_reduce(torch.ones(1), group=group)
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert sim.pytorch.run(program, 2).results == [2, 2]


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (lambda parent: os._exit(3), errors.TransportError),
        (lambda parent: os.kill(parent, 2) or spin(), KeyboardInterrupt),
        (lambda parent: spin(), errors.Timeout),
    ],
    ids=["death", "Ctrl-C", "wall_timeout"],
)
def test_no_process_is_left_behind(ending, error, tmp_path):
    def program(rank, parent):
        batches = iter(DataLoader(range(100), num_workers=1))
        for process in (psutil.Process(), *psutil.Process().children(), psutil.Process().parent()):
            (tmp_path / str(process.pid)).touch()
        dist.init_process_group("gloo")
        rank and ending(parent)
        dist.barrier()
        return next(batches)

    servers.keep(None)
    with pytest.raises(error):
        sim.pytorch.run(program, 2, args=(os.getpid(),), wall_timeout=5)
    servers.keep([])
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 5
    assert not [p for p in psutil.process_iter() if p.pid in pids and p.status() != "zombie"]


def test_a_crash_in_compiled_code_shows_its_line(command, tmp_path):
    (tmp_path / "crash.py").write_text("import os\nos.abort()")
    said = command("collective-lab", "torchrun", "crash.py", cwd=tmp_path, check=False).stderr
    assert 'crash.py", line 2' in said
    assert "rank 0, has died" in said


@pytest.mark.parametrize(
    ("version", "text"), [(None, "not installed. Run pip install"), ("2.9.1", "tested only with")]
)
def test_a_missing_or_untested_pytorch_is_refused(version, text, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: version or metadata.distribution("absent"))
    with pytest.raises(errors.BackendUnavailable, match=text):
        sim.pytorch.run(train, 2)


def test_too_many_ranks_are_refused_at_once(monkeypatch):
    with pytest.raises(errors.InvalidWorldSize, match="limit is 256"):
        sim.pytorch.run(train, 1024)
    monkeypatch.setattr(launching, "room", lambda: 10**8)
    with pytest.raises(errors.AllocationError, match="too little memory for 64 ranks"):
        sim.pytorch.run(train, 64)
