"""Names that PyTorch has and this library does not, each with what to write instead."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from simulators.errors import NotSupported
from simulators.tensors.tensor import Tensor

_COMPOSE = "Compose it from other ops, or write a sim.autograd.Function."
_METHODS = {
    "addmm baddbmm": "Write it with @, or with sim.einsum.",
    "select masked_select take take_along_dim": "Index the tensor, or use gather.",
    "index_copy_ index_fill_ index_put_ masked_scatter_": "Assign: x[index] = values.",
    "index_add scatter_add": "Use the form that works in place, on a clone().",
    "diagonal trace": "x.diag() copies the diagonal of a matrix.",
    "tile broadcast_to": "Use repeat or expand.",
    "swapaxes swapdims": "Use transpose.",
    "roll": "Put two slices together with sim.cat.",
    "median kthvalue quantile unique": "Use sort or topk.",
    "bernoulli random_": "Use bernoulli_ or sim.randint.",
    "new": "Use new_zeros, new_empty or new_tensor.",
    "as_strided unfold": "Use slices, view and expand.",
    "storage untyped_storage resize_ set_": "To swap or free its memory, assign to x.data.",
    "share_memory_ record_stream": "Ranks share no memory and have no streams: leave it out.",
    "to_sparse_bsr to_sparse_bsc": "Use to_sparse, to_sparse_csr or to_sparse_csc.",
    "cumprod cummax histc fmod atan2 atan asin acos sinh cosh": _COMPOSE,
    "inverse det svd qr cholesky": _COMPOSE,
}
_IN_THE_MODULE = {
    "tensordot": "Use sim.einsum.",
    "concatenate hstack vstack": "Use sim.cat or sim.stack.",
    "_utils": "To flatten tensors, write sim.cat([x.reshape(-1) for x in tensors]).",
    "normal": "Write mean + std * sim.randn(shape).",
    "Size": "A shape is a plain tuple.",
    "dtype iinfo": "A dtype is one of NumPy's, so use NumPy's dtype and iinfo.",
    "FloatTensor LongTensor": "Use sim.tensor(data, dtype).",
    "inference_mode": "Use sim.no_grad().",
    "compile jit": "Leave it out, or put sim.fuse round a chain of elementwise ops.",
    "testing": "NumPy's assert_allclose takes tensors.",
}
INSTEAD = {
    name: advice for names, advice in (_METHODS | _IN_THE_MODULE).items() for name in names.split()
}


class _MissingAttribute(NotSupported, AttributeError):
    """A `NotSupported` that is an `AttributeError` too, so that `hasattr` returns False."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it through a function, since its name leads to the other class."""
        return _missing, *super().__reduce__()[1:]


# A traceback shows a class's name, which should be the one that a user can look up and catch.
_MissingAttribute.__name__ = _MissingAttribute.__qualname__ = NotSupported.__name__
_MissingAttribute.__module__ = NotSupported.__module__


def _missing(*facts: Any) -> NotSupported:
    return _MissingAttribute(*facts)


def only_offering(module: str, names: Sequence[str]) -> Callable[[str], NoReturn]:
    """Return a `__getattr__` for a module that has only a few of the names of PyTorch's."""

    def refuse(name: str) -> NoReturn:
        raise _MissingAttribute(f"{module}.{name} is not offered here, only {', '.join(names)}.")

    return refuse


def refuse(name: str) -> NoReturn:
    """Raise the error for a name that `simulators` lacks. It is that module's `__getattr__`."""
    if name not in INSTEAD:
        hint = f". Tensors have it as a method: x.{name}()." if hasattr(Tensor, name) else ""
        raise AttributeError(f"module 'simulators' has no attribute {name!r}{hint}")
    raise _MissingAttribute(f"PyTorch's {name} is not offered here. {INSTEAD[name]}")


class _MissingMethod:
    """A descriptor that raises when a missing method is looked up, with what to write instead.

    A `__getattr__` on `Tensor` would do that too, but would slow down every other attribute.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, *_: Any) -> NoReturn:
        refuse(self.name)


def _offered(x: Tensor) -> list[str]:
    """List a tensor's attributes for `dir`, without the methods that only raise."""
    return [name for name in object.__dir__(x) if name not in INSTEAD]


for _name in " ".join(_METHODS).split():
    setattr(Tensor, _name, _MissingMethod(_name))
setattr(Tensor, "__dir__", _offered)  # noqa: B010 (mypy refuses to assign to a method)
