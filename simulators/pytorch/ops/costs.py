"""What an op costs: its floating-point operations, and the bytes that it reads and writes.

Most ops are bound by memory, and read each input and write each result once. The rules here are for
those that do something else.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from simulators.op_costs.work import Attention, Product, RowWise, Work
from simulators.pytorch.internals import storage_of

Tensors = Sequence[torch.Tensor]


class Cost(NamedTuple):
    """The arithmetic and the memory traffic of one kernel."""

    work: Work
    nbytes: float


class FinishedOp(NamedTuple):
    """One call of an op. A tensor that it updates in place is among both of the last two."""

    op: Any
    args: Sequence[Any]
    result: Any
    inputs: Tensors
    outputs: Tensors


Rule = Callable[[FinishedOp], Cost]


def traffic(*groups: Tensors) -> int:
    """Return the bytes of some tensors. One that is broadcast is read only once."""
    total = 0
    for group in groups:
        for x in group:
            if x.layout != torch.strided or x.is_nested:
                total += x.untyped_storage().nbytes() if x.is_nested else _sparse_bytes(x)
            elif 0 in (strides := x.stride()):
                sizes = (size for size, stride in zip(x.shape, strides, strict=True) if stride)
                total += math.prod(sizes) * x.element_size()
            else:
                total += x.nbytes
    return total


def _sparse_bytes(x: torch.Tensor) -> int:
    return int(storage.nbytes()) if (storage := storage_of(x)) is not None else 0


def streaming(call: FinishedOp) -> Cost:
    """One pass over the operands, with one operation for each element of the result."""
    return Cost(sum(x.numel() for x in call.outputs), traffic(call.inputs, call.outputs))


def _row_wise(call: FinishedOp) -> Cost:
    return Cost(RowWise(sum(x.numel() for x in call.outputs)), traffic(call.inputs, call.outputs))


def _moving(call: FinishedOp) -> Cost:
    return Cost(0, traffic(call.inputs, call.outputs))


def _filling(call: FinishedOp) -> Cost:
    return Cost(0, traffic(call.outputs))


def _overwriting(call: FinishedOp) -> Cost:
    """The old values of the first argument are not read."""
    return Cost(0, traffic(call.inputs[len(call.outputs) :], call.outputs))


def _gathering(call: FinishedOp) -> Cost:
    """It reads only the elements of the first argument that it picks."""
    return Cost(0, traffic(call.inputs[1:], call.outputs, call.outputs))


def _scattering(call: FinishedOp) -> Cost:
    """It reads and writes only as many elements of the first argument as it is given."""
    return Cost(0, traffic(call.inputs[1:]) + 2 * traffic(call.inputs[-1:]))


def _picking_losses(call: FinishedOp) -> Cost:
    scores, classes = call.inputs[:2]
    return Cost(classes.numel(), classes.nbytes + classes.numel() * scores.element_size())


def _product(call: FinishedOp) -> Cost:
    """The last two tensors are multiplied. Any before them is added to the product."""
    left, right = call.inputs[-2:]
    columns = right.shape[-1] if right.dim() > 1 else 1
    *batch, rows, inner = left.shape if left.dim() > 1 else (1, *left.shape)
    return Cost(Product(rows, columns, inner, math.prod(batch)), traffic(call.inputs, call.outputs))


def _grouped_product(call: FinishedOp) -> Cost:
    """One product for each expert. An operand with two axes has all their parts side by side."""
    left, right = call.inputs[:2]
    met_by_a_column = left.shape[1:] if left.dim() > right.dim() else left.shape
    flops = 2 * math.prod(met_by_a_column) * right.shape[-1]
    return Cost(flops, traffic(call.inputs, call.outputs))


def _counted_by_pytorch(call: FinishedOp) -> Cost:
    flops = flop_registry[call.op.overloadpacket](*call.args, out_val=call.result)
    return Cost(flops, traffic(call.inputs, call.outputs))


def attention_of(query: Any, key: Any, value: Any, is_causal: bool) -> Attention:
    """Return the work of flash attention's forward on these tensors."""
    *heads, queries, width = query.shape
    return Attention(math.prod(heads), queries, key.shape[-2], width, value.shape[-1], is_causal)


def _attention(call: FinishedOp) -> Cost:
    is_causal = len(call.args) > 4 and call.args[4]
    query, key, value = call.args[:3]
    return Cost(attention_of(query, key, value, is_causal), traffic(call.inputs, call.outputs))


def _attention_backward(call: FinishedOp) -> Cost:
    query, key, value = call.args[1:4]
    forward = attention_of(query, key, value, call.args[7])
    return Cost(forward.backward, traffic(call.inputs, call.outputs))


def _recurrent(call: FinishedOp) -> Cost:
    """Each step multiplies by both matrices of weights, and backward does that twice."""
    sequence, *matrices = call.inputs[:3]
    flops = 2 * math.prod(sequence.shape[:-1]) * sum(matrix.numel() for matrix in matrices)
    passes = 2 if "backward" in call.op.name() else 1
    return Cost(passes * flops, traffic(call.inputs, call.outputs))


_BY_NAME: dict[Rule, str] = {
    _product: "mm addmm bmm baddbmm addbmm mv addmv dot vdot _int_mm _addmm_activation",
    _grouped_product: "_grouped_mm",
    _attention: "_scaled_dot_product_flash_attention_for_cpu",
    _attention_backward: "_scaled_dot_product_flash_attention_for_cpu_backward",
    _recurrent: "mkldnn_rnn_layer mkldnn_rnn_layer_backward",
    _gathering: "embedding index index_select gather take _unsafe_index",
    _scattering: """index_put_ _index_put_impl_ index_add_ index_copy_ scatter_ scatter_add_
        scatter_reduce_ put_""",
    _picking_losses: "nll_loss_forward nll_loss2d_forward",
    _overwriting: """copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_
        _foreach_copy_ _foreach_zero_""",
    _filling: """zeros ones full arange linspace logspace eye rand randn randint randperm
        _local_scalar_dense scalar_tensor zeros_like ones_like full_like rand_like
        randn_like randint_like new_zeros new_ones new_full tril_indices triu_indices""",
    _moving: """_to_copy clone cat stack _chunk_cat split_with_sizes_copy repeat repeat_interleave
        flip roll tril triu constant_pad_nd reflection_pad1d reflection_pad2d replication_pad2d
        slice_backward select_backward slice_scatter select_scatter diagonal_backward index_put
        index_add index_copy index_fill scatter scatter_add scatter_reduce masked_scatter
        masked_select nonzero embedding_dense_backward im2col col2im pixel_shuffle
        pixel_unshuffle _pack_padded_sequence sparse_mask to_padded_tensor _is_all_true _is_any_true
        equal _assert_async lift_fresh_copy _sparse_coo_tensor_with_dims_and_tensors _coalesce
        _to_dense unfold_backward""",
    _row_wise: "_softmax _log_softmax _safe_softmax native_layer_norm native_group_norm",
    streaming: """native_batch_norm _native_batch_norm_legit batch_norm_stats batch_norm_elemt
        batch_norm_gather_stats_with_counts batch_norm_backward_reduce batch_norm_backward_elemt
        _weight_norm_interface native_dropout gelu glu log_sigmoid_forward log_sigmoid hardswish
        _prelu_kernel masked_fill where floor_divide complex polar mse_loss smooth_l1_loss
        huber_loss binary_cross_entropy binary_cross_entropy_with_logits nll_loss nll_loss2d
        max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d
        adaptive_max_pool2d upsample_nearest2d upsample_bilinear2d cumsum cumprod sort topk max min
        median argmax argmin norm bincount histc searchsorted bucketize isin multinomial bernoulli
        normal _unique2 unique_dim _embedding_bag _embedding_bag_forward_only _fused_adam
        _fused_adamw _fused_sgd _fused_adagrad _amp_update_scale
        _amp_foreach_non_finite_check_and_unscale allclose grid_sampler_2d upsample_bicubic2d""",
}
_RULES = {name: rule for rule, names in _BY_NAME.items() for name in names.split()}
IGNORE_FIRST_INPUT = _filling, _overwriting

# A compiler fuses these too, although PyTorch tags them as neither pointwise nor reductions.
_ALSO_FUSED = frozenset(
    """_to_copy clone copy fill zero cat stack slice select constant_pad_nd tril triu zeros ones
    full arange scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full rand_like
    randn_like native_dropout gelu glu hardswish log_sigmoid log_sigmoid_forward masked_fill where
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits""".split()  # noqa: SIM905
)


def rule_for(op: Any) -> Rule | None:
    """Return the function that gives an op's cost, or None if there is no rule for it."""
    name = op.overloadpacket.__name__
    if op.namespace == "aten" and name in _RULES:
        return _RULES[name]
    if op.overloadpacket in flop_registry:
        return _counted_by_pytorch
    if op.namespace != "aten":
        return None
    if (rule := _RULES.get(_family(op))) in (streaming, _row_wise, _moving):
        return rule
    return streaming if name.startswith("_foreach_") or _is_pointwise_or_reduction(op) else None


def can_fuse(op: Any) -> bool:
    """Return whether a compiler would make an op a part of its neighbours' kernel."""
    if op.namespace != "aten" or (rule := rule_for(op)) is None:
        return False
    return rule is _row_wise or _family(op) in _ALSO_FUSED or _is_pointwise_or_reduction(op)


def _family(op: Any) -> str:
    """An op's in-place form and its backward move memory as the op does."""
    name: str = op.overloadpacket.__name__
    return name.removesuffix("_").removesuffix("_data").removesuffix("_backward")


def _is_pointwise_or_reduction(op: Any) -> bool:
    kin = getattr(torch.ops.aten, _family(op), op.overloadpacket)
    tags = {tag for overload in kin.overloads() for tag in getattr(kin, overload).tags} | {*op.tags}
    return torch.Tag.pointwise in tags or torch.Tag.reduction in tags
