"""Answers to lesson 21, on an embedding table that is served by RPC."""

import numpy as np

import simulators as sim
from answers import right, wrong
from lab.exercises.embeddings import (
    WIDTH,
    fail_over_to_a_backup,
    fetch_each_row_once,
    send_the_gradients_back,
)
from simulators import errors, rpc


def shares(shards, ids):
    return [(shard, ids % len(shards) == index) for index, shard in enumerate(shards)]


def fetch(shards, ids):
    rows = sim.empty(len(ids), WIDTH)
    calls = [(own, shard.rpc_async().lookup(ids[own])) for shard, own in shares(shards, ids)]
    for own, future in calls:
        rows[own] = future.wait()
    return rows


@right(fetch_each_row_once)
def fills_by_masks(shards, ids):
    distinct, places = np.unique(ids, return_inverse=True)
    return fetch(shards, distinct)[places]


def rows_of(shard, ids):
    return dict(zip(ids, shard.local_value().lookup(ids), strict=True))


@right(fetch_each_row_once)
def keeps_a_dictionary(shards, ids):
    wanted = [sorted({int(i) for i in ids[own]}) for _, own in shares(shards, ids)]
    pairs = zip(shards, wanted, strict=True)
    futures = [rpc.rpc_async(s.owner(), rows_of, args=(s, own)) for s, own in pairs if own]
    found = {i: row for future in futures for i, row in future.wait().items()}
    return sim.stack([found[i] for i in ids])


@wrong(fetch_each_row_once, "only once")
def fetches_the_repeats(shards, ids):
    return fetch(shards, ids)


@wrong(fetch_each_row_once, "wait only then")
def asks_in_turn(shards, ids):
    distinct, places = np.unique(ids, return_inverse=True)
    rows = sim.empty(len(distinct), WIDTH)
    for shard, own in shares(shards, distinct):
        rows[own] = shard.rpc_async().lookup(distinct[own]).wait()
    return rows[places]


@wrong(fetch_each_row_once, "order of their shards")
def joins_the_replies(shards, ids):
    return sim.cat([shard.rpc_sync().lookup(ids[own]) for shard, own in shares(shards, ids)])


@wrong(fetch_each_row_once, "one for each id")
def forgets_to_repeat(shards, ids):
    return fetch(shards, np.unique(ids))


@wrong(fetch_each_row_once, "which is on shard")
def asks_the_first_shard(shards, ids):
    return shards[0].rpc_sync().lookup(ids)


def send(shards, ids, gradients):
    return [s.rpc_async().update(ids[own], gradients[own]) for s, own in shares(shards, ids)]


@right(send_the_gradients_back)
def coalesces_a_sparse_tensor(shards, ids, gradients):
    sparse = sim.sparse_coo_tensor(ids[None], gradients, (ids.max() + 1, WIDTH)).coalesce()
    sim.futures.wait_all(send(shards, sparse.indices()[0].numpy(), sparse.values()))


def summed(ids, gradients):
    distinct = np.unique(ids)
    return distinct, sim.tensor(distinct[:, None] == ids).float() @ gradients


@right(send_the_gradients_back)
def sums_by_a_product(shards, ids, gradients):
    for future in send(shards, *summed(ids, gradients)):
        future.wait()


@wrong(send_the_gradients_back, "only once")
def sends_the_repeats(shards, ids, gradients):
    sim.futures.wait_all(send(shards, ids, gradients))


@wrong(send_the_gradients_back, "Wait for the futures")
def does_not_wait(shards, ids, gradients):
    send(shards, *summed(ids, gradients))


@wrong(send_the_gradients_back, "only its last gradient")
def adds_through_an_index(shards, ids, gradients):
    distinct, places = np.unique(ids, return_inverse=True)
    sums = sim.zeros(len(distinct), WIDTH)
    sums[places] += gradients
    sim.futures.wait_all(send(shards, distinct, sums))


@wrong(send_the_gradients_back, "only its first gradient")
def drops_the_repeats(shards, ids, gradients):
    distinct, first = np.unique(ids, return_index=True)
    sim.futures.wait_all(send(shards, distinct, gradients[first]))


def trying(caught, timeout):
    def read(primary, backup, ids):
        try:
            return primary.rpc_sync(timeout).lookup(ids)
        except caught:
            return backup.rpc_sync().lookup(ids)

    return read


right(fail_over_to_a_backup)(trying(errors.DistributedError, 0.03))
wrong(fail_over_to_a_backup, "shorter timeout")(trying(errors.DistributedError, -1))
wrong(fail_over_to_a_backup, "at least 20 ms")(trying(errors.DistributedError, "1 ms"))
wrong(fail_over_to_a_backup, "ChannelClosed")(trying(TimeoutError, 0.05))
wrong(fail_over_to_a_backup, "Timeout")(trying(errors.ChannelClosed, 0.05))


@right(fail_over_to_a_backup)
def polls_the_primary(primary, backup, ids):
    future, deadline = primary.rpc_async().lookup(ids), sim.now() + 0.06
    while not future.done() and sim.now() < deadline:
        sim.compute("1 ms")
    try:
        return future.value()
    except errors.SimulatorError:
        return backup.rpc_sync().lookup(ids)


@wrong(fail_over_to_a_backup, "doubles the load")
def always_asks_the_backup(primary, backup, ids):
    return backup.rpc_sync().lookup(ids)
