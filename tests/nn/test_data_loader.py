"""The data loader, against PyTorch's, and with the warnings about samplers."""

from collections import namedtuple

import numpy as np
import pytest

import simulators as sim
from simulators import errors, parallel
from simulators.utils.data import DataLoader, TensorDataset
from simulators.warnings import RepeatedOrder, RepeatedSamples, UnequalShuffles

Pair = namedtuple("Pair", "left right")

DATASETS = [
    lambda T: T.utils.data.TensorDataset(T.arange(14.0).view(7, 2), T.arange(7)),
    lambda T: [(T.full((2,), i), i, i / 2, i > 2, f"word {i}") for i in range(7)],
    lambda T: [
        {"x": np.full(3, i, "float32"), "y": [np.int32(i), np.float64(i)]} for i in range(7)
    ],
    lambda T: [Pair(i, {"inner": np.eye(2) * i}) for i in range(7)],
    lambda T: T.arange(7),
]
OPTIONS = [
    {},
    {"batch_size": 3},
    {"batch_size": 3, "drop_last": True},
    {"batch_size": 7, "drop_last": True},
    {"batch_size": 9, "drop_last": True},
    {"batch_size": 2, "sampler": [6, 0, 0]},
    {"batch_sampler": [[1, 2], [5]]},
    {"batch_size": 4, "collate_fn": len},
    {"batch_size": None, "collate_fn": lambda example: "one"},
]


def plain(value):
    if hasattr(value, "tolist"):
        return str(value.dtype).removeprefix("torch."), value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (type(value), [*map(plain, value)]) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("make", DATASETS)
def test_batches_are_pytorchs(make):
    torch = pytest.importorskip("torch")
    for options in OPTIONS:
        ours, theirs = (T.utils.data.DataLoader(make(T), **options) for T in (sim, torch))
        assert (len(ours), plain(list(ours))) == (len(theirs), plain(list(theirs))), options


def two_epochs(rank, seed=None, own_stream=False):
    generator = sim.Generator().manual_seed(seed) if own_stream else None
    if seed is not None and not own_stream:
        sim.manual_seed(seed)
    loader = DataLoader(range(20), 6, shuffle=True, collate_fn=list, generator=generator)
    return [[index for batch in loader for index in batch] for _ in range(2)]


def test_shuffles_follow_the_seeds():
    [first, second], other = orders = sim.run(two_epochs, 2).results
    assert sorted(first) == sorted(second) == list(range(20))
    assert first not in (second, other[0])
    assert orders == sim.run(two_epochs, 2, device="meta").results
    assert orders != sim.run(two_epochs, 2, seed=1).results
    for own_stream in False, True:
        one, two = sim.run(two_epochs, 2, args=(5, own_stream)).results
        assert one == two


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tcp", "dask"])
def test_shuffles_are_the_same_on_every_backend(backend):
    assert sim.run(two_epochs, 2, backend=backend).results == sim.run(two_epochs, 2).results


def test_batches_cost_the_same_on_shapes_alone():
    outside = TensorDataset(sim.ones(10, 3), sim.arange(10))

    def program(rank):
        batches = [*DataLoader(outside, 4, True), *DataLoader([(np.ones(2), 1)] * 5, 2)]
        return [(x.shape, y.shape, x.device == sim.device()) for x, y in batches], sim.now()

    assert sim.run(program, 1).results == sim.run(program, 1, device="meta").results


def epochs(rank, set_epoch=True, seed_by_rank=False, shuffle=True):
    dataset = TensorDataset(sim.arange(11))
    sampler = parallel.DistributedSampler(dataset, shuffle=shuffle, seed=100 * rank * seed_by_rank)
    loader = DataLoader(dataset, 4, sampler=sampler, num_workers=2, pin_memory=True)
    next(iter(DataLoader(dataset, sampler=sampler)))  # a look at one batch is no epoch
    for epoch in range(2):
        if set_epoch:
            loader.sampler.set_epoch(epoch)
        seen = [index for [x] in loader for index in x.tolist()]
    return seen


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_distributed_sampler_deals_every_example(ranks):
    run = sim.run(epochs, ranks)
    assert {index for seen in run.results for index in seen} == set(range(11))
    assert not run.warnings


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ((False,), RepeatedOrder),
        ((True, True), UnequalShuffles),
        ((True, False, False), RepeatedSamples),
    ],
)
def test_a_samplers_mistakes_are_seen_through_a_loader(arguments, warning):
    with pytest.warns(warning):
        sim.run(epochs, 2, args=arguments)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: DataLoader([1], 0), errors.InvalidOperation, "1 or more"),
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), errors.InvalidOperation, "sampler"),
        (lambda: DataLoader([1], 2, batch_sampler=[]), errors.InvalidOperation, "place of"),
        (lambda: DataLoader(iter([1])), TypeError, "__getitem__"),
        (lambda: [*DataLoader([None])], TypeError, "collate_fn"),
        (lambda: [*DataLoader([[1], [2, 3]], 2)], errors.DataError, "from 1 to 2 items"),
        (lambda: [*DataLoader([np.ones(1), np.ones(2)], 2)], errors.DataError, "ragged"),
        (lambda: TensorDataset(sim.ones(2), sim.ones(3)), errors.ShapeMismatch, "2 rows meet 3"),
        (lambda: TensorDataset(np.ones(2)), TypeError, "needs a Tensor"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_examples_that_are_not_batched_become_tensors_too():
    [example] = DataLoader(
        [{"pair": Pair(np.ones(2), np.str_("a")), "rest": (np.int32(3), 4)}], None
    )
    assert isinstance(example["pair"].left, sim.Tensor)
    assert example["pair"].right == "a"
    assert [type(x) for x in example["rest"]] == [sim.Tensor, int]
