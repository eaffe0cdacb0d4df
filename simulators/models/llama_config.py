"""The sizes of a Llama, and the groups between which it is split."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from simulators import dist, nn, parallel, phrases, units
from simulators.errors import InvalidShape

CHOICES = {"attention": ("flash", "unfused"), "recompute": ("none", "selective", "full")}


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The sizes of a `Llama`, and how it is computed. The defaults are tiny.

    Attributes:
        vocabulary: The number of distinct tokens.
        layers: The number of blocks.
        width: The number of features for each token.
        heads: The number of attention heads in a block.
        kv_heads: The number of heads of keys and values, which the others share.
        head_dim: The number of features in a head, if it is not `width // heads`.
        ffn_width: The number of hidden features in the MLP, or in each expert.
        gated: Whether the MLP is SwiGLU. Otherwise it is GPT's, with a GELU.
        tied: Whether the head shares its weight with the embedding.
        rope_theta: The base of the rotary embedding's wavelengths, or None for no such embedding.
        experts: If not 0, each MLP is a `parallel.MixtureOfExperts` of so many.
        top_k: The number of experts for each token.
        imbalance: That of the experts' load on shapes alone.
        attention: "flash" is one kernel. "unfused" stores the scores, as older code does.
        recompute: What backward computes again instead of saving it: "none", the scores and the
            softmax of attention ("selective"), or each whole block ("full").
        fused: Whether the rotary embedding and SwiGLU are one kernel each.

    Example:
        >>> llama_3_8b = sim.models.LlamaConfig(
        ...     vocabulary=128_256, layers=32, width=4096, heads=32, kv_heads=8, ffn_width=14_336
        ... )
        >>> with parallel.deferred():
        ...     sum(p.numel() for p in sim.models.Llama(llama_3_8b).parameters())
        8030261248
    """

    vocabulary: int = 256
    layers: int = 2
    width: int = 64
    heads: int = 4
    kv_heads: int = 2
    head_dim: int | None = None
    ffn_width: int = 192
    gated: bool = True
    tied: bool = False
    rope_theta: float | None = 500_000.0
    experts: int = 0
    top_k: int = 2
    imbalance: float = 1.0
    attention: str = "flash"
    recompute: str = "none"
    fused: bool = False

    def __post_init__(self) -> None:
        for name in ("vocabulary", "layers", "width", "heads", "kv_heads", "ffn_width"):
            if units.whole(getattr(self, name), name) < 1:
                raise InvalidShape(f"{name} must be 1 or more, not {getattr(self, name)}.")
        if self.head_dim is not None and units.whole(self.head_dim, "head_dim") < 1:
            raise InvalidShape(f"head_dim must be 1 or more, not {self.head_dim}.")
        if self.head_dim is None and self.width % self.heads:
            raise InvalidShape(f"A width of {self.width} does not split into {self.heads} heads.")
        if self.rope_theta and self.head_width % 2:
            raise InvalidShape(
                f"A width of {self.width} does not split into {self.heads} heads of an even size, "
                "which the rotary embedding needs."
            )
        if self.heads % self.kv_heads:
            raise InvalidShape(f"{self.heads} heads cannot share {self.kv_heads} kv_heads evenly.")
        for name, known in CHOICES.items():
            if (value := getattr(self, name)) not in known:
                raise ValueError(f"There is no {name}={value!r}. {phrases.choices(value, known)}")

    @property
    def head_width(self) -> int:
        """The number of features in one head."""
        return self.head_dim or self.width // self.heads


class Split(NamedTuple):
    """The groups of tensor, context and expert parallelism. None means that one is not used."""

    tp: dist.ProcessGroup | None = None
    cp: dist.ProcessGroup | None = None
    ep: dist.ProcessGroup | None = None
    sequence_parallel: bool = False

    def columns(self, inputs: int, outputs: int, unit: int = 1) -> Any:
        """Return a linear layer of which each tensor-parallel rank has some of the outputs."""
        if self.tp is None:
            return nn.Linear(inputs, outputs, bias=False)
        return parallel.ColumnParallelLinear(inputs, outputs, False, unit=unit, **self._options)

    def rows(self, inputs: int, outputs: int, unit: int = 1) -> Any:
        """Return the layer that follows such a one."""
        if self.tp is None:
            return nn.Linear(inputs, outputs, bias=False)
        return parallel.RowParallelLinear(inputs, outputs, False, unit=unit, **self._options)

    def embedding(self, count: int, width: int) -> Any:
        """Return a table of which each tensor-parallel rank has some of the rows."""
        if self.tp is None:
            return nn.Embedding(count, width)
        return parallel.VocabParallelEmbedding(count, width, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return {"group": self.tp, "sequence_parallel": self.sequence_parallel}
