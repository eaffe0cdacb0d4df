"""The search for bugs as a person meets it: in commands, in `%%ranks`, and in views."""

import shlex
import shutil
import subprocess
import sys
from argparse import ArgumentTypeError
from pathlib import Path

import numpy as np
import pytest
from test_magic import cell, shell  # noqa: F401

import lab
import simulators as sim
from lab import fault_flags
from lab.cli import main
from lab.widgets import injector
from simulators import dist, faults, recovery

RACE = """
import sys, numpy as np, simulators as sim
from simulators import dist
rank = dist.get_rank()
if rank == 0:
    print([dist.recv(np.zeros(1), SOURCE) for source in (1, 2)], sys.argv[1:])
    print(f"took {sim.now()}")
else:
    sim.compute(f"{rank} ms")
    dist.send(np.ones(1), 0)
"""
RACY, MENDED = RACE.replace("SOURCE", "None"), RACE.replace("SOURCE", "source")
FORGETFUL = """
import simulators as sim
from simulators import recovery
done = 0
for step in range(recovery.load_checkpoint() or 0, 3):
    sim.compute("1 ms")
    done += 1
    recovery.save_checkpoint(step + 1)
assert done == 3, "forgot the count"
"""
TORCH = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    print([dist.recv(torch.zeros(1)) for _ in range(2)])
else:
    time.sleep(dist.get_rank() / 1000)
    dist.send(torch.ones(1), 0)
"""
MPI = """
import time
from mpi4py import MPI
world = MPI.COMM_WORLD
if world.rank == 0:
    print([world.recv() for _ in range(2)])
else:
    time.sleep(world.rank / 1000)
    world.send(world.rank, 0)
"""


def race(rank):
    if rank == 0:
        return [dist.recv(np.zeros(1)) for _ in range(2)]
    sim.compute(f"{rank} ms")
    return dist.send(np.ones(1), dst=0)


@pytest.fixture
def typed(tmp_path, monkeypatch, capsys):
    """Runs a line as a shell would split it, with `script` as "my job.py"."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, script=None):
        if script:
            Path("my job.py").write_text(script)
        try:
            status = main(shlex.split(line.removeprefix("collective-lab")))
        except SystemExit as leaving:
            status = leaving.code
        return status, "".join(capsys.readouterr())

    return run


def repeat_in(output):
    return next(line.strip() for line in output.splitlines() if "  collective-lab " in line)


def test_the_printed_command_repeats_the_finding_with_the_other_options(typed):
    line = "find-bugs 'my job.py' --tries=10 -n 3 --topology ring --save r.run -- --tries 'a b'"
    status, output = typed(line, RACY)
    assert (status, sim.load_run("r.run").output[0][:6]) == (1, "[2, 1]")
    status, again = typed(repeat_in(output))
    assert status == 0
    assert "[2, 1] ['--tries', 'a b']" in again
    assert "ring" in again
    assert "Wrote" not in again


def test_a_script_that_prints_its_time_has_no_bug(typed):
    status, output = typed("find-bugs 'my job.py' -n 3 --tries 10", MENDED)
    assert status == 0
    assert "no proof" in " ".join(output.split())


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("train_loss={first:.2f}, {sim.now()} s", 1),
        ("time {sim.now()} | loss: {first}", 1),
        ("loss 0.5 in {sim.now()}s", 0),
        ("forward 1 ms, loss {sim.now()} ms, norm {sim.now()}ms", 0),
    ],
)
def test_a_loss_counts_even_beside_a_timing(typed, line, status):
    script = RACY.replace("print([", "first, _ = ([").replace(", sys.argv[1:]", "")
    script = script.replace("took {sim.now()}", line)
    assert typed("find-bugs 'my job.py' -n 3 --tries 5", script)[0] == status


@pytest.mark.slow
def test_the_runs_part_where_mpi_waits_for_any_request(typed):
    script = MPI.replace("[world.recv() for _ in range(2)]", "waitany_twice()").replace(
        "if world.rank == 0:",
        "def waitany_twice():\n"
        "    requests = [world.irecv(source=source) for source in (1, 2)]\n"
        "    return [MPI.Request.waitany(requests) for _ in requests]\n"
        "if world.rank == 0:",
    )
    _, output = typed("mpiexec --find-bugs -n 3 --tries 2 python 'my job.py'", script)
    assert "job.py:7, where rank 0 hears first from rank 2, and not from rank 1." in output


@pytest.mark.parametrize("flag", ["", "--restart"])
def test_a_restarted_script_is_repeated_with_restarts(typed, flag):
    status, output = typed(f"find-bugs 'my job.py' -n 1 --faults Crash --tries 8 {flag}", FORGETFUL)
    assert status == 1
    assert repeat_in(output).count("--restart") == 1
    status, again = typed(repeat_in(output))
    assert status == 1
    assert "1 restart" in again
    assert "forgot the count" in again


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("find-bugs a.py --faults Crush", "Did you mean 'Crash'"),
        ("find-bugs a.py --faults 'Crash(1)'", "goes after --fault"),
        ("find-bugs a.py --faults RandomCrashes", "Give a whole one"),
        ("find-bugs a.py --tries 0", "from 1 to"),
        ("torchrun --tries 3 a.py", "add --find-bugs"),
        ("mpiexec -n 2 --faults Crash python a.py", "add --find-bugs"),
        ("python --find-bugs a.py", "torchrun --find-bugs"),
        ("run a.py --fault Crash", "A whole fault looks like"),
    ],
)
def test_wrong_flags_are_explained(typed, line, message):
    status, output = typed(line)
    assert status == 2
    assert message in output


@pytest.mark.parametrize(
    "text", ["open('made', 'w')", "Crash(open('made', 'w'))", "Crash(**{})", "OnCall()", "3", "("]
)
def test_only_faults_are_read_and_nothing_is_run(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ArgumentTypeError):
        fault_flags.parse_faults(text, {})
    assert not Path("made").exists()


@pytest.mark.skipif(not shutil.which("sh"), reason="It needs a POSIX shell.")
def test_a_fault_comes_through_a_real_shell_unchanged():
    given = [
        faults.Freeze(2, at=faults.OnCall("send", nth=3), duration="1 us"),
        faults.Crash(0, at=faults.OnFile("it's $HOME *.json")),
        faults.Partition([0, 2], at=faults.OnMessage(0, 1)),
        faults.Delay(0, 1, by="2 ms"),
    ]
    line = f"printf '%s\\n' {fault_flags.joined([*map(repr, given)])}"
    words = subprocess.check_output(["sh", "-c", line], text=True).splitlines()
    assert [fault_flags.parse_faults(word, {})[0] for word in words] == given


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "script"),
    [
        pytest.param("torchrun -n 3 --find-bugs --tries 3", TORCH, marks=pytest.mark.pytorch),
        ("mpiexec --find-bugs -n 3 --tries 3 python", MPI),
    ],
    ids=["torchrun", "mpiexec"],
)
def test_a_launcher_finds_a_race_and_repeats_it(typed, line, script):
    status, output = typed(f"{line} 'my job.py' --tries 1", script)
    assert status == 1, output
    assert repeat_in(output).endswith("'my job.py' --tries 1")
    assert "[2, 1]" in typed(repeat_in(output))[1]


def test_a_cell_is_searched_and_repeated(cell, shell):  # noqa: F811
    cell(f"%%ranks 3 --find --tries 10 --keep kept  # a comment\n{RACY}")
    [finding] = shell.user_ns["kept"]
    assert "[2, 1]" in "".join(cell(f"{finding.code}\n{RACY}"))
    shell.user_ns["late"] = finding.faults
    assert "[2, 1]" in "".join(cell(f"%%ranks 3 --fault late\n{RACY}"))
    assert "Found no bug" in cell(f"%%ranks 3 --find-bugs --tries 10\n{MENDED}")[0]


def test_the_view_marks_where_the_runs_part():
    [finding] = sim.find_bugs(race, 3, tries=10)
    view = lab.FindingsView(finding)
    timeline = view._scene["timeline"]
    time, row = timeline["parting"]
    assert time == pytest.approx(2e-3, rel=0.02)  # when the message of rank 2 arrives
    assert timeline["ranks"][row] == 0
    assert row > timeline["headings"][1].row
    assert repr(view) == repr(finding)
    with pytest.raises(TypeError, match="not list"):
        lab.FindingsView([finding])


@pytest.mark.slow
def test_every_kind_of_finding_is_drawn(tmp_path):
    def forgetful(rank):
        exec(FORGETFUL, {})

    crashes = {"faults": [faults.Crash], "tries": 8}
    for found, words in [
        (sim.find_bugs(race, 3, **crashes), "the runs part"),
        (sim.find_bugs(forgetful, 2, run_with=recovery.supervise, **crashes), "its first attempt"),
        (sim.find_bugs(lambda rank: 1 / 0, 2), "needs no fault"),
        (sim.find_bugs(lambda rank: None, 1), "no proof"),
    ]:
        lab.FindingsView(found).save_html(tmp_path / "bugs.html")
        assert words in (tmp_path / "bugs.html").read_text("utf-8")


def test_the_injector_searches_and_goes_back():
    view = lab.FaultInjector(race, 3, fault="Freeze")
    view.search(tries=10)
    assert repr(view) == repr(view.findings)
    late = next(finding for finding in view.findings if "late" in finding.summary)
    exec(late.code, made := {})
    assert (made["healthy"].results[0], made["faulty"].results[0]) == ([1, 2], [2, 1])
    view.controls["fault"].value = "Crash"
    assert repr(view).startswith("<FaultInjector: Crash(")


def test_the_injector_s_search_ends_at_its_time_limit(monkeypatch):
    monkeypatch.setattr(injector, "LONGEST_SEARCH", -1)
    view = lab.FaultInjector(race, 3, fault="RandomCrashes")
    view.search()
    assert view.findings.was_stopped
    assert not view._button.disabled


def test_a_search_that_is_stopped_does_not_pass(typed):
    script = (
        "from simulators import dist\ndist.barrier()\nif sim.now() > 1e-4: raise KeyboardInterrupt"
    )
    status, output = typed("find-bugs 'my job.py' -n 2", f"import simulators as sim\n{script}")
    assert (status, "stopped before its end" in output) == (130, True)
