"""Futures by themselves, and those of async calls."""

import numpy as np
import pytest

import simulators as sim
from simulators import dist, errors, faults, futures


def story(library):
    """Use futures in every way that needs no rank, and return what happened."""
    seen = []
    first, second = library.Future(), library.Future()
    first.add_done_callback(lambda future: seen.append(("callback", future.value())))
    doubled, broken = first.then(lambda f: 2 * f.value()), first.then(lambda f: 1 / 0)
    both = library.collect_all([first, second])
    first.set_result(4)
    seen += [first.done(), both.done(), doubled.wait(), broken.done()]
    second.set_result(None)
    seen += [[each.value() for each in both.wait()], library.wait_all([doubled, second])]
    (failed := library.Future()).set_exception(KeyError("gone"))
    with pytest.raises(KeyError):
        failed.wait()
    with pytest.raises(Exception, match="division by zero"):
        broken.wait()
    return seen


STORY = [("callback", 4), True, False, 8, True, [4, None], [8, None]]


def test_futures_need_no_run():
    assert story(futures) == STORY


@pytest.mark.pytorch
def test_pytorch_tells_the_same_story():
    assert story(pytest.importorskip("torch").futures) == STORY


def test_a_future_is_completed_once_and_read_afterwards():
    with pytest.raises(errors.InvalidOperation, match="wait"):
        futures.Future().value()
    (future := futures.Future()).set_result(1)
    with pytest.raises(errors.InvalidOperation, match="already"):
        future.set_result(2)


@pytest.mark.parametrize("backend", ["simulated", "tcp"])
def test_a_callback_can_make_the_next_collective(backend):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    def program(rank):
        work = dist.all_reduce(sim.tensor([rank + 1.0]), async_op=True)
        return work.get_future().then(again).wait().item()

    assert sim.run(program, 3, backend=backend).results == [18] * 3


def test_a_future_changes_no_time():
    def program(rank, with_future):
        work = dist.all_reduce(sim.empty(2**26), async_op=True)
        handle = work.get_future() if with_future else work
        sim.compute(rank * 1e-3)
        dist.barrier(dist.new_group())
        handle.wait()
        return sim.now()

    plain, future = (sim.run(program, 3, args=(x,), device="meta") for x in (False, True))
    assert future.results == plain.results


@pytest.mark.parametrize("first", ["work", "future", "synchronize"])
def test_the_work_and_its_future_may_both_be_waited_for(first):
    def program(rank):
        work = dist.all_gather(outputs := [np.zeros(1), np.zeros(1)], np.ones(1), async_op=True)
        future = work.get_future()
        {"work": work.wait, "future": future.wait, "synchronize": sim.cuda.synchronize}[first]()
        assert work.wait()
        assert future.done()
        late = work.get_future()
        return [a is b for a, b in zip(late.wait() + future.value(), outputs * 2, strict=True)]

    assert sim.run(program, 2).results == [[True] * 4] * 2


def test_a_future_has_the_error_of_its_call():
    def program(rank):
        future = dist.barrier(async_op=True).get_future().then(lambda done: done.value())
        with pytest.raises(errors.ChannelClosed):
            future.wait()

    assert sim.run(program, 2, faults=[faults.Crash(1)]).crashed == [1]


def test_a_future_of_a_call_that_never_meets_is_a_deadlock():
    with pytest.raises(errors.Deadlock, match="barrier #1 can never finish"):
        sim.run(lambda rank: rank or dist.barrier(async_op=True).get_future().wait(), 2)


def test_a_future_that_nobody_waits_for_is_an_error():
    with pytest.raises(errors.WorkError, match="without waiting for the future of the barrier"):
        sim.run(lambda rank: dist.barrier(async_op=True).get_future(), 2)


def test_a_callback_that_fails_does_not_keep_the_later_ones_from_running():
    future = futures.Future()
    future.add_done_callback(lambda _: 1 / 0)
    doubled = future.then(lambda done: 2 * done.value())
    with pytest.raises(ZeroDivisionError):
        future.set_result(4)
    assert (future.value(), doubled.value()) == (4, 8)


def test_wait_returns_while_a_callback_is_still_blocked():
    def program(rank):
        gate, summed = futures.Future(), dist.all_reduce(sim.ones(1), async_op=True).get_future()
        following = summed.then(lambda _: gate.wait())
        gate.set_result(summed.wait()[0].item())
        return following.wait()

    assert sim.run(program, 3).results == [3, 3, 3]
