"""What the lab says of an MPI program that is wrong, or that asks for what it does not offer.

A run costs a process for each rank, so one run makes many mistakes, each on its own communicator.
"""

import inspect
import re
import time

import numpy as np
import pytest

from simulators import mpi
from simulators.warnings import FileRace, ForgottenRequest, ReliesOnBuffering

LARGE = 10_000
ones = np.ones


def spin(ask):
    while not ask():
        time.sleep(10)


# Not with exec, for which all the modules of the test suite would be sent to the ranks.
def import_futures(MPI, c):
    from mpi4py.futures import MPIPoolExecutor  # noqa: F401


def import_pkl5(MPI, c):
    from mpi4py.util import pkl5  # noqa: F401


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"in_mpi.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


# What rank 0 hears: the error's class, and a part of its message. `c` has two ranks.
MISTAKES = {
    "Deadlock Send to rank 1 .*0 → 1 → 0.*Sendrecv": lambda MPI, c: c.Send(ones(LARGE), 1 - c.rank),
    "Deadlock ssend to rank 1 with tag 4": lambda MPI, c: c.ssend(1, 1 - c.rank, 4),
    "Deadlock Ssend to rank 0": lambda MPI, c: c.Ssend(ones(1), 0),
    "Deadlock recv from any rank.*Nobody sends": lambda MPI, c: c.recv(),
    "Deadlock Probe from rank 1": lambda MPI, c: c.Probe(1 - c.rank),
    "Deadlock .*message with tag 5": lambda MPI, c: c.sendrecv(1, 1 - c.rank, 5, recvtag=6),
    "Deadlock irecv": lambda MPI, c: MPI.Request.waitany([c.irecv(tag=1)]),
    "Deadlock Bcast #1.*rank 1 waits in recv": lambda MPI, c: c.recv() if c.rank else c.Bcast(b""),
    "Deadlock Split #1": lambda MPI, c: c.recv() if c.rank else c.Split(),
    "CollectiveMismatch .*Bcast.root=1": lambda MPI, c: c.Bcast(ones(1), c.rank),
    "CollectiveMismatch .*calls reduce": lambda MPI, c: (c.reduce if c.rank else c.gather)(1),
    "CollectiveMismatch .*op=MAX": (
        lambda MPI, c: c.Allreduce(ones(1), ones(1), MPI.MAX if c.rank else MPI.SUM)
    ),
    "SizeMismatch Allreduce #1": lambda MPI, c: c.Allreduce(MPI.IN_PLACE, ones(1 + c.rank)),
    "SizeMismatch Scatter #1": lambda MPI, c: c.Scatter(ones(4), ones(2 + c.rank)),
    "SizeMismatch In Allgatherv": lambda MPI, c: c.Allgatherv(ones(1), [ones(3), [1, 2]]),
    "SizeMismatch Message truncated.*16 bytes.*24": (
        lambda MPI, c: c.Sendrecv(ones(3), 1 - c.rank, recvbuf=ones(2))
    ),
    "SizeMismatch .*32,768 bytes": (
        lambda MPI, c: c.send(ones(LARGE), 0) if c.rank else c.irecv().wait()
    ),
    "SizeMismatch .*do not divide among 2": lambda MPI, c: c.Alltoall(ones(3), ones(3)),
    "SizeMismatch .*3 objects for 2 ranks": lambda MPI, c: c.alltoall([1, 2, 3]),
    "SizeMismatch .*recvbuf has 2 elements": lambda MPI, c: c.Allreduce(ones(1), ones(2)),
    "DTypeMismatch .*float64, but gets int64": (
        lambda MPI, c: c.Sendrecv(ones(1, "int64"), 1 - c.rank, recvbuf=ones(1))
    ),
    "DTypeMismatch .*gets a pickled": lambda MPI, c: c.send(1, 0) if c.rank else c.Recv(ones(9)),
    "DTypeMismatch .*expects a pickled": lambda MPI, c: c.Send(ones(1), 0) if c.rank else c.recv(),
    "InvalidRank .*dest=2": lambda MPI, c: c.Send(ones(1), 2),
    "InvalidRank .*root=-1": lambda MPI, c: c.gather(1, root=-1),
    "InvalidBuffer .*not contiguous": lambda MPI, c: c.Send(ones((2, 2))[:, 0], 1),
    "InvalidBuffer .*of type float": lambda MPI, c: c.Allreduce(1.0, ones(1)),
    "InvalidBuffer .*read-only": lambda MPI, c: c.Recv(b"abc"),
    "InvalidBuffer .*count of 3": lambda MPI, c: c.Send([ones(2), 3], 1),
    "InvalidBuffer .*one buffer twice": lambda MPI, c: c.Allreduce(x := ones(1), x),
    "InvalidBuffer .*cannot pickle": lambda MPI, c: c.send(lambda: 1, 1),
    "InvalidOperation .*tag=-5": lambda MPI, c: c.send(1, 1, -5),
    "InvalidOperation Get_rank .*COMM_NULL": lambda MPI, c: c.Split(MPI.UNDEFINED).rank,
    "InvalidOperation .*BAND needs integers": lambda MPI, c: c.Scan(ones(1), ones(1), MPI.BAND),
    "TypeError Isend .*takes .buf, dest, tag.": lambda MPI, c: c.Isend(ones(1), dst=1),
    "WorkError .*changed a buffer of the Iallreduce": (
        lambda MPI, c: (c.Iallreduce(x := ones(1), ones(1)), x.fill(2))[0].Wait()
    ),
    # This one comes last, since it takes until the timeout.
    "Timeout Iprobe from any rank": lambda MPI, c: spin(c.Iprobe),
}
NOT_OFFERED = {
    "MPI.Win .*one-sided": lambda MPI, c: MPI.Win.Create(ones(1), comm=c),
    "MPI.File .*MPI-IO": lambda MPI, c: MPI.File.Open(c, "x"),
    "MPI.Comm.Spawn .*processes": lambda MPI, c: c.Spawn("python"),
    "mpi4py.futures ": import_futures,
    "mpi4py.util.pkl5 ": import_pkl5,
    "MPI.Datatype.Pack ": lambda MPI, c: MPI.INT.Pack,
}


def make_mistakes(rank):
    from mpi4py import MPI

    heard = {}
    for name, mistake in (NOT_OFFERED | MISTAKES).items():
        try:
            mistake(MPI, MPI.COMM_WORLD.Dup())
        except (MPI.Exception, TypeError) as error:
            heard[name] = f"{type(error).__name__} {error}"
    return heard


@pytest.fixture(scope="module")
def heard():
    return mpi.run(make_mistakes, 2).results[0]


@pytest.mark.parametrize("expected", MISTAKES)
def test_a_mistake_is_named_with_its_line(expected, heard):
    assert re.match(expected, heard[expected], re.DOTALL), heard[expected]
    line = spin if "Iprobe" in expected else MISTAKES[expected]
    assert f"in_mpi.py:{line.__code__.co_firstlineno + (line is spin)}" in heard[expected]


@pytest.mark.parametrize("expected", NOT_OFFERED)
def test_what_is_not_offered_says_so(expected, heard):
    assert re.match(f"NotSupported {expected}", heard[expected])


def test_programs_that_are_only_lucky_finish_with_a_warning():
    def program(rank):
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        if rank < 2:
            comm.send(rank, 1 - rank)  # head to head
            return comm.recv(source=1 - rank)
        if rank == 2:
            comm.Isend(ones(LARGE), 3)
            comm.irecv(tag=9)
            return comm.send("stray", 3, 7)
        if rank == 3:
            return comm.Recv(ones(LARGE), 2)
        if rank == 4:
            comm.isend(1, 5).wait()
        comm.Create_group(comm.group.Incl([4, 5])).Barrier()
        return comm.recv() if rank == 5 else None

    with pytest.warns((ReliesOnBuffering, ForgottenRequest)):
        run = mpi.run(program, 6)
    assert run.results == [1, 0, None, None, None, 1]
    texts = {each.split(" on ")[0].split("_")[-1]: each for each in run.warnings}
    assert len(texts) == 3
    for call in ("Isend", "irecv"):
        text = texts[line_of(program, call).split("_")[-1]]
        assert (text.category, f"This {call} was never" in text) == (ForgottenRequest, True)
    text = texts["At the end of the run"]
    assert text.category is ReliesOnBuffering
    assert "ranks 0-2, 4: The send from rank 0 to rank 1 at test_mistakes_" in text
    assert f"{line_of(program, 'head to head')} returned only because" in text


@pytest.mark.slow
def test_a_match_that_only_buffering_allowed_is_no_reason_to_warn():
    """Without buffering, rank 2's first receive would take rank 3's message, and all would end."""

    def program(rank):
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        if rank == 0:
            return comm.send(0, 1), comm.send(0, 2)
        if rank == 1:
            return comm.recv(source=2), comm.recv(source=0)
        if rank == 2:
            return comm.recv(), comm.send(2, 1), comm.recv()
        return time.sleep(1), comm.send(3, 2)

    run = mpi.run(program, 4)
    assert (run.results[2], run.warnings) == ((0, None, 3), [])


@pytest.mark.slow
def test_abort_ends_the_run_whatever_the_program_catches():
    def program(rank):
        from mpi4py import MPI

        try:
            MPI.COMM_WORLD.Abort(3) if rank else MPI.COMM_WORLD.Barrier()
        except Exception:
            print("caught")

    run = mpi.run(program, 2, check=False)
    assert re.fullmatch(f"Rank 1 called Abort.3. at .*{line_of(program, 'Abort')}.", str(run.error))
    assert "left rank 0 waiting in Barrier" in run.error.__notes__[1]
    assert run.output == ["", ""]


@pytest.mark.slow
def test_a_message_or_a_gather_orders_a_file_between_ranks(tmp_path):
    def program(rank):
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        for name in ("by Send", "by Gatherv", "by nothing"):
            if rank:
                (tmp_path / name).write_text("x")
            if name == "by Send":
                comm.Send(ones(1), 0) if rank else comm.Recv(ones(1))
            elif name == "by Gatherv":
                comm.Gatherv(ones(1), ones(2))
            else:
                time.sleep(1 - rank)
            if not rank:
                (tmp_path / name).read_text()

    with pytest.warns(FileRace, match="by nothing is read") as caught:
        mpi.run(program, 2)
    assert len(caught) == 1
