"""The loss's passes over the logits: one launch each, with no fp32 copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from piper.ops.fused.tiles import Number, Pointer, load, matrix, place, power_of_2, tiling

_MAX_COLUMNS = 8192


def forward(logits: Tensor, target: Tensor, part: int) -> tuple[Tensor, Tensor]:
    logits = matrix(logits)
    tokens, vocab = logits.shape
    lse, picked = (logits.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    _token_scores[tokens,](
        lse, picked, logits, logits.stride(0), target, target.stride(0), part * vocab, vocab,
        COLUMNS=min(power_of_2(vocab), _MAX_COLUMNS), num_warps=8,
    )  # fmt: skip
    return lse, picked


def backward(
    grad_lse: Tensor, grad_picked: Tensor, logits: Tensor, target: Tensor, lse: Tensor, part: int
) -> Tensor:
    logits, dlogits = matrix(logits), logits.new_empty(logits.shape)
    tokens, vocab = logits.shape
    grid, tile = tiling(tokens, vocab)
    _token_scores_backward[grid](
        dlogits, grad_lse, grad_lse.stride(0), grad_picked, grad_picked.stride(0), logits,
        logits.stride(0), target, target.stride(0), lse.contiguous(), part * vocab, tokens, vocab,
        **tile,
    )  # fmt: skip
    return dlogits


@triton.jit
def _token_scores(
    lse: Pointer, picked: Pointer, logits: Pointer, stride: Number, target: Pointer,
    target_stride: Number, first: Number, vocab: Number, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    logits += token * stride
    # A finite start keeps a run of -inf from giving NaN.
    peak, total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, vocab, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(logits + column, column < vocab, float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(values, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher), 0)
        peak = higher
    tl.store(lse + token, peak + tl.log(total))
    wanted = tl.load(target + token * target_stride).to(tl.int64) - first
    tl.store(picked + token, load(logits + wanted, (wanted >= 0) & (wanted < vocab)))


@triton.jit
def _token_scores_backward(
    dlogits: Pointer, grad_lse: Pointer, grad_lse_stride: Number, grad_picked: Pointer,
    grad_picked_stride: Number, logits: Pointer, stride: Number, target: Pointer,
    target_stride: Number, lse: Pointer, first: Number, tokens: Number, vocab: Number,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, column, inside = place(tokens, vocab, ROWS, COLUMNS)
    real = token < tokens
    shift = load(lse + token, real)
    shift = tl.where(shift == float("-inf"), 0.0, shift)
    grads = tl.exp(load(logits + token * stride + column, inside) - shift)
    grads *= load(grad_lse + token * grad_lse_stride, real)
    wanted = tl.load(target + token * target_stride, real, 0).to(tl.int64) - first
    grads += tl.where(column == wanted, load(grad_picked + token * grad_picked_stride, real), 0.0)
    tl.store(dlogits + token * vocab + column, grads, inside)
