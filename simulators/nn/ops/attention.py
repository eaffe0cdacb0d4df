"""Attention, counted as a flash kernel: its scores never reach the device's memory.

Forward keeps one number for each query, from which backward works the weights out again. So memory
grows with the length and not with its square, and backward takes five products where forward takes
two. With `is_causal`, only the pairs on and below the diagonal are charged for.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from simulators.errors import InvalidOperation, InvalidShape
from simulators.nn.ops.activations import boost, survivors
from simulators.nn.ops.checks import check_fraction, check_one_dtype, check_shape
from simulators.op_costs.work import Attention
from simulators.tensors import dtypes, shapes
from simulators.tensors.autocast import in_half_precision
from simulators.tensors.execute import compute_many
from simulators.tensors.graph import Gradients, Node, edge_to, is_tracked, track_together
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import Tensor, check_tensor, overridable


@overridable
@in_half_precision
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `softmax(query @ key.mT * scale + mask) @ value`.

    The three tensors have shapes (..., length, features). A query that may see no key gets zeros.

    It is charged as a flash kernel, whose scores take no simulated memory or traffic. Forward costs
    4 × features FLOPs for each pair of a query and a key, and backward 2.5 times as many. It saves
    its inputs, its output and one number for each query. The real computation does hold all the
    scores for a moment, so study long contexts on "meta".

    Args:
        attn_mask: Bools that are true where a query may see a key, or floats to add to the scores.
        dropout_p: The probability that an attention weight is zeroed.
        is_causal: Whether each query sees only the keys up to its own position, in place of a mask.
            Only those pairs are charged for.
        scale: The default is 1/√features.
        enable_gqa: Grouped-query attention. `key` and `value` may have fewer heads than `query`,
            and each of them then serves several of its heads in a row.

    Example:
        >>> q = k = v = sim.randn(2, 4, 10, 8)  # batch, heads, length, features
        >>> F.scaled_dot_product_attention(q, k, v, is_causal=True).shape
        (2, 4, 10, 8)
    """
    _check(query, key, value, attn_mask, dropout_p, is_causal)
    flash = _Flash(query, key, value, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is not None:
        shapes.check_fits(attn_mask.shape, flash.scores_shape)
    inputs = [query, key, value, attn_mask]
    y, log_totals = flash.run(inputs)
    return track_together("attention", y, inputs, flash.rule, [y, log_totals, *inputs])


@overridable
@in_half_precision
def attention_with_logsumexp(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the output of `scaled_dot_product_attention`, and each query's log-sum-exp of scores.

    With the second, which is float32 or wider, the outputs for separate blocks of keys can be
    merged into the output for all of them. Both track gradients.

    Example:
        >>> q, k, v = sim.randn(3, 6, 4).unbind()
        >>> (a, of_a), (b, of_b) = (
        ...     F.attention_with_logsumexp(q, k[part], v[part]) for part in (slice(2), slice(2, 6))
        ... )
        >>> share = (of_a - of_b).sigmoid().unsqueeze(-1)
        >>> whole = F.scaled_dot_product_attention(q, k, v)
        >>> sim.allclose(share * a + (1 - share) * b, whole, atol=1e-5)
        True
    """
    _check(query, key, value, None, 0, is_causal)
    flash = _Flash(query, key, value, 0, is_causal, scale, enable_gqa)
    inputs = [query, key, value, None]
    y, log_totals = flash.run(inputs)
    lse = log_totals.squeeze(-2).detach()
    if is_tracked(*inputs):
        node = Node("attention", [edge_to(x) for x in inputs], flash.rule_of_both)
        node.made(y, lse)
        node.save([y, log_totals, *inputs])
    return y, lse


def attention_gradients(
    g: Tensor,
    y: Tensor,
    log_totals: Tensor,
    *inputs: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Gradients:
    """Return what one block of keys adds to the gradients of the queries, the keys and the values.

    `y` and `log_totals`, which has a row for each query, are those of attention over all blocks.
    """
    query, key, value = inputs
    flash = _Flash(query, key, value, 0, is_causal, scale, enable_gqa)
    return flash.rule(g, [True, True, True, False], y, log_totals.mT, *inputs, None)[:3]


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool) -> None:
    check_one_dtype("attention", q, k, v)
    check_fraction("dropout_p", p)
    if min(q.ndim, k.ndim, v.ndim) < 2 or 0 in k.shape[-2:]:
        raise InvalidShape(
            "Attention needs shapes (..., length, features), and at least one key and feature, "
            f"not {q.shape}, {k.shape} and {v.shape}."
        )
    check_shape("Attention's key, with the query's features,", k, (*k.shape[:-1], q.shape[-1]))
    length, features = k.shape[-2], v.shape[-1]
    check_shape("Attention's value, with the key's length,", v, (*v.shape[:-2], length, features))
    if mask is not None:
        check_tensor(mask, "attn_mask")
        if causal:
            raise InvalidOperation("Give attn_mask or is_causal, not both. Join them with tril().")
        if mask.dtype != dtypes.boolean:
            check_one_dtype("attention", q, mask)


def _heads_sharing(q: Tensor, k: Tensor, v: Tensor) -> int:
    """Return how many heads of queries share one head of keys and values."""
    heads = [x.shape[-3] if x.ndim > 2 else 0 for x in (q, k, v)]
    if not all(heads) or heads[1] != heads[2] or heads[0] % heads[1]:
        raise InvalidShape(
            "With enable_gqa, key and value need equally many heads, along axis -3, and the query "
            f"a multiple of that. The shapes are {q.shape}, {k.shape} and {v.shape}."
        )
    return heads[0] // heads[1]


class _Flash:
    """The sizes and the kernels of one call of attention.

    Scores are held as (keys, queries), since NumPy reduces down columns faster than along short
    rows.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        p: float,
        causal: bool,
        scale: float | None,
        is_grouped: bool,
    ) -> None:
        self.sharing = _heads_sharing(q, k, v) if is_grouped else 1
        batches = [x.shape[:-2] for x in (q, k, v)]
        if self.sharing > 1:
            batches = [(*batch[:-1], q.shape[-3]) for batch in batches]
        self.batch: Shape = reduce(shapes.broadcast, batches)
        self.queries, self.keys = q.shape[-2], k.shape[-2]
        self.scores_shape = (*self.batch, self.queries, self.keys)
        self.scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
        self.causal, self.p = causal, p
        self.survivors = survivors(math.prod(self.scores_shape), p) if p else None
        # Heads that were split off the features are laid out so that they join again with no copy.
        self.heads_inside = q.ndim > 2 and q.stride(-3) < q.stride(-2)
        sizes = math.prod(self.batch), self.queries, self.keys, q.shape[-1], v.shape[-1]
        self.work = Attention(*sizes, is_causal=bool(causal))

    def stored(self, length: int, features: int, sharing: int = 1) -> Shape:
        """Return the shape in which a result lies in memory, if that many heads share each."""
        batch = (*self.batch[:-1], self.batch[-1] // sharing) if sharing > 1 else self.batch
        if self.heads_inside:
            return (*batch[:-1], length, batch[-1], features)
        return (*batch, length, features)

    def run(self, inputs: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Return the output, and the logarithm of each query's softmax's denominator."""
        query, _, value, _ = inputs
        results = [
            (self.stored(self.queries, value.shape[-1]), query.dtype),
            ((*self.batch, 1, self.queries), dtypes.working(query.dtype)),
        ]
        stored, log_totals = compute_many(self.forward, inputs, results, self.work)
        return self.shown(stored), log_totals

    def shown(self, stored: Tensor) -> Tensor:
        """Return a stored result with its axes in the order (..., heads, length, features)."""
        return stored.transpose(-3, -2).detach() if self.heads_inside else stored

    def _product(self, xp: Any, a: Any, b: Any) -> Any:
        stored = xp.empty(self.stored(a.shape[-2], b.shape[-1]), a.dtype)
        xp.matmul(a, b, out=stored.swapaxes(-3, -2) if self.heads_inside else stored)
        return stored

    def _scores(self, xp: Any, q: Any, k: Any, mask: Any) -> Any:
        scores = xp.broadcast_to(k, (*self.batch, *k.shape[-2:])) @ q.mT
        scores *= self.scale
        if self.causal:
            mask = xp.tri(self.queries, self.keys, dtype=bool)
        if mask is not None:
            mask = xp.atleast_2d(mask).mT
            added = xp.where(mask, 0.0, -math.inf) if mask.dtype == bool else mask
            scores += added.astype(scores.dtype, order="C")
        return scores

    def _dropped(self, xp: Any, weights: Any) -> Any:
        if self.survivors is None:
            return weights
        return weights * self.survivors(xp).reshape(weights.shape) * boost(self.p)

    def _for_each_head(self, xp: Any, *shared: Any) -> Any:
        return [xp.repeat(x, self.sharing, -3) for x in shared] if self.sharing > 1 else shared

    def _summed_over_heads(self, stored: Any) -> Any:
        """Add up the gradients of the heads that share a key or a value."""
        if self.sharing == 1:
            return stored
        axis, shape = stored.ndim - (2 if self.heads_inside else 3), stored.shape
        grouped = (*shape[:axis], shape[axis] // self.sharing, self.sharing, *shape[axis + 1 :])
        return stored.reshape(grouped).sum(axis + 1)

    def forward(self, xp: Any, q: Any, k: Any, v: Any, mask: Any) -> Any:
        k, v = self._for_each_head(xp, k, v)
        weights = self._scores(xp, q, k, mask)
        # The two floors are for a query that sees no key. Any other has a total of 1 or more.
        top = xp.maximum(weights.max(-2, keepdims=True), np.finfo(q.dtype).min)
        weights -= top
        xp.exp(weights, out=weights)
        totals = xp.maximum(xp.ones((1, self.keys), q.dtype) @ weights, 1)
        weights *= 1 / totals
        return self._product(xp, self._dropped(xp, weights).mT, v), top + xp.log(totals)

    def backward(self, xp: Any, g: Any, y: Any, log_totals: Any, *inputs: Any) -> Any:
        q, k, v, mask, mask_too, of_log_totals = inputs
        k, v = self._for_each_head(xp, k, v)
        weights = self._scores(xp, q, k, mask)
        weights -= log_totals
        xp.exp(weights, out=weights)
        of_v = self._product(xp, self._dropped(xp, weights), g)
        of_scores = self._dropped(xp, v @ g.mT)
        of_scores -= xp.einsum("...f,...f->...", g, y)[..., None, :]
        if of_log_totals is not None:
            of_scores += of_log_totals[..., None, :]
        of_scores *= weights
        of_q, of_k = self._product(xp, of_scores.mT, k), self._product(xp, of_scores, q)
        of_q *= self.scale
        of_k *= self.scale
        of_k, of_v = self._summed_over_heads(of_k), self._summed_over_heads(of_v)
        return [of_q, of_k, of_v, of_scores.mT][: 3 + mask_too]

    def rule(
        self, g: Tensor, wanted: Sequence[bool], *saved: Any, of_log_totals: Tensor | None = None
    ) -> Gradients:
        q, k, v = saved[2:5]
        sharing = (q, 1), (k, self.sharing), (v, self.sharing)
        results = [(self.stored(x.shape[-2], x.shape[-1], n), g.dtype) for x, n in sharing]
        results += [(self.scores_shape, g.dtype)] * wanted[3]
        inputs = [g, *saved, wanted[3], of_log_totals]
        gradients = compute_many(self.backward, inputs, results, self.work.backward)
        return [*map(self.shown, gradients[:3]), gradients[3] if wanted[3] else None]

    def rule_of_both(self, gradients: Gradients, wanted: Sequence[bool], *saved: Any) -> Gradients:
        """Either output may have had no part in the loss."""
        g, y = gradients[0], saved[0]
        g = y.new_zeros(y.shape) if g is None else g
        return self.rule(g, wanted, *saved, of_log_totals=gradients[1])
