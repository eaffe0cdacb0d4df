"""The exercises of lesson 20, on sharded tensors."""

from typing import Any

import numpy as np

import simulators as sim
from lab.exercises.attempt import Attempt, Unanswered, Unmet
from lab.exercises.checking import exercise
from lab.exercises.differences import brief
from simulators import phrases
from simulators.nn import functional as F
from simulators.parallel import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

COLLECTIVES = "nothing", "all_gather", "all_reduce", "reduce_scatter", "all_to_all"
TOKENS, WIDTH = 65_536, 1024

# The placements of x, of w and of the wanted result, and what to think about.
PRODUCTS = {
    "A": (Shard(0), Replicate(), Shard(0), "Which rows of x does a row of the result need?"),
    "B": (
        Shard(1), Shard(0), Shard(0),
        "The axis that is summed over is cut, so each rank gets one term of the whole result. "
        "Does every rank need all of the sum?",
    ),
    "C": (
        Shard(0), Shard(1), Shard(0),
        "A rank's rows of x must meet every column of w, and it has only a quarter of those.",
    ),
    "D": (
        Replicate(), Shard(0), Replicate(),
        "A rank can take the columns of x that match its rows of w for free. What does it have "
        "after multiplying them?",
    ),
    "E": (
        Replicate(), Shard(1), Shard(0),
        "The product itself is free, and gives each rank some columns. It needs some rows, and "
        "no more than those.",
    ),
}  # fmt: skip


@exercise(
    "Predict the collective",
    hint="First ask what each rank can multiply from the blocks that it has, and which placement "
    "that gives. Then look up the way from there to the wanted one in the lesson's table.",
    solution={
        "A": "nothing",
        "B": "reduce_scatter",
        "C": "all_gather",
        "D": "all_reduce",
        "E": "all_to_all",
    },
)
def predict_the_collective(attempt: Attempt) -> None:
    answer = attempt.answer
    attempt.require(
        isinstance(answer, dict) and set(answer) == set(PRODUCTS),
        f"Give a dict with the keys {', '.join(PRODUCTS)}, not {brief(answer)}.",
    )
    if all(guess is ... for guess in answer.values()):
        raise Unanswered
    for case, (x, w, y, advice) in PRODUCTS.items():
        attempt.require(answer[case] is not ..., f"{case} has no answer yet.")
        guess = str(getattr(answer[case], "__name__", answer[case]))
        guess = guess.strip().lower().replace("-", "_").replace(" ", "_")
        guess = "nothing" if guess == "none" else guess
        attempt.require(
            guess in COLLECTIVES,
            f"{case} is {brief(answer[case])}. {phrases.choices(guess, COLLECTIVES)}",
        )
        made = _collectives(attempt.run(_product, 4, args=(x, w, y), device="meta"))
        attempt.require(
            [guess] == (made or ["nothing"]),
            f"In {case}, {x} @ {w} to {y}, the answer is not {guess}. {advice}",
        )


def _product(rank: int, of_x: Any, of_w: Any, of_y: Any) -> None:
    mesh = init_device_mesh("cpu", (4,))
    x = distribute_tensor(sim.empty(TOKENS, WIDTH), mesh, [of_x], src_data_rank=None)
    w = distribute_tensor(sim.empty(WIDTH, WIDTH), mesh, [of_w], src_data_rank=None)
    y: Any = x @ w
    y.redistribute(mesh, [of_y])


def _collectives(run: sim.Run) -> list[str]:
    return [row["op"] for row in run.calls if row["rank"] == 0 and row["op"] != "new_group"]


def mlp_placements() -> tuple[list[sim.parallel.Placement], ...]:
    Shard, Replicate = sim.parallel.Shard, sim.parallel.Replicate
    return [Shard(0), Replicate()], [Replicate(), Shard(1)], [Replicate(), Shard(0)]


@exercise(
    "Place an MLP",
    hint="Take the mesh's axes one at a time. Along the first, do data parallelism. Along the "
    "second, cut the hidden features, which GELU treats one by one.",
    solution=mlp_placements,
)
def place_an_mlp(attempt: Attempt) -> None:
    given = attempt.call()
    if not isinstance(given, list | tuple) or len(given) != 3:
        raise Unmet(f"Return three lists of placements, for x, w1 and w2, not {brief(given)}.")
    run = attempt.run(_mlp, 8, args=(given,), device="meta")
    for name, share, most in zip(("x", "w1", "w2"), run.results[0], (2, 4, 4), strict=True):
        attempt.require(
            share <= 1 / most,
            f"A rank holds {share:.0%} of {name}, and may hold {1 / most:.0%}. The mesh's first "
            "axis has 2 ranks, and its second has 4. Only Shard makes a block smaller.",
        )
    made = [row for row in run.calls if row["rank"] == 0 and row["op"] != "new_group"]
    listed = phrases.bullets([f"{row['op']}, from {row['name']}" for row in made])
    attempt.require(
        len(made) <= 1,
        f"It needs {len(made)} collectives:{listed}\nGELU needs finished sums, so the first "
        "product must not be partial. The second should use the hidden features where they are.",
    )


def _mlp(rank: int, placements: Any) -> list[float]:
    mesh = init_device_mesh("cpu", (2, 4))
    shapes = (TOKENS, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
    x, w1, w2 = tensors = [
        distribute_tensor(sim.empty(shape), mesh, placed, src_data_rank=None)
        for shape, placed in zip(shapes, placements, strict=True)
    ]
    y: Any = F.gelu(x @ w1) @ w2
    y.redistribute(mesh, x.placements)
    return [tensor.to_local().numel() / tensor.numel() for tensor in tensors]


def standardize(x: sim.parallel.DTensor) -> sim.Tensor:
    centred = x - x.mean(0)
    return centred / centred.square().mean(0).sqrt()


@exercise(
    "Standardize the columns",
    hint="var and std have no rule, but both are made of means, and a mean over the rows has one. "
    "Write it as you would on one device.",
    solution=standardize,
)
def standardize_the_columns(attempt: Attempt) -> None:
    for ranks, rows in (4, 2000), (3, 1000), (8, 1001):
        noise = np.random.default_rng(rows).normal(size=(rows, 16))
        whole = noise * np.arange(1, 17) + np.linspace(0, 9, rows)[:, None]
        run = attempt.run(_standardized, ranks, args=(attempt.answer, whole))
        attempt.require(
            all(block is not None for block in run.results),
            "Return a DTensor with the shape of x and the placement Shard(0). If you wrap a block "
            "with DTensor.from_local, give it shape=x.shape, since the blocks may differ in size.",
        )
        size = -(-rows // ranks)
        cuts = range(size, rows, size)
        attempt.expect(
            np.split(_scores(whole), cuts),
            name="the block",
            atol=1e-7,
            mistakes={
                "Each rank has used the mean and the deviation of its own rows alone.": [
                    _scores(block) for block in np.split(whole, cuts)
                ],
                "Divide by the number of rows, and not by one less.": np.split(
                    _scores(whole) * np.sqrt(1 - 1 / rows), cuts
                ),
            },
        )
        attempt.limit_bytes(whole.nbytes // 4)


def _scores(rows: Any) -> Any:
    return (rows - rows.mean(0)) / rows.std(0)


def _standardized(rank: int, answer: Any, whole: Any) -> sim.Tensor | None:
    mesh = init_device_mesh("cpu", (sim.dist.get_world_size(),))
    y = answer(distribute_tensor(sim.tensor(whole), mesh, [Shard(0)], src_data_rank=None))
    fits = isinstance(y, DTensor) and y.shape == whole.shape and y.placements == (Shard(0),)
    return y.to_local() if fits else None
