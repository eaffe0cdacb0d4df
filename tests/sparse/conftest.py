import sys
from functools import partial
from types import SimpleNamespace

import pytest
import scipy.sparse


class HostMatrix:
    """SciPy in place of a matrix of `cupyx.scipy.sparse`, which takes only floats on the GPU."""

    def __init__(self, make, arrays, shape, copy):
        values, *where = arrays
        assert values.dtype in ("float32", "float64")
        where = [tuple(i.get() for i in x) if isinstance(x, tuple) else x.get() for x in where]
        self.matrix = make((values.get(), *where), shape=shape, copy=copy)

    def __matmul__(self, dense):
        return sys.modules["cupy"].asarray(self.matrix @ dense.get())


@pytest.fixture
def device(device, monkeypatch):
    """The stand-in for CuPy has no sparse matrices of its own. A real CuPy is used as it is."""
    if device == "cuda" and not hasattr(sys.modules["cupy"], "__file__"):
        names = [f"{layout}_matrix" for layout in ("coo", "csr", "csc")]
        makers = {name: partial(HostMatrix, getattr(scipy.sparse, name)) for name in names}
        monkeypatch.setitem(sys.modules, "cupyx.scipy.sparse", SimpleNamespace(**makers))
    return device
