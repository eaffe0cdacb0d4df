"""Python objects from one rank to another. As in PyTorch, the sizes go first, then the pickles.

Both messages have inner names in place of a tag, so no `recv` of the program's can take them.
"""

import pickle
from typing import Any

import numpy as np

from simulators.arrays import Array
from simulators.calls import PICKLES, SIZES
from simulators.dist.caller import Caller, ProcessGroup
from simulators.dist.messages import describe_message
from simulators.dist.objects import check_length, check_list, pickled, whole


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: ProcessGroup | None = None,
    device: Any = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """Send copies of the objects to rank `dst`, and block until its `recv_object_list` has them.

    They are pickled, as in `broadcast_object_list`. `device` is ignored, and `use_batch` matters
    only to the warnings about NCCL.

    Example:
        >>> def program(rank):
        ...     if rank == 0:
        ...         return dist.send_object_list(["stop", {"step": 7}], dst=1)
        ...     objects = [None, None]
        ...     return dist.recv_object_list(objects), objects
        >>> sim.run(program, 2).results
        [None, (0, ['stop', {'step': 7}])]
    """
    me = Caller("send_object_list", group)
    peer = me.peer("dst", dst, group_dst)
    check_list(me, object_list)
    data = pickled(me, object_list)
    _message(me, "send", np.array([len(object_list), data.size]), peer, SIZES, use_batch)
    _message(me, "send", data, peer, PICKLES, use_batch)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: ProcessGroup | None = None,
    device: Any = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Fill `object_list` with the objects of a `send_object_list`, and return the sender's rank.

    The two lists must be equally long. Without `src`, it takes the earliest send, as `recv` does.
    `send_object_list` has an example.
    """
    me = Caller("recv_object_list", group)
    peer = None if src is None and group_src is None else me.peer("src", src, group_src)
    check_list(me, object_list)
    sizes = np.zeros(2, int)
    sender = int(_message(me, "recv", sizes, peer, SIZES, use_batch))
    data = np.empty(sizes[1], np.uint8)
    _message(me, "recv", data, sender, PICKLES, use_batch)
    # Only now, so that the sender is not left with half of its call.
    check_length(me, object_list, int(sizes[0]), f"rank {sender} sends")
    object_list[:] = pickle.loads(data.data)
    return sender


def _message(
    me: Caller, kind: str, array: Array, peer: int | None, name: str, is_batched: bool
) -> Any:
    data = [whole(array)]
    call = describe_message(me, kind, data[0], peer, tag=0, async_op=False)
    call.name, call.checksummed = name, True
    inputs, outputs = (data, []) if kind == "send" else ([], data)
    return me.issue(call, inputs, outputs, is_batched)
