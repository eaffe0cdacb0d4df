"""Sparse tensors, which store only some of their elements. Importing this attaches their methods.

`tensor.py` has the class and its layouts. Most ops convert to COO, work on its dense tensors of
indices and values, and convert back. Products use `scipy.sparse` or `cupyx.scipy.sparse`.
"""

from simulators.tensors.sparse import arithmetic, conversion, creation, products, reductions, tensor

__all__ = ["arithmetic", "conversion", "creation", "products", "reductions", "tensor"]
