"""How long a kernel takes on a GPU.

The roofline takes the longer of an op's arithmetic and its memory traffic, at the data sheet's
peaks. Real kernels fall short of that for a few reasons, and each has a figure in `figures.py`:

1. A kernel needs some microseconds to start and to drain, however small it is.
2. The work is cut into tiles, one for each multiprocessor at a time. A tile at an edge is padded,
   and a last wave that is not full leaves multiprocessors idle.
3. Arithmetic and memory traffic overlap, but not perfectly.
4. A long product runs into the card's power limit, and the clock slows down.

`tools/fit_kernels.py` fits the figures by calling these same functions.
"""

from typing import Any, NamedTuple

import numpy as np

from simulators.hardware import GPU, generation_like, peak_flops, plain_float32_flops
from simulators.op_costs.figures import AttentionFigures, ProductFigures, figures_for
from simulators.op_costs.work import Attention, Product, RowWise, Work, flops_of

# The library picks the quickest of these tiles, and of these numbers of parts to cut k into.
_TILES = [(256, 128), (128, 128), (128, 64), (64, 64), (64, 32), (32, 32), (64, 16)]
_CHOICES = {(*tile[::way], parts) for tile in _TILES for way in (1, -1) for parts in (1, 2, 4, 8)}
_ROWS, _COLUMNS, _PARTS = np.array(sorted(_CHOICES), float).T

BLOCK = 128  # the queries, and the keys, in one tile of attention
HEATING = 1e-3  # the seconds of arithmetic after which the clock has slowed down halfway


class Peaks(NamedTuple):
    """What a data sheet says of a card, for one dtype."""

    flops: float
    bandwidth: float
    multiprocessors: int


def product_seconds(product: Product, nbytes: Any, peaks: Peaks, figures: ProductFigures) -> Any:
    """Return the time of a matrix product. Its sizes may be arrays, for many products at once."""
    m, n, k, batch = (np.asarray(size, float)[..., None] for size in product)
    tiles = batch * np.ceil(m / _ROWS) * np.ceil(n / _COLUMNS) * _PARTS
    waves = np.ceil(tiles / peaks.multiprocessors)
    # A small tile does little arithmetic with each element that it loads, and waits for the loads.
    starved = np.maximum(1, figures.full_tile * (1 / _ROWS + 1 / _COLUMNS) / 2)
    rate = peaks.flops * figures.efficiency / peaks.multiprocessors / starved
    tile = 2 * _ROWS * _COLUMNS * (k / _PARTS + figures.ramp) / rate
    adding_parts = (_PARTS > 1) * figures.latency
    arithmetic = (waves * tile + adding_parts).min(-1)

    at_peak = product.flops / peaks.flops
    throttled = figures.throttling * at_peak * at_peak / (at_peak + HEATING)
    traffic = nbytes / (peaks.bandwidth * figures.bandwidth)
    return figures.latency + _overlapped(arithmetic, traffic) + throttled


def attention_seconds(
    attention: Attention, nbytes: float, peaks: Peaks, figures: AttentionFigures
) -> float:
    """Return the time of flash attention, in which each block of queries runs through its keys."""
    blocks = attention.heads * -(-attention.queries // BLOCK)
    # The tiles on a causal mask's diagonal are worked out whole, though half of each is hidden.
    keys = attention.pairs / attention.queries + attention.is_causal * BLOCK / 2
    # The blocks differ in length, so they even out with no waves, unless there are too few.
    busiest = max(
        blocks / peaks.multiprocessors * (max(keys, BLOCK) + figures.ramp),
        attention.share * attention.keys + figures.ramp,
    )
    efficiency = figures.backward if attention.is_backward else figures.forward
    rate = peaks.flops * efficiency / peaks.multiprocessors
    arithmetic = busiest * BLOCK * attention.flops_per_pair / rate
    traffic = nbytes / (peaks.bandwidth * figures.bandwidth)
    return float(figures.latency + _overlapped(arithmetic, traffic))


def _overlapped(arithmetic: Any, traffic: Any) -> Any:
    """Return the roofline's maximum with its corner rounded: 26% more where the two are equal."""
    return np.cbrt(arithmetic**3 + traffic**3)


class KernelTimes:
    """The times of kernels on one GPU."""

    def __init__(self, gpu: GPU) -> None:
        self._gpu, self._figures = gpu, figures_for(gpu)

    def seconds(self, work: Work, nbytes: float, itemsize: int, allows_tf32: bool) -> float:
        """Return the time of one op's kernel."""
        gpu, figures = self._gpu, self._figures
        peak, products = peak_flops(gpu, itemsize), figures.products
        peaks = Peaks(peak, gpu.memory_bandwidth, generation_like(gpu).multiprocessors)
        if isinstance(work, Product | Attention) and work.flops:
            plain = plain_float32_flops(gpu)
            if itemsize == 4 and not (allows_tf32 and plain < gpu.float32_flops):
                peaks, products = peaks._replace(flops=plain), figures.float32_products
            if isinstance(work, Attention):
                return attention_seconds(work, nbytes, peaks, figures.attention)
            return float(product_seconds(work, nbytes, peaks, products))
        share = figures.row_wise if isinstance(work, RowWise) else figures.streaming
        arithmetic = flops_of(work) / (peak * products.efficiency)
        return products.latency + max(arithmetic, nbytes / (peaks.bandwidth * share))
