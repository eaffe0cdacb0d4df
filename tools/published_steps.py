"""Published training steps, as arguments for `planning.simulate_step`.

The table is not part of this project. docs/accuracy.md lists its sources and its columns.
"""

import csv
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import simulators as sim
from simulators.hardware import GPUS, plain_float32_flops
from simulators.planning import Layout, Transformer, simulate_step

FOLDER = Path(os.environ.get("COLLECTIVE_LAB_DATA", Path(__file__).parents[2] / "shared/data"))
TABLE = FOLDER / "steps/steps.csv"

CARDS = {  # the preset of each card's cluster, and the card as its data sheet has it
    "A100-SXM-80GB": ("dgx-a100", GPUS["a100"]),
    "A100-PCIe-80GB": ("pcie", replace(GPUS["a100"], memory_bandwidth="1935 GB/s")),
    "H100-SXM-80GB": ("dgx-h100", GPUS["h100"]),
    "H100-HBM2e-96GB-500W": (
        "dgx-h100",
        replace(GPUS["h100"], memory_bandwidth="2.4 TB/s", memory="95 GiB"),
    ),
    "V100-PCIe-32GB": ("pcie", replace(GPUS["v100"], flops=112e12, float32_flops=14e12)),
    "L4": (
        "pcie",
        replace(GPUS["l40s"], flops=121e12, float32_flops=60e12, memory_bandwidth="300 GB/s"),
    ),
}
NICS = {"4 OmniPath links per node": {"nics_per_node": 4, "nic_bandwidth": 12.5e9}}
LAYOUT = {field.name for field in fields(Layout)}


class Simulated(NamedTuple):
    seconds: float
    hidden: float  # the seconds of communication behind compute
    tensor_bytes: int


class PublishedStep(NamedTuple):
    family: str
    model: Transformer
    layout: Layout
    topology: sim.Topology
    seconds: float
    peak_memory: float | None
    has_optimizer: bool

    def simulate(self):
        """Return what the planner says of this step.

        Once a pipeline is full, each further micro-batch adds the same. So two short steps are run,
        and the line through them is extended, which is several times quicker.
        """
        wanted, few = self.layout.micro_batches(self.topology.world_size), self.layout.pp
        if wanted <= 3 * few:
            return self._with(wanted)
        first, second = self._with(few), self._with(2 * few)
        seconds, hidden = np.add(first[:2], np.subtract(second, first)[:2] * (wanted / few - 1))
        return Simulated(seconds, hidden, second.tensor_bytes)

    def _with(self, micro_batches):
        layout = self.layout
        batch = micro_batches * layout.micro_batch * layout.replicas(self.topology.world_size)
        step = simulate_step(self.model, replace(layout, global_batch=batch), self.topology)
        seconds = step.seconds - (0 if self.has_optimizer else step.time["optimizer"])
        return Simulated(seconds, step.run.step.hidden, max(step.run.peak_memory))

    def at_share_of_peak(self, share):
        """Return the seconds at a constant MFU, which is the usual guess."""
        gpu, tokens = self.topology.gpu, self.layout.global_batch * self.model.sequence
        peak = plain_float32_flops(gpu) if self.layout.dtype == "fp32" else gpu.flops
        return tokens * self.model.flops_per_token / (share * peak * self.topology.world_size)


def read():
    """Return all the steps."""
    with TABLE.open(encoding="utf-8") as file:
        return [_step(row) for row in csv.DictReader(file)]


def _step(text):
    row = {name: int(value) if value.isdecimal() else value for name, value in text.items()}
    sizes = {field.name: row[field.name] for field in fields(Transformer) if field.name in row}
    return PublishedStep(
        row["family"],
        Transformer(**sizes, name=row["model"]),
        Layout(**{name: value for name, value in row.items() if name in LAYOUT}),
        _topology(row),
        float(row["step_seconds"]),
        float(row["peak_memory_gib"]) * 2**30 if row["peak_memory_gib"] else None,
        has_optimizer=not row["family"].endswith("no_optimizer"),
    )


def _topology(row):
    preset, gpu = CARDS[row["gpu"]]
    if row["gpus"] == 1:
        return sim.Topology.switch(1, gpu=gpu)
    cluster = sim.Topology.preset(preset, row["gpus"] // row["gpus_per_node"], gpu=gpu)
    return replace(cluster, fabric=replace(cluster.fabric, **NICS.get(row["network"], {})))
