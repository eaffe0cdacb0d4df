"""Timeouts, dead peers, cycles and injected faults."""

import pytest

import simulators as sim
from simulators import dist, errors, faults, futures, rpc

pytestmark = pytest.mark.filterwarnings("ignore::simulators.warnings.RefusedByPyTorch")

READY = futures.Future()
CLEANED = []


def run(body, ranks=2, *, threads=16, **settings):
    def program(rank):
        options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=threads)
        rpc.init_rpc(f"worker{rank}", rpc_backend_options=options)
        result = None if rank else body()
        rpc.shutdown()
        return result

    return sim.run(program, ranks, **settings)


def attempt(*args, **keywords):
    """Return the result of an RPC or its error, and how long it took."""
    start = sim.now()
    try:
        return rpc.rpc_sync(*args, **keywords), sim.now() - start
    except errors.SimulatorError as error:
        return error, sim.now() - start


def test_a_late_reply_times_out_and_is_not_taken_for_the_next():
    def body():
        return attempt(1, sim.compute, ("2 s",), timeout="0.5 s"), attempt(1, abs, (-3,))

    (error, waited), (answer, _) = run(body).results[0]
    assert (type(error), error.seconds, error.ranks) == (errors.Timeout, 0.5, (1,))
    assert "RPC compute to rank 1 on rank 0 at test_rpc_failures.py" in str(error)
    assert (waited, answer) == (pytest.approx(0.5), 3)


def test_the_timeout_of_an_async_call_runs_while_its_rank_computes():
    def body():
        future = rpc.rpc_async(1, sim.compute, ("2 s",), timeout=1)
        sim.compute("5 s")
        future.wait()

    with pytest.raises(errors.Timeout):
        run(body)


def test_the_default_timeout_is_a_minute_and_zero_is_none():
    def body():
        return attempt(1, sim.compute, ("1 h",)), attempt(1, sim.compute, ("1 h",), timeout=0)

    (error, _), (result, _) = run(body).results[0]
    assert (error.seconds, result) == (60, None)


def ping(timeout):
    rpc.rpc_sync((dist.get_rank() + 1) % dist.get_world_size(), ping, (timeout,), timeout=timeout)


@pytest.mark.parametrize("timeout", [0, 5])
@pytest.mark.parametrize(("ranks", "cycle"), [(1, "0 → 0"), (2, "0 → 1 → 0"), (3, "1 → 2 → 0")])
def test_calls_that_use_up_the_threads_in_a_cycle_are_a_deadlock(ranks, cycle, timeout):
    with pytest.raises(errors.Deadlock, match=cycle):
        run(lambda: ping(timeout), ranks, threads=3)


def test_a_future_that_nobody_completes_is_a_deadlock():
    with pytest.raises(errors.Deadlock, match=r"(?s)Future\.wait can never finish.*rpc\.shutdown"):
        run(lambda: READY.wait())
    with pytest.raises(errors.Deadlock, match="set_result"):
        sim.run(lambda rank: futures.Future().wait(), 1)


def wait_for_ready():
    try:
        READY.wait()
    finally:
        CLEANED.append(dist.get_rank())


def test_a_handler_that_never_ends_is_unwound_when_its_rank_returns():
    def program(rank):
        rpc.init_rpc(f"worker{rank}")
        error = rank or attempt(1, wait_for_ready, timeout=1)[0]
        rpc.shutdown()
        return type(error), CLEANED

    assert sim.run(program, 2).results == [(errors.Timeout, []), (int, [1])]


def test_a_rank_that_has_stopped_serving_is_named():
    def program(rank):
        rpc.init_rpc(f"worker{rank}")
        if rank == 0:
            sim.compute("1 s")
            rpc.rpc_sync(1, abs, (1,))
        rpc.shutdown(graceful=False)

    with pytest.raises(errors.Timeout, match="rank 1 returned"):
        sim.run(program, 2)


def test_an_abrupt_shutdown_fails_the_futures_that_are_left():
    def program(rank):
        rpc.init_rpc(f"worker{rank}")
        future = rpc.rpc_async(1 - rank, sim.compute, ("1 s",))
        rpc.shutdown(graceful=False)
        future.wait()

    with pytest.raises(errors.InvalidOperation, match="graceful=False"):
        sim.run(program, 2)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("at", [0.5, 1.0001, 1.1, 2.0005])  # before, and in each of its stages
def test_a_call_to_a_rank_that_crashes_fails_at_once_and_the_rest_go_on(at, device):
    def body():
        sim.compute(1 - sim.now())
        error, _ = attempt(1, work_on, (sim.empty(2**23),))
        return type(error), error.ranks, sim.now(), rpc.rpc_sync(2, abs, (-2,))

    topology = sim.Topology.switch(3, bandwidth="100 GB/s")
    with pytest.warns(sim.warnings.RefusedByPyTorch, match="rank 1 crashed"):
        result = run(body, 3, faults=[faults.Crash(1, at)], topology=topology, device=device)
    assert result.results[0] == (errors.ChannelClosed, (1,), pytest.approx(max(at, 1)), 2)


def work_on(x):
    sim.compute("1 s")
    return x


def test_a_server_outlives_the_callers_that_crash():
    def program(rank):
        rpc.init_rpc(f"worker{rank}")
        answers = [
            rpc.rpc_sync(0, work_on, (sim.ones(2**20),)).numel() for _ in range(3 * (rank > 0))
        ]
        rpc.shutdown()
        return answers

    crashes = [faults.Crash(1, faults.OnMessage(1, 0, 3)), faults.Crash(3, "2.5 s")]
    assert sim.run(program, 4, faults=crashes).results == [[], None, [2**20] * 3, None]


def test_a_future_that_a_crashed_rank_was_to_complete_names_that_rank():
    with pytest.raises(errors.ChannelClosed, match="rank 1, which crashed"):
        run(lambda: sim.compute("2 s") or READY.wait(), 3, faults=[faults.Crash(1, "1 s")])


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("ends", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (faults.Drop, errors.Timeout),
        (faults.BitFlip, errors.ChecksumMismatch),
        (faults.Truncate, errors.SizeMismatch),
        (faults.SocketFailure, errors.TransportError),
    ],
)
def test_the_caller_hears_of_a_damaged_message_and_can_try_again(fault, error, ends, device):
    def body():
        return [attempt(1, sim.neg, (sim.ones(300),), timeout=1)[0] for _ in range(2)]

    # The first two transfers each way are those of init_rpc.
    first, second = run(body, faults=[fault(*ends, nth=2)], device=device, threads=1).results[0]
    assert (type(first), second.shape) == (error, (300,))


def test_a_frozen_rank_is_blamed_by_the_timeout():
    def body():
        sim.compute("2 s")
        rpc.rpc_sync(1, abs, (1,), timeout=3)

    with pytest.raises(errors.Timeout, match="rank 1 froze"):
        run(body, faults=[faults.Freeze(1, "1 s")])


def test_a_straggler_serves_slowly():
    result = run(lambda: attempt(1, sim.compute, ("1 s",)), faults=[faults.Straggler(1, 3)])
    assert result.results[0][1] == pytest.approx(3, abs=1e-3)


def spin():
    while True:
        pass


def test_the_wall_timeout_names_the_line_of_a_handler_that_spins():
    with pytest.raises(errors.Timeout, match=r"rank 1 running at test_rpc_failures\.py") as caught:
        run(lambda: rpc.rpc_sync(1, spin), wall_timeout=0.3)
    line = int(str(caught.value).partition("failures.py:")[2].partition(".")[0])
    assert line - spin.__code__.co_firstlineno in (1, 2)


@pytest.mark.parametrize("nth", [3, 4])  # init_rpc sends two messages that way, and the call one
def test_a_bit_that_flips_in_shutdown_does_not_part_the_ranks(nth):
    def program(rank):
        rpc.init_rpc(f"worker{rank}")
        result = None if rank else rpc.rpc_sync(1, abs, args=(-2,))
        rpc.shutdown()
        return result

    run = sim.run(program, 2, faults=[faults.BitFlip(0, 1, nth, bit=3)])
    assert run.results == [2, None]
    assert [fault["reached"] for fault in run.faults] == [[]]
