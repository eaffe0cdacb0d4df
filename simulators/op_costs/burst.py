"""Many kernels in a row, summed up so that they can be charged at once."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from simulators.op_costs.work import Attention, Product, Work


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
    by_kind: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # seconds

    def add(self, work: Work, seconds: float) -> None:
        """Append a kernel, which starts once it is queued and the one before it has ended."""
        kind = {Product: "products", Attention: "attention"}.get(type(work), "others")
        self.by_kind[kind] += seconds
        self.seconds += seconds
        self.from_idle = max(self.from_idle, self.launching) + seconds

    def scaled(self, factors: dict[str, float]) -> "Burst":
        """Return one in which each kind of kernel takes so many times as long."""
        by_kind = {kind: factors.get(kind, 1) * each for kind, each in self.by_kind.items()}
        seconds = sum(by_kind.values())
        # Longer kernels first fill the gaps in which the GPU has waited for Python.
        gaps, first_launch = self.from_idle - self.seconds, self.launching / max(self.kernels, 1)
        gaps = max(gaps - max(seconds - self.seconds, 0), min(gaps, first_launch))
        return replace(
            self, seconds=seconds, from_idle=seconds + gaps, by_kind=defaultdict(float, by_kind)
        )
