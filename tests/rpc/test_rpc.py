"""What RPCs return and cost."""

import json
import runpy
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import simulators as sim
from simulators import dist, errors, futures, nn, rpc
from simulators.rpc.packing import BLOCK

TOUR = Path(__file__).with_name("rpc_tour.py")
BANDWIDTH, LATENCY = 1e9, 1e-3
NOTES = []


def slow_links(ranks):
    return sim.Topology.switch(ranks, bandwidth=BANDWIDTH, latency=LATENCY)


def with_rpc(rank, body, options):
    rpc.init_rpc(f"worker{rank}", rpc_backend_options=rpc.TensorPipeRpcBackendOptions(**options))
    result = body(rank)
    rpc.shutdown()
    return result


def run(body, ranks=2, options=None, **settings):
    settings.setdefault("topology", slow_links(max(ranks, 2)))
    return sim.run(with_rpc, ranks, args=(body, options or {}), **settings)


def from_rank_0(body, ranks=2, **settings):
    return run(lambda rank: None if rank else body(), ranks, **settings).results[0]


def timed(function, *args, **keywords):
    start = sim.now()
    function(*args, **keywords)
    return sim.now() - start


def echo(x):
    return x


def nothing(*_):
    return None


def note(text):
    NOTES.append(text)


# The meaning.


@pytest.fixture
def tour(monkeypatch):
    monkeypatch.syspath_prepend(TOUR.parent)
    import rpc_tour

    return lambda **settings: sim.run(lambda rank: rpc_tour.tour(rank, sim, rpc), 3, **settings)


@pytest.mark.pytorch
def test_a_tour_of_the_library_gives_what_pytorch_gives(tour, tmp_path):
    subprocess.run([sys.executable, TOUR, tmp_path], check=True, timeout=120)
    theirs = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    assert tour().results == theirs


@pytest.mark.parametrize("backend", ["tcp", pytest.param("dask", marks=pytest.mark.slow)])
def test_other_backends_give_the_same_run(tour, backend):
    here, there = tour(), tour(backend=backend, hosts=2)
    assert (there.results, there.time) == (here.results, here.time)
    assert there.calls == here.calls


def test_a_script_s_functions_reach_the_globals_of_the_rank_that_serves(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import simulators as sim\n"
        "from simulators import rpc\n"
        "class Mistake(Exception): pass\n"
        "seen = []\n"
        "def note(x):\n"
        "    seen.append(x)\n"
        "    raise Mistake\n"
        "def program(rank):\n"
        "    rpc.init_rpc(f'w{rank}')\n"
        "    try:\n"
        "        rpc.rpc_sync(1 - rank, note, args=(rank,))\n"
        "    except Mistake:\n"
        "        rpc.shutdown()\n"
        "    return seen\n"
        "results = [sim.run(program, 2).results, sim.run(program, 2, backend='tcp').results]\n"
    )
    assert runpy.run_path(str(script), run_name="__main__")["results"] == [[[1], [0]]] * 2


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8])
def test_every_rank_calls_every_rank_at_once(ranks):
    def body(rank):
        return [rpc.rpc_sync(to, dist.get_rank) for to in range(ranks)]

    assert run(body, ranks).results == [list(range(ranks))] * ranks


@pytest.mark.parametrize(
    "value",
    [
        np.arange(12.0).reshape(3, 4).T,
        np.arange(12)[::2],
        np.zeros((0, 3)),
        sim.arange(12).reshape(3, 4).T[1:],
        sim.tensor(1.5).bfloat16(),
        sim.zeros(0, 2),
        sim.ones(3).expand(2, 3),
        sim.tensor([True, False]),
    ],
)
def test_arrays_and_tensors_come_back_as_they_went(value):
    def body():
        back = rpc.rpc_sync(1, echo, args=(value.copy() if type(value) is np.ndarray else value,))
        back[...] = back  # it is this rank's to change
        return back

    back = from_rank_0(body)
    assert (type(back), back.shape, back.dtype) == (type(value), value.shape, value.dtype)
    assert back.tolist() == value.tolist()


def test_a_module_travels_with_parameters_that_train():
    def body():
        layer = rpc.rpc_sync(1, nn.Linear, args=(3, 2))
        layer(sim.ones(3)).sum().backward()
        return type(layer.weight), layer.weight.grad.tolist()

    assert from_rank_0(body) == (nn.Parameter, [[1.0] * 3] * 2)


def test_arguments_are_copied_when_the_call_is_made():
    def body():
        future = rpc.rpc_async(1, echo, args=(x := sim.zeros(2),))
        x += 1
        return future.wait().tolist()

    assert from_rank_0(body) == [0, 0]


def test_a_handler_starts_with_gradients_on_whatever_its_rank_is_in():
    def body(rank):
        with sim.no_grad():
            return rpc.rpc_sync(1 - rank, sim.is_grad_enabled), sim.is_grad_enabled()

    assert run(body).results == [(True, False)] * 2


def test_a_lambda_is_copied_with_a_warning():
    with pytest.warns(sim.warnings.RefusedByPyTorch, match="top level"):
        assert from_rank_0(lambda: rpc.rpc_sync(1, lambda x: x + 1, args=(1,))) == 2


def divide(x):
    return 1 / x


def relay(x):
    return rpc.rpc_sync(2, divide, args=(x,))


def test_an_error_keeps_its_type_and_its_traceback_through_two_hops():
    with pytest.raises(ZeroDivisionError) as caught:
        from_rank_0(lambda: rpc.rpc_sync(1, relay, args=(0,)), 3)
    text = "".join(traceback.format_exception(caught.value))
    assert text.index("in relay") < text.index("in divide") < text.index("return 1 / x")
    assert "from 'worker2' (rank 2), in the RPC divide of rank 1 at test_rpc.py" in text


def raise_what_cannot_travel():
    raise ValueError("a generator", (x for x in ()))


def test_what_cannot_be_pickled_is_an_error_of_the_caller():
    with pytest.raises(errors.InvalidBuffer, match=r"arguments of rpc\.rpc_sync on rank 0"):
        from_rank_0(lambda: rpc.rpc_sync(1, echo, args=((x for x in ()),)))
    with pytest.raises(errors.InvalidBuffer, match="result of memoryview cannot be pickled"):
        from_rank_0(lambda: rpc.rpc_sync(1, memoryview, args=(b"",)))
    with pytest.raises(RuntimeError, match="ValueError.*a generator"):
        from_rank_0(lambda: rpc.rpc_sync(1, raise_what_cannot_travel))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: rpc.rpc_sync("wroker1", echo), errors.InvalidRank, "worker1"),
        (lambda: rpc.rpc_sync(2, echo), errors.InvalidRank, "ranks 0"),
        (lambda: rpc.rpc_sync(1, echo(3)), TypeError, "the function itself"),
        (lambda: rpc.rpc_sync(1, echo, args=sim.ones(2)), TypeError, r"args=\(x,\)"),
        (lambda: rpc.rpc_sync(1, echo, (1,), timeout=-2), ValueError, "timeout"),
        (lambda: rpc.init_rpc("again"), errors.InvalidOperation, "second time"),
        (lambda: rpc.remote(1, list).local_value(), errors.RankError, "to_here"),
        (lambda: dist.broadcast_object_list([rpc.RRef(1)]), errors.InvalidOperation, "an RPC"),
    ],
)
def test_a_bad_call_says_what_is_wrong(call, error, words):
    with pytest.raises(error, match=words):
        from_rank_0(call)


@pytest.mark.parametrize(
    ("program", "error", "words"),
    [
        (lambda rank: rpc.rpc_sync(0, echo), errors.InvalidOperation, "init_rpc"),
        (lambda rank: rpc.init_rpc("same"), errors.RankError, "same name"),
        (lambda rank: rpc.init_rpc(rank), TypeError, "needs a name"),
        (lambda rank: rank or rpc.init_rpc("a"), errors.RankError, "not called by rank 1"),
        (lambda rank: rpc.init_rpc("a", world_size=3), errors.InvalidWorldSize, "all 2 ranks"),
        (lambda rank: rpc.init_rpc(f"w{rank}"), errors.WorkError, r"without rpc\.shutdown"),
    ],
)
def test_a_bad_start_or_end_says_what_is_wrong(program, error, words):
    with pytest.raises(error, match=words):
        sim.run(program, 2)


# Serving.


@pytest.mark.parametrize("wait", ["barrier", "recv", "work", "poll", "new_group"])
def test_a_rank_serves_in_any_wait(wait):
    def body(rank):
        answer, x = rank or rpc.rpc_sync(1, dist.get_rank), np.zeros(1)
        if wait == "recv":
            dist.recv(x, 0) if rank else dist.send(x, 1)
        elif wait in ("barrier", "new_group"):
            getattr(dist, wait)()
        else:
            work = dist.all_reduce(x, async_op=True)
            while not (work.is_completed() if wait == "poll" else work.wait()):
                pass
        return answer

    assert run(body).results == [1, 1]


def test_serving_does_not_put_off_the_timeout_of_a_collective():
    def body(rank):
        group = dist.new_group(timeout="1 s")
        start = sim.now()
        while rank == 0 and sim.now() < start + 2:
            rpc.rpc_sync(1, nothing)
            sim.compute("100 ms")
        if rank == 1:
            with pytest.raises(errors.Timeout):
                dist.barrier(group)
        return sim.now() - start

    assert run(body).results[1] == pytest.approx(1)


def hop(left):
    note(left)
    if left:
        rpc.rpc_async((dist.get_rank() + 1) % 3, hop, args=(left - 1,))


def test_shutdown_waits_for_calls_that_handlers_start_and_nobody_waits_for():
    def program(rank):
        with_rpc(rank, lambda rank: rank or hop(50), {})
        return NOTES

    assert sim.run(program, 3).results == [list(range(50 - r, -1, -3)) for r in range(3)]


class BatchingServer:
    def __init__(self, trainers):
        self.trainers, self.values, self.total = trainers, [], futures.Future()

    @rpc.functions.async_execution
    def add(self, value):
        total = self.total
        self.values.append(value)
        if len(self.values) == self.trainers:
            self.total, values, self.values = futures.Future(), self.values, []
            total.set_result(sum(values))
        return total

    def add_and_block(self, value):
        return self.add(value).wait()


def train(server, method):
    return [getattr(server.rpc_sync(), method)(step * dist.get_rank()) for step in (1, 2, 3)]


@pytest.mark.parametrize(("method", "threads"), [("add", 1), ("add_and_block", 4)])
def test_replies_can_wait_for_other_calls(method, threads):
    def body():
        server = rpc.RRef(BatchingServer(4))
        return futures.wait_all(rpc.rpc_async(to, train, (server, method)) for to in range(1, 5))

    assert from_rank_0(body, 5, options={"num_worker_threads": threads}) == [[10, 20, 30]] * 4


def test_rpc_can_start_again_after_a_shutdown():
    def program(rank):
        return [with_rpc(rank, lambda _: rpc.rpc_sync(0, echo, (rank,)), {}) for _ in range(3)]

    assert sim.run(program, 2).results == [[0] * 3, [1] * 3]


# Time, traffic and memory.


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_arguments_and_results_cost_their_bytes_and_a_view_only_its_own(device):
    def body():
        row = sim.empty(100, 250_000)[7]
        return timed(rpc.rpc_sync, 1, nothing, (row,)), timed(rpc.rpc_sync, 1, echo, (row,))

    expected = [2 * LATENCY + (n * 1e6 + 2 * BLOCK) / BANDWIDTH for n in (1, 2)]
    assert from_rank_0(body, device=device) == pytest.approx(expected, rel=1e-9)


def test_handlers_spend_their_owner_s_time_one_after_another():
    def body(rank):
        return timed(rpc.rpc_sync, 0, sim.compute, ("1 s",)) if rank else None

    result = run(body, 4)
    assert result.results[1:] == pytest.approx([n + 2 * LATENCY for n in (1, 2, 3)], abs=1e-5)
    spans = [(row["rank"], row["name"]) for row in result.spans if row["kind"] != "wait"]
    assert sorted(spans) == [(0, "compute")] * 3 + [(0, "serve compute")] * 3


def test_a_busy_rank_serves_when_it_next_waits():
    def body(rank):
        return timed(sim.compute, "2 s") if rank else timed(rpc.rpc_sync, 1, nothing)

    assert run(body).results == pytest.approx([2 + LATENCY, 2], abs=1e-5)


def test_both_messages_travel_while_the_caller_computes():
    def call_and_compute():
        future = rpc.rpc_async(1, echo, args=(sim.empty(25_000_000),))  # 0.1 s each way
        sim.compute("150 ms")
        assert not future.done()
        sim.compute("150 ms")
        assert future.done()

    assert from_rank_0(lambda: timed(call_and_compute), device="meta") == pytest.approx(0.3)


def test_a_loop_that_only_polls_lets_time_pass():
    def poll():
        future = rpc.rpc_async(1, sim.compute, args=("1 s",))
        while not future.done():
            pass

    assert from_rank_0(lambda: timed(poll)) == pytest.approx(1 + 2 * LATENCY, abs=1e-5)


def test_the_trace_has_each_message_once_at_each_end():
    result = run(lambda rank: rank or rpc.rpc_sync(1, echo, args=(sim.ones(1000),)))
    rows = [(c["rank"], c["op"], c["bytes"]) for c in result.calls if c["name"] == "echo"]
    ops = "send_request", "recv_request", "send_reply", "recv_reply"
    ends = zip((0, 1, 1, 0), ops, strict=True)
    assert sorted(rows) == sorted((rank, f"rpc.{op}", 4000 + BLOCK) for rank, op in ends)
    assert {call["status"] for call in result.calls} == {"done"}
    assert all(call["line"].startswith("test_rpc.py") for call in result.calls)


def keep(rref):
    NOTES.append(rref)


def forget():
    NOTES.clear()


def test_an_owned_value_lives_as_long_as_any_rank_refers_to_it():
    def held():
        rpc.rpc_sync(2, tell_the_owner)
        return rpc.rpc_sync(1, sim.cuda.memory_allocated)

    def body():
        rref = rpc.remote(1, sim.zeros, args=(1000,))
        rpc.rpc_sync(2, keep, args=(rref,))
        sizes = [held()]
        del rref
        sizes.append(held())
        rpc.rpc_sync(2, forget)
        return [*sizes, held()]

    assert from_rank_0(body, 3) == [4000, 4000, 0]


def tell_the_owner():
    rpc.rpc_sync(1, nothing)


def test_a_fetch_may_overtake_the_call_that_makes_the_value():
    def body():
        return rpc.remote(1, len, args=(np.zeros(1_000_000),)).to_here()

    assert from_rank_0(body) == 1_000_000


def write(path):
    path.write_text("done")


def test_a_reply_orders_a_file_s_write_before_its_read(tmp_path):
    def body():
        rpc.rpc_sync(1, write, args=(tmp_path / "file",))
        return (tmp_path / "file").read_text()

    assert from_rank_0(body) == "done"  # and no race is reported


def takes_a_lock_twice():
    lock = threading.Lock()
    with lock:
        lock.acquire(timeout=5)


def test_a_handler_that_blocks_on_a_lock_is_told_why_at_the_wall_timeout():
    def program(rank):
        rpc.init_rpc(f"worker{rank}")
        if rank == 0:
            rpc.rpc_sync(1, takes_a_lock_twice)
        rpc.shutdown()

    with pytest.raises(sim.errors.Timeout, match=r"threading\.Lock"):
        sim.run(program, 2, wall_timeout=0.3)
