"""Dropless mixture-of-experts ops whose shapes do not depend on the routing.

A slot is one (token, choice) pair, numbered `token * top_k + choice`. Rows are slots sorted by
expert; `order[row]` is the row's slot, and `counts[expert]` is the number of that expert's rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from piper.errors import InputError
from piper.ops import fused
from piper.ops.registry import piper_op, save_inputs

_GROUPED_ALIGNMENT_BYTES = 16
_GROUPED_MAX_EXPERTS = 1023

# By the bias's device and address: the bias, its summed counts and its rate.
_Updates = dict[tuple[torch.device, int], tuple[Tensor, Tensor, float]]
_deferred: ContextVar[_Updates | None] = ContextVar("deferred_bias_updates", default=None)


@piper_op("grouped_mm")
def grouped_mm(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Multiply each expert's rows [n, k] by its own matrix of `weight` [experts, k, m]."""
    if _has_grouped_kernel(counts, rows, weight):
        return F.grouped_mm(rows, weight, offs=_offsets(counts))
    sizes = _sizes(counts, rows)
    out = rows.new_empty((rows.shape[0], weight.shape[2]))
    runs = zip(rows.split_with_sizes(sizes), weight, out.split_with_sizes(sizes), strict=True)
    for run, matrix, result in runs:
        torch.mm(run, matrix, out=result)
    return out


@piper_op("grouped_mm_weight")
def grouped_mm_weight(rows: Tensor, grad: Tensor, counts: Tensor) -> Tensor:
    """Gradient of the weight of `grouped_mm`; zeros for an expert without rows."""
    if _has_grouped_kernel(counts, rows, grad):
        out = F.grouped_mm(rows.t(), grad, offs=_offsets(counts))
        # The kernel does not promise to write the result of an empty group.
        if fused.runs_on(out) and out.is_contiguous():
            fused.sums.clear_idle(out, counts)
            return out
        return out.masked_fill_((counts == 0)[:, None, None], 0.0)
    sizes = _sizes(counts, rows)
    out = rows.new_empty((len(sizes), rows.shape[1], grad.shape[1]))
    runs = zip(rows.t().split_with_sizes(sizes, 1), grad.split_with_sizes(sizes), out, strict=True)
    for run, run_grad, result in runs:
        torch.mm(run, run_grad, out=result)
    return out


@piper_op("dispatch")
def dispatch(x: Tensor, choice: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each token of `x` once per expert in `choice`. Returns rows, counts and order."""
    chosen = choice.reshape(-1)
    if fused.runs_on(x) and x.dim() == 2 and chosen.numel():
        counts, order = fused.routing.sort_slots(chosen, experts)
        return fused.routing.gather(x, order, choice.shape[1]), counts, order
    order = chosen.argsort(stable=True)
    # bincount would make the host wait for the device.
    counts = chosen.new_zeros(experts).scatter_add_(0, chosen, torch.ones_like(chosen))
    return x.index_select(0, order // choice.shape[1]), counts, order


@piper_op("dispatch_backward")
def dispatch_backward(grad: Tensor, order: Tensor, top_k: int) -> Tensor:
    """Gradient of the tokens: the sum over each token's rows."""
    if fused.runs_on(grad):
        return fused.routing.sum_by_token(grad, order, None, top_k)
    return _by_token(grad, order, top_k).sum(1)


@piper_op("combine")
def combine(rows: Tensor, order: Tensor, gates: Tensor) -> Tensor:
    """Sum each token's rows, weighted by its `gates` [tokens, top_k]."""
    if fused.runs_on(rows):
        return fused.routing.sum_by_token(rows, order, gates, gates.shape[1])
    return _by_token(rows, order, gates.shape[1]).mul_(gates[:, :, None]).sum(1)


@piper_op("combine_backward")
def combine_backward(
    grad: Tensor, rows: Tensor, order: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """Gradients of the rows and the gates."""
    if fused.runs_on(rows):
        return fused.routing.combine_backward(grad, rows, order, gates)
    drows = grad.index_select(0, order // gates.shape[1])
    dgates = gates.new_empty(gates.shape)
    dgates.view(-1).index_copy_(0, order, (drows * rows).sum(1, dtype=gates.dtype))
    return drows.mul_(gates.take(order)[:, None]), dgates


@piper_op("balance_bias", mutates_args=("bias",))
def balance_bias(bias: Tensor, counts: Tensor, rate: float) -> None:
    """Raise the bias of idle experts and lower that of busy ones by `rate`, as DeepSeek-V3 does."""
    updates = _deferred.get()
    if updates is None:
        _update_bias(bias, counts, rate)
        return
    key = (bias.device, bias.data_ptr())
    updates[key] = (bias, updates[key][1] + counts if key in updates else counts.clone(), rate)


@contextmanager
def deferred_bias_updates() -> Iterator[None]:
    """Sum the counts given to `balance_bias` inside the block, and update each bias once on exit.

    With this, a loop over microbatches updates the biases as one training step does.
    """
    updates: _Updates = {}
    token = _deferred.set(updates)
    try:
        yield
    finally:
        _deferred.reset(token)
    for bias, counts, rate in updates.values():
        balance_bias(bias, counts, rate)


def _update_bias(bias: Tensor, counts: Tensor, rate: float) -> None:
    # Compared as whole numbers, so that rounding cannot move an expert that is at the mean.
    bias.add_((counts.sum() - counts * counts.numel()).sign_(), alpha=rate)


def _by_token(rows: Tensor, order: Tensor, top_k: int) -> Tensor:
    """A copy of `rows` as [tokens, top_k, width]. Unlike `index_add_`, its sum is repeatable."""
    slots = rows.new_empty(rows.shape).index_copy_(0, order, rows)
    return slots.view(rows.shape[0] // top_k, top_k, rows.shape[1])


def _offsets(counts: Tensor) -> Tensor:
    if fused.runs_on(counts):
        return fused.routing.offsets(counts)
    return counts.cumsum(0, dtype=torch.int32)


def _sizes(counts: Tensor, rows: Tensor) -> list[int]:
    sizes = counts.tolist()
    if sum(sizes) != rows.shape[0]:
        raise InputError(
            f"The experts' counts add up to {sum(sizes)}, but there are {rows.shape[0]} rows. "
            "Pass the rows and the counts of one piper.ops.dispatch."
        )
    return sizes


def _has_grouped_kernel(counts: Tensor, rows: Tensor, other: Tensor) -> bool:
    return (
        rows.is_cuda
        and counts.is_cuda
        and rows.dtype == other.dtype == torch.bfloat16
        and rows.shape[0] > 0
        and counts.shape[0] <= _GROUPED_MAX_EXPERTS
        and torch.version.hip is None
        and torch.cuda.get_device_capability(rows.device) >= (8, 0)
        and rows.is_contiguous()
        and (other.is_contiguous() or (other.ndim == 3 and other.mT.is_contiguous()))
        and all(
            size_bytes % _GROUPED_ALIGNMENT_BYTES == 0
            for x in (rows, other)
            for size_bytes in (x.data_ptr(), x.shape[-1] * x.element_size())
        )
    )


def _empty_matmul(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return rows.new_empty((rows.shape[0], weight.shape[2]))


def _empty_weight_gradient(rows: Tensor, grad: Tensor, counts: Tensor) -> Tensor:
    return rows.new_empty((counts.shape[0], rows.shape[1], grad.shape[1]))


def _empty_dispatch(x: Tensor, choice: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slots = choice.shape[0] * choice.shape[1]
    return x.new_empty((slots, x.shape[1])), choice.new_empty(experts), choice.new_empty(slots)


def _empty_token_gradient(grad: Tensor, order: Tensor, top_k: int) -> Tensor:
    return grad.new_empty((grad.shape[0] // top_k, grad.shape[1]))


def _empty_combination(rows: Tensor, order: Tensor, gates: Tensor) -> Tensor:
    return rows.new_empty((gates.shape[0], rows.shape[1]))


def _empty_combine_gradients(
    grad: Tensor, rows: Tensor, order: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), gates.new_empty(gates.shape)


def _save_order(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[2])
    ctx.top_k = inputs[1].shape[1]


def _differentiate_matmul(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, counts = ctx.saved_tensors
    drows = grouped_mm(grad, weight.transpose(1, 2), counts) if ctx.needs_input_grad[0] else None
    dweight = grouped_mm_weight(rows, grad, counts) if ctx.needs_input_grad[1] else None
    return drows, dweight, None


def _differentiate_dispatch(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return dispatch_backward(grad, *ctx.saved_tensors, ctx.top_k), None, None


def _differentiate_combine(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    drows, dgates = combine_backward(grad, *ctx.saved_tensors)
    return drows, None, dgates


grouped_mm.register_fake(_empty_matmul)
grouped_mm_weight.register_fake(_empty_weight_gradient)
dispatch.register_fake(_empty_dispatch)
dispatch_backward.register_fake(_empty_token_gradient)
combine.register_fake(_empty_combination)
combine_backward.register_fake(_empty_combine_gradients)
balance_bias.register_fake(lambda bias, counts, rate: None)
grouped_mm.register_autograd(_differentiate_matmul, setup_context=save_inputs)
dispatch.register_autograd(_differentiate_dispatch, setup_context=_save_order)
combine.register_autograd(_differentiate_combine, setup_context=save_inputs)
