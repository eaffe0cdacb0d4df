"""A whole Llama, and its stages for a pipeline."""

from itertools import accumulate, pairwise

from simulators import dist, nn, parallel, phrases, units
from simulators.errors import InvalidShape, NotSupported
from simulators.models.llama_block import LlamaBlock, LlamaNorm
from simulators.models.llama_config import LlamaConfig, Split
from simulators.models.rotary import Angles
from simulators.nn import functional as F
from simulators.tensors.tensor import Tensor


class Llama(nn.Module):
    """A language model of Llama's design (Touvron and others, 2023), or with experts of Mixtral's.

    It has RMS norms, rotary embeddings, grouped-query attention and SwiGLU, and no biases. A rank
    builds only its own pieces and experts. Data parallelism and sharding wrap it as they do any
    model, and `stages` cuts it for a pipeline.

    Args:
        config: Its sizes. The default is tiny.
        tp: The group that splits its matrices and its vocabulary. All members take the same tokens.
        sequence_parallel: Whether those ranks also split the sequence between the matrices.
        cp: The group that splits the sequence throughout. Cut the tokens and the targets with
            `parallel.split_sequence`, and average the gradients over this group too.
        ep: The group that holds the experts. The default is this rank alone.

    Example:
        >>> def program(rank):
        ...     model = sim.models.Llama(tp=dist.group.WORLD, sequence_parallel=True)
        ...     tokens = sim.arange(34).view(2, 17)
        ...     scores = model(tokens[:, :-1])
        ...     model.loss(scores, tokens[:, 1:]).backward()
        ...     return scores.shape
        >>> sim.run(program, 2).results
        [(2, 16, 128), (2, 16, 128)]
    """

    def __init__(
        self,
        config: LlamaConfig | None = None,
        *,
        tp: dist.ProcessGroup | None = None,
        sequence_parallel: bool = False,
        cp: dist.ProcessGroup | None = None,
        ep: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.config = config = config or LlamaConfig()
        tp, cp = (group if group is not None and group.size() > 1 else None for group in (tp, cp))
        if config.experts and ep is None:
            ep = dist.new_group([dist.get_rank()], use_local_synchronization=True)
        self.split = split = Split(tp, cp, ep, sequence_parallel and tp is not None)
        _check(config, split)
        angles = Angles(config.rope_theta, cp) if config.rope_theta else None
        self.embedding = split.embedding(config.vocabulary, config.width)
        self.blocks = nn.ModuleDict(
            {str(number): LlamaBlock(config, split, angles) for number in range(config.layers)}
        )
        self.norm, self.head = (
            LlamaNorm(config, split),
            split.columns(config.width, config.vocabulary),
        )
        if config.tied:  # the head's weights are the smaller, as scores need them to be
            self.embedding.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        """Turn tokens of shape (batch, length) into the scores of this rank's vocabulary."""
        return _run(self, tokens)

    def loss(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy of such scores, for targets of shape (batch, length)."""
        if self.split.tp is None:
            return F.cross_entropy(scores.flatten(0, 1), targets.flatten())
        sizes = self.head.sizes
        return parallel.vocab_parallel_cross_entropy(scores, targets, self.split.tp, sizes=sizes)

    def stages(self, count: int) -> list[nn.Module]:
        """Cut the model into stages for `parallel.Pipeline`, which share its layers and names.

        If the blocks do not divide evenly, the first and the last stage are the first to get fewer,
        since they also have the embedding and the head.
        """
        layers = self.config.layers
        if not 1 <= units.whole(count, "The number of stages") <= layers:
            raise InvalidShape(
                f"A Llama of {phrases.counted(layers, 'layer')} makes from 1 to {layers} stages, "
                f"not {count}."
            )
        return [LlamaStage(self, own.start, own.stop) for own in layers_by_stage(layers, count)]


def layers_by_stage(layers: int, stages: int) -> list[range]:
    """Deal the layers out. What is left over goes to the stages that have no end of the model."""
    sizes = [layers // stages] * stages
    for stage in [*range(1, stages - 1), 0][: layers % stages]:
        sizes[stage] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


class LlamaStage(nn.Module):
    """The blocks from `start` up to `stop`, with the embedding or the head if they are next."""

    def __init__(self, model: Llama, start: int, stop: int) -> None:
        super().__init__()
        self.split = model.split
        if start == 0:
            self.embedding = model.embedding
        self.blocks = nn.ModuleDict({str(i): model.blocks[str(i)] for i in range(start, stop)})
        if stop == model.config.layers:
            self.norm, self.head = model.norm, model.head

    def forward(self, x: Tensor) -> Tensor:
        return _run(self, x)


def _run(part: Llama | LlamaStage, x: Tensor) -> Tensor:
    if hasattr(part, "embedding"):
        _check_tokens(x, part.split)
        x = part.embedding(x)
    for block in part.blocks.values():
        x = block(x)
    y: Tensor = part.head(part.norm(x)) if hasattr(part, "head") else x
    return y


def _check(config: LlamaConfig, split: Split) -> None:
    if split.tp is not None and config.kv_heads % split.tp.size():
        raise InvalidShape(
            f"{phrases.counted(config.kv_heads, 'kv_head')} cannot be split between "
            f"{split.tp.size()} tensor-parallel ranks."
        )
    if split.cp is not None and config.attention != "flash":
        raise NotSupported("Ring attention is built on the flash kernel. Use attention='flash'.")
    if config.experts and split.tp is not None:
        raise NotSupported("Experts are not split by tensor parallelism here. Use ep= alone.")


def _check_tokens(tokens: Tensor, split: Split) -> None:
    if tokens.ndim != 2:
        raise InvalidShape(f"A Llama takes tokens of shape (batch, length), not {tokens.shape}.")
    if split.tp is not None and split.sequence_parallel and tokens.size(1) % split.tp.size():
        raise InvalidShape(
            f"A sequence of {tokens.size(1)} tokens does not split evenly between the "
            f"{split.tp.size()} ranks of sequence parallelism."
        )
