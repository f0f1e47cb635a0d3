"""Device-neutral forms of the functions that PyTorch would lower for the tracing device."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from piper import ops
from piper.errors import InputError
from piper.ops.registry import statistics_dtype

_cross_entropy, _nll_loss, _rms_norm = F.cross_entropy, F.nll_loss, torch.rms_norm


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    key_masks: Sequence[Tensor] = (),
    ids: tuple[Tensor, Tensor] | None = None,
    sees_itself: bool = False,
) -> Tensor:
    """The last four arguments are rules that were read from a mask: see `masks`."""
    if query.dim() < 4:
        inner = (query[None], key[None], value[None], attn_mask, dropout_p, is_causal, scale)
        return attention(*inner)[0]
    if key_masks:
        attn_mask = functools.reduce(Tensor.logical_and, key_masks)
    mask, query_ids, key_ids = (
        None if x is None else x[(None,) * (4 - x.dim())] for x in (attn_mask, *(ids or [None] * 2))
    )
    key, value = (t.expand(query.shape[0], *t.shape[1:]) for t in (key, value))
    seed, rules = ops.draw_seed() if dropout_p else None, (window, query_ids, key_ids, sees_itself)
    out, _ = ops.attention(
        query, key, value, mask, seed, float(dropout_p), is_causal, scale, *rules
    )
    return out


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """For what the fused op cannot do: a mask that is learnt, or more than four dimensions."""
    if enable_gqa:
        repeats = query.shape[-3] // key.shape[-3]
        key, value = (t.repeat_interleave(repeats, dim=-3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p) @ value


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Always one matmul, whatever the input's strides."""
    if weight.dim() != 2:
        return input @ weight if bias is None else input @ weight + bias
    rows = input.reshape(-1, input.shape[-1])
    result = rows @ weight.t() if bias is None else torch.addmm(bias, rows, weight.t())
    return result.view(*input.shape[:-1], weight.shape[0])


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or p == 0:
        return input
    result = torch.native_dropout(input, p, True)[0]
    return input.copy_(result) if inplace else result


def rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if (
        len(normalized_shape) != 1
        or eps is None
        or (weight is not None and weight.dtype != input.dtype)
    ):
        return _rms_norm(input, normalized_shape, weight, eps)
    out, _ = ops.rms_norm(input, weight, eps)
    return out


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce, False)
    if weight is not None or label_smoothing or target.is_floating_point() or input.dim() < 2:
        losses = _cross_entropy(
            input, target, weight, None, ignore_index, None, "none", label_smoothing
        )
        return _reduced(losses, target, weight, ignore_index, reduction)
    targets = target.reshape(-1)
    counted = targets != ignore_index
    logits = input if input.dim() == 2 else input.movedim(1, -1).reshape(-1, input.shape[1])
    total, picked = ops.token_scores(logits, targets, 0)
    losses = torch.where(counted, total - picked, 0.0)
    if reduction == "none":
        return losses.view(target.shape).to(input.dtype)
    # A microbatch with no targets then adds zero, where PyTorch's own mean would be 0 / 0.
    count = counted.sum().clamp(min=1) if reduction == "mean" else 1
    return (losses.sum() / count).to(input.dtype)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce, False)
    losses = _nll_loss(input, target, weight, None, ignore_index, None, "none")
    return _reduced(losses, target, weight, ignore_index, reduction)


def _reduced(
    losses: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str
) -> Tensor:
    """A loss over classes, with its sum and its divisor as ops of their own."""
    if reduction == "none":
        return losses
    if reduction == "sum" or target.is_floating_point():
        return losses.sum() if reduction == "sum" else losses.mean()
    counted, wide = target != ignore_index, statistics_dtype(losses.dtype)
    total = torch.where(counted, losses.to(wide), 0.0).sum()
    if weight is None:
        return (total / counted.sum().clamp(min=1)).to(losses.dtype)
    weights = torch.where(counted, weight.to(wide)[torch.where(counted, target, 0)], 0.0)
    return (total / weights.sum()).to(losses.dtype)


def grouped_mm(mat_a: Tensor, mat_b: Tensor, offs: Tensor | None = None, **options: Any) -> Tensor:
    if (
        offs is None
        or (mat_a.dim(), mat_b.dim()) != (2, 3)
        or any(v is not None for v in options.values())
    ):
        raise InputError(
            "grouped_mm is supported for rows [n, k], weights [experts, k, m] and offs"
        )
    return ops.grouped_mm(mat_a, mat_b, torch.diff(offs, prepend=offs.new_zeros(1)).long())


SUBSTITUTES: dict[Any, Callable[..., Tensor]] = {
    F.scaled_dot_product_attention: attention,
    F.linear: linear,
    F.dropout: dropout,
    F.rms_norm: rms_norm,
    torch.rms_norm: rms_norm,
    F.cross_entropy: cross_entropy,
    F.nll_loss: nll_loss,
    F.grouped_mm: grouped_mm,
    torch._grouped_mm: grouped_mm,
}


@contextlib.contextmanager
def inside_functional(learnt_mask: bool) -> Iterator[None]:
    """Reach the calls inside `F.multi_head_attention_forward`, which Dynamo keeps as one node."""
    chosen = plain_attention if learnt_mask else attention
    with mock.patch.multiple(
        F, scaled_dot_product_attention=chosen, linear=linear, dropout=dropout
    ):
        yield


@contextlib.contextmanager
def for_any_batch_size() -> Iterator[None]:
    """PyTorch's own `take_along_dim` fixes the sizes that it is traced with."""

    def take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
        if dim is None:
            return x.flatten().gather(0, indices.flatten())
        spread = torch.broadcast_shapes(x.narrow(dim, 0, 1).shape, indices.shape)
        sizes = [*spread]
        sizes[dim] = x.shape[dim]
        return x.expand(sizes).gather(dim, indices.expand(spread) % x.shape[dim])

    op = torch.ops.aten.take_along_dim.default
    kernels = {torch._C.DispatchKey.CompositeImplicitAutograd: take_along_dim}
    with mock.patch.dict(op.py_kernels, kernels), mock.patch.dict(op._dispatch_cache, clear=True):
        yield
