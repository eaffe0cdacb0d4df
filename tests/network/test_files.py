from pathlib import Path

import pytest

from simulators import GPU, Topology, errors
from simulators.network.library import CollectiveKernel, Library

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "topology-v1.toml"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "net.toml").write_bytes(text.encode(encoding))
        return Topology.load(tmp_path / "net.toml")

    return load


def test_round_trip(topology, tmp_path):
    topology.save(tmp_path / "net.toml")
    loaded = Topology.load(str(tmp_path / "net.toml"))
    assert (loaded, loaded.name, loaded.notes) == (topology, topology.name, topology.notes)


def test_a_version_1_file_opens_whole():
    links = [(0, "pcie"), (1, "pcie"), (2, "pcie", 16e9), (0, 1, 50e9, 1e-6)]
    loaded = Topology.load(VERSION_1)
    assert loaded.name == "teaching cluster"
    assert loaded == Topology.cluster(
        4,
        node=Topology.from_links(links, 32e9, 1.5e-6),
        nics_per_node=2,
        nic_bandwidth=12.5e9,
        nic_latency=1e-5,
        oversubscription=2.5,
        nodes_per_rack=2,
        gpu=GPU(name="small", flops=1e14, memory_bandwidth=1e12, memory=24 * 2**30),
    )


@pytest.mark.parametrize("version", [2, 3])
def test_a_file_with_a_library_opens_whole(version):
    loaded = Topology.load(VERSION_1.with_name(f"topology-v{version}.toml"))
    kernels = (
        CollectiveKernel("ring", latency_growth=1.5),
        CollectiveKernel("in_switch", 0.9, 0.85, 4, 2e-5),
    )
    assert loaded.library == Library(1e-5, 3, 2e6, 2, 2**17, 1e-6, 3e-6, 360e9, kernels, True)
    assert loaded.fabric == Topology.cluster(2, 8, bandwidth=360e9, latency=5e-7).fabric
    assert str(loaded) == "<Topology measured: 16 ranks on 2 nodes, h100>\n  One note.\n  Another."


@pytest.mark.parametrize(
    ("library", "message"),
    [
        ("library = 3", r"\[library\] must be a table"),
        ("[library]\noverheads = 1", "no field 'overheads'.*mean 'overhead'"),
        ("[library]\noverhead = '3 GB'", r"\[library\] overhead"),
        ("[library]\nlatency_growth = 0.5", "latency_growth must be a number, 1 or more"),
        ("[library]\nonly_kernels = 'yes'", "must be true or false"),
        ("[library]\nkernels = ['ring']", "kernels must be a table"),
        ("[library.kernels.tree]", "no kernel 'tree'"),
        (
            "[library.kernels.ring]\nefficiency = 95",
            r"kernels.ring\] efficiency must be.*at most 1",
        ),
        ("notes = 'fast'", "'notes' must be a list"),
    ],
)
def test_mistakes_in_a_library(load, library, message):
    with pytest.raises(errors.InvalidFormat, match=message):
        load(f'kind = "switch"\nn = 2\n{library}')


def test_a_short_file_takes_the_defaults(load):
    assert load('kind = "ring"\nn = 6\ngpu = "v100"') == Topology.ring(6, gpu="v100")


def test_a_file_saved_on_windows(load):
    text = VERSION_1.read_text(encoding="utf-8").replace("\n", "\r\n")
    assert load(text, "utf-8-sig") == Topology.load(VERSION_1)
    with pytest.raises(errors.InvalidFormat, match="save it as UTF-8"):
        load(text, "utf-16")
    with pytest.raises(errors.InvalidFormat, match="the field 'name' is not UTF-8"):
        load('kind = "ring"\nn = 2\nname = "Zürich"', "cp1252")


def test_toml_pasted_with_what_was_around_it(load):
    text = '```toml\nme@box:~$ cat net.toml\n# GPU0 X NV1\nkind = "ring"\nn = 2\n```\n'
    assert load(text) == Topology.ring(2)


def test_toml_takes_another_gpu_but_no_speeds():
    assert Topology.load(VERSION_1, gpu="h100").gpu.name == "h100"
    with pytest.raises(errors.TopologyError, match="nic_bandwidth= is for .* is TOML"):
        Topology.load(VERSION_1, nic_bandwidth="1 GB/s")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("n = 4", "'kind' is missing"),
        ('kind = "ring"\nn = 4\nbandwidth = 10 GB/s', "line 3"),
        ("# nThread 1\n8 2 float sum", "neither the output of `nvidia-smi topo -m` nor valid TOML"),
        ('kind = "Ring"', "Did you mean 'ring'"),
        ('kind = ["ring"]', "The field 'kind'"),
        ('kind = "ring"', "needs the field 'n'"),
        ('kind = "ring"\nn = "4"', "number of ranks must be a whole number, not '4'"),
        ('kind = "ring"\nn = 4\nbandwith = 1', "no field 'bandwith'. Did you mean 'bandwidth'"),
        ('kind = "ring"\nn = 4\nlatency = true', "latency must be a number"),
        ('kind = "ring"\nn = 4\nnode = 1', "no field 'node'"),
        ('kind = "ring"\nn = 4\ngpu = 3', "no GPU 3"),
        ('kind = "ring"\nn = 4\n[gpu]\nram = 1', r"\[gpu\] has no field 'ram'"),
        ('kind = "ring"\nn = 4\n[gpu]\nflops = [1]', "flops must be a number"),
        ('kind = "links"\nlinks = 3', "links must be a list"),
        ('kind = "links"\n[[links]]\na = 0\nb = 1', r"A link is \(a, b\)"),
        ('kind = "cluster"\nnodes = 2\ngpus_per_node = 8', r"needs a \[node\] table"),
        ('kind = "cluster"\nnodes = 2\nnode = "dgx-1"', r"needs a \[node\] table"),
        ('kind = "cluster"\nnodes = 2\n[node]\nn = 8', r"In \[node\]: The field 'kind'"),
        ('format = "something else"', "the field 'format'"),
        ('version = "1"', "the field 'version' must be a number"),
        ('version = 5\nkind = "dragonfly"', "version 5, and this release reads up to 4"),
    ],
)
def test_a_bad_file_names_the_field_or_line(load, text, message):
    with pytest.raises(errors.InvalidFormat, match=rf"net\.toml.*{message}"):
        load(text)


def test_a_missing_file_or_folder(tmp_path):
    with pytest.raises(errors.FileError, match="Cannot read .*absent"):
        Topology.load(tmp_path / "absent.toml")
    with pytest.raises(errors.FileError, match="Cannot write .*absent"):
        Topology.ring(3).save(tmp_path / "absent" / "net.toml")


def test_a_card_keeps_the_memory_that_it_was_saved_with(load):
    text = 'version = 2\nkind = "switch"\nn = 2\n[gpu]\nname = "a100"\nmemory = 80000000000.0'
    assert load(text).gpu.memory == 80e9
