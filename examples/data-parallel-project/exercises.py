"""The four parts of the project on data parallelism, and their checkers."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from comparing import require_right_values, run_at_full_size
from torch import nn
from workload import Model, Trainer

from lab.exercises import Attempt, exercise

ONE_MORE_COPY = "1.5 GB"
SECOND_COPY = (
    "There is room for one more copy of the gradients, and not for two. Divide in place, and let "
    "go of a buffer when you are done with it."
)


def _visible_case(attempt: Attempt, trainer: Trainer) -> None:
    # AdamW would take nearly the same step on the sum of the gradients as on their mean.
    trainer = replace(trainer, optimizer=torch.optim.SGD, options={"lr": 0.1, "momentum": 0.9})
    require_right_values(attempt, trainer, partial(Model, 8, 4, 1), ranks=2)


def _hidden_case(attempt: Attempt, trainer: Trainer) -> None:
    """Every checker ends with this, so it is worth the points that are left."""
    if attempt.hidden:

        class Awkward(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.head = nn.Linear(5, 7)  # registered first, and used last
                self.embedding = nn.Embedding(7, 5)
                self.head.weight = self.embedding.weight
                self.middle = nn.Linear(5, 5)
                self.middle.bias.requires_grad = False
                self.scale = nn.Parameter(torch.rand(()) + 0.5)  # has fewer values than ranks
                self.register_buffer("shift", torch.randn(5))

            def forward(self, tokens: torch.Tensor) -> torch.Tensor:
                x = self.middle(self.embedding(tokens) + self.shift).tanh()
                return self.head(self.middle(x) * self.scale)

        # The decay shows a frozen parameter that is stepped. A large eps damps rounding errors.
        options = {"lr": 0.05, "weight_decay": 0.1, "eps": 0.01}
        require_right_values(attempt, replace(trainer, options=options), Awkward, ranks=3)


class Naive(nn.Module):
    def __init__(self, module: nn.Module):
        super().__init__()
        self.module = module
        self.trained = [p for p in module.parameters() if p.requires_grad]
        for tensor in [*module.parameters(), *module.buffers()]:
            dist.broadcast(tensor.detach(), src=0)

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    def finish_backward(self) -> None:
        for parameter in self.trained:
            dist.all_reduce(parameter.grad, op=dist.ReduceOp.AVG)


@exercise(
    "Part 1, naive",
    hint="Two things keep the ranks alike: they start from the same weights, and they apply the "
    "same gradients. Each takes one kind of collective.",
    solution=Naive,
    points=20,
)
def naive(attempt: Attempt) -> None:
    trainer = Trainer(wrapper=attempt.answer)
    _visible_case(attempt, trainer)
    attempt.award(10, "right values")

    run_at_full_size(attempt, trainer)
    advice = "Send each gradient once in a step, and the weights only at the start."
    attempt.limit_time("13 ms", per_step=True, advice=advice)
    attempt.award(5, "step time")
    _hidden_case(attempt, trainer)


def _copy_back(flat: torch.Tensor, parameters: list[nn.Parameter]) -> None:
    pieces = flat.split([parameter.numel() for parameter in parameters])
    for parameter, piece in zip(parameters, pieces, strict=True):
        parameter.grad.copy_(piece.view_as(parameter))


class Flat(Naive):
    def finish_backward(self) -> None:
        flat = torch.cat([parameter.grad.flatten() for parameter in self.trained])
        dist.all_reduce(flat, op=dist.ReduceOp.AVG)
        _copy_back(flat, self.trained)


@exercise(
    "Part 2, flat",
    hint="torch.cat makes a copy, so what happens to it does not happen to the gradients. split "
    "and view_as cut it up again without another.",
    solution=Flat,
    points=20,
)
def flat(attempt: Attempt) -> None:
    trainer = Trainer(wrapper=attempt.answer)
    _visible_case(attempt, trainer)
    attempt.award(4, "right values")

    run_at_full_size(attempt, trainer)
    advice = "Each call pays the latency, however little it carries. Make fewer calls."
    attempt.limit_time("10 ms", per_step=True, advice=advice)
    attempt.award(8, "step time")
    attempt.limit_memory(ONE_MORE_COPY, advice=SECOND_COPY)
    attempt.award(3, "memory")
    _hidden_case(attempt, trainer)


class Overlapped(Naive):
    def __init__(self, module: nn.Module, bucket_bytes: int = 25_000_000):
        super().__init__(module)
        self.bucket_bytes = bucket_bytes
        self.filling: list[nn.Parameter] = []
        self.in_flight: list[tuple[dist.Work, torch.Tensor, list[nn.Parameter]]] = []
        for parameter in self.trained:
            parameter.register_post_accumulate_grad_hook(self.add_to_bucket)

    def add_to_bucket(self, parameter: nn.Parameter) -> None:
        self.filling.append(parameter)
        if sum(each.nbytes for each in self.filling) >= self.bucket_bytes:
            self.send_bucket()

    def send_bucket(self) -> None:
        bucket = torch.cat([parameter.grad.flatten() for parameter in self.filling])
        work = dist.all_reduce(bucket, op=dist.ReduceOp.AVG, async_op=True)
        self.in_flight.append((work, bucket, self.filling))
        self.filling = []

    def finish_backward(self) -> None:
        if self.filling:
            self.send_bucket()
        for work, bucket, parameters in self.in_flight:
            work.wait()
            _copy_back(bucket, parameters)
        self.in_flight = []


@exercise(
    "Part 3, overlapped",
    hint="A hook from register_post_accumulate_grad_hook runs when a parameter's gradient is "
    "complete. Start the calls there, keep their handles, and wait in finish_backward. By then, "
    "one bucket may be only partly full.",
    solution=Overlapped,
    points=30,
)
def overlapped(attempt: Attempt) -> None:
    # A small model would fit in one bucket of the answer's own size.
    small_buckets = Trainer(wrapper=partial(attempt.answer, bucket_bytes=150))
    _visible_case(attempt, small_buckets)
    attempt.award(5, "right values")

    run_at_full_size(attempt, Trainer(wrapper=attempt.answer))
    advice = "Start calls while backward goes on, with async_op=True, and wait only after it."
    attempt.limit_time("8.5 ms", per_step=True, advice=advice)
    attempt.award(10, "step time")
    advice = "Small buckets pay the latency too often, and large ones start too late."
    attempt.limit_exposed("1 ms", per_step=True, advice=advice)
    attempt.award(7, "exposed communication")
    attempt.limit_memory(ONE_MORE_COPY, advice=SECOND_COPY)
    attempt.award(3, "memory")
    _hidden_case(attempt, small_buckets)


class Sharded:
    """The weights are views of one flat buffer, and the gradients of another. A rank updates its
    own slice of the first, so nothing is copied in a step."""

    def __init__(self, parameters: Iterable[nn.Parameter], optimizer_class: type, **options: Any):
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        sizes = [parameter.numel() for parameter in trained]
        rank, ranks = dist.get_rank(), dist.get_world_size()
        sizes.append(-sum(sizes) % ranks)  # padding, since all the slices must be of one size
        self.weights = torch.zeros(sum(sizes), device="cuda")
        self.gradients = torch.zeros_like(self.weights)
        views = zip(trained, self.weights.split(sizes), self.gradients.split(sizes), strict=False)
        for parameter, weights, gradients in views:
            parameter.data = weights.view_as(parameter).copy_(parameter.data)
            parameter.grad = gradients.view_as(parameter)  # which backward adds to, in place
        self.shard = self.weights.chunk(ranks)[rank]
        self.shard.grad = self.gradients.chunk(ranks)[rank]
        self.optimizer = optimizer_class([self.shard], **options)

    def zero_grad(self) -> None:
        self.gradients.zero_()

    def step(self) -> None:
        dist.reduce_scatter_single(self.shard.grad, self.gradients, op=dist.ReduceOp.AVG)
        self.optimizer.step()
        dist.all_gather_single(self.weights, self.shard)


@exercise(
    "Part 4, a sharded optimizer",
    hint="Only the rank that updates a value needs its mean gradient, and all the others need the "
    "result. To send many parameters at once with no room for a copy of them all, copy some at a "
    "time, or let .data and .grad be views of flat buffers.",
    solution=Sharded,
    points=30,
)
def sharded(attempt: Attempt) -> None:
    trainer = Trainer(sharder=attempt.answer)
    _visible_case(attempt, trainer)
    attempt.award(8, "right values")

    run_at_full_size(attempt, trainer)
    advice = (
        "A rank may keep only its share of the optimizer's state, and has no room for a second "
        "copy of all the gradients or all the weights."
    )
    attempt.limit_memory("925 MB", advice=advice)
    attempt.award(8, "memory")
    advice = "An all-reduce gives every rank every mean gradient. Which does a rank need?"
    attempt.limit_bytes("4.4 GB", advice=advice)
    attempt.award(5, "bytes")
    advice = "As in part 2, a call for each parameter pays the latency too often."
    attempt.limit_time("13 ms", per_step=True, advice=advice)
    attempt.award(4, "step time")
    _hidden_case(attempt, trainer)
