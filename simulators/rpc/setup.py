"""Starting RPC on all ranks, and ending it when none of them needs another any more."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from simulators import context, dist, phrases, units
from simulators.buffers import Buffer
from simulators.dist import collective, groups
from simulators.dist.caller import Caller, ProcessGroup
from simulators.errors import (
    ChannelClosed,
    ChecksumMismatch,
    ExecutionError,
    InvalidOperation,
    InvalidRank,
    InvalidWorldSize,
    NotSupported,
    SizeMismatch,
    TransportError,
)
from simulators.rpc.agent import Agent, limit_of
from simulators.rpc.workers import WorkerDirectory, WorkerInfo
from simulators.warnings import RefusedByPyTorch

MOST_THREADS = 1024
MOST_REPEATS = 10  # of a round of `shutdown` whose messages were damaged


@dataclass(kw_only=True)
class TensorPipeRpcBackendOptions:
    """The options of `init_rpc`, under the name that they have in PyTorch.

    Attributes:
        num_worker_threads: How many handlers may be under way on this rank at once. Only one of
            them computes at any moment, so more than one helps only those that wait.
        rpc_timeout: The timeout of a call that gives none, in simulated time. 0 is no limit.
        init_method: It is ignored, since simulated ranks start connected.
    """

    num_worker_threads: int = 16
    rpc_timeout: units.Duration = 60
    init_method: str | None = None


def init_rpc(
    name: str,
    backend: Any = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: TensorPipeRpcBackendOptions | None = None,
) -> None:
    """Join RPC as the worker `name`, and block until every rank of the run has joined.

    `rank` and `world_size` are optional, and only checked. `backend` is ignored.

    Raises:
        RankError: If two ranks give the same name, or some do not make the call.
    """
    me, options = Caller("rpc.init_rpc", None), rpc_backend_options or TensorPipeRpcBackendOptions()
    _check_arguments(me, name, rank, world_size)
    threads = units.whole(options.num_worker_threads, "num_worker_threads")
    if not 1 <= threads <= MOST_THREADS:
        raise ValueError(f"num_worker_threads must be from 1 to {MOST_THREADS:,}, not {threads}.")
    timeout = limit_of(options.rpc_timeout)
    group = _new_group(me)
    names = [name] * me.size
    dist.all_gather_object(names, name, group, name=me.op)
    agent = me.rank.dist.rpc_agent = Agent(me, group, WorkerDirectory(me, names), timeout)
    me.rank.dist.has_joined_rpc = True
    for _ in range(threads):
        agent.add_thread()


def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    """Return the name and the rank of a worker, which by default is this one."""
    agent = Agent.of(me := Caller("rpc.get_worker_info", None))
    return agent.info if worker_name is None else agent.workers.find(me, worker_name)


def shutdown(graceful: bool = True, timeout: units.Duration = 0) -> None:
    """Serve until every rank has made this call and all RPCs have ended, and then stop.

    A rank that only serves therefore needs nothing but `init_rpc` and this. If some ranks have
    crashed, the others end among themselves, with a warning.

    Args:
        graceful: With False, stop at once. Calls to this rank then time out.
        timeout: How long to wait for the other ranks, or 0 for no limit.
    """
    agent = Agent.of(me := Caller("rpc.shutdown", None))
    if graceful:
        _serve_until_all_are_idle(agent, limit_of(timeout))
    agent.close()
    me.rank.dist.rpc_agent = None


def _serve_until_all_are_idle(agent: Agent, limit: float) -> None:
    """One barrier would not do, since a handler may start calls after its rank has come to it.

    So the ranks go through rounds. In each, a rank waits for its replies, and says how many
    requests it has sent since the last round. A round in which nobody has sent any is the last.
    """
    group, counted, repeats = agent.group, 0, 0
    while True:
        agent.wait_for_all_replies()
        me, started = Caller("rpc.shutdown", group), agent.started
        me.timeout, news = limit, np.array([started - counted])
        own = [Buffer(news, 1)]
        try:
            # A damaged count would let one rank leave while another goes on to the next round.
            collective.start(
                me, "all_reduce", own, own, False, "auto", None, own[0], checksummed=True
            )
        except ChannelClosed as error:
            group = _without_the_dead(group, error)
            continue
        except (ChecksumMismatch, SizeMismatch, TransportError):
            if (repeats := repeats + 1) > MOST_REPEATS:
                raise
            group = _renewed(group)  # a collective that fails leaves its group unusable
            continue
        except ExecutionError:  # the call was not made, and the others still wait for it
            continue
        if not news[0]:
            return
        counted = started


def _new_group(me: Caller) -> ProcessGroup:
    number = groups.create(me, members := tuple(me.members), members_only=True)
    return ProcessGroup(number, members, me.position, math.inf, me.rank.dist.run)


def _renewed(group: ProcessGroup) -> ProcessGroup:
    try:
        return _new_group(Caller("rpc.shutdown", group))
    except ChannelClosed as error:
        return _without_the_dead(group, error)


def _without_the_dead(group: ProcessGroup, error: ChannelClosed) -> ProcessGroup:
    while True:
        try:
            survivors = dist.shrink_group(error.ranks, group)
            break
        except ChannelClosed as later:  # another has crashed in the meantime
            error = later
    context.warn(
        RefusedByPyTorch,
        f"PyTorch's rpc.shutdown() would fail or wait for ever, as {phrases.ranks(error.ranks)} "
        "crashed. There, the survivors must agree when to stop, and pass graceful=False.",
    )
    return survivors


def _check_arguments(me: Caller, name: object, rank: int, world_size: int | None) -> None:
    if me.rank.dist.rpc_agent:
        raise InvalidOperation(f"{me} comes a second time. Call rpc.shutdown() first.")
    if me.rank.dist.run.is_folded:
        raise NotSupported(f"{me}: ranks that serve each other do not do equal work. Drop fold=.")
    if not isinstance(name, str) or not name:
        raise TypeError(f'{me} needs a name such as f"worker{{rank}}" first, not {name!r}.')
    if world_size not in (None, -1, me.size):
        message = f"{me} has world_size={world_size}, but all {me.size} ranks of the run take part."
        raise InvalidWorldSize(world_size, message=message)
    if rank not in (-1, me.rank.rank):
        message = f"{me} has rank={rank}. Pass the rank's own number."
        raise InvalidRank(rank, me.size, message=message)
