"""`Topology`, the public description of a network, and its conversion to and from plain data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from simulators import fileio, phrases, units
from simulators.arrays import Array
from simulators.errors import InvalidFormat, InvalidRank, TopologyError
from simulators.hardware import GPU, find_gpu
from simulators.network import files, library, recipes
from simulators.network.cluster import Cluster
from simulators.network.damage import Damaged
from simulators.network.fabrics import Endpoint, Fabric, Full, Links, Switch, Torus
from simulators.network.library import Library
from simulators.network.presets import ONE_THREAD, PRESETS, PROCESS_PER_GPU, gpus_per_node
from simulators.network.recipes import BANDWIDTH, LATENCY
from simulators.network.storage import SharedStorage
from simulators.units import Duration, Quantity

_RESIZED = "A node has since been resized to"


@dataclass(frozen=True, repr=False)
class Topology:
    """A simulated network: GPUs and switches, joined by links.

    Make one with a class method such as `preset` or `switch`, and pass it to `sim.run` or
    `sim.estimate`. It is an immutable value. Rank i runs on device i, and a run may use fewer ranks
    than there are devices, of which there can be 65,536.

    Links are full duplex, so a bandwidth is what each direction carries. A bandwidth is bytes per
    second, or text such as "100 GB/s", "400 Gb/s" or "unlimited". A latency is seconds, or text
    such as "5 us". Every builder takes `gpu`, which sets what tensor ops cost: "v100", "a100",
    "h100" or a `sim.GPU`.

    Attributes:
        gpu: The `GPU` of every rank.
        name: What summaries and pictures call it.
        notes: Which figures were fitted or assumed. `print` shows them.
        library: What software such as NCCL adds to the cost of the links. Presets and calibrated
            topologies have one. With None, collectives have their textbook costs.
        storage: What `with_storage` has set. With None, a checkpoint's files take no time.

    Example:
        >>> cluster = sim.Topology.preset("dgx-a100", nodes=2)
        >>> cluster.world_size, cluster.nodes, cluster.gpus_per_node
        (16, 2, 8)
        >>> sim.run(lambda rank: dist.barrier(), 16, topology=cluster)
        <Run: 16 ranks on dgx-a100, ...>
    """

    fabric: Fabric
    gpu: GPU
    name: str = field(compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
    """Where its figures came from, and which of them are assumed."""
    library: Library | None = None
    """What software adds to the cost of the links. Presets and calibrations have one."""
    storage: SharedStorage | None = None
    """Where checkpoints go, if `with_storage` has given it one."""

    @classmethod
    def switch(
        cls,
        n: int,
        bandwidth: Quantity = BANDWIDTH,
        latency: Duration = LATENCY,
        *,
        gpu: str | GPU = "a100",
    ) -> Self:
        """Build a network in which each of `n` ranks has one link to one switch.

        `latency` is from rank to rank.

        Example:
            >>> sim.Topology.switch(4, "25 GB/s", "5 us").route(0, 3)
            [0, 'switch', 3]
        """
        return cls(recipes.switch(n, bandwidth, latency), find_gpu(gpu), "switch")

    @classmethod
    def ring(
        cls,
        n: int,
        bandwidth: Quantity = BANDWIDTH,
        latency: Duration = LATENCY,
        *,
        gpu: str | GPU = "a100",
    ) -> Self:
        """Build a network in which each rank is linked to the one before it and the one after.

        The figures are those of one link. A message goes the shorter way round.

        Example:
            >>> sim.Topology.ring(6).route(0, 4)
            [0, 5, 4]
        """
        return cls(recipes.ring(n, bandwidth, latency), find_gpu(gpu), "ring")

    @classmethod
    def full(
        cls,
        n: int,
        bandwidth: Quantity = BANDWIDTH,
        latency: Duration = LATENCY,
        *,
        gpu: str | GPU = "a100",
    ) -> Self:
        """Build a network in which every pair of ranks has its own link, for up to 4,096 ranks.

        Example:
            >>> sim.Topology.full(6).route(0, 4)
            [0, 4]
        """
        return cls(recipes.full(n, bandwidth, latency), find_gpu(gpu), "full")

    @classmethod
    def torus(
        cls,
        shape: Sequence[int],
        bandwidth: Quantity = BANDWIDTH,
        latency: Duration = LATENCY,
        *,
        gpu: str | GPU = "a100",
    ) -> Self:
        """Build a grid of ranks that wraps around, numbered row by row.

        It may have up to 16 axes, and the figures are those of one link. A message goes along one
        axis at a time, the shorter way round.

        Example:
            >>> sim.Topology.torus((4, 4)).route(0, 7)
            [0, 4, 7]
        """
        return cls(recipes.torus(shape, bandwidth, latency), find_gpu(gpu), "torus")

    @classmethod
    def from_links(
        cls,
        links: Iterable[Sequence[Any]],
        bandwidth: Quantity = BANDWIDTH,
        latency: Duration = LATENCY,
        *,
        world_size: int | None = None,
        gpu: str | GPU = "a100",
    ) -> Self:
        """Build any network of up to 4,096 ranks from a list of its links.

        A message takes the route with the fewest hops, and among those the quickest for 1 MiB.
        Ranks forward traffic as switches do.

        Args:
            links: Each is `(a, b)`, `(a, b, bandwidth)` or `(a, b, bandwidth, latency)`. An end
                that is a number is a rank, and a name is a switch.
            bandwidth: That of the links which give none.
            latency: That of the links which give none.
            world_size: The number of ranks, if some have no link.

        Example:
            >>> links = [(0, "left"), (1, "left"), (2, "right"), ("left", "right", "10 Gb/s")]
            >>> sim.Topology.from_links(links).route(0, 2)
            [0, 'left', 'right', 2]
        """
        fabric = recipes.from_links(links, bandwidth, latency, world_size)
        return cls(fabric, find_gpu(gpu), "links")

    @classmethod
    def cluster(
        cls,
        nodes: int,
        gpus_per_node: int | None = None,
        *,
        bandwidth: Quantity | None = None,
        latency: Duration | None = None,
        node: "Topology | None" = None,
        nics_per_node: int | None = None,
        nic_bandwidth: Quantity = "25 GB/s",
        nic_latency: Duration = LATENCY,
        oversubscription: float = 1,
        nodes_per_rack: int = 1,
        gpu: str | GPU | None = None,
    ) -> Self:
        """Build `nodes` equal machines, joined through their network cards (NICs).

        Ranks are numbered node by node. Between nodes, a message goes from its GPU through a NIC,
        the spine switch and the other GPU's NIC.

        Args:
            gpus_per_node: The GPUs on the switch inside a node. The default is 8.
            bandwidth: That of a GPU's link to this switch. The default is 300 GB/s.
            latency: From GPU to GPU inside a node. The default is 2 µs.
            node: Any topology of one node, in place of those three. Its library and its storage
                come with it.
            nics_per_node: Up to 64. The default is one for each GPU. With fewer, neighbouring GPUs
                share one.
            nic_bandwidth: That of one NIC.
            nic_latency: From GPU to GPU between nodes.
            oversubscription: How many times less bandwidth a rack has to the spine than all its
                NICs have together. Traffic within a rack stays off the spine.
            nodes_per_rack: The nodes that share one such link to the spine.

        Example:
            >>> cluster = sim.Topology.cluster(2, 4, nic_bandwidth="100 Gb/s")
            >>> cluster.bandwidth(0, 3) / 1e9, cluster.bandwidth(0, 4) / 1e9
            (300.0, 12.5)
        """
        if node is None:
            node = cls.switch(
                8 if gpus_per_node is None else gpus_per_node,
                "300 GB/s" if bandwidth is None else bandwidth,
                "2 us" if latency is None else latency,
            )
        elif not isinstance(node, Topology):
            raise TopologyError(f"node= takes a Topology, not {node!r}.")
        elif (gpus_per_node, bandwidth, latency) != (None, None, None):
            raise TopologyError("node= already sets gpus_per_node, bandwidth and latency.")
        network = (nics_per_node, nic_bandwidth, nic_latency, oversubscription, nodes_per_rack)
        fabric = recipes.cluster(nodes, node.fabric, *network)
        card = find_gpu(node.gpu if gpu is None else gpu)
        return cls(fabric, card, "cluster", library=node.library, storage=node.storage)

    @staticmethod
    def preset(name: str, nodes: int = 1, *, gpu: str | GPU | None = None) -> "Topology":
        """Build a cluster of well-known machines, each with 8 GPUs unless it is a rack.

        The first three are fitted to logs of nccl-tests, so their bandwidths are those that NCCL
        reaches. The NICs of "dgx-1" and all links of the others are assumed.

        - "dgx-1": V100s in a hybrid cube mesh of NVLinks, and 4 NICs of 100 Gb/s.
        - "dgx-a100": A100s on one switch, and 8 NICs of 200 Gb/s. `sim.run` uses it by default.
        - "dgx-h100": H100s on one switch that can reduce, and 8 NICs of 400 Gb/s.
        - "dgx-b200": The same with B200s, whose NVLinks are twice as fast.
        - "gb200-nvl72": A node is a rack of 72 B200s on one such switch, each with a NIC.
        - "pcie": A100s on two PCIe switches that the CPU joins, and one NIC of 100 Gb/s.
        - "ethernet": A100s on one switch at 32 GB/s, and one NIC of 10 Gb/s.

        Example:
            >>> sim.Topology.preset("dgx-h100", nodes=4)
            <Topology dgx-h100: 32 ranks on 4 nodes, h100>
        """
        if not isinstance(name, str) or name not in PRESETS:
            raise TopologyError(f"There is no preset {name!r}. {phrases.choices(name, PRESETS)}")
        table = {"name": name, "kind": "cluster", "nodes": nodes, **PRESETS[name]}
        return from_table(table | {"gpu": gpu or table["gpu"]})

    @property
    def world_size(self) -> int:
        """The number of GPUs, which is the most ranks that can run on it."""
        return self.fabric.graph.devices

    @property
    def nodes(self) -> int:
        """The number of machines. Anything but a cluster is one."""
        fabric = self.fabric.healthy if isinstance(self.fabric, Damaged) else self.fabric
        return fabric.nodes if isinstance(fabric, Cluster) else 1

    @property
    def gpus_per_node(self) -> int:
        """The number of GPUs in each machine."""
        return self.world_size // self.nodes

    def route(self, a: Endpoint, b: Endpoint) -> list[Endpoint]:
        """Return the ranks and switches that a message passes, from `a` to `b` inclusive.

        Each end is a rank or the name of a switch. Routes are fixed, and do not adapt to load.

        Raises:
            NoConnection: If no route joins the two.

        Example:
            >>> sim.Topology.preset("dgx-a100", nodes=2).route(1, 10)
            [1, 'node0/nic1', 'spine', 'node1/nic2', 10]
        """
        graph = self.fabric.graph
        return [a, *map(graph.label, graph.head(self._links(a, b)))]

    def bandwidth(self, a: Endpoint, b: Endpoint) -> float:
        """Return the bytes per second of the slowest link on the route from `a` to `b`."""
        return float(self.fabric.graph.bandwidth[self._links(a, b) >> 1].min(initial=np.inf))

    def latency(self, a: Endpoint, b: Endpoint) -> float:
        """Return the seconds that the links from `a` to `b` take for an empty message."""
        return float(self.fabric.graph.latency[self._links(a, b) >> 1].sum())

    def resized(
        self,
        nodes: int | None = None,
        gpus_per_node: int | None = None,
        *,
        nics_per_node: int | None = None,
    ) -> Self:
        """Return the same hardware with more or fewer nodes, or GPUs or NICs in each.

        Unless `nics_per_node` is given, the NICs keep their proportion to the GPUs, rounded up: a
        job on two GPUs of eight uses the NICs of those two.

        Raises:
            TopologyError: If nodes are asked of a topology that has no NICs, or if its wiring does
                not extend to that many GPUs.

        Example:
            >>> sim.Topology.preset("dgx-a100").resized(nodes=4, gpus_per_node=2)
            <Topology dgx-a100: 8 ranks on 4 nodes, a100>
        """
        fabric = self.fabric
        node = fabric.node if isinstance(fabric, Cluster) else fabric
        if gpus_per_node not in (None, self.gpus_per_node):
            node = _with_gpus(node, recipes.check_ranks(gpus_per_node, "A node"))
        if isinstance(fabric, Cluster):
            arguments = {**recipes.to_recipe(fabric), "node": recipes.to_recipe(node)}
            arguments["nodes"] = fabric.nodes if nodes is None else nodes
            in_proportion = -(-fabric.nics_per_node * node.graph.devices // self.gpus_per_node)
            nics = min(in_proportion, recipes.MAX_NICS) if nics_per_node is None else nics_per_node
            resized = recipes.from_recipe(arguments | {"nics_per_node": nics})
            notes = [note for note in self.notes if not note.startswith(_RESIZED)]
            if notes and (node, nics) != (fabric.node, fabric.nics_per_node):
                gpus = phrases.counted(node.graph.devices, "GPU")
                notes.append(f"{_RESIZED} {gpus} and {phrases.counted(nics, 'NIC')}.")
                return replace(self, fabric=resized, notes=tuple(notes))
            return replace(self, fabric=resized)
        if nodes not in (None, 1) or nics_per_node is not None:
            raise TopologyError(
                f"{self!r} has no NICs to join nodes with. "
                f"Use Topology.cluster({nodes or 2}, node=topology)."
            )
        return replace(self, fabric=node)

    def with_storage(
        self,
        bandwidth: Quantity | None,
        latency: Duration = 0,
        *,
        rank_bandwidth: Quantity = "unlimited",
    ) -> Self:
        """Return the same network with storage, so that checkpoints take time. None removes it.

        Ranks reach the storage by links of its own, and so take nothing from their collectives.

        Args:
            bandwidth: That of the whole storage. The reads and writes under way share it fairly.
            latency: What each read or write waits before its bytes flow.
            rank_bandwidth: The most that one rank gets.

        Example:
            >>> print(sim.Topology.switch(4).with_storage("2 GB/s", rank_bandwidth="1 GB/s"))
            <Topology switch: 4 ranks, a100>
              Storage: 2 GB/s shared, at most 1 GB/s a rank
        """
        if bandwidth is None:
            return replace(self, storage=None)
        return replace(self, storage=SharedStorage.of(bandwidth, latency, rank_bandwidth))

    def save(self, path: fileio.PathLike) -> None:
        """Write a TOML file with every figure spelled out, which `Topology.load` reads.

        The file is replaced atomically. You may edit it, if you leave its closing `[end]` table.

        Example:
            >>> sim.Topology.ring(4).save("ring.toml")
            >>> sim.Topology.load("ring.toml") == sim.Topology.ring(4)
            True
        """
        files.write_table(path, to_table(self))

    @staticmethod
    def load(
        path: fileio.PathLike,
        *,
        gpu: str | GPU | None = None,
        nvlink_bandwidth: Quantity | None = None,
        pcie_bandwidth: Quantity | None = None,
        nic_bandwidth: Quantity | None = None,
        nics_per_node: int | None = None,
    ) -> "Topology":
        """Read a TOML file, as `save` writes it, or the output of `nvidia-smi topo -m`.

        That output gives a cluster of one node, which `resized` multiplies. It names no GPU and no
        speed, so the keywords give them, and `notes` lists what was assumed for the rest. With a
        TOML file, only `gpu` is allowed.

        Args:
            gpu: The default is guessed from the numbers of NVLinks.
            nvlink_bandwidth: That of one NVLink, each way. The default is 25 GB/s.
            pcie_bandwidth: That of a PCIe link. The default is what is usual with the GPU.
            nic_bandwidth: That of one NIC. The default is what is usual with the GPU.
            nics_per_node: The default counts the NICs that are the nearest to some GPU.

        Raises:
            FileError: If the file cannot be opened.
            InvalidFormat: If it has a mistake, is damaged, is newer, or is over 16 MiB.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("topo.txt").write_text('''
            ...       GPU0  GPU1
            ... GPU0   X    NV12
            ... GPU1  NV12   X
            ... ''')
            >>> sim.Topology.load("topo.txt").resized(nodes=4)
            <Topology topo: 8 ranks on 4 nodes, a100>
        """
        table = files.read_table(
            path,
            gpu=gpu,
            nvlink_bandwidth=nvlink_bandwidth,
            pcie_bandwidth=pcie_bandwidth,
            nic_bandwidth=nic_bandwidth,
            nics_per_node=nics_per_node,
        )
        try:
            return from_table(table)
        except (TypeError, ValueError) as error:
            raise InvalidFormat(f"{path} does not describe a topology: {error}") from error

    def __repr__(self) -> str:
        size = phrases.counted(self.world_size, "rank")
        nodes = f" on {self.nodes:,} nodes" if self.nodes > 1 else ""
        return f"<Topology {self.name}: {size}{nodes}, {self.gpu.name}>"

    def __str__(self) -> str:
        lines = (f"Storage: {self.storage}", *self.notes) if self.storage else self.notes
        return repr(self) + phrases.bullets(lines, len(lines))

    def _links(self, a: Endpoint, b: Endpoint) -> Array:
        src, dst = vertex_of(self, a), vertex_of(self, b)
        return self.fabric.paths(np.array([src]), np.array([dst]), np.array([0]))[1]


def preset_for(name: str, ranks: int) -> Topology:
    """Return a preset with as many nodes as the ranks need."""
    return Topology.preset(name, nodes=-(-ranks // gpus_per_node(name)))


def with_process_per_gpu(topology: Topology) -> Topology:
    """Give a preset whose logs drove all GPUs from one thread the overhead of a training job."""
    old, new = (library.from_table(table) for table in (ONE_THREAD, PROCESS_PER_GPU))
    software = topology.library
    if not software or any(getattr(software, name) != getattr(old, name) for name in ONE_THREAD):
        return topology
    overhead = {name: getattr(new, name) for name in PROCESS_PER_GPU}
    return replace(topology, library=replace(software, **overhead))


def reducing_switches(topology: Topology) -> Callable[[int], str] | None:
    """Return a function from a node to its switch's name, if switches can reduce."""
    fabric = topology.fabric
    node = fabric.node if isinstance(fabric, Cluster) else fabric
    can_reduce = topology.library and topology.library.kernel("all_reduce", "in_switch")
    if can_reduce and isinstance(node, Switch):
        return lambda node: fabric.graph.switches[node]
    return None


def vertex_of(topology: Topology, end: Endpoint) -> int:
    """Return the number, in the topology's graph, of a rank or a named switch."""
    size, switches = topology.world_size, topology.fabric.graph.switches
    if isinstance(end, str):
        if end not in switches:
            known = phrases.choices(end, switches[:20]) if switches else "It has no switches."
            raise TopologyError(f"{topology!r} has no switch {end!r}. {known}")
        return size + switches.index(end)
    if not 0 <= units.whole(end, "A rank") < size:
        raise InvalidRank(end, size, message=f"{topology!r} has no rank {end}.")
    return int(end)


def to_table(topology: Topology) -> dict[str, Any]:
    """Return plain data with every figure spelled out, which a later preset cannot change."""
    return {
        "name": topology.name,
        "notes": list(topology.notes),
        **recipes.to_recipe(topology.fabric),
        "gpu": asdict(topology.gpu),
        **({"library": library.to_table(topology.library)} if topology.library else {}),
        **({"storage": asdict(topology.storage)} if topology.storage else {}),
    }


def from_table(table: dict[str, Any]) -> Topology:
    """Build a topology from plain data, as `to_table`, a file or a preset gives it."""
    recipe = dict(table)
    name, gpu = recipe.pop("name", recipe.get("kind")), recipe.pop("gpu", "a100")
    gpu = _gpu_from_table(gpu) if isinstance(gpu, dict) else find_gpu(gpu)
    notes = recipe.pop("notes", [])
    if not isinstance(notes, list) or not all(isinstance(note, str) for note in notes):
        raise TopologyError(f"The field 'notes' must be a list of texts, not {notes!r:.60}.")
    software = library.from_table(recipe.pop("library")) if "library" in recipe else None
    storage = SharedStorage.from_table(recipe.pop("storage")) if "storage" in recipe else None
    return Topology(recipes.from_recipe(recipe), gpu, str(name), tuple(notes), software, storage)


def _gpu_from_table(table: dict[str, Any]) -> GPU:
    known = [figure.name for figure in fields(GPU)]
    for name in table:
        if name not in known:
            raise TopologyError(f"[gpu] has no field {name!r}. {phrases.choices(name, known)}")
    return GPU(**table)


def _with_gpus(node: Fabric, n: int) -> Fabric:
    match node:
        case Switch(_, bandwidth, latency):
            return recipes.switch(n, bandwidth, latency)
        case Full(_, bandwidth, latency):
            return recipes.full(n, bandwidth, latency)
        case Torus((_,), bandwidth, latency):
            return recipes.ring(n, bandwidth, latency)
        case Links(size, links) if n < size:
            return Links(n, tuple(link for link in links if not {*link[:2]} & {*range(n, size)}))
    raise TopologyError(f"There is no one way to wire this node for {n} GPUs. Build it anew.")
