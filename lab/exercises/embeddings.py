"""The exercises of lesson 21, on an embedding table that is sharded and served by RPC."""

from collections.abc import Callable
from typing import Any

import numpy as np

import simulators as sim
from lab.exercises.attempt import Attempt, Unmet
from lab.exercises.checking import exercise
from simulators import Tensor, faults, rpc
from simulators.arrays import Array
from simulators.units import show_seconds

ROWS, WIDTH, LEARNING_RATE = 60, 256, 0.1
TABLE = np.random.default_rng(0).standard_normal((ROWS, WIDTH), "float32")
BATCHES = 10
SLACK = 1.3  # times the solution's time and bytes
AT_ONCE = "Start the calls to all owners with rpc_async, and wait only then."


class TableShard:
    """The lesson's shard, which also refuses the rows of others and counts its calls."""

    def __init__(self, index: int, shards: int) -> None:
        self.index, self.shards, self.calls = index, shards, 0
        self.weight = sim.tensor(TABLE[index::shards])

    def lookup(self, ids: Any) -> Tensor:
        """Return the rows with these numbers."""
        return self.weight[self._places(ids)]

    def update(self, ids: Any, gradients: Any) -> None:
        """Take a step of SGD on these rows."""
        self.weight.index_add_(0, self._places(ids), -LEARNING_RATE * sim.as_tensor(gradients))

    def _places(self, ids: Any) -> Tensor:
        ids, self.calls = np.asarray(ids, np.int64), self.calls + 1
        if len(foreign := ids[ids % self.shards != self.index]):
            raise Unmet(
                f"Shard {self.index} of {self.shards} was asked for row {foreign[0]}, which is on "
                f"shard {foreign[0] % self.shards}. Pass each shard its own rows, by their numbers "
                "in the whole table."
            )
        return sim.tensor(ids // self.shards)


def _batch(shards: int) -> Array:
    """Return ids with many repeats. With three shards, the last one is not needed."""
    ids = np.random.default_rng(shards).zipf(1.4, 200) % ROWS
    return ids[ids % 3 != 2] if shards == 3 else ids


def _with_shards(rank: int, shards: int, work: Callable[[list[rpc.RRef]], Any]) -> Any:
    """Rank 0 does the `work`, and each other rank serves a shard."""
    rpc.init_rpc(f"worker{rank}")
    places = range(0 if rank else shards)
    references = [rpc.remote(1 + index, TableShard, args=(index, shards)) for index in places]
    result = None if rank else work(references)
    rpc.shutdown()
    return result


def _limit_costs(attempt: Attempt, solution: Any, call: Callable[..., object]) -> None:
    """Hold `call(answer, shards)`, made for several batches, to the costs of the solution."""

    def work(answer: Any) -> Callable[[list[rpc.RRef]], int]:
        return lambda shards: len([call(answer, shards) for _ in range(BATCHES)])

    network = sim.Topology.switch(5, "10 GB/s", "1 ms")
    reference = sim.run(_with_shards, 5, args=(4, work(solution)), topology=network)
    attempt.run(_with_shards, 5, args=(4, work(attempt.answer)), topology=network)
    attempt.limit_time(SLACK * reference.time, advice=AT_ONCE)
    try:
        attempt.limit_bytes(round(SLACK * sum(pair["bytes"] for pair in reference.pairs)))
    except Unmet as unmet:
        raise Unmet(f"{unmet}\nA row that the batch repeats should travel only once.") from None


def lookup(shards: list[sim.rpc.RRef], ids: np.ndarray) -> sim.Tensor:
    distinct, places = np.unique(ids, return_inverse=True)
    shares = [distinct[distinct % len(shards) == index] for index in range(len(shards))]
    futures = [shard.rpc_async().lookup(own) for shard, own in zip(shards, shares, strict=True)]
    rows = sim.cat(sim.futures.wait_all(futures))
    return rows[np.argsort(np.concatenate(shares))][places]


@exercise(
    "Fetch each row once",
    hint="np.unique(ids, return_inverse=True) gives the distinct ids, and where each id is among "
    "them. Keep the futures of shard.rpc_async().lookup(...) in a list, and wait after the loop.",
    solution=lookup,
)
def fetch_each_row_once(attempt: Attempt) -> None:
    for shards in (1, 3, 4):
        ids = _batch(shards)
        attempt.run(_with_shards, shards + 1, args=(shards, _asking_for(attempt.answer, ids)))
        by_owner = np.argsort(ids % shards, kind="stable")
        mistakes = {
            "The rows are in the order of their shards, and not of the ids.": TABLE[ids[by_owner]],
            "Those are the distinct rows. Return one for each id.": TABLE[np.unique(ids)],
        }
        nothing = [None] * shards
        attempt.expect(
            [TABLE[ids], *nothing],
            name="rows",
            mistakes={advice: [rows, *nothing] for advice, rows in mistakes.items()},
        )
    _limit_costs(attempt, lookup, lambda answer, shards: answer(shards, _batch(4)))


def _asking_for(answer: Any, ids: Array) -> Callable[[list[rpc.RRef]], Any]:
    return lambda shards: answer(shards, ids.copy())


def push(shards: list[sim.rpc.RRef], ids: np.ndarray, gradients: sim.Tensor) -> None:
    distinct, places = np.unique(ids, return_inverse=True)
    sums = sim.zeros(len(distinct), gradients.size(1)).index_add_(0, sim.tensor(places), gradients)
    masks = [distinct % len(shards) == index for index in range(len(shards))]
    sim.futures.wait_all(
        shard.rpc_async().update(distinct[mask], sums[mask])
        for shard, mask in zip(shards, masks, strict=True)
    )


@exercise(
    "Send the gradients back",
    hint="With places from np.unique, sums.index_add_(0, sim.tensor(places), gradients) adds up "
    "the gradients of each row. sums[places] += gradients would keep only one of them.",
    solution=push,
)
def send_the_gradients_back(attempt: Attempt) -> None:
    for shards in (1, 3, 4):
        _check_the_step(attempt, shards)
    _limit_costs(
        attempt, push, lambda answer, shards: answer(shards, _batch(4), sim.ones(200, WIDTH))
    )


def _check_the_step(attempt: Attempt, count: int) -> None:
    ids = _batch(count)
    gradients = np.random.default_rng(1).standard_normal((len(ids), WIDTH), "float32")

    def work(shards: list[rpc.RRef]) -> Array:
        attempt.answer(shards, ids.copy(), sim.tensor(gradients))
        sim.record(returned=sim.now())
        sim.compute("1 s")
        table = np.empty_like(TABLE)
        for index, shard in enumerate(shards):
            table[index::count] = shard.to_here().weight.numpy()
        return table

    run = attempt.run(_with_shards, count + 1, args=(count, work))
    sums, last, first = np.zeros((3, ROWS, WIDTH), "float32")
    np.add.at(sums, ids, gradients)
    last[ids], first[ids[::-1]] = gradients, gradients[::-1]
    repeats = np.bincount(ids, minlength=ROWS).clip(1)[:, None]

    def after(gradient: Any) -> list[Any]:
        return [TABLE - LEARNING_RATE * gradient, *[None] * count]

    mistakes = {
        "Nothing has changed. Call update on each shard.": after(0),
        "A repeated row got only its last gradient. Add them all, with index_add_.": after(last),
        "A repeated row got only its first gradient. Add them all, with index_add_.": after(first),
        "A row's gradient is the sum over its uses, and not their mean.": after(sums / repeats),
    }
    attempt.expect(after(sums), atol=1e-4, name="table", mistakes=mistakes)
    replies = [row["end"] for row in run.calls if row["name"] == "update"]
    attempt.require(
        max(replies, default=0) <= run.metrics[-1]["value"],
        "It returns before the shards have taken their steps, so the next lookup could overtake "
        "them, and an error would go unseen. Wait for the futures.",
    )


def read(primary: sim.rpc.RRef, backup: sim.rpc.RRef, ids: np.ndarray) -> sim.Tensor:
    try:
        rows: sim.Tensor = primary.rpc_sync(timeout="50 ms").lookup(ids)
    except (sim.errors.ChannelClosed, sim.errors.Timeout):
        rows = backup.rpc_sync().lookup(ids)
    return rows


@exercise(
    "Fail over to a backup",
    hint="A crash raises errors.ChannelClosed. A frozen rank raises nothing until the timeout runs "
    "out, so give one, as in primary.rpc_sync(timeout=...), and catch errors.Timeout too.",
    solution=read,
)
def fail_over_to_a_backup(attempt: Attempt) -> None:
    ids = _batch(1)

    def program(rank: int) -> Any:
        rpc.init_rpc(f"worker{rank}")
        rows = None
        if rank == 0:
            primary, backup = (rpc.remote(to, TableShard, args=(0, 1)) for to in (1, 2))
            sim.compute(1 - sim.now())
            rows = attempt.answer(primary, backup, ids.copy())
            sim.record(seconds=sim.now() - 1, backup_calls=backup.to_here().calls)
        rpc.shutdown()
        return rows

    for state, happenings, needs_backup in [
        ("is healthy", [], False),
        ("needs 20 ms to answer", [faults.Freeze(1, at="1 s", duration="20 ms")], False),
        ("has crashed", [faults.Crash(1, at="0.5 s")], True),
        ("is frozen", [faults.Freeze(1, at="0.5 s", duration="30 s")], True),
    ]:
        run = attempt.run(program, 3, faults=happenings)
        attempt.expect([TABLE[ids], None, None], name=f"rows, when the primary {state},")
        seconds, backup_calls = (row["value"] for row in run.metrics[-2:])
        attempt.require(
            seconds <= 0.1,
            f"When the primary {state}, the answer comes after {show_seconds(seconds)}, and not "
            "within 100 ms. Give the call a shorter timeout.",
        )
        attempt.require(
            needs_backup or not backup_calls,
            f"The backup is asked although the primary {state}. That doubles the load. Wait at "
            "least 20 ms for the primary first.",
        )
