"""Collectives on Python objects. As in PyTorch, the sizes go first and then the pickles.

These calls always have checksums, since a damaged pickle must not be opened.
"""

import pickle
from typing import Any

import numpy as np

from simulators.arrays import Array
from simulators.buffers import Buffer
from simulators.calls import SIZES
from simulators.collectives.planner import Algorithm
from simulators.dist.caller import Caller, ProcessGroup
from simulators.dist.collective import start
from simulators.errors import InvalidBuffer, SizeMismatch


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: ProcessGroup | None = None,
    device: Any = None,
    group_src: int | None = None,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> None:
    """Fill every member's `object_list` with copies of the objects of rank `src`.

    `src` is 0 by default, and the lists must be equally long. The objects are pickled, so as in
    PyTorch their classes must be defined at the top level of a module or a cell. The trace shows
    two calls: one named "(sizes)", and then the pickles. `device` is ignored. The pickle of a
    tensor on "meta" has no elements, so it costs fewer bytes than one with values.

    Example:
        >>> def program(rank):
        ...     config = [{"lr": 0.1} if rank == 0 else None]
        ...     dist.broadcast_object_list(config, src=0)
        ...     return config[0]
        >>> sim.run(program, 2).results
        [{'lr': 0.1}, {'lr': 0.1}]
    """
    me = Caller("broadcast_object_list", group)
    root = me.peer("src", 0 if src is None and group_src is None else src, group_src)
    check_list(me, object_list)
    is_root = root == me.rank.rank
    data = pickled(me, object_list if is_root else [])
    sizes = np.array([len(object_list), data.size])
    _broadcast(me, sizes, root, algorithm, SIZES)
    check_length(me, object_list, int(sizes[0]), f"rank {root} sends")
    data = data if is_root else np.empty(sizes[1], np.uint8)
    _broadcast(me, data, root, algorithm, name)
    if not is_root:
        object_list[:] = pickle.loads(data.data)


def all_gather_object(
    object_list: list[Any],
    obj: Any,
    group: ProcessGroup | None = None,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> None:
    """Collect a copy of every member's `obj` in `object_list`, on every member.

    The list needs a place for each member. The objects may differ in size. They are pickled, as in
    `broadcast_object_list`.

    Example:
        >>> def program(rank):
        ...     words = [None, None]
        ...     dist.all_gather_object(words, "ab" * (rank + 1))
        ...     return words
        >>> sim.run(program, 2).results
        [['ab', 'abab'], ['ab', 'abab']]
    """
    me = Caller("all_gather_object", group)
    check_list(me, object_list)
    check_length(me, object_list, me.size, "the group has")
    rows = _all_gather(me, _padded_pickle(me, obj, algorithm), algorithm, name)
    object_list[:] = [pickle.loads(row.data) for row in rows]


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    group_dst: int | None = None,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> None:
    """Collect a copy of every member's `obj` in `object_gather_list` on rank `dst`.

    `dst` is 0 by default. Only it passes a list, with a place for each member. The objects are
    pickled, as in `broadcast_object_list`.

    Example:
        >>> def program(rank):
        ...     words = [None, None] if rank == 0 else None
        ...     dist.gather_object("ab" * (rank + 1), words, dst=0)
        ...     return words
        >>> sim.run(program, 2).results
        [['ab', 'abab'], None]
    """
    me = Caller("gather_object", group)
    root = me.peer("dst", 0 if dst is None and group_dst is None else dst, group_dst)
    if is_root := root == me.rank.rank:
        check_list(me, object_gather_list, "object_gather_list")
        check_length(me, object_gather_list, me.size, "the group has", "object_gather_list")
    elif object_gather_list:
        raise InvalidBuffer(
            f"{me}: only the root, rank {root}, passes object_gather_list. Pass None here."
        )
    own = whole(_padded_pickle(me, obj, "auto"))
    rows = np.empty((me.size * is_root, own.size), np.uint8)
    outputs = [whole(rows)] if is_root else []
    start(me, "gather", [own], outputs, False, algorithm, name, own, root=root, checksummed=True)
    if object_gather_list:
        object_gather_list[:] = [pickle.loads(row.data) for row in rows]


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    group_src: int | None = None,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> None:
    """Give member i a copy of object i of rank `src`, in the first place of its output list.

    `src` is 0 by default. The other members' input lists are ignored. The objects are pickled, as
    in `broadcast_object_list`.

    Example:
        >>> def program(rank):
        ...     own = [None]
        ...     dist.scatter_object_list(own, ["train", "test"] if rank == 0 else None, src=0)
        ...     return own[0]
        >>> sim.run(program, 2).results
        ['train', 'test']
    """
    me = Caller("scatter_object_list", group)
    root = me.peer("src", 0 if src is None and group_src is None else src, group_src)
    check_list(me, scatter_object_output_list, "scatter_object_output_list")
    if not scatter_object_output_list:
        check_length(me, [], 1, "it receives", "scatter_object_output_list")
    pickles = []
    if root == me.rank.rank:
        objects: Any = scatter_object_input_list
        objects = list(objects) if isinstance(objects, tuple) else objects
        check_list(me, objects, "scatter_object_input_list")
        check_length(me, objects, me.size, "the group has", "scatter_object_input_list")
        pickles = [pickled(me, each) for each in objects]
    longest = np.array([max((each.size for each in pickles), default=0)])
    _broadcast(me, longest, root, "auto", SIZES)
    inputs = [whole(_padded(each, longest[0])) for each in pickles]
    own = whole(np.empty(longest[0], np.uint8))
    start(me, "scatter", inputs, [own], False, algorithm, name, own, root=root, checksummed=True)
    scatter_object_output_list[0] = pickle.loads(own.value.data)


def _broadcast(me: Caller, array: Array, root: int, algorithm: Algorithm, name: str | None) -> None:
    own = whole(array)
    inputs, outputs = ([own], []) if root == me.rank.rank else ([], [own])
    start(
        me, "broadcast", inputs, outputs, False, algorithm, name, own, root=root, checksummed=True
    )


def _all_gather(me: Caller, array: Array, algorithm: Algorithm, name: str | None) -> Array:
    own, rows = whole(array), np.empty((me.size, array.size), array.dtype)
    start(me, "all_gather", [own], [whole(rows)], False, algorithm, name, own, checksummed=True)
    return rows


def _padded_pickle(me: Caller, thing: Any, algorithm: Algorithm) -> Array:
    """Pickle an object, and make it as long as the longest in the group."""
    data = pickled(me, thing)
    return _padded(data, _all_gather(me, np.array([data.size]), algorithm, SIZES).max())


def _padded(data: Array, length: int) -> Array:
    return np.pad(data, (0, length - data.size))  # pickle knows where it ends


def whole(array: Array) -> Buffer:
    """Return all of an array as a buffer."""
    return Buffer(array, array.size)


def pickled(me: Caller, thing: Any) -> Array:
    """Return the bytes of an object."""
    try:
        return np.frombuffer(pickle.dumps(thing, protocol=4), np.uint8)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidBuffer(
            f"{me} cannot pickle its object: {error}. Send plain data, or objects of classes that "
            "are defined at the top level of a module or a cell."
        ) from error


def check_list(me: Caller, objects: Any, name: str = "object_list") -> None:
    """Refuse an argument that is no list."""
    if not isinstance(objects, list):
        raise InvalidBuffer(f"{me}: {name} must be a list, not {type(objects).__name__}.")


def check_length(
    me: Caller, objects: Any, expected: int, because: str, name: str = "object_list"
) -> None:
    """Refuse a list that has too many or too few places."""
    if len(objects) != expected:
        raise SizeMismatch(
            expected,
            len(objects),
            message=f"{me}: {name} has {len(objects)} places, but {because} {expected}. "
            f"Pass [None] * {expected}.",
        )
