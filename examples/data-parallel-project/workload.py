"""The project's model, cluster and training loop, and the runs that the checkers make of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

import simulators as sim

RANKS = 4
GPU = sim.GPU(flops=20e12, memory_bandwidth="2000 GB/s", memory="40 GB", name="20 TFLOP/s")
CLUSTER = sim.Topology.switch(RANKS, bandwidth="200 GB/s", latency="25 us", gpu=GPU)
# The budgets rest on these. Roofline times follow from the figures above, and so stay the same.
FULL_SIZE = {"topology": CLUSTER, "device": "meta", "op_costs": "roofline"}
VOCABULARY, WIDTH, BLOCKS, TOKENS = 256, 1024, 8, 256

Tensors = dict[str, np.ndarray | None]  # by the name of the parameter or the buffer
History = dict[tuple[int, str], Tensors]  # by the step, and "weights", "gradients" or "updates"


class Model(nn.Module):
    """A transformer without its attention, which guesses each token from the one before it."""

    def __init__(self, vocabulary: int = VOCABULARY, width: int = WIDTH, blocks: int = BLOCKS):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.ReLU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(blocks)
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class NoCommunication(nn.Module):
    """A wrapper with the methods that the project asks for, which leaves each rank on its own."""

    def __init__(self, module: nn.Module):
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    def finish_backward(self) -> None:
        """Do nothing, so that the gradients stay this rank's own."""


class BrokenRule(Exception):
    """An answer does what the project forbids."""


@dataclass(frozen=True)
class Trainer:
    """The training loop, with an answer in place of its wrapper or around its optimizer."""

    wrapper: Callable[..., Any] = NoCommunication
    sharder: Callable[..., Any] | None = None
    optimizer: type[torch.optim.Optimizer] = torch.optim.AdamW
    options: dict[str, Any] = field(default_factory=lambda: {"lr": 1e-3, "fused": True})

    def train(
        self,
        module: nn.Module,
        batches: torch.Tensor,
        watch: Callable[[int, str], None] = lambda step, what: None,
    ) -> None:
        """Take a step on each batch, and call `watch` whenever there is something to compare."""
        parameters = [id(parameter) for parameter in module.parameters()]
        model = self.wrapper(module)
        if self.sharder:
            optimizer = self.sharder(module.parameters(), self.optimizer, **self.options)
        else:
            optimizer = self.optimizer(module.parameters(), **self.options)
        if parameters != [id(parameter) for parameter in module.parameters()]:
            raise BrokenRule("The module must keep its Parameter objects. FSDP is not allowed.")
        if not hasattr(model, "finish_backward"):
            raise BrokenRule("The wrapper needs a method finish_backward().")

        watch(0, "weights")
        for step, tokens in enumerate(batches, 1):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(tokens[:, 0]), tokens[:, 1])
            loss.backward()
            model.finish_backward()
            if not self.sharder:  # which may leave what it likes in the gradients
                watch(step, "gradients")
            optimizer.step()
            watch(step, "updates")


def at_full_size(rank: int, trainer: Trainer) -> None:
    """Take two steps. `Run.step` leaves out the first, so an answer may use it to settle."""
    _join(rank)
    with torch.device("cuda"):
        module, batches = Model(), torch.randint(VOCABULARY, (2, TOKENS, 2))
    trainer.train(module, batches)


def with_values(
    rank: int, trainer: Trainer, build: Callable[[], nn.Module]
) -> tuple[History, History, History]:
    """Train a small model three times, and return what happened each time.

    The first is with the answer. The others are plain PyTorch in one process, from rank 0's
    weights: on the batches of all ranks together, and on this rank's own.
    """

    def drawn(seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return build()

    _join(rank)
    torch.manual_seed(0)
    batches = torch.randint(7, (3, dist.get_world_size(), 5, 2))  # step, rank, token, pair
    # These stay on the CPU, where they take no simulated time.
    plain = Trainer(optimizer=trainer.optimizer, options=trainer.options)
    together = _history(plain, drawn(0), batches.flatten(1, 2))
    alone = _history(plain, drawn(0), batches[:, rank])

    register_optimizer_step_pre_hook(_refuse_the_cpu)
    module = drawn(0 if trainer.sharder else rank).cuda()
    return _history(trainer, module, batches[:, rank].cuda()), together, alone


def _history(trainer: Trainer, module: nn.Module, batches: torch.Tensor) -> History:
    history: History = {}
    weights: list[Tensors] = []

    def watch(step: int, what: str) -> None:
        if what == "gradients":
            history[step, what] = {name: _array(p.grad) for name, p in module.named_parameters()}
            return
        weights.append({name: _array(tensor) for name, tensor in module.state_dict().items()})
        if what == "weights":
            history[step, what] = weights[-1]
        else:
            before, now = weights[-2:]
            history[step, what] = {name: now[name] - before[name] for name in now}

    trainer.train(module, batches, watch)
    return history


def _array(tensor: torch.Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.detach().cpu().numpy().copy()


def _join(rank: int) -> None:
    """Join the process group, and switch off the classes that would do the project's work."""
    dist.init_process_group("nccl")
    torch.cuda.set_device(rank)
    # A rank is a process of its own, so the notebook's classes stay as they are.
    DistributedDataParallel.__init__ = _refusal("DistributedDataParallel")
    ZeroRedundancyOptimizer.__init__ = _refusal("ZeroRedundancyOptimizer")


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise BrokenRule(f"It uses {name}, which is what you are to write.")

    return refuse


def _refuse_the_cpu(optimizer: torch.optim.Optimizer, *call: Any) -> None:
    """State on the CPU would count in no budget."""
    if not all(p.is_cuda for group in optimizer.param_groups for p in group["params"]):
        raise BrokenRule("It optimizes tensors that are on the CPU. Keep them on the GPU.")
