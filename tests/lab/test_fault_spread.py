"""The injector's table, against what the ranks themselves say that they got."""

import copy
import re
from dataclasses import dataclass
from random import Random

import numpy as np
import pytest

import lab
import simulators as sim
from simulators import dist, nn, parallel
from simulators.bugs.results import difference, shown


def turned(injector, **values):
    for name, value in values.items():
        injector.controls[name].value = value
    return injector


def numbers_in(ranks):
    """[0, 2, 3] from the words "ranks 0, 2-3"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", ranks)
    return [rank for first, last in spans for rank in range(int(first), int(last or first) + 1)]


def table(injector, name="ranks"):
    rows = injector._scene["spread"][name]
    return {rank: words for who, *words in rows for rank in numbers_in(who)}


def test_a_nan_is_followed_from_a_reduce_through_a_broadcast():
    def descend(rank):
        w = np.full(8, 2, "float32")
        for _ in range(5):
            sim.compute("1 ms")
            dist.reduce(g := w - 1, dst=0)
            w -= 0.1 * g
            dist.broadcast(w, src=0)
        return w.sum()

    made = turned(lab.FaultInjector(descend, fault="NaN"), target=(1, 0), nth=2)
    assert "ranks 1-3: finished (reached: at 3.206 ms: its broadcast gave it other" in repr(made)
    assert f"result of ranks 0-3: healthy {8 * (1 + 0.6**5):.4g}, faulty nan" in repr(made)
    assert "Later calls spread that to ranks 1-3." in repr(made)
    assert {"8.622", "nan"} < {text.get_text() for text in made.figure().axes[1].texts}


def random_calls(rank, seed):
    """It prints every number that it gets, and when. It returns nothing."""
    random, x = Random(seed), np.arange(4, dtype="float32") + rank + 1
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    for _ in range(4):
        a, b = random.sample(range(4), 2)
        own = sim.tensor(x) if random.random() < 0.5 else x.copy()
        parts, got = [copy.deepcopy(own) for _ in range(4)], [own]
        match random.choice(
            ["message", "broadcast", "reduce", "gather", "scatter", "pair", "object"]
        ):
            case "message":
                got = got if rank == b else []
                if rank in (a, b):
                    (dist.isend(own, b) if rank == a else dist.irecv(own, a)).wait()
            case "broadcast":
                dist.broadcast(own, a, async_op=True).wait()
            case "reduce":
                dist.reduce(own, a, dist.ReduceOp.MAX)
            case "gather":
                dist.gather(own, parts if rank == a else None, a)
                got = parts if rank == a else []
            case "scatter":
                dist.scatter(own, [own + i for i in range(4)] if rank == a else None, a)
            case "pair":
                dist.all_reduce(own, group=pair)
            case "object":
                dist.broadcast_object_list(got := [x.tolist()], a)
        print(f"{sim.now():.9f}", [np.asarray(part).tolist() for part in got])
        if random.random() < 0.7 and got:  # else what it got is thrown away
            x = np.sum([np.asarray(part, "float32") for part in got], axis=0)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_a_rank_is_reached_exactly_if_it_got_other_numbers_or_at_other_times(seed):
    made = lab.FaultInjector(random_calls, args=[seed], fault="NaN")
    targets = [target for _, target in made.controls["target"].options]
    for fault, target in zip(["NaN", "BitFlip", "Delay", "NaN"], targets, strict=False):
        turned(made, fault=fault, target=target, nth=0)
        if made.faulty.error is None:  # a damaged pickle is refused
            pairs = enumerate(zip(made.healthy.output, made.faulty.output, strict=True))
            changed = {rank for rank, (before, after) in pairs if before != after}
            assert {rank for rank, words in table(made).items() if words[0] != "no"} == changed
            assert made._scene["spread"]["note"] == ""


def test_a_result_that_differs_for_no_reason_in_the_run_is_not_called_unreached():
    def unseeded(rank):
        dist.broadcast(np.ones(1), 0)
        return np.random.default_rng().random() if rank == 2 else 0

    made = turned(lab.FaultInjector(unseeded, 3, fault="Drop"), nth=1)
    assert [words[0] for _, words in sorted(table(made).items())] == ["no", "no", "in its result"]
    assert "unseeded generator" in made._scene["spread"]["note"]


@dataclass
class Outcome:
    loss: float


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda v: v, "it is 1.0000001, not 1"),
        (lambda v: {"w": [0, np.array([np.nan, v])]}, "['w'][1][1] is 1.0000001, not 1"),
        (lambda v: sim.full((2, 9), v), "[0, 0] is 1.0000001, not 1; 18 of 18 differ"),
        (lambda v: (Outcome(v), sim.empty(3, device="meta")), "[0].loss is 1.0000001, not 1"),
        (lambda v: nn.ParameterList([nn.Parameter(sim.tensor(v))]), ".0 is 1.0000001, not 1"),
    ],
)
def test_results_are_compared_by_their_numbers_and_shown_without_addresses(make, words):
    assert difference(make(1.0), make(1.0)) is difference(make(np.nan), make(np.nan)) is None
    assert difference(make(1.0), make(1.0000001)) == words
    assert shown(make(1.0)) == shown(make(1.0000001))


def test_a_model_that_was_only_delayed_is_the_same():
    def train(rank):
        model = parallel.DistributedDataParallel(nn.Linear(2, 2))
        model(sim.randn(2)).sum().backward()
        return model

    assert table(lab.FaultInjector(train, 2, fault="Delay"), "results")[0][2] == "the same"


def chain(rank):
    x = np.ones(4)
    for _ in range(3):
        sim.compute("1 ms")
        if rank < 3:
            dist.recv(x, rank + 1)
        if rank > 0:
            dist.send(x, rank - 1)


@pytest.mark.parametrize("program", [None, chain])
@pytest.mark.parametrize("fault", ["Freeze", "Drop", "Truncate"])
def test_the_table_and_the_error_agree_on_who_gave_up_and_who_waits_for_whom(program, fault):
    made = lab.FaultInjector(program, fault=fault)
    fates, error = {rank: words[1] for rank, words in table(made).items()}, str(made.faulty.error)
    [first] = [rank for rank, fate in fates.items() if "ending the run" in fate]
    assert numbers_in("".join(re.findall(r" on rank (\d+) at ", error))) in ([first], [])
    for rank, peer in re.findall(r"rank (\d) waits in \w+ (?:to|from) (rank \d)", error):
        assert f"waiting for {peer}" in fates[int(rank)]
    for ranks in re.findall(r"ranks ([-, \d]+) wait in all_reduce", error):
        [late] = re.findall(r"simulated time for (?:a message from )?rank (\d)", error)
        for rank in numbers_in(ranks):
            awaited = "its own message" if rank == int(late) else f"rank {late}"
            assert f"waiting for {awaited}" in fates[rank]


def test_only_the_bits_of_the_struck_transfer_are_on_offer():
    def mixed(rank):
        dist.barrier(algorithm="recursive_doubling")  # it is empty, so a flip takes the next
        for dtype in ("float16", "float64", "bool", "uint8"):
            (dist.recv if rank else dist.send)(np.ones(2, dtype), 1 - rank)

    made = lab.FaultInjector(mixed, 2, fault="BitFlip")
    for nth, bits in enumerate([16, 16, 64, 1, 8]):
        turned(made, target=(0, 1), nth=nth)
        assert [bit for _, bit in made.controls["size"].options] == list(range(bits))
        turned(made, size=bits - 1)
        calls = [row for row in made.healthy.calls if row["rank"] == 1]
        assert made.faulty.faults[0]["start"] == pytest.approx(calls[max(nth, 1)]["transfer_start"])


def test_after_an_interrupt_the_controls_are_those_of_the_figures(monkeypatch):
    made = lab.FaultInjector(chain, fault="Straggler")
    before = repr(made), made.code, made.faulty

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(sim, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        made.controls["fault"].value = "BitFlip"
    monkeypatch.undo()
    assert (repr(made), made.code, made.faulty) == before
    assert (made.controls["fault"].value, made.controls["size"].value) == ("Straggler", 2)
    made.controls["size"].value = 3
    assert "slowdown=3" in made.code
