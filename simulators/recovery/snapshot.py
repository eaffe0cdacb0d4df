"""One rank's part of a checkpoint: a copy of its state that is on no GPU and in no process."""

from typing import Any

import numpy as np

from simulators.errors import NotSupported
from simulators.tensors.encoding import Arrays, Place, Unkeepable, decode, encode
from simulators.tensors.generator_states import capture_generators, restore_generators
from simulators.tensors.ops import creation
from simulators.tensors.tensor import Tensor


class SavedState:
    """A deep copy of one rank's state, and of the positions of its global random generators.

    `nbytes` is the size of its tensors and arrays, which decides how long a write or a read takes.
    """

    def __init__(self, state: Any) -> None:
        self._arrays = _SavedArrays()
        try:
            self._structure = encode(state, self._arrays)
        except Unkeepable as error:
            where = "state" + "".join(f"[{key!r}]" for key in error.place)
            advice = error.advice or (
                "For a model, optimizer or scheduler, save its state_dict(), and for a generator "
                "its state."
            )
            raise NotSupported(
                f"A checkpoint cannot keep {where}, of type {error}. It holds tensors, NumPy "
                f"arrays, numbers, text, and dicts and lists of them. {advice}"
            ) from None
        except RecursionError:
            raise NotSupported("A checkpoint cannot keep a value that contains itself.") from None
        self.nbytes = len(self._arrays) + self._arrays.without_values
        self._generators = capture_generators()

    def restore(self) -> Any:
        """Put this rank's generators back as they were, and return a new copy of the state."""
        restore_generators(self._generators)
        return decode(self._structure, self._arrays)


class _SavedArrays(Arrays):
    """Holds the values of the state's tensors, and remembers each one's device."""

    without_values = 0  # the bytes that tensors on "meta" stand for

    def put_tensor(self, tensor: Tensor, place: Place) -> dict[str, Any]:
        """Keep a tensor's values, and return what `take_tensor` needs to make it again."""
        self.without_values += tensor.nbytes if tensor.is_meta else 0
        kept = None if tensor.is_meta else self.put(tensor.numpy())
        details = [tensor.shape, tensor.dtype, tensor.device.kind, tensor.requires_grad]
        return {"tensor": [kept, *details]}

    def take_tensor(self, content: list[Any]) -> Tensor:
        """Make a tensor again, on the kind of device that it was on."""
        kept, shape, dtype, device, requires_grad = content
        # A tensor on "meta" is copied too, from nothing, so that it takes the same time.
        values = self.take(*kept) if kept else np.broadcast_to(np.zeros((), dtype), shape)
        return creation.tensor(values, dtype, device, requires_grad)
