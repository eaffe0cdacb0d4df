"""The shape of a language model, which is all that its costs depend on."""

from dataclasses import dataclass, field
from typing import Any, Self

from simulators import fileio, phrases, units
from simulators.errors import InvalidShape
from simulators.models.llama_config import LlamaConfig
from simulators.planning import hugging_face
from simulators.planning.presets import PRESETS

MOST_LAYERS = 1024


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The sizes of a decoder-only language model, and the length of its sequences.

    `Transformer.preset` has well-known ones, and `Transformer.from_config` reads a `config.json`.
    Both take changes. `dataclasses.replace` works too, but keeps the defaults that were worked out.

    Attributes:
        layers: The number of blocks, up to 1,024.
        width: The number of features for each token.
        heads: The number of attention heads in a block.
        kv_heads: The number of heads of keys and values. The default is `heads`.
        head_dim: The number of features in a head. The default is `width // heads`.
        ffn_width: The hidden features of the MLP, or of each expert. The default is `4 * width`.
        gated: True is Llama's design, with SwiGLU and rotary embeddings. False is GPT's.
        vocabulary: The number of distinct tokens.
        tied: Whether the head shares its weight with the embedding.
        sequence: The number of tokens in a sequence.
        experts: If not 0, each MLP is a mixture of so many experts.
        top_k: The number of experts for each token.
        imbalance: The load on the busiest rank's experts, over the mean. A rank cannot get more
            than `ep` or `experts / top_k` times its share, so more than that counts as that.
        name: What summaries call it.

    Example:
        >>> model = sim.planning.Transformer.preset("llama3-8b")
        >>> model.parameters, model.sequence
        (8030261248, 8192)
    """

    layers: int
    width: int
    heads: int
    kv_heads: int = None  # type: ignore[assignment]
    head_dim: int | None = None
    ffn_width: int = None  # type: ignore[assignment]
    gated: bool = False
    vocabulary: int = 50_304
    tied: bool = False
    sequence: int = 2048
    experts: int = 0
    top_k: int = 2
    imbalance: float = 1.0
    name: str = field(default="transformer", compare=False)

    def __post_init__(self) -> None:
        own = vars(self)
        for name, default in [("kv_heads", self.heads), ("ffn_width", None)]:
            if own[name] is None:
                own[name] = default or 4 * units.whole(self.width, "width")
        sizes = "layers", "width", "heads", "kv_heads", "ffn_width", "vocabulary", "sequence"
        own.update({name: positive(own[name], name) for name in (*sizes, "top_k")})
        own.update(gated=flag(self.gated, "gated"), tied=flag(self.tied, "tied"))
        own["experts"] = units.whole(self.experts, "experts")
        own["imbalance"] = units.real(self.imbalance, "imbalance")
        if self.head_dim is not None:
            own["head_dim"] = positive(self.head_dim, "head_dim")
        if self.layers > MOST_LAYERS:
            raise InvalidShape(f"A model may have {MOST_LAYERS:,} layers, not {self.layers:,}.")
        if self.experts and self.experts < self.top_k:
            raise InvalidShape(f"A token cannot take top_k={self.top_k} of {self.experts} experts.")
        if not self.imbalance >= 1:
            raise InvalidShape(f"imbalance must be 1 or more, not {self.imbalance}.")
        config_of(self)  # which checks the heads

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """Return a well-known model, with any `changes` such as `sequence=4096`.

        The names are "gpt2", "gpt2-xl", "gpt3-175b", "llama2-7b", "llama2-13b", "llama2-70b",
        "llama3-8b", "llama3-70b", "llama3-405b", "mixtral-8x7b" and "mixtral-8x22b".
        """
        spelt = str(name).strip().lower().replace("llama-", "llama").replace("gpt-", "gpt")
        if spelt not in PRESETS:
            raise ValueError(f"There is no model {name!r}. {phrases.choices(name, PRESETS)}")
        return cls(**{"name": spelt, **PRESETS[spelt], **changes})

    @classmethod
    def from_config(cls, path: fileio.PathLike, **changes: Any) -> Self:
        """Read a Hugging Face `config.json`, or the folder that holds one.

        The sequence is the longest that the model takes, up to 8,192. Give `sequence=` for another,
        and any other size likewise. What the file describes and the planner does not model, such as
        a sliding window, gives a `SimulatorWarning`.

        Raises:
            InvalidFormat: If the file is not such a configuration.
        """
        return cls(**hugging_face.read(path, changes))

    @property
    def parameters(self) -> int:
        """The number of weights, without biases and learned positions."""
        block = self._attention + 2 * self.width + self._mlp * (self.experts or 1)
        ends = self.vocabulary * self.width * (1 if self.tied else 2) + self.width
        return self.layers * (block + self.experts * self.width) + ends

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of forward and backward for one token, as MFU usually counts them.

        That is 6 for each weight that the token meets, and attention's two products with no mask
        (Chowdhery and others, 2022). Recomputation does not count.
        """
        block = self._attention + self._mlp * (self.top_k if self.experts else 1)
        weights = self.layers * (block + self.experts * self.width) + self.vocabulary * self.width
        features = self.heads * config_of(self).head_width
        return 6 * weights + 12 * self.layers * features * self.sequence

    @property
    def _attention(self) -> int:
        return 2 * self.width * (self.heads + self.kv_heads) * config_of(self).head_width

    @property
    def _mlp(self) -> int:
        return (3 if self.gated else 2) * self.width * self.ffn_width

    def __str__(self) -> str:
        scale, unit = (1e9, "billion") if self.parameters >= 1e9 else (1e6, "million")
        size = f"{self.parameters / scale:,.1f} {unit} parameters"
        return f"{self.name} ({size}, sequences of {self.sequence:,})"


def config_of(model: Transformer, **options: Any) -> LlamaConfig:
    """Return the configuration with which `sim.models` builds the model."""
    sizes = {name: size for name, size in vars(model).items() if name not in ("sequence", "name")}
    positions: dict[str, Any] = {} if model.gated else {"rope_theta": None}
    return LlamaConfig(**sizes | positions | options)


def positive(value: object, what: str) -> int:
    """Return a whole number of 1 or more, or raise."""
    if (number := units.whole(value, what)) < 1:
        raise InvalidShape(f"{what} must be 1 or more, not {number}.")
    return number


def flag(value: object, what: str) -> bool:
    """Return True or False, which a table may give as 1 or 0."""
    if value not in (0, 1):
        raise TypeError(f"{what} must be True or False, not {value!r}.")
    return bool(value)
