"""One layer's weights, gradients and optimizer state on one rank, under each stage of ZeRO."""

from typing import Any

from simulators import dist, nn
from simulators.tensors.dtypes import DType, float16, float32
from simulators.tensors.memory import Role, allocating
from simulators.tensors.ops.creation import empty
from simulators.tensors.tensor import Tensor


class Weights:
    """A flat buffer of weights, and the data-parallel calls that it needs.

    Each stage of ZeRO keeps one thing fewer whole between its uses. For each weight:

    - 12 bytes of master copy and Adam's state are whole in stage 0.
    - 4 bytes of gradient, or 2 in float16, are whole up to stage 1.
    - 2 bytes in half precision are whole up to stage 2.

    Attributes:
        master: What the optimizer updates: this rank's share, in float32.
        reduced: The same share of the gradients, once they are averaged.
    """

    def __init__(self, count: int, group: dist.ProcessGroup, stage: int, dtype: DType) -> None:
        self._group, self._dtype = group, dtype
        self._stage = stage = stage if group.size() > 1 else 0
        self._sums = float16 if dtype == float16 else float32  # bfloat16 is too coarse to add up in
        shards = group.size() if stage else 1
        share = -(-count // shards)
        self._size = share * shards
        self.master = nn.Parameter(empty(share))
        self._whole: Tensor | None = None
        self._gradients: Tensor | None = None
        self._gathering: dist.Work | None = None
        self._reducing: dist.Work | None = None
        self._is_current = False
        if stage < 2:
            self.reduced = self.gradients()[:share]
        else:
            self.reduced = _allocate(Role.GRADIENTS, share, self._sums)
        self.master.grad = self.reduced.float()

    def prefetch(self) -> None:
        """Start to bring the whole weights up to date, after a step or after `release`."""
        if self._is_current:
            return
        with allocating(Role.PARAMETERS):
            self._whole = own = self.master.detach().to(self._dtype)
        self._is_current = True
        if self._stage:
            self._whole = _allocate(Role.PARAMETERS, self._size, self._dtype)
            self._gathering = dist.all_gather_into_tensor(
                self._whole, own, self._group, async_op=True, name="weights"
            )

    def gather(self) -> None:
        """Wait until the whole weights are there."""
        self.prefetch()
        if self._gathering:
            self._gathering.wait()
            self._gathering = None

    def release(self) -> None:
        """In stage 3, free the whole weights after a pass."""
        if self._stage == 3:
            self._whole, self._is_current = None, False

    def gradients(self) -> Tensor:
        """Return the whole gradients, to which a backward pass adds."""
        if self._gradients is None:
            self._gradients = _allocate(Role.GRADIENTS, self._size, self._sums)
        return self._gradients

    def reduce(self) -> None:
        """Start averaging the gradients."""
        options: dict[str, Any] = {"group": self._group, "async_op": True, "name": "gradients"}
        if self._stage:
            self._reducing = dist.reduce_scatter_tensor(self.reduced, self.gradients(), **options)
        elif self._group.size() > 1:
            self._reducing = dist.all_reduce(self.gradients(), **options)

    def finish_reducing(self) -> None:
        """Wait for that, and from stage 2 on free the whole gradients."""
        if self._reducing:
            self._reducing.wait()
            self._reducing = None
            if self._stage >= 2:
                self._gradients = None


def lasting_bytes(stage: int, replicas: int, dtype: DType, keeps_gradients: bool) -> float:
    """Return the bytes for each weight that a rank holds all through a step."""
    half, gradient = (0 if dtype == float32 else 2), (2 if dtype == float16 else 4)
    state = (12 + 4 * (dtype == float16)) / (replicas if stage else 1)
    gradients = gradient * ((stage < 2 or keeps_gradients) + (stage >= 2) / replicas)
    return state + gradients + (stage < 3) * (dtype.itemsize if stage else half)


def _allocate(role: Role, size: int, dtype: DType) -> Tensor:
    with allocating(role):
        return empty(size, dtype=dtype)
