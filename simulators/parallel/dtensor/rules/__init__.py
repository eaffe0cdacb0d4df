"""The ops that a DTensor supports. Each rule says what its op does with the axes."""

from simulators.parallel.dtensor.rules import copies, elementwise, products, reductions, views

__all__ = ["copies", "elementwise", "products", "reductions", "views"]
