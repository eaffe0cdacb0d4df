"""The figures of each card's kernels, which `tools/fit_kernels.py` writes to `figures.toml`.

An efficiency or a bandwidth here is a share of the data sheet's peak. So a card without timings can
borrow the figures of a similar one, and still has its own speed.
"""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from simulators.hardware import GPU, generation_like


class ProductFigures(NamedTuple):
    """How a card multiplies matrices."""

    latency: float  # the seconds for a kernel to start and drain
    efficiency: float  # of a large tile, before the card heats up
    bandwidth: float
    full_tile: float  # the side of the smallest square tile that need not wait for its loads
    ramp: float  # a tile's first loads and last stores take as long as this much more of k
    throttling: float  # what the power limit adds to a long product, over its time at the peak


class AttentionFigures(NamedTuple):
    """How a card runs flash attention."""

    latency: float
    forward: float  # the efficiency of a tile
    backward: float
    bandwidth: float
    ramp: float  # starting and ending a block of queries takes as long as this many more keys


class CardFigures(NamedTuple):
    """All that was fitted for one card."""

    products: ProductFigures  # on tensor cores
    float32_products: ProductFigures  # without them
    attention: AttentionFigures
    streaming: float  # the bandwidth of an elementwise op
    row_wise: float  # that of softmax and the norms


class JobFigures(NamedTuple):
    """What only whole training steps show. `tools/fit_steps.py` writes these to `jobs.toml`."""

    contention: float  # the share of its speed that compute loses while a collective runs
    heat: float  # how much of its `throttling` a card that never rests adds to each product again
    untuned_attention: float  # what older kernels, biases and dropout add, as a share
    extra_traffic: float  # what casts, copies, biases and dropout add to the memory-bound ops
    overhead: float  # the bytes of the CUDA context, the libraries and the allocator's slack
    time_error: float  # the mean error of a step's time, in families that were left out of the fit
    worst_time_error: float  # that of the worst such family
    memory_error: float


@cache
def stored(name: str) -> dict[str, Any]:
    """Return the table of "figures" or of "jobs"."""
    return tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text("utf-8"))


def job_figures() -> JobFigures:
    """Return the figures that all cards share."""
    return JobFigures(**stored("jobs"))


def with_overhead(tensor_bytes: float) -> int:
    """Return what a GPU has in use when its tensors hold so many bytes."""
    return round(tensor_bytes + job_figures().overhead)


def launch_seconds() -> float:
    """Return the time that Python and PyTorch take to queue one op."""
    return float(stored("figures")["launch"])


def figures_for(gpu: GPU) -> CardFigures:
    """Return a GPU's figures. One that the user has built has those of an A100."""
    table = stored("figures")[generation_like(gpu).gpu.name]
    return CardFigures(
        ProductFigures(**table["products"]),
        ProductFigures(**table["float32_products"]),
        AttentionFigures(**table["attention"]),
        table["streaming"],
        table["row_wise"],
    )


def assumption_for(gpu: GPU) -> str | None:
    """Say whose figures a GPU's matrix products have, if there are no timings of its own."""
    name = generation_like(gpu).gpu.name
    lender = stored("figures")[name].get("borrowed", {}).get("products", name)
    if lender == gpu.name:
        return None
    return (
        f"There are no timings of half-precision kernels on the GPU {gpu.name!r}. They are assumed "
        f"to come as close to its peaks as they do on {lender!r}."
    )
