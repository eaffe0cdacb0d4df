"""The `DTensor` class, and the ways into and out of it."""

from collections.abc import Sequence
from typing import Any

from simulators import dist, units
from simulators.errors import (
    InvalidOperation,
    InvalidRank,
    ShapeMismatch,
    UnsupportedDType,
)
from simulators.nn.parameter import Parameter
from simulators.parallel.dtensor import agreement, moves
from simulators.parallel.dtensor.placements import (
    LINEAR,
    REPLICATE,
    Placement,
    Placements,
    Shard,
    ShardingSpec,
    checked,
    sharding,
    without_partial,
)
from simulators.parallel.dtensor.plans import check_reachable
from simulators.parallel.mesh import DeviceMesh
from simulators.tensors import shapes
from simulators.tensors.graph import mark_as_view, track
from simulators.tensors.special import SpecialTensor
from simulators.tensors.tensor import Tensor, check_tensor

Given = Sequence[Placement] | None


class DTensor(SpecialTensor):
    """A tensor that is spread over a mesh of ranks, each of which holds one block of it.

    Make one with `distribute_tensor` or `DTensor.from_local`, and compute with it as with the whole
    tensor, whose `shape` it has. Each op works out its result's placements, and first makes any
    collective that it needs. So every rank of the mesh must run the same ops in the same order.

    Matrix products, elementwise ops, sums, norms, softmax, transposes and reshapes have rules, and
    gradients flow through them. Any other op raises `NotSupported`.

    Unlike in PyTorch, `item()` takes a pending sum first, so call it on every rank.

    Example:
        >>> def program(rank):
        ...     mesh = parallel.init_device_mesh("cpu", (2,))
        ...     a = parallel.distribute_tensor(sim.ones(1, 6), mesh, [parallel.Shard(1)])
        ...     y = a @ a.T
        ...     return y.placements, y.to_local().item(), y.full_tensor().item()
        >>> sim.run(program, 2).results[0]
        ((Partial(sum),), 3.0, 6.0)
    """

    _noun = "DTensor"
    _advice = (
        "Use full_tensor() for the whole tensor, or to_local() for this rank's block, which "
        "DTensor.from_local() wraps again."
    )

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("To make a DTensor, call distribute_tensor or DTensor.from_local.")

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh of ranks that hold it."""
        mesh: DeviceMesh = self._storage.form[0]
        return mesh

    @property
    def placements(self) -> Placements:
        """A `Replicate`, `Shard` or `Partial` for each axis of the mesh."""
        return self._sharding.placements

    @property
    def _sharding(self) -> ShardingSpec:
        how: ShardingSpec = self._storage.form[1]
        return how

    @property
    def _local(self) -> Tensor:
        """This rank's block, outside the autograd graph."""
        local: Tensor = self._storage.parts[0]
        return local

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh,
        placements: Given = None,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        grad_placements: Given = None,
    ) -> "DTensor":
        """Declare that the ranks' tensors are the blocks of one. It sends and copies nothing.

        Args:
            placements: How the blocks make up the whole. The default is replicated.
            run_check: Whether to check that the ranks agree on the shape and the dtype, and to
                broadcast the first rank's values where they are replicated.
            shape: The whole shape. It is needed if the blocks differ in size, and without it the
                run warns with `UnequalBlocks`.
            stride: Accepted as in PyTorch, and ignored.
            grad_placements: The placements in which `local_tensor` gets its gradient. The default
                is `placements`, with `Replicate` for `Partial`.

        Raises:
            ShapeMismatch: If `local_tensor` is not this rank's block of `shape`.
        """
        _check_plain(local_tensor, device_mesh, "from_local")
        mesh, ndim = device_mesh, local_tensor.ndim
        how = sharding(local_tensor.shape, mesh.shape, checked(placements, mesh.ndim, ndim))
        evenly = [size * how.pieces(dim) for dim, size in enumerate(local_tensor.shape)]
        whole = shapes.sizes(evenly if shape is None else [shape])
        how = sharding(whole, mesh.shape, how.placements)
        of_gradient = _gradient_sharding(how, grad_placements).placements
        _check_block(local_tensor, mesh, how)
        local = local_tensor.detach()
        if local.dtype == bool and any(placement in LINEAR for placement in how.placements):
            message = "Bools cannot be the terms of a sum. Convert them, or use Partial('max')."
            raise UnsupportedDType("bool", message=message)
        if run_check:
            local = agreement.agreed(local, mesh, how)
        else:
            agreement.compare_later(local, mesh, how)
        result = wrapped(local, mesh, how)
        track("fromLocal", result, (local_tensor, lambda g: block_as(g, of_gradient)))
        return result

    def to_local(self, *, grad_placements: Given = None) -> Tensor:
        """Return this rank's block as a plain tensor, which shares its memory.

        Args:
            grad_placements: What the ranks' gradients of their blocks mean. The default is this
                tensor's placements, with `Replicate` for `Partial`. Give `Partial()` for an axis
                along which the ranks go on to do different work with the same values.
        """
        mesh, how = self.device_mesh, _gradient_sharding(self._sharding, grad_placements)

        def rule(g: Tensor) -> Tensor:
            _check_block(g, mesh, how)
            return wrapped(g, mesh, how)

        return mark_as_view(track("toLocal", self._local.detach(), (self, rule)), self)

    def full_tensor(self, *, grad_placements: Given = None) -> Tensor:
        """Return the whole tensor on every rank, as a plain one. Every rank must call it.

        `grad_placements` is as in `to_local`.
        """
        whole = self.redistribute()
        local = whole.to_local(grad_placements=grad_placements)
        if whole._base is None:
            local._base = None  # its memory is new, so a write to it changes no DTensor in use
        return local

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Given = None,
        *,
        async_op: bool = False,
    ) -> "DTensor":
        """Return the same tensor with other placements, by the cheapest collectives.

        `Shard` to `Replicate` is an all-gather, and to another `Shard` an all-to-all. `Partial` to
        `Replicate` is an all-reduce, and to `Shard` a reduce-scatter. `Replicate` to `Shard` sends
        nothing. Backward brings the gradient to the old placements.

        Args:
            device_mesh: None, or the tensor's own mesh.
            placements: The default is replicated.
            async_op: Accepted as in PyTorch. The collectives always finish before it returns.

        Raises:
            InvalidOperation: If it is asked for another mesh, or for a new `Partial`.
        """
        mesh, old = self._storage.form
        if device_mesh is not None:
            _check_mesh(device_mesh, "redistribute")
            check_same_mesh(mesh, device_mesh, "redistribute")
        new = checked(placements, mesh.ndim, self.ndim)
        check_reachable(old.placements, new)

        def rule(g: DTensor) -> Tensor:
            # A gradient is never made partial, which would only call for one more reduction.
            pairs = zip(old.placements, as_gradient(g).placements, strict=True)
            back = tuple(REPLICATE if p.is_partial() and p != now else p for p, now in pairs)
            return wrapped(block_as(g, back), mesh, old.placed(back))

        result = wrapped(block_as(self, new), mesh, old.placed(new))
        track("redistribute", result, (self, rule))
        if result._local is self._local:
            mark_as_view(result, self)
        return result

    def is_contiguous(self) -> bool:
        """Return whether this rank's block is contiguous."""
        return self._local.is_contiguous()

    def _parameter_class(self) -> Any:
        return DTensorParameter

    def __repr__(self) -> str:
        tracking = ", requires_grad=True" if self.requires_grad else ""
        return (
            f"DTensor(local_tensor={self._local!r}, shape={self.shape}, "
            f"device_mesh={self.device_mesh!r}, placements={self.placements}{tracking})"
        )

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if spec else repr(self)  # printing must not communicate


class DTensorParameter(Parameter, DTensor):
    """What `nn.Parameter` makes of a `DTensor`."""


def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh,
    placements: Given = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """Spread a whole tensor over a mesh, and return it as a `DTensor`.

    Every rank passes a tensor of the same shape. The result is a new leaf with memory of its own,
    and requires a gradient if `tensor` does.

    Args:
        placements: A `Replicate`, `Shard` or `Partial` for each axis of the mesh. The default is
            replicated.
        src_data_rank: The position, along each axis of the mesh, of the rank whose values are
            scattered or broadcast. With None, each rank cuts its own tensor, and nothing is sent.

    Example:
        >>> def program(rank):
        ...     mesh = parallel.init_device_mesh("cpu", (4,))
        ...     x = parallel.distribute_tensor(sim.arange(5), mesh, [parallel.Shard(0)])
        ...     return x.to_local().tolist()
        >>> sim.run(program, 4).results
        [[0, 1], [2, 3], [4], []]
    """
    _check_plain(tensor, device_mesh, "distribute_tensor")
    mesh, source = device_mesh, src_data_rank
    if not tensor.is_leaf:
        raise InvalidOperation(
            "distribute_tensor makes a new leaf, so no gradient would reach what this tensor was "
            "computed from. detach() it, or use DTensor.from_local and then redistribute."
        )
    if source is not None and not 0 <= units.whole(source, "src_data_rank") < min(mesh.shape):
        message = f"src_data_rank is a position along each axis of {mesh!r}, and {source} is not."
        raise InvalidRank(source, min(mesh.shape), message=message)
    how = sharding(tensor.shape, mesh.shape, checked(placements, mesh.ndim, tensor.ndim))
    local = tensor.detach()
    agreement.compare_later(local, mesh, how)
    for axis, (placement, ranks) in enumerate(zip(how.placements, mesh.shape, strict=True)):
        if placement.is_partial("product"):
            raise InvalidOperation("A tensor has no unique factors. Use DTensor.from_local.")
        if source is not None and isinstance(placement, Shard):
            local = moves.scattered(local, placement.dim, mesh, axis, source)
            continue
        if source is not None:
            local = moves.broadcast(local, mesh, axis, source, "distribute_tensor")
        local = moves.own_part(local, placement, ranks, mesh.get_local_rank(axis))
    local = local.clone() if local._storage is tensor._storage else local.contiguous()
    return wrapped(local, mesh, how).requires_grad_(tensor.requires_grad)


def wrapped(local: Tensor, mesh: DeviceMesh, how: ShardingSpec) -> DTensor:
    """Make a DTensor of a block that tracks no gradient, with no checks."""
    return DTensor._of(how.shape, (local,), (mesh, how))


def block_as(x: Tensor, placements: Placements) -> Tensor:
    """Return this rank's block of `x` under these placements, outside the autograd graph."""
    storage = as_gradient(x)._storage
    mesh, how = storage.form
    return moves.moved(storage.parts[0], mesh, how, placements)


def as_gradient(g: Tensor) -> DTensor:
    if not isinstance(g, DTensor):
        raise InvalidOperation(
            "The gradient of a DTensor must be a DTensor too. Make it with distribute_tensor or "
            "sim.ones_like, or start backward() from a sum."
        )
    return g


def check_same_mesh(one: DeviceMesh, other: DeviceMesh, op: str) -> None:
    if one != other:
        raise InvalidOperation(
            f"{op} works within one mesh, and has both {one!r} and {other!r}. To change meshes, "
            "take full_tensor() and distribute that."
        )
    if one._rank != other._rank:
        raise InvalidOperation(
            f"{op} has the blocks of both rank {one._rank} and rank {other._rank}. A DTensor in a "
            "message is only its sender's block. Send to_local() or full_tensor() instead."
        )


def _gradient_sharding(how: ShardingSpec, given: Given) -> ShardingSpec:
    if given is None:
        return how.placed(without_partial(how.placements))
    return how.placed(checked(given, len(how.mesh_shape), len(how.shape)))


def _check_mesh(mesh: object, op: str) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"{op} takes a DeviceMesh and then the placements, and {mesh!r:.80} is no mesh. "
            "parallel.init_device_mesh makes one."
        )


def _check_plain(tensor: Tensor, mesh: object, op: str) -> None:
    check_tensor(tensor, op)
    _check_mesh(mesh, op)
    if isinstance(tensor, SpecialTensor):
        advice = "Call its redistribute()." if isinstance(tensor, DTensor) else tensor._advice
        raise InvalidOperation(f"{op} takes a plain tensor, not a {tensor._noun}. {advice}")


def _check_block(local: Tensor, mesh: DeviceMesh, how: ShardingSpec) -> None:
    fits = local.ndim == len(how.shape)
    block = how.local_shape(mesh.get_coordinate()) if fits else how.shape
    if local.shape != block:
        raise ShapeMismatch(
            block,
            local.shape,
            message=f"Under {list(how.placements)}, rank {dist.get_rank()} holds a block of shape "
            f"{block} of the whole {how.shape}, and not {local.shape}. Shard cuts as chunk() does.",
        )
