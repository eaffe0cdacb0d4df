"""Every method that the ops attach to `Tensor`, for editors and type checkers.

Python never runs this file, and `tools/write_tensor_stub.py` writes it. The code and the whole
docstring of a method are in the file that the comment above its group names.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, Unpack

import numpy as np

from simulators.autograd.engine import Tensors
from simulators.autograd.hooks import Handle
from simulators.tensors.ops.creation import TensorOptions
from simulators.tensors.ops.random import Generator
from simulators.tensors.ops.selection import Picked
from simulators.tensors.shapes import Dims
from simulators.tensors.sparse.tensor import MemoryLayout
from simulators.tensors.tensor import Tensor

class _NamedLikeTypes:
    """These stand apart, since beside them an annotation `int` would mean the method."""

    # tensors/ops/copying.py
    def type(self, dtype: Any) -> Tensor:
        """Return the tensor in another dtype, as `x.to(dtype)` does."""
    def float(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor as float32, as `x.to('float32')` does."""
    def int(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor as int32, as `x.to('int32')` does."""
    def bool(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor as bool, as `x.to('bool')` does."""

class TensorMethods(_NamedLikeTypes):
    # autograd/engine.py
    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensors | None = None,
    ) -> None:
        """Compute this tensor's gradient for each leaf, and add it to that leaf's `.grad`."""

    # autograd/hooks.py
    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Handle:
        """Call `hook(gradient)` when backward has computed this tensor's whole gradient."""
    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> Handle:
        """Call `hook(x)` as soon as this leaf's `.grad` is ready, while backward goes on."""
    def retain_grad(self) -> None:
        """Make backward fill in this tensor's `.grad`, although it is not a leaf."""

    # tensors/ops/arithmetic.py
    def add(self, other: Any, *, alpha: float = 1) -> Tensor:
        """Return `input + alpha * other`, element by element."""
    def add_(self, other: Any, *, alpha: float = 1) -> Self:
        """Do `add` in place, and return this tensor."""
    def sub(self, other: Any, *, alpha: float = 1) -> Tensor:
        """Return `input - alpha * other`, element by element."""
    def sub_(self, other: Any, *, alpha: float = 1) -> Self:
        """Do `sub` in place, and return this tensor."""
    def mul(self, other: Any) -> Tensor:
        """Return `input * other`, element by element."""
    def mul_(self, other: Any) -> Self:
        """Do `mul` in place, and return this tensor."""
    def div(self, other: Any, *, rounding_mode: str | None = None) -> Tensor:
        """Return `input / other`, element by element."""
    def div_(self, other: Any, *, rounding_mode: str | None = None) -> Self:
        """Do `div` in place, and return this tensor."""
    def floor_divide(self, other: Any) -> Tensor:
        """Return `input // other`: each quotient, rounded down."""
    def floor_divide_(self, other: Any) -> Self:
        """Do `floor_divide` in place, and return this tensor."""
    def remainder(self, other: Any) -> Tensor:
        """Return `input % other`, which has the sign of `other`."""
    def remainder_(self, other: Any) -> Self:
        """Do `remainder` in place, and return this tensor."""
    def pow(self, exponent: Any) -> Tensor:
        """Return `input ** exponent`, element by element."""
    def pow_(self, exponent: Any) -> Self:
        """Do `pow` in place, and return this tensor."""
    def addcmul(self, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
        """Return `input + value * tensor1 * tensor2`, computed in one pass over memory."""
    def addcmul_(self, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Self:
        """Do `addcmul` in place, and return this tensor."""
    def addcdiv(self, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
        """Return `input + value * tensor1 / tensor2`, computed in one pass over memory."""
    def addcdiv_(self, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Self:
        """Do `addcdiv` in place, and return this tensor."""
    def lerp(self, end: Tensor, weight: Any) -> Tensor:
        """Interpolate in a straight line: return `input + weight * (end - input)`."""
    def lerp_(self, end: Tensor, weight: Any) -> Self:
        """Do `lerp` in place, and return this tensor."""
    def logaddexp(self, other: Any) -> Tensor:
        """Return `log(exp(input) + exp(other))` for each pair of elements, without overflow."""

    # tensors/ops/choices.py
    def maximum(self, other: Any) -> Tensor:
        """Return the larger of each pair of elements. In a tie, each gets half of the gradient."""
    def minimum(self, other: Any) -> Tensor:
        """Return the smaller of each pair of elements. In a tie, each gets half of the gradient."""
    def clamp(self, min: Any = None, max: Any = None) -> Tensor:
        """Limit each element to the range from `min` to `max`."""
    def clamp_(self, min: Any = None, max: Any = None) -> Self:
        """Do `clamp` in place, and return this tensor."""
    def clamp_min(self, min: Any) -> Tensor:
        """Raise each element that is below `min` to `min`."""
    def clamp_min_(self, min: Any) -> Self:
        """Do `clamp_min` in place, and return this tensor."""
    def clamp_max(self, max: Any) -> Tensor:
        """Lower each element that is above `max` to `max`."""
    def clamp_max_(self, max: Any) -> Self:
        """Do `clamp_max` in place, and return this tensor."""
    def masked_fill(self, mask: Any, value: Any) -> Tensor:
        """Return a copy that has `value` wherever the bool tensor `mask` is true."""
    def masked_fill_(self, mask: Any, value: Any) -> Self:
        """Do `masked_fill` in place, and return this tensor."""
    def nan_to_num(
        self, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
    ) -> Tensor:
        """Replace NaNs and infinities by finite numbers."""
    def nan_to_num_(
        self, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
    ) -> Self:
        """Do `nan_to_num` in place, and return this tensor."""
    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """Limit each element to the range from `min` to `max`."""

    # tensors/ops/comparisons.py
    def eq(self, other: Any) -> Tensor:
        """Return `input == other` for each element, as bools."""
    def eq_(self, other: Any) -> Self:
        """Do `eq` in place, and return this tensor."""
    def ne(self, other: Any) -> Tensor:
        """Return `input != other` for each element, as bools."""
    def ne_(self, other: Any) -> Self:
        """Do `ne` in place, and return this tensor."""
    def lt(self, other: Any) -> Tensor:
        """Return `input < other` for each element, as bools."""
    def lt_(self, other: Any) -> Self:
        """Do `lt` in place, and return this tensor."""
    def le(self, other: Any) -> Tensor:
        """Return `input <= other` for each element, as bools."""
    def le_(self, other: Any) -> Self:
        """Do `le` in place, and return this tensor."""
    def gt(self, other: Any) -> Tensor:
        """Return `input > other` for each element, as bools."""
    def gt_(self, other: Any) -> Self:
        """Do `gt` in place, and return this tensor."""
    def ge(self, other: Any) -> Tensor:
        """Return `input >= other` for each element, as bools."""
    def ge_(self, other: Any) -> Self:
        """Do `ge` in place, and return this tensor."""
    def isnan(self) -> Tensor:
        """Return bools that are true where an element is NaN."""
    def isinf(self) -> Tensor:
        """Return bools that are true where an element is infinite."""
    def isfinite(self) -> Tensor:
        """Return bools that are false at NaNs and infinities."""
    def logical_and(self, other: Any) -> Tensor:
        """Return bools that are true where both are not 0."""
    def logical_and_(self, other: Any) -> Self:
        """Do `logical_and` in place, and return this tensor."""
    def logical_or(self, other: Any) -> Tensor:
        """Return bools that are true where either is not 0."""
    def logical_or_(self, other: Any) -> Self:
        """Do `logical_or` in place, and return this tensor."""
    def logical_not(self) -> Tensor:
        """Return bools that are true where an element is 0."""
    def bitwise_and(self, other: Any) -> Tensor:
        """Return `input & other` for bools or integers."""
    def bitwise_and_(self, other: Any) -> Self:
        """Do `bitwise_and` in place, and return this tensor."""
    def bitwise_or(self, other: Any) -> Tensor:
        """Return `input | other` for bools or integers."""
    def bitwise_or_(self, other: Any) -> Self:
        """Do `bitwise_or` in place, and return this tensor."""
    def bitwise_xor(self, other: Any) -> Tensor:
        """Return `input ^ other` for bools or integers."""
    def bitwise_xor_(self, other: Any) -> Self:
        """Do `bitwise_xor` in place, and return this tensor."""
    def bitwise_not(self) -> Tensor:
        """Return `~input` for bools or integers."""
    def bitwise_left_shift(self, other: Any) -> Tensor:
        """Return `input << other` for integers."""
    def bitwise_left_shift_(self, other: Any) -> Self:
        """Do `bitwise_left_shift` in place, and return this tensor."""
    def bitwise_right_shift(self, other: Any) -> Tensor:
        """Return `input >> other` for integers."""
    def bitwise_right_shift_(self, other: Any) -> Self:
        """Do `bitwise_right_shift` in place, and return this tensor."""
    def isclose(
        self, other: Any, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
    ) -> Tensor:
        """Return bools that are true where `abs(input - other) <= atol + rtol * abs(other)`."""
    def allclose(
        self, other: Any, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
    ) -> bool:
        """Return whether every element of `input` is close to that of `other`, as in `isclose`."""
    def equal(self, other: Tensor) -> bool:
        """Return whether two tensors have the same shape and the same values."""
    def __invert__(self) -> Tensor: ...

    # tensors/ops/conversion.py
    def numpy(self, *, force: bool = False) -> Any:
        """Return the values as a NumPy array."""
    def tolist(self) -> Any:
        """Return the values as nested lists of Python numbers, or with no axes as one number."""
    def item(self) -> Any:
        """Return the only element as a Python number."""
    def __float__(self) -> float: ...
    def __int__(self) -> int: ...
    def __bool__(self) -> bool: ...
    def __index__(self) -> int: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any: ...
    def __dlpack__(self, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> Any: ...

    # tensors/ops/copying.py
    def clone(self) -> Tensor:
        """Return a contiguous copy, through which gradients flow back to the original."""
    def contiguous(self) -> Tensor:
        """Return the tensor itself if it is contiguous, and otherwise a copy that is."""
    def to(
        self,
        *targets: Any,
        device: Any = None,
        dtype: Any = None,
        copy: bool = False,
        non_blocking: bool = False,
    ) -> Tensor:
        """Return the tensor on another device, in another dtype, or both."""
    def copy_(self, src: Any, non_blocking: bool = False) -> Self:
        """Overwrite this tensor with `src`, which broadcasts and may have any dtype and device."""
    def fill_(self, value: Any) -> Self:
        """Set every element to `value`, in place."""
    def zero_(self) -> Self:
        """Set every element to 0, in place."""
    def type_as(self, other: Tensor) -> Tensor:
        """Return the tensor in the dtype and on the device of `other`."""
    def pin_memory(self) -> Tensor:
        """Return the tensor itself, since no transfer here is faster from pinned memory."""
    def half(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor as float16, as `x.to('float16')` does."""
    def bfloat16(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor as bfloat16, as `x.to('bfloat16')` does."""
    def double(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor as float64, as `x.to('float64')` does."""
    def long(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor as int64, as `x.to('int64')` does."""
    def byte(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor as uint8, as `x.to('uint8')` does."""
    def cpu(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor on the device 'cpu', as `x.to('cpu')` does."""
    def cuda(self, *_: Any, **__: Any) -> Tensor:
        """Return the tensor on the device 'cuda', as `x.to('cuda')` does."""

    # tensors/ops/creation.py
    def new_empty(self, *arguments: Any, **options: Any) -> Tensor:
        """Return `sim.empty(size)` with this tensor's dtype and device."""
    def new_zeros(self, *arguments: Any, **options: Any) -> Tensor:
        """Return `sim.zeros(size)` with this tensor's dtype and device."""
    def new_ones(self, *arguments: Any, **options: Any) -> Tensor:
        """Return `sim.ones(size)` with this tensor's dtype and device."""
    def new_full(self, *arguments: Any, **options: Any) -> Tensor:
        """Return `sim.full(size, fill_value)` with this tensor's dtype and device."""
    def new_tensor(self, data: Any, **options: Unpack[TensorOptions]) -> Tensor:
        """Return `sim.tensor(data)` with this tensor's dtype and device."""

    # tensors/ops/functions.py
    def neg(self) -> Tensor:
        """Return each element with its sign changed."""
    def neg_(self) -> Self:
        """Do `neg` in place, and return this tensor."""
    def abs(self) -> Tensor:
        """Return the absolute value of each element."""
    def abs_(self) -> Self:
        """Do `abs` in place, and return this tensor."""
    def square(self) -> Tensor:
        """Return the square of each element."""
    def square_(self) -> Self:
        """Do `square` in place, and return this tensor."""
    def relu(self) -> Tensor:
        """Replace each negative element by 0, in a new tensor."""
    def relu_(self) -> Self:
        """Do `relu` in place, and return this tensor."""
    def sign(self) -> Tensor:
        """Return -1, 0 or 1 for each negative, zero or positive element."""
    def sign_(self) -> Self:
        """Do `sign` in place, and return this tensor."""
    def floor(self) -> Tensor:
        """Round each element down to a whole number."""
    def floor_(self) -> Self:
        """Do `floor` in place, and return this tensor."""
    def ceil(self) -> Tensor:
        """Round each element up to a whole number."""
    def ceil_(self) -> Self:
        """Do `ceil` in place, and return this tensor."""
    def round(self) -> Tensor:
        """Round each element to the nearest whole number, and a tie to the even one."""
    def round_(self) -> Self:
        """Do `round` in place, and return this tensor."""
    def trunc(self) -> Tensor:
        """Round each element towards zero."""
    def trunc_(self) -> Self:
        """Do `trunc` in place, and return this tensor."""
    def reciprocal(self) -> Tensor:
        """Return `1 / x` for each element."""
    def reciprocal_(self) -> Self:
        """Do `reciprocal` in place, and return this tensor."""
    def sqrt(self) -> Tensor:
        """Return the square root of each element."""
    def sqrt_(self) -> Self:
        """Do `sqrt` in place, and return this tensor."""
    def rsqrt(self) -> Tensor:
        """Return `1 / sqrt(x)` for each element."""
    def rsqrt_(self) -> Self:
        """Do `rsqrt` in place, and return this tensor."""
    def exp(self) -> Tensor:
        """Return e to the power of each element."""
    def exp_(self) -> Self:
        """Do `exp` in place, and return this tensor."""
    def expm1(self) -> Tensor:
        """Return `exp(x) - 1`, which stays accurate for elements near 0."""
    def expm1_(self) -> Self:
        """Do `expm1` in place, and return this tensor."""
    def log(self) -> Tensor:
        """Return the natural logarithm of each element."""
    def log_(self) -> Self:
        """Do `log` in place, and return this tensor."""
    def log2(self) -> Tensor:
        """Return the logarithm to base 2 of each element."""
    def log2_(self) -> Self:
        """Do `log2` in place, and return this tensor."""
    def log10(self) -> Tensor:
        """Return the logarithm to base 10 of each element."""
    def log10_(self) -> Self:
        """Do `log10` in place, and return this tensor."""
    def log1p(self) -> Tensor:
        """Return `log(1 + x)`, which stays accurate for elements near 0."""
    def log1p_(self) -> Self:
        """Do `log1p` in place, and return this tensor."""
    def sin(self) -> Tensor:
        """Return the sine of each element, an angle in radians."""
    def sin_(self) -> Self:
        """Do `sin` in place, and return this tensor."""
    def cos(self) -> Tensor:
        """Return the cosine of each element, an angle in radians."""
    def cos_(self) -> Self:
        """Do `cos` in place, and return this tensor."""
    def tan(self) -> Tensor:
        """Return the tangent of each element, an angle in radians."""
    def tan_(self) -> Self:
        """Do `tan` in place, and return this tensor."""
    def tanh(self) -> Tensor:
        """Return the hyperbolic tangent of each element, from -1 to 1."""
    def tanh_(self) -> Self:
        """Do `tanh` in place, and return this tensor."""
    def sigmoid(self) -> Tensor:
        """Return `1 / (1 + exp(-x))` for each element, from 0 to 1."""
    def sigmoid_(self) -> Self:
        """Do `sigmoid` in place, and return this tensor."""
    def erf(self) -> Tensor:
        """Return Gauss's error function of each element."""
    def erf_(self) -> Self:
        """Do `erf` in place, and return this tensor."""
    def __neg__(self) -> Tensor: ...
    def __abs__(self) -> Tensor: ...

    # tensors/ops/indexing.py
    def nonzero(self, *, as_tuple: bool = False) -> Any:
        """Return the indices of the elements that are not 0, with one row for each element."""
    def __getitem__(self, key: Any) -> Tensor: ...
    def __setitem__(self, key: Any, value: Any) -> None: ...

    # tensors/ops/joining.py
    def repeat(self, *times: Any) -> Tensor:
        """Return a copy that tiles the whole tensor, so many `times` along each axis."""
    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Tensor:
        """Repeat each slice along `dim` several times in a row, as in 1, 1, 2, 2."""
    def flip(self, *dims: Any) -> Tensor:
        """Return a copy with the order of the elements reversed along the axes `dims`."""
    def tril(self, diagonal: int = 0) -> Tensor:
        """Return the lower triangle of each matrix, with zeros above it."""
    def triu(self, diagonal: int = 0) -> Tensor:
        """Return the upper triangle of each matrix, with zeros below it."""
    def diag(self, diagonal: int = 0) -> Tensor:
        """Make a matrix with a vector on its diagonal, or copy the diagonal of a matrix."""

    # tensors/ops/operators.py
    def __add__(self, other: Any) -> Tensor: ...
    def __sub__(self, other: Any) -> Tensor: ...
    def __mul__(self, other: Any) -> Tensor: ...
    def __truediv__(self, other: Any) -> Tensor: ...
    def __floordiv__(self, other: Any) -> Tensor: ...
    def __mod__(self, other: Any) -> Tensor: ...
    def __pow__(self, other: Any) -> Tensor: ...
    def __and__(self, other: Any) -> Tensor: ...
    def __or__(self, other: Any) -> Tensor: ...
    def __xor__(self, other: Any) -> Tensor: ...
    def __lshift__(self, other: Any) -> Tensor: ...
    def __rshift__(self, other: Any) -> Tensor: ...
    def __matmul__(self, other: Any) -> Tensor: ...
    def __eq__(self, other: Any) -> Tensor: ...  # type: ignore[override]
    def __ne__(self, other: Any) -> Tensor: ...  # type: ignore[override]
    def __lt__(self, other: Any) -> Tensor: ...
    def __le__(self, other: Any) -> Tensor: ...
    def __gt__(self, other: Any) -> Tensor: ...
    def __ge__(self, other: Any) -> Tensor: ...
    def __radd__(self, other: Any) -> Tensor: ...
    def __iadd__(self, other: Any) -> Self: ...
    def __rsub__(self, other: Any) -> Tensor: ...
    def __isub__(self, other: Any) -> Self: ...
    def __rmul__(self, other: Any) -> Tensor: ...
    def __imul__(self, other: Any) -> Self: ...
    def __rtruediv__(self, other: Any) -> Tensor: ...
    def __itruediv__(self, other: Any) -> Self: ...
    def __rfloordiv__(self, other: Any) -> Tensor: ...
    def __ifloordiv__(self, other: Any) -> Self: ...
    def __rmod__(self, other: Any) -> Tensor: ...
    def __imod__(self, other: Any) -> Self: ...
    def __rpow__(self, other: Any) -> Tensor: ...
    def __ipow__(self, other: Any) -> Self: ...
    def __rand__(self, other: Any) -> Tensor: ...
    def __iand__(self, other: Any) -> Self: ...
    def __ror__(self, other: Any) -> Tensor: ...
    def __ior__(self, other: Any) -> Self: ...
    def __rxor__(self, other: Any) -> Tensor: ...
    def __ixor__(self, other: Any) -> Self: ...
    def __rlshift__(self, other: Any) -> Tensor: ...
    def __ilshift__(self, other: Any) -> Self: ...
    def __rrshift__(self, other: Any) -> Tensor: ...
    def __irshift__(self, other: Any) -> Self: ...
    def __rmatmul__(self, other: Any) -> Tensor: ...
    def __pos__(self) -> Tensor: ...
    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order, which for a matrix is its transpose."""
    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped, which transposes each matrix of a batch."""
    def where(self, condition: Any, other: Any) -> Tensor:
        """Return this tensor's elements where `condition` is true, and `other` elsewhere."""
    def __iter__(self) -> Iterator[Tensor]: ...
    def __contains__(self, element: Any) -> bool: ...
    def __array_ufunc__(self, ufunc: np.ufunc, how: str, *inputs: Any, **options: Any) -> Any: ...
    def __array_function__(self, function: Any, __: Any, arguments: Any, options: Any) -> Any: ...

    # tensors/ops/products.py
    def matmul(self, other: Any) -> Tensor:
        """Return the matrix product `input @ other`."""
    def dot(self, other: Tensor) -> Tensor:
        """Return the inner product of two vectors."""
    def mm(self, mat2: Tensor) -> Tensor:
        """Return the product of two matrices. Unlike `matmul`, it takes no batches or vectors."""
    def mv(self, vec: Tensor) -> Tensor:
        """Return the product of a matrix and a vector."""
    def bmm(self, mat2: Tensor) -> Tensor:
        """Multiply two batches of matrices, of shapes (batch, m, k) and (batch, k, n)."""
    def outer(self, vec2: Tensor) -> Tensor:
        """Return the matrix of the products `input[i] * vec2[j]` of two vectors."""

    # tensors/ops/random.py
    def multinomial(
        self, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
    ) -> Tensor:
        """Draw `num_samples` indices along the last axis, each as likely as its weight."""
    def uniform_(self, a: float = 0, b: float = 1, *, generator: Generator | None = None) -> Self:
        """Fill the tensor with random numbers that are uniform between `a` and `b`."""
    def normal_(
        self, mean: float = 0, std: float = 1, *, generator: Generator | None = None
    ) -> Self:
        """Fill the tensor with random numbers from a normal distribution."""
    def bernoulli_(self, p: float = 0.5, *, generator: Generator | None = None) -> Self:
        """Set each element to 1 with probability `p`, and otherwise to 0."""

    # tensors/ops/reductions.py
    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        """Add up the elements, either all of them or along the axes `dim`."""
    def sum_to_size(self, *size: Any) -> Tensor:
        """Sum down to a shape that broadcasts to this tensor's, which undoes broadcasting."""
    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        """Return the mean of the elements, either of all or along the axes `dim`."""
    def prod(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Multiply the elements together, either all of them or along the axes `dim`."""
    def var(
        self,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        """Return the variance of the elements, either of all or along the axes `dim`."""
    def std(
        self,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        """Return the standard deviation, which is the square root of `var`."""
    def norm(
        self, p: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Tensor:
        """Return the p-norm of the elements, either of all or along the axes `dim`."""
    def amax(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Return the largest values along the axes `dim`. Elements that tie share the gradient."""
    def amin(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Return the smallest values along the axes `dim`. Elements that tie share the gradient."""
    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Tensor:
        """Return `log(sum(exp(input)))` along the axes `dim`, computed without overflow."""
    def any(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Test whether any element is true, among all or along the axes `dim`."""
    def all(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Test whether every element is true, among all or along the axes `dim`."""
    def count_nonzero(self, dim: Dims = None) -> Tensor:
        """Count the elements that are not 0, either among all or along the axes `dim`."""
    def bincount(self, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
        """Count each of 0, 1, 2, ... in a vector of integers, or add up their `weights`."""
    def cumsum(self, dim: int) -> Tensor:
        """Return the running totals along the axis `dim`."""

    # tensors/ops/selection.py
    def gather(self, dim: int, index: Tensor) -> Tensor:
        """Pick one element along the axis `dim` for each element of `index`."""
    def scatter_(self, dim: int, index: Tensor, src: Any = None, *, value: Any = None) -> Self:
        """Write `src` into this tensor at the positions that `index` gives along `dim`."""
    def scatter_add_(self, dim: int, index: Tensor, src: Tensor) -> Self:
        """Add `src` at the positions that `scatter_` would write. Repeated indices add up."""
    def scatter(self, dim: int, index: Tensor, src: Any = None, *, value: Any = None) -> Tensor:
        """Return a copy with `src` written at the positions that `index` gives along `dim`."""
    def index_select(self, dim: int, index: Tensor) -> Tensor:
        """Return a copy of the slices along `dim` whose numbers are in the tensor `index`."""
    def index_add_(self, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Self:
        """Add the slices of `source` to those of this tensor that `index` names along `dim`."""
    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """Return the index of the largest element along `dim`, or else in the flattened tensor."""
    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """Return the index of the smallest element along `dim`, or else in the flattened tensor."""
    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        """Return the largest element or, along an axis `dim`, the pair `(values, indices)`."""
    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        """Return the smallest element or, along an axis `dim`, the pair `(values, indices)`."""
    def argsort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
        """Return the indices that would sort the tensor along `dim`. The sort is always stable."""
    def sort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Picked:
        """Sort along `dim`, and return the pair `(values, indices)`."""
    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
        """Return the `k` largest elements along `dim`, as the pair `(values, indices)`."""

    # tensors/ops/softmax.py
    def softmax(self, dim: int, dtype: Any = None) -> Tensor:
        """Turn scores into probabilities that sum to 1 along the axis `dim`."""
    def log_softmax(self, dim: int, dtype: Any = None) -> Tensor:
        """Return the logarithm of `softmax`, computed so that small probabilities stay accurate."""

    # tensors/ops/views.py
    def view(self, *shape: Any) -> Tensor:
        """Return the same memory in another shape, at no cost. One size may be -1."""
    def reshape(self, *shape: Any) -> Tensor:
        """Return the same elements in another shape: a view if possible, and otherwise a copy."""
    def view_as(self, other: Tensor) -> Tensor:
        """Return a view with the shape of `other`."""
    def reshape_as(self, other: Tensor) -> Tensor:
        """Reshape the tensor to the shape of `other`."""
    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merge the axes from `start_dim` to `end_dim` into one. It copies only if it must."""
    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tensor:
        """Return a view in which the axis `dim` is split into several of these `sizes`."""
    def squeeze(self, dim: Dims = None) -> Tensor:
        """Return a view without the axes of size 1: all of them, or only those among `dim`."""
    def unsqueeze(self, dim: int) -> Tensor:
        """Return a view with a new axis of size 1, which becomes axis `dim`."""
    def permute(self, *dims: Any) -> Tensor:
        """Return a view with the axes in another order, so that axis i is the old `dims[i]`."""
    def transpose(self, dim0: int, dim1: int) -> Tensor:
        """Return a view with two axes swapped."""
    def movedim(self, source: int, destination: int) -> Tensor:
        """Return a view with the axis `source` moved to the position `destination`."""
    def t(self) -> Tensor:
        """Return the transpose of a matrix, as a view."""
    def expand(self, *sizes: Any) -> Tensor:
        """Return a view that repeats axes of size 1, and new ones in front, without a copy."""
    def expand_as(self, other: Tensor) -> Tensor:
        """Return a view that is expanded to the shape of `other`."""
    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        """Return a view of `length` slices along the axis `dim`, from the index `start` on."""
    def split(self, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
        """Cut the tensor along `dim` into views of one size, or of each size in a list."""
    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """Cut the tensor along `dim` into at most `chunks` views of one size."""
    def tensor_split(self, sections: int, dim: int = 0) -> tuple[Tensor, ...]:
        """Cut the tensor along `dim` into exactly `sections` views of nearly equal size."""
    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        """Return all the slices along `dim`, as views without that axis."""

    # tensors/sparse/conversion.py
    def coalesce(self) -> Tensor:
        """Return a COO tensor with its entries sorted, and those with equal indices added up."""
    def to_dense(self) -> Tensor:
        """Return a sparse tensor with all of its zeros written out, or a dense one as it is."""
    def to_sparse(self, sparse_dim: int | None = None) -> Tensor:
        """Return the tensor in the COO layout."""
    def to_sparse_coo(self) -> Tensor:
        """Return a tensor in the COO layout, as `to_sparse()` does."""
    def to_sparse_csr(self) -> Tensor:
        """Return a matrix in the CSR layout, which stores its entries row by row."""
    def to_sparse_csc(self) -> Tensor:
        """Return a matrix in the CSC layout, which stores its entries column by column."""

    # tensors/sparse/tensor.py
    @property
    def layout(self) -> MemoryLayout:
        """How it is stored: `sim.strided` if it is dense, or a layout such as `sim.sparse_coo`."""
    def is_coalesced(self) -> bool:
        """Return whether the entries of a COO tensor are known to be sorted and distinct."""
    def sparse_dim(self) -> int:
        """Return the number of leading axes that are stored as indices."""
    def dense_dim(self) -> int:
        """Return the number of last axes that are stored whole in each of the entries."""
    def _nnz(self) -> int:
        """Return the number of entries that a sparse tensor stores."""
    def values(self) -> Tensor:
        """Return the stored values of a sparse tensor. One in COO must be coalesced."""
    def indices(self) -> Tensor:
        """Return the indices of a coalesced COO tensor, with a column for each entry."""
    def _values(self) -> Tensor:
        """Return the values of a sparse tensor as they are stored, even if it is not coalesced."""
    def _indices(self) -> Tensor:
        """Return the indices of a COO tensor as they are stored, even if it is not coalesced."""
    def crow_indices(self) -> Tensor:
        """Return where each row of a CSR tensor begins among its entries, and the last ends."""
    def col_indices(self) -> Tensor:
        """Return the column of each entry of a CSR tensor."""
    def ccol_indices(self) -> Tensor:
        """Return where each column of a CSC tensor begins among its entries, and the last ends."""
    def row_indices(self) -> Tensor:
        """Return the row of each entry of a CSC tensor."""
