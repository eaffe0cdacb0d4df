"""Programs with a bug that a plain run does not show. With `mended=True`, each is right.

`PLANTED` has, for each, the arguments of `find_bugs` and a pattern for what it must say. They write
their files into the current folder.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

import simulators as sim
from simulators import dist, errors, faults, recovery, rpc


class Planted(NamedTuple):
    program: object
    world_size: int
    says: str
    options: dict


PLANTED = []


def planted(world_size, says, **options):
    def add(program):
        PLANTED.append(Planted(program, world_size, says, options))
        return program

    return add


def number(value=0):
    return np.array([value], float)


# Order.


@planted(4, r"rank \d is \d+ ms late at planted_bugs.py.*gets the message of rank")
def replies_matched_by_arrival(rank, mended):
    if rank:
        sim.compute(f"{rank} ms")
        return dist.send(number(10 * rank), 0)
    replies = [0, 0, 0]
    for place in range(3):
        sender = dist.recv(reply := number())
        replies[sender - 1 if mended else place] = reply.item()
    return replies


@planted(3, r"late at.*(Deadlock|Mismatch).*finds that its irecv has not yet finished")
def a_poll_decides_whether_to_join(rank, mended):
    for _ in range(3):
        news = dist.irecv(number(), (rank - 1) % 3)
        sent = dist.isend(number(), (rank + 1) % 3)
        sim.compute("1 ms")
        if news.is_completed() or mended:
            dist.all_reduce(number(1))
        news.wait(), sent.wait()


@planted(3, r"rank 1 is \d+ ms late.*Deadlock.*rank 2 gets the message of rank 0")
def the_end_overtakes_the_work(rank, mended):
    """Rank 0 has work passed on to rank 2, and a little later tells that rank itself to stop."""
    if rank == 0:
        dist.send(number(1), 1)
        sim.compute("5 ms")
        return dist.send(number(0), 2)
    if rank == 1:
        dist.recv(work := number(), 0)
        return dist.send(work, 2)
    total = 0
    for _ in range(2):
        dist.recv(work := number())
        total += work.item()
        if not (work.item() or mended):
            break
    return total


@planted(2, r"rank \d is 500 s late.*(calls barrier in place of|goes on to a barrier)")
def each_rank_asks_its_own_clock_when_to_save(rank, mended):
    saved_at = sim.now()
    for _ in range(3):
        sim.compute("2 ms")
        dist.all_reduce(number(1))
        sim.compute("1 ms")
        is_due = number(sim.now() - saved_at > 300)
        if mended:
            dist.broadcast(is_due, 0)
        if is_due:
            dist.barrier()
            saved_at = sim.now()


@planted(2, r"rank 1 computes 3 times as slowly.*already finished")
def a_stop_signal_comes_sooner_than_thought(rank, mended):
    """Rank 1 counts on having done its three steps before rank 0 asks it to stop."""
    if rank == 0:
        sim.compute("5 ms")
        return dist.send(number(), 1)
    stop, steps = dist.irecv(number(), 0), 0
    while steps < 3 and (mended or not stop.is_completed()):
        sim.compute("1 ms")
        steps += 1
    stop.wait()
    return steps


@planted(3, r"rank 1 is 2 ms late.*is 3, not 2")
def a_round_takes_a_message_of_the_next(rank, mended):
    totals = []
    for step in range(4):
        if rank:
            sim.compute("1 ms")
            dist.send(number(step + 1), 0, tag=step if mended else 0)
        else:
            values = [number(), number()]
            for value in values:
                dist.recv(value, tag=step if mended else 0)
            totals.append(sum(values).item())
    return totals


@planted(3, "late at")
def done_overtakes_the_data(rank, mended):
    """Rank 2 says that all is sent, since it knows that rank 1 has started to send."""
    if rank == 1:
        dist.send(number(), 2)
        dist.send(number(7), 0)
    elif rank == 2:
        dist.recv(number(), 1)
        sim.compute("1 ms")
        dist.send(number(-1), 0)
    total = 0
    for _ in range(2 * (rank == 0)):
        dist.recv(value := number())
        if value < 0 and not mended:
            break
        total += max(value.item(), 0)
    return total


@planted(4, r"late at.*only rounding")
def floats_are_added_as_they_come(rank, mended):
    if rank:
        sim.compute(f"{rank} ms")
        return dist.send(number([0.1, 0.2, 0.3][rank - 1]), 0)
    values = []
    for source in (1, 2, 3):
        dist.recv(value := number(), source if mended else None)
        values.append(value.item())
    return values[0] + values[1] + values[2]


@planted(2, r"late at|times as slowly")
def each_rank_stops_by_its_own_clock(rank, mended):
    steps = 0
    while True:
        dist.all_reduce(number(1))
        sim.compute("1 ms")
        steps, is_late = steps + 1, number(sim.now() > 0.0045)
        if mended:
            dist.all_reduce(is_late, dist.ReduceOp.MAX)
        if is_late:
            return


# Timeouts and RPC.


@planted(2, r"late at.*finds that its irecv has not yet finished")
def a_reply_is_read_after_its_timeout(rank, mended):
    answers = []
    for question in range(1, 4):
        if rank:
            dist.recv(asked := number(), 0)
            dist.send(2 * asked, 0)
            continue
        dist.send(number(question), 1)
        reply = dist.irecv(answer := number(), 1)
        try:
            reply.wait("10 ms")
        except errors.Timeout:
            reply.wait() if mended else print("slow, but it must be there by now")
        answers.append(answer.item())
        reply.wait()
    return answers


ACCOUNT = {"balance": 0, "seen": set()}


def deposit(amount, receipt):
    if receipt is None or receipt not in ACCOUNT["seen"]:
        ACCOUNT["balance"] += amount
    ACCOUNT["seen"].add(receipt)


def balance():
    return ACCOUNT["balance"]


def set_balance(amount):
    ACCOUNT["balance"] = amount


@planted(2, r"late.*rank 1 is unlike")
def a_retry_is_applied_twice(rank, mended):
    rpc.init_rpc(f"worker{rank}")
    for receipt in range(3 * (rank == 0)):
        while True:
            try:
                rpc.rpc_sync(1, deposit, (5, receipt if mended else None), timeout="10 ms")
                break
            except errors.Timeout:
                pass
    rpc.shutdown()
    return balance()


@planted(3, r"late.*rank 0 is unlike")
def an_update_is_lost(rank, mended):
    rpc.init_rpc(f"worker{rank}")
    sim.compute(f"{rank} ms")
    if rank and mended:
        rpc.rpc_sync(0, deposit, (1, None))
    elif rank:
        rpc.rpc_sync(0, set_balance, (rpc.rpc_sync(0, balance) + 1,))
    rpc.shutdown()
    return balance()


# Files.


@planted(2, r"rank 0 is \d+ ms late at")
def a_marker_file_is_not_there_yet(rank, mended):
    if rank == 0:
        Path("ready").write_text("yes")
    dist.barrier() if mended else sim.compute("1 ms")
    return os.path.exists("ready")


@planted(2, r"rank 0 is \d+ ms late at")
def two_ranks_write_one_file(rank, mended):
    sim.compute(f"{rank + 1} ms")
    if rank == 1 or not mended:
        Path("best").write_text(f"rank {rank}")
    dist.barrier()
    return Path("best").read_text()


def read(name, default):
    return json.loads(Path(name).read_text()) if os.path.exists(name) else default


def write(name, value):
    Path(draft := f"{name}.draft").write_text(json.dumps(value))
    os.replace(draft, name)


RESTARTED = {"faults": [faults.Crash], "run_with": recovery.supervise}


@planted(2, r"rank 0 crashes at planted_bugs.py", **RESTARTED)
def a_checkpoint_is_half_old_and_half_new(rank, mended):
    first, weights = read("all", (0, 0)) if mended else (read("step", 0), read("weights", 0))
    dist.barrier()
    for step in range(first, 4):
        dist.all_reduce(gradient := number(step))
        weights += gradient.item()
        if rank == 0 and mended:
            write("all", (step + 1, weights))
        elif rank == 0:
            write("weights", weights)
            write("step", step + 1)
        dist.barrier()
    return weights


@planted(3, r"rank \d crashes", **RESTARTED)
def the_shards_are_of_different_steps(rank, mended):
    saved = read("latest", 0) if mended else read(f"shard{rank}", (0, 0))[0]
    first, shard = read(f"shard{rank}-{saved}" if mended else f"shard{rank}", (0, 0))
    dist.barrier()
    for step in range(first, 3):
        dist.all_reduce(total := number(shard + rank))
        shard += total.item()
        sim.compute("1 ms")
        write(f"shard{rank}-{step + 1}" if mended else f"shard{rank}", (step + 1, shard))
        dist.barrier()
        if mended and rank == 0:
            write("latest", step + 1)
    return shard


# Recovery.


def survive(step, mended_for):
    """Do a step with the ranks that are left."""
    try:
        return step()
    except errors.ChannelClosed as error:
        while True:
            try:
                dist.shrink_group(error.ranks)
                break
            except errors.ChannelClosed as later:
                if "a crash while shrinking" not in mended_for:
                    raise
                error = later
        return survive(step, mended_for) if "a second crash" in mended_for else step()


def agree():
    sim.compute("1 ms")
    dist.all_reduce(value := number(1), dist.ReduceOp.MAX)
    return value.item()


BOTH = ("a second crash", "a crash while shrinking")


@planted(4, r"crashes.*, and then rank \d crashes.*ChannelClosed", faults=[faults.Crash])
def recovery_fails_on_a_second_crash(rank, mended):
    return [survive(agree, BOTH if mended else BOTH[1:]) for _ in range(3)]


@planted(4, r"crashes.*, and then rank \d crashes.*ChannelClosed", faults=[faults.Crash])
def recovery_fails_on_a_crash_during_it(rank, mended):
    return [survive(agree, BOTH if mended else BOTH[:1]) for _ in range(3)]


@planted(4, r"Fails if rank 0 crashes at [^,]*\.\n.*InvalidRank", faults=[faults.Crash])
def recovery_fails_on_rank_0_s_crash(rank, mended):
    def step():
        leader = min(dist.get_process_group_ranks(None)) if mended else 0
        dist.broadcast(rate := number(0.1), leader)
        return agree() * rate.item()

    return [survive(step, BOTH) for _ in range(3)]


@planted(2, r"rank \d crashes.*unlike", faults=[faults.Crash])
def a_resumed_job_repeats_data(rank, mended):
    state = recovery.load_checkpoint() or {"step": 0, "position": 0, "seen": []}
    position = state["position"] if mended else 0
    for step in range(state["step"], 6):
        sim.compute("1 ms")
        state["seen"].append(2 * position + rank)
        position += 1
        dist.barrier()
        if step % 2:
            recovery.save_checkpoint(state | {"step": step + 1, "position": position})
    return state["seen"]


@planted(2, r"rank \d crashes.*it is '0\d+', not '0123'", faults=[faults.Crash])
def a_resumed_job_writes_its_output_twice(rank, mended):
    done, output = recovery.load_checkpoint() or 0, Path("output")
    if mended and rank == 0 and output.exists():
        output.write_text(output.read_text()[:done])
    for step in range(done, 4):
        dist.barrier()
        if rank == 0:
            with output.open("a") as file:
                file.write(str(step))
        if step % 2:
            recovery.save_checkpoint(step + 1)
    return output.read_text() if rank == 0 else None


@planted(2, r"rank \d crashes.*unlike", faults=[faults.Crash])
def a_resumed_job_skips_a_batch(rank, mended):
    state = recovery.load_checkpoint() or {"next": 0, "total": 0}
    for batch in range(state["next"], 5):
        if batch == 3:
            recovery.save_checkpoint(state | {"next": batch if mended else batch + 1})
        dist.all_reduce(values := number(batch))
        state["total"] += values.item()
    return state["total"]


@planted(2, r"crashes.*, and then rank \d crashes.*in the restarted job", faults=[faults.Crash])
def the_second_restart_counts_from_the_first(rank, mended):
    state = recovery.load_checkpoint() or {"done": 0, "total": 0}
    first = state["done"]
    for taken, step in enumerate(range(first, 6), 1):
        sim.compute("1 ms")
        state["total"] += step
        recovery.save_checkpoint(state | {"done": first + taken if mended else taken})
    return state["total"]
