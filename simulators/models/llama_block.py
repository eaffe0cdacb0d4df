"""One block of a Llama: grouped-query attention, and a gated MLP or a mixture of them."""

import math
from functools import partial

from simulators import nn, parallel
from simulators.models.llama_config import LlamaConfig, Split
from simulators.models.rotary import Angles, rotated
from simulators.nn import functional as F
from simulators.parallel.differentiable import copy_to_group
from simulators.tensors.ops.creation import arange
from simulators.tensors.tensor import Tensor
from simulators.utils.checkpoint import checkpoint
from simulators.utils.fusion import fuse


class LlamaBlock(nn.Module):
    """One block of a `Llama`, which builds them. Name it in the `units=` of a sharded model."""

    def __init__(self, config: LlamaConfig, split: Split, angles: Angles | None) -> None:
        super().__init__()
        self.recomputes, mlp = config.recompute == "full", SwiGLU if config.gated else GeluMLP
        self.attention_norm, self.mlp_norm = LlamaNorm(config, split), LlamaNorm(config, split)
        self.attention = GroupedQueryAttention(config, split, angles)
        self.mlp: nn.Module
        if config.experts:
            expert, options = partial(mlp, config, Split()), {"imbalance": config.imbalance}
            self.mlp = parallel.MixtureOfExperts(
                config.width, expert, config.experts, config.top_k, group=split.ep, **options
            )
        else:
            self.mlp = mlp(config, split)

    def forward(self, x: Tensor) -> Tensor:
        """Transform activations of shape (batch, length, width) into others of that shape."""
        y: Tensor = (
            checkpoint(self._residuals, x, use_reentrant=False)
            if self.recomputes
            else self._residuals(x)
        )
        return y

    def _residuals(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        y: Tensor = x + self.mlp(self.mlp_norm(x))
        return y


class LlamaNorm(nn.RMSNorm):
    """Under sequence parallelism each rank sees some of the tokens, so the gradients are added."""

    def __init__(self, config: LlamaConfig, split: Split) -> None:
        super().__init__(config.width, eps=1e-5)
        self.group = split.tp if split.sequence_parallel else None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight if self.group is None else copy_to_group(self.weight, self.group)
        return F.rms_norm(input, self.normalized_shape, weight, self.eps)


class GroupedQueryAttention(nn.Module):
    """Causal attention in which several heads of queries share one of keys and values.

    The rows of `qkv` are in groups, each with its queries, its key and its value. So a
    tensor-parallel rank gets whole groups.
    """

    def __init__(self, config: LlamaConfig, split: Split, angles: Angles | None) -> None:
        super().__init__()
        self.config, self.cp, self.angles = config, split.cp, angles
        self.sharing, features = config.heads // config.kv_heads, config.head_width
        group = (self.sharing + 2) * features
        self.qkv = split.columns(config.width, config.kv_heads * group, unit=group)
        self.out = split.rows(config.heads * features, config.width, unit=self.sharing * features)

    def forward(self, x: Tensor) -> Tensor:
        config = self.config
        groups = self.qkv(x).unflatten(-1, (-1, self.sharing + 2, config.head_width))
        q, k, v = groups.split([self.sharing, 1, 1], -2)
        if self.angles:
            turn = fuse(rotated) if config.fused else rotated
            q, k = turn(q, *self.angles.like(q)), turn(k, *self.angles.like(k))
        heads = [each.flatten(2, 3).transpose(1, 2) for each in (q, k, v)]
        if config.recompute == "selective":
            mixed = checkpoint(self._attend, *heads, use_reentrant=False)
        else:
            mixed = self._attend(*heads)
        y: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return y

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.cp is not None:
            return parallel.ring_attention(q, k, v, self.cp, is_causal=True, enable_gqa=True)
        if self.config.attention == "flash":
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        if self.sharing > 1:
            k, v = k.repeat_interleave(self.sharing, 1), v.repeat_interleave(self.sharing, 1)
        softmax = fuse(_causal_softmax) if self.config.fused else _causal_softmax
        return softmax(q @ k.mT, q.size(-1) ** -0.5) @ v


def _causal_softmax(scores: Tensor, scale: float) -> Tensor:
    positions = arange(scores.size(-1), device=scores.device)
    is_later = positions > positions.unsqueeze(-1)
    return (scores * scale).masked_fill(is_later, -math.inf).softmax(-1)


class SwiGLU(nn.Module):
    """An MLP in which half of the hidden features gate the other half (Shazeer, 2020).

    The rows of `up` are in pairs of a gate and what it gates, so that no split parts them.
    """

    def __init__(self, config: LlamaConfig, split: Split) -> None:
        super().__init__()
        self.is_fused = config.fused
        self.up = split.columns(config.width, 2 * config.ffn_width, unit=2)
        self.down = split.rows(config.ffn_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down((fuse(_gated) if self.is_fused else _gated)(self.up(x)))
        return y


def _gated(pairs: Tensor) -> Tensor:
    gate, value = pairs.unflatten(-1, (pairs.size(-1) // 2, 2)).unbind(-1)
    return F.silu(gate) * value


class GeluMLP(nn.Module):
    """The MLP of the original transformer, with GPT's activation."""

    def __init__(self, config: LlamaConfig, split: Split) -> None:
        super().__init__()
        self.up = split.columns(config.width, config.ffn_width)
        self.down = split.rows(config.ffn_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(F.gelu(self.up(x)))
        return y
