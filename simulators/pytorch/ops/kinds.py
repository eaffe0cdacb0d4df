"""What there is to know about an op, which is worked out once, and about one call of it."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from simulators.errors import NotSupported
from simulators.pytorch import failures, internals
from simulators.pytorch.cuda import residence
from simulators.pytorch.ops import costs

# These launch no kernel. Nor does a view, which says so itself.
FREE = frozenset(
    """_unsafe_view set_ is_same_size is_set_to _has_same_storage_numel is_non_overlapping_and_dense
    _nested_tensor_size _coalesced_ is_coalesced _nnz sparse_dim dense_dim _fused_sdp_choice
    _new_zeros_with_same_feature_meta unsafe_split unsafe_split_with_sizes""".split()  # noqa: SIM905
)
UNINITIALIZED = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
# These launch none either, but their results may be new to the ledger.
WITH_NEW_STORAGE = frozenset(
    {"resize_", "resize_as_", "_indices", "indices", "crow_indices", "col_indices"}
)


class OpKind(NamedTuple):
    """The facts about one overload of an op, such as `aten.add_.Tensor`."""

    name: str
    is_free: bool
    made_of_ops: Callable[..., Any] | None  # runs it so that its parts are charged
    rule: costs.Rule | None
    only_allocates: bool
    writes: tuple[tuple[int, str], ...]  # the place and the name of each argument that it changes
    is_elementwise: bool
    can_fuse: bool
    is_random: bool
    tells_python: bool  # its result, or that result's shape, depends on the values


class OpCall:
    """One call of an op, with the tensors among its arguments picked out."""

    __slots__ = ("args", "homes", "inputs", "kind", "kwargs", "op", "written")

    def __init__(self, op: Any, kind: OpKind, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.kind, self.args, self.kwargs = op, kind, args, kwargs
        self.inputs = tensors_in([*args, *kwargs.values()] if kwargs else args)
        self.homes = [residence.of(x) for x in self.inputs]
        changed = [args[i] if i < len(args) else kwargs.get(name) for i, name in kind.writes]
        self.written = tensors_in(changed)

    def outputs(self, result: Any) -> list[torch.Tensor]:
        """Return the tensors that it has changed or made."""
        results = tensors_in([result])
        if not self.written:
            return results
        return self.written + [x for x in results if not any(x is each for each in self.written)]


@cache
def kind_of(op: Any) -> OpKind:
    """Return the facts about an op."""
    if not hasattr(op, "overloadpacket"):
        raise NotSupported(f"{op.name()} exists only as a compiled kernel. {failures.NO_KERNELS}")
    name, tags, Tag = op.overloadpacket.__name__, op.tags, torch.Tag
    made_of_ops = internals.own_kernel(op)
    only_allocates = name in UNINITIALIZED or name in WITH_NEW_STORAGE
    is_view = op.is_view or Tag.inplace_view in tags or name in FREE
    is_free = op.namespace in ("profiler", "prim") or (
        op.namespace == "aten" and is_view and not (made_of_ops or only_allocates)
    )
    arguments = enumerate(internals.schema_of(op).arguments)
    rule = None if is_free or only_allocates else costs.rule_for(op)
    return OpKind(
        name,
        is_free,
        None if rule and op.namespace != "aten" else made_of_ops,
        rule,
        only_allocates,
        tuple((i, each.name) for i, each in arguments if each.is_write),
        Tag.pointwise in tags,
        rule is not None and costs.can_fuse(op),
        Tag.nondeterministic_seeded in tags,
        Tag.data_dependent_output in tags or (Tag.dynamic_output_shape in tags and name != "index"),
    )


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Return the tensors among some arguments or results, which may be lists of them."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found
