"""The exercises of lesson 19, on mixtures of experts and long context."""

from collections.abc import Callable
from typing import Any

import numpy as np

import simulators as sim
from lab.exercises.attempt import Attempt, Unmet
from lab.exercises.checking import exercise
from lab.exercises.differences import brief, difference
from simulators import Tensor, dist, parallel
from simulators.arrays import Array

WIDTH = 128  # of a token that goes to an expert
RING_SLACK = 1.25  # times the time of parallel.ring_attention


def through_experts(tokens: sim.Tensor, choices: sim.Tensor, expert: sim.nn.Module) -> sim.Tensor:
    sent = (choices[:, None] == sim.arange(dist.get_world_size())).sum(0)
    received = sim.empty_like(sent)
    dist.all_to_all_single(received, sent)
    to_each, from_each = sent.tolist(), received.tolist()

    order = choices.argsort()
    arrived = tokens.new_empty(sum(from_each), tokens.size(1))
    dist.all_to_all_single(arrived, tokens[order], from_each, to_each)
    returned = sim.empty_like(tokens)
    dist.all_to_all_single(returned, expert(arrived), to_each, from_each)
    return returned[order.argsort()]


@exercise(
    "Dispatch and combine",
    hint="It takes three calls of all_to_all_single: the counts, the tokens and the results. Sort "
    "the tokens with order = choices.argsort(), which order.argsort() undoes. On the way back, the "
    "two lists of sizes change places.",
    solution=through_experts,
)
def dispatch_and_combine(attempt: Attempt) -> None:
    # In the second case nobody chooses the last expert.
    for lengths, shares in [((9, 9, 9), (0.5, 0.3, 0.2)), ((40, 25, 33, 18), (0.6, 0.1, 0.3, 0))]:
        generator = np.random.default_rng(0)
        tokens = [generator.standard_normal((length, WIDTH), "float32") for length in lengths]
        choices = [generator.choice(len(shares), length, p=shares) for length in lengths]
        _check_the_routing(attempt, tokens, choices)
    leaving = sum(int((own != rank).sum()) for rank, own in enumerate(choices))
    attempt.limit_bytes(round(1.1 * 2 * leaving * WIDTH * sim.float32.itemsize))


def _check_the_routing(attempt: Attempt, tokens: list[Array], choices: list[Array]) -> None:
    ranks = len(tokens)
    weights = np.random.default_rng(1).standard_normal((ranks, WIDTH, WIDTH), "float32") / WIDTH

    def program(rank: int) -> Any:
        expert = sim.nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        expert.weight.copy_(sim.tensor(weights[rank]))
        return attempt.answer(sim.tensor(tokens[rank]), sim.tensor(choices[rank]), expert)

    def outputs(experts: Any) -> list[Array]:
        """Each rank's results, if its tokens go through these experts."""
        pairs = zip(tokens, experts, strict=True)
        return [(weights[chosen] @ own[..., None])[..., 0] for own, chosen in pairs]

    right, orders = outputs(choices), [np.argsort(own, kind="stable") for own in choices]
    results = attempt.run(program, ranks).results
    for rank, got in enumerate(results):
        if not isinstance(got, Tensor):
            raise Unmet(f"Return the outputs as a tensor, and not {brief(got)}.")
        attempt.require(
            got.shape == right[rank].shape,
            f"Rank {rank} has {len(tokens[rank])} tokens, but returns the shape {tuple(got.shape)}."
            " Each result must go back to the rank that its token came from.",
        )
    mistakes = {
        "Every token went through the expert of its own rank.": outputs(range(ranks)),
        "The rows are right, but still in the order of their experts. Undo the sort.": [
            rows[order] for rows, order in zip(right, orders, strict=True)
        ],
        "The rows are sorted twice. To undo x[order], index with order.argsort().": [
            rows[order][order] for rows, order in zip(right, orders, strict=True)
        ],
        "The tokens were sent unsorted. all_to_all_single gives its first rows to rank 0.": outputs(
            map(np.sort, choices)
        ),
        "The tokens came back as they were. Call the expert on those that arrive.": tokens,
    }
    attempt.expect(right, atol=1e-5, name="output", mistakes=mistakes)


def merge(
    a: sim.Tensor, lse_a: sim.Tensor, b: sim.Tensor, lse_b: sim.Tensor
) -> tuple[sim.Tensor, sim.Tensor]:
    largest = sim.maximum(lse_a, lse_b)
    lse = largest + ((lse_a - largest).exp() + (lse_b - largest).exp()).log()
    return (lse_a - lse).exp().unsqueeze(-1) * a + (lse_b - lse).exp().unsqueeze(-1) * b, lse


OUT_OF_RANGE = (
    "It is right for small scores. But in float32, exp is infinite above 88 and zero below -104. "
    "Subtract the larger log-sum-exp from both before you take it."
)


@exercise(
    "Merge two attentions",
    hint="The weights depend only on lse_a - lse_b, so you may subtract the larger from both, and "
    "add it to the new log-sum-exp afterwards. unsqueeze(-1) gives a weight to a whole row.",
    solution=merge,
)
def merge_two_attentions(attempt: Attempt) -> None:
    draw = np.random.default_rng(0).standard_normal
    scores, values = draw((2, 5, 9)), draw((2, 9, 4))
    # The same shift of all scores changes no weight. The last two make one block count for nothing.
    for shifts in [(0, 0), (200, 200), (-200, -200), (0, 200), (200, 0)]:
        shifted = scores + np.repeat(shifts, (3, 6))
        a, b = (_attend(shifted[..., keys], values[:, keys]) for keys in (slice(3), slice(3, 9)))
        got = attempt.call(*(sim.tensor(x, dtype=sim.float32) for x in (*a, *b)))
        wanted = _attend(shifted, values)
        if fault := difference(got, wanted, rtol=1e-5, atol=1e-4, at=("output", "lse")):
            advice = OUT_OF_RANGE if any(shifts) else _slip_in_the_merge(got, a, b)
            raise Unmet(f"With scores of about {shifts[0]} and {shifts[1]}, {fault}.\n{advice}")


def _attend(scores: Array, values: Array) -> tuple[Array, Array]:
    lse = np.logaddexp.reduce(scores, axis=-1)
    return np.exp(scores - lse[..., None]) @ values, lse


def _slip_in_the_merge(got: Any, first: tuple[Array, Array], second: tuple[Array, Array]) -> str:
    if not isinstance(got, tuple | list) or len(got) != 2:
        return "The next merge needs the log-sum-exp of both blocks, so return that too."
    (a, lse_a), (b, lse_b), (output, lse) = first, second, got
    total = np.logaddexp(lse_a, lse_b)

    def mixed(of_a: Any, of_b: Any) -> Any:
        return (of_a[..., None] * a + of_b[..., None] * b) / (of_a + of_b)[..., None]

    sum_a, sum_b = np.exp(lse_a), np.exp(lse_b)
    for found, mistaken, advice in [
        (output, (a + b) / 2, "That is the plain mean, but one block may matter far more."),
        (output, mixed(lse_a, lse_b), "The weights are the sums, and not their logarithms."),
        (output, mixed(sum_b, sum_a), "Each block has been given the other's weight."),
        (lse, lse_a + lse_b, "To add logarithms multiplies the sums, which must be added."),
        (lse, np.maximum(lse_a, lse_b), "That is the larger of the two. Both sums count."),
        (lse, np.exp(total), "That is the sum itself. Return its logarithm."),
        (lse, total - np.maximum(lse_a, lse_b), "Add the maximum that you took off back on."),
        (lse, total[..., None], "Keep the shape of lse_a, so that it can be merged again."),
    ]:
        if not difference(found, mistaken, rtol=1e-4, atol=1e-4):
            return advice
    return (
        "Each block's weight is its share of exp(lse_a) + exp(lse_b), and lse is the log of that."
    )


def ring(q: sim.Tensor, k: sim.Tensor, v: sim.Tensor) -> sim.Tensor:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    here, outputs, lses = sim.stack([k, v]), [], []
    for step in range(ranks):
        arriving, works = sim.empty_like(here), []
        if step < ranks - 1:
            send = dist.P2POp(dist.isend, here, (rank + 1) % ranks)
            receive = dist.P2POp(dist.irecv, arriving, (rank - 1) % ranks)
            works = dist.batch_isend_irecv([send, receive])
        output, lse = sim.nn.functional.attention_with_logsumexp(q, here[0], here[1])
        outputs.append(output)
        lses.append(lse)
        for work in works:
            work.wait()
        here = arriving
    # This merges all the blocks at once. Your merge, called in the loop, needs less memory.
    shares = sim.stack(lses).softmax(0).unsqueeze(-1)
    return (shares * sim.stack(outputs)).sum(0)


@exercise(
    "Write the ring",
    hint="In each step, start to send the keys and values that you have, and to receive the next "
    "into new tensors, with one batch_isend_irecv. Attend while they travel, and only then wait.",
    solution=ring,
)
def write_the_ring(attempt: Attempt) -> None:
    for ranks in (3, 4):
        _check_the_ring(attempt, ranks)
    # On these links a block of keys and values travels for nearly as long as attention takes on it.
    options: dict[str, Any] = {"topology": sim.Topology.switch(4, "11 GB/s"), "device": "meta"}
    reference = sim.run(_long_attention, 4, args=(parallel.ring_attention,), **options)
    attempt.run(_long_attention, 4, args=(attempt.answer,), **options)
    attempt.limit_time(
        RING_SLACK * reference.time,
        advice="Start the next block on its way before you attend to this one, and wait after.",
    )


def _check_the_ring(attempt: Attempt, ranks: int) -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, ranks, 2, 5, 4), "float32")

    def program(rank: int) -> Any:
        return attempt.answer(*(sim.tensor(x[rank]) for x in (q, k, v)))

    def outputs(*hops: int, values_travel: bool = True) -> list[Array]:
        """Each rank's result, if it sees the blocks of the ranks that are so many places back."""
        results = []
        for rank in range(ranks):
            seen = [(rank - hop) % ranks for hop in hops]
            keys = np.concatenate(k[seen], axis=-2)
            values = np.concatenate(v[seen if values_travel else [rank] * len(seen)], axis=-2)
            results.append(_attend(q[rank] @ keys.swapaxes(-1, -2) / 2, values)[0])
        return results

    every = range(ranks)
    mistakes = {
        "Each rank attends only to its own keys.": outputs(0),
        "The last block to arrive is never attended to.": outputs(*every[:-1]),
        "A rank's own block is left out.": outputs(*every[1:]),
        "A rank's own block is counted twice.": outputs(0, *every),
        "Each rank sends its own block every time. Pass on the one that has just arrived.": outputs(
            0, *[1] * (ranks - 1)
        ),
        "The values must travel with their keys.": outputs(*every, values_travel=False),
        "That is the plain mean of the blocks' outputs. Merge them by their log-sum-exps.": list(
            np.mean([outputs(hop) for hop in every], axis=0)
        ),
    }
    attempt.run(program, ranks)
    attempt.allow_only("send", "recv", "batch_isend_irecv")
    attempt.expect(outputs(*every), atol=1e-5, name="output", mistakes=mistakes)


def _long_attention(rank: int, attention: Callable[..., Tensor]) -> None:
    attention(*(sim.empty(8, 32_768, 128, dtype=sim.bfloat16) for _ in range(3)))
