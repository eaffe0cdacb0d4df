"""Many kernels in a row, summed up so that they can be charged at once."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Burst:
    """Ops of one phase, with no call and no wait between them."""

    phase: str | None
    line: str
    kernels: int = 0
    seconds: float = 0.0  # for which they keep the GPU busy
    launching: float = 0.0  # the seconds that Python takes to queue them
    from_idle: float = 0.0  # from the first launch to the last kernel's end, if nothing is queued
    flops: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # by dtype
