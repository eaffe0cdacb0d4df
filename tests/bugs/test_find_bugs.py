"""What counts as a bug, what the search says of itself, and what it leaves behind."""

import itertools
import os
import shutil
import signal
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import simulators as sim
from simulators import context, dist, errors, faults
from simulators.backends.transports.local_cluster import local_client
from simulators.processes import servers
from simulators.runtime import journal


def by_arrival(rank):
    if rank == 0:
        return [dist.recv(np.zeros(1)) for _ in range(dist.get_world_size() - 1)]
    sim.compute(f"{3 * rank} ms")
    return dist.send(np.ones(1), 0)


def in_step(rank):
    for _ in range(3):
        sim.compute("1 ms")
        dist.all_reduce(x := np.array([rank]))
    return x


def line_of(function, offset):
    return f"test_find_bugs.py:{function.__code__.co_firstlineno + offset}"


def test_a_race_is_shrunk_to_the_mildest_round_delay():
    [finding] = sim.find_bugs(by_arrival, 3, tries=10)
    assert finding.summary == f"Fails if rank 1 is 5 ms late at {line_of(by_arrival, 4)}."
    assert (finding.parting.rank, finding.parting.line) == (0, line_of(by_arrival, 2))
    assert sim.run(by_arrival, 3, faults=finding.faults).results[0] == [2, 1]
    milder = [faults.Freeze(1, faults.OnCall("send"), "2 ms")]
    assert sim.run(by_arrival, 3, faults=milder).results[0] == [1, 2]


def test_two_races_are_two_findings():
    def program(rank):
        first = by_arrival(rank)
        dist.barrier()
        if rank == 2:
            return first, [dist.recv(np.zeros(1), tag=1) for _ in range(2)]
        sim.compute(rank)
        return first, dist.send(np.ones(1), 2, tag=1)

    assert sorted(each.parting.rank for each in sim.find_bugs(program, 3, tries=20)) == [0, 2]


def test_no_finding_says_what_was_tried_and_that_it_is_no_proof():
    findings = sim.find_bugs(in_step, 3, tries=12)
    assert (findings, findings.tries) == ([], 12)
    text = " ".join(str(findings).split())
    assert "Found no bug. The search made 12 runs with delays, aimed at" in text
    assert "no proof" in text


def test_expect_replaces_the_test():
    def both_answered(run):
        assert sorted(run.results[0]) == [1, 2]

    assert sim.find_bugs(by_arrival, 3, tries=10, expect=both_answered) == []
    [finding] = sim.find_bugs(by_arrival, 3, tries=10, expect=lambda run: run.results[0][0] == 1)
    assert "expect(run) is false" in finding.symptom


def test_a_program_that_fails_by_itself_is_a_finding_with_no_faults():
    findings = sim.find_bugs(lambda rank: rank or dist.barrier(), 2)
    assert ([each.faults for each in findings], findings.tries) == ([[]], 0)
    assert "Deadlock" in findings[0].symptom


def test_a_warning_that_only_a_delay_brings_is_a_bug():
    def program(rank):
        if by_arrival(rank) == [2, 1]:
            sim.ones(2, requires_grad=True)[0].detach_()

    [finding] = sim.find_bugs(program, 3, tries=10)
    assert finding.symptom.startswith("RefusedByPyTorch")


@pytest.mark.parametrize("options", [{"timeout": "2 ms"}, {"args": ("2 ms",)}])
def test_a_delay_beyond_the_user_s_timeout_is_no_bug(options):
    def program(rank, limit=None):
        sim.compute(f"{rank} ms")
        dist.barrier(async_op=True).wait(limit)

    findings = sim.find_bugs(program, 2, tries=20, **options)
    assert findings == []
    assert "only outlasted a timeout" in findings.account


def test_a_race_is_found_within_a_timeout_that_a_long_delay_outlasts():
    assert len(sim.find_bugs(by_arrival, 3, tries=30, timeout="15 ms")) == 1


def test_a_program_that_survives_no_crash_has_one_finding():
    [finding] = sim.find_bugs(in_step, 3, faults=[faults.Crash], tries=30)
    assert [type(fault) for fault in finding.faults] == [faults.Crash]


@pytest.mark.parametrize("kind", ["Drop", "BitFlip", "CutLink", "Partition", "KernelFailure"])
def test_any_class_of_fault_can_be_aimed(kind):
    findings = sim.find_bugs(in_step, 2, faults=[getattr(faults, kind)], tries=12)
    assert {type(fault).__name__ for each in findings for fault in each.faults} == {kind}


@dataclass(frozen=True)
class PowerLoss(faults.Fault):
    node: int

    def parts(self, world):
        return [faults.Crash(2 * self.node + gpu) for gpu in range(2)]


def test_a_whole_fault_is_tried_as_it_is():
    [finding] = sim.find_bugs(in_step, 4, faults=[PowerLoss(1)], tries=3)
    assert finding.run.crashed == [2, 3]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"faults": faults.Crash}, TypeError, "a list"),
        ({"faults": ["Crash"]}, TypeError, "classes of faults"),
        ({"faults": [PowerLoss]}, TypeError, "the node of a PowerLoss"),
        ({"tries": 0}, ValueError, "from 1"),
        ({"expect": True}, TypeError, "a function"),
        ({"run_with": print}, ValueError, "sim.run"),
        ({"fold": (1, 2), "device": "meta"}, errors.NotSupported, "fold"),
        ({"topolgy": None}, TypeError, "topolgy"),
    ],
)
def test_bad_arguments_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        sim.find_bugs(in_step, 2, **options)


def test_a_program_that_does_not_repeat_itself_is_told_so():
    findings = sim.find_bugs(lambda rank: (in_step(rank), time.time_ns()), 2, tries=3)
    assert findings == []
    assert "results were not compared" in findings.account


@pytest.mark.slow
def test_a_run_that_never_ends_is_a_bug():
    def program(rank):
        order = by_arrival(rank)
        while order == [2, 1]:
            pass

    [finding] = sim.find_bugs(program, 3, tries=2)
    assert "does not end" in finding.symptom


def contents(folder):
    paths = sorted(folder.rglob("*"))
    return [(p, os.readlink(p) if p.is_symlink() else p.is_dir() or p.read_text()) for p in paths]


@pytest.mark.parametrize("backend", ["simulated", pytest.param("tcp", marks=pytest.mark.slow)])
def test_each_try_starts_from_the_same_files_and_none_is_lost(tmp_path, backend):
    for name in ("kept", "log", "removed", "old/inner/a", "moved/b"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "latest").symlink_to("kept")
    before = contents(tmp_path)

    def program(rank, folder):
        dist.barrier()
        if rank:
            return None
        with open(folder / "log", "a") as log:
            log.write("more")
        (folder / "removed").unlink()
        (folder / "moved/b").write_text("changed")
        (folder / "moved").rename(folder / "there")
        shutil.rmtree(folder / "old")
        (folder / "new/deep").mkdir(parents=True)
        sim.save({"x": sim.ones(1)}, folder / "new/deep/x")
        (folder / "next").symlink_to("log")
        os.replace(folder / "next", folder / "latest")
        return (folder / "latest").read_text()

    findings = sim.find_bugs(program, 2, args=(tmp_path,), tries=4, backend=backend)
    assert (findings, "differ" in findings.account, contents(tmp_path)) == ([], False, before)


def test_expect_sees_the_files_that_a_crash_has_left(tmp_path):
    def program(rank):
        for step in range(2):
            for name in "ab":
                Path(tmp_path, name).write_text(str(step))

    def is_whole(run):
        return len({path.read_text() for path in tmp_path.iterdir()}) <= 1

    [finding] = sim.find_bugs(program, 1, faults=[faults.Crash], expect=is_whole, tries=12)
    assert finding.faults == [faults.Crash(0, faults.OnFile("b", nth=1))]


def test_ctrl_c_ends_the_search_with_what_it_has_found():
    reports = []

    def listen(task, done, total):
        reports.append((done, total))
        if done == 5:
            signal.raise_signal(signal.SIGINT)

    token = context.batch_progress.set(listen)
    try:
        findings = sim.find_bugs(by_arrival, 3)
    finally:
        context.batch_progress.reset(token)
    assert (len(findings), findings.tries, reports[-2:]) == (1, 5, [(5, 200), (0, 0)])
    assert "stopped before its end" in findings.account


def test_ctrl_c_waits_until_the_files_are_put_back(tmp_path, monkeypatch):
    def program(rank):
        (tmp_path / str(rank)).write_text("new")
        return in_step(rank)

    def interrupted(folder):
        if next(runs) == 4:
            signal.raise_signal(signal.SIGINT)
        return roll_back(folder)

    runs, roll_back = itertools.count(), journal.roll_back
    monkeypatch.setattr(journal, "roll_back", interrupted)
    findings = sim.find_bugs(program, 2)
    assert (findings.was_stopped, findings.tries, contents(tmp_path)) == (True, 2, [])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_is_not_lost_in_code_that_ignores_exceptions():
    def expect(run):
        with suppress(KeyboardInterrupt):  # as Python does in a finalizer
            if run.faults:
                signal.raise_signal(signal.SIGINT)

    findings = sim.find_bugs(in_step, 2, expect=expect)
    assert findings.account == "No fault was tried. It was stopped before its end."


@pytest.mark.slow
def test_a_cluster_finds_the_same():
    options = {"faults": [faults.Crash], "tries": 40}
    with local_client(2) as client:
        there = sim.find_bugs(by_arrival, 4, client=client, **options)
        done = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert sum(done.values()) == 40
    assert repr(there) == repr(sim.find_bugs(by_arrival, 4, **options))


def torch_program(rank, path):
    import torch

    torch.distributed.init_process_group("gloo")
    if rank:
        time.sleep(rank / 100)
        return torch.distributed.send(torch.tensor([rank]), 0)
    replies = [torch.zeros(1, dtype=torch.int64) for _ in range(2)]
    for reply in replies:
        torch.distributed.recv(reply)
    torch.save(replies, path)
    return torch.cat(replies)


@pytest.mark.pytorch
def test_a_pytorch_program_is_searched_and_its_file_is_put_back(tmp_path):
    options = {"args": (tmp_path / "x.pt",), "tries": 3, "run_with": sim.pytorch.run}
    [finding] = sim.find_bugs(torch_program, 3, **options)
    assert finding.run.results[0].tolist() == [2, 1]
    assert not list(tmp_path.iterdir())
    assert not servers._kept


def test_an_order_that_only_a_narrow_range_of_delays_gives_is_found():
    def program(rank):
        if rank == 0:
            return [dist.recv(np.zeros(1)) for _ in range(3)] == [2, 1, 3]
        sim.compute({1: "1 ms", 2: "4.2 ms", 3: "4.3 ms"}[rank])
        return dist.send(np.ones(1), 0)

    [finding] = sim.find_bugs(program, 4, tries=20, expect=lambda run: not run.results[0])
    assert finding.faults[0].duration == 0.00325


def test_a_torn_checkpoint_is_one_finding_whether_or_not_the_others_notice_the_crash(tmp_path):
    def program(rank):
        for step in range(3):
            dist.barrier()
            for name in "ab" * (rank == 0):
                Path(tmp_path, name).write_text(str(step))

    def is_whole(run):
        return len({path.read_text() for path in tmp_path.iterdir()}) <= 1

    [finding] = sim.find_bugs(program, 2, faults=[faults.Crash], expect=is_whole, tries=25)
    assert finding.summary.endswith("about to change b for the 2nd time.")


def test_a_value_that_differs_in_every_run_is_no_parting():
    def program(rank):
        dist.broadcast(np.array([time.time_ns()]), 0)
        return by_arrival(rank)

    [finding] = sim.find_bugs(program, 3, tries=5)
    assert finding.parting.line == line_of(by_arrival, 2)


@pytest.mark.slow
def test_more_tries_reach_every_step_of_a_loop():
    def program(rank):
        return [(by_arrival(rank), dist.barrier()) for _ in range(25)][17]

    [finding] = sim.find_bugs(program, 3, tries=150)
    assert finding.summary.endswith(", the 18th time there.")


def test_the_order_in_which_a_dict_is_filled_is_no_bug():
    def program(rank, kind):
        return kind((f"{'from ' * 20}{sender} in all", sender) for sender in by_arrival(rank) or ())

    assert sim.find_bugs(program, 3, args=(dict,), tries=10) == []
    assert len(sim.find_bugs(program, 3, args=(OrderedDict,), tries=10)) == 1


def test_a_result_that_holds_a_time_gets_a_hint():
    [finding] = sim.find_bugs(lambda rank: (in_step(rank), sim.now()), 2, tries=3)
    assert "a time that you measure" in finding.symptom


def test_a_long_delay_is_round_too():
    def program(rank):
        sim.compute(60 * rank)
        return by_arrival(rank)

    [finding] = sim.find_bugs(program, 3, tries=5)
    assert "is 100 s late" in finding.summary


def test_a_file_race_and_the_harm_that_it_does_are_one_finding(tmp_path):
    def program(rank):
        words = tmp_path / "words"
        words.write_text("a b c") if rank == 0 else sim.compute("50 ms")
        dist.all_reduce(count := np.array([len(words.read_text()) if words.exists() else 0]))
        return count.item()

    [finding] = sim.find_bugs(program, 2, tries=20)
    assert finding.faults == [faults.Freeze(0, faults.OnFile("words"), 0.1)]
    assert "it is 5, not 10.\nFileRace" in finding.symptom


def test_a_second_fault_that_only_changes_how_a_failure_ends_is_no_second_bug():
    def program(rank):
        total = 0
        for _ in range(4):
            with suppress(errors.UninitializedMemory):  # one rank alone must not skip a step
                dist.all_reduce(gradient := sim.ones(100) * 2)
                total += gradient.sum().item()
        return total

    findings = sim.find_bugs(program, 2, faults=[faults.OutOfMemory], tries=100)
    assert {len(each.faults) for each in findings} == {1}


def test_a_corrupted_message_parts_the_runs_where_it_is_received():
    def program(rank):
        x = np.ones(4)
        (dist.irecv(x, 0) if rank else dist.isend(x, 1)).wait()
        return x

    [finding] = sim.find_bugs(program, 2, faults=[faults.NaN(0, 1)], tries=1)
    assert (finding.parting.rank, finding.parting.how) == (1, "gets other numbers from its irecv")
