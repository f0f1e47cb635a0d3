"""The two numbers per token from which cross entropy follows: `loss = lse - picked`.

Both combine across a vocabulary that is split over ranks, and neither needs a tokens x vocabulary
tensor in fp32.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from piper.ops import fused
from piper.ops.registry import piper_op, statistics_dtype

_UNCUT_BYTES = 256 * 2**10
_MAX_PIECE_BYTES = 64 * 2**20
_MIN_PIECES = 8


@piper_op("token_scores")
def token_scores(logits: Tensor, target: Tensor, part: int) -> tuple[Tensor, Tensor]:
    """Each row's logsumexp, and its target's logit, or 0 if the target is not in this `part`."""
    if fused.runs_on(logits):
        return fused.loss.forward(logits, target, part)
    dtype = statistics_dtype(logits.dtype)
    # A row may be all -inf in one part of a vocabulary; shifting by that would give NaN.
    peak = logits.amax(1, keepdim=True).to(dtype).nan_to_num_(neginf=0.0)
    lse = logits.new_empty(logits.shape[0], dtype=dtype)
    for rows, piece in _pieces(logits):
        torch.sum(piece.sub_(peak[rows]).exp_(), 1, out=lse[rows])
    column, outside = _columns(target, part, logits.shape[1])
    picked = logits.gather(1, column)[:, 0].to(dtype).masked_fill(outside, 0.0)
    return lse.log_().add_(peak[:, 0]), picked


@piper_op("token_scores_backward")
def token_scores_backward(
    grad_lse: Tensor, grad_picked: Tensor, logits: Tensor, target: Tensor, lse: Tensor, part: int
) -> Tensor:
    """Gradient of the logits."""
    if fused.runs_on(logits):
        return fused.loss.backward(grad_lse, grad_picked, logits, target, lse, part)
    column, outside = _columns(target, part, logits.shape[1])
    at_target = grad_picked.masked_fill(outside, 0.0)[:, None]
    shift, factor = lse.nan_to_num(neginf=0.0)[:, None], grad_lse[:, None]
    dlogits = logits.new_empty(logits.shape)
    if logits.dtype == lse.dtype:
        torch.sub(logits, shift, out=dlogits)
        return dlogits.exp_().mul_(factor).scatter_add_(1, column, at_target)
    for rows, piece in _pieces(logits):
        piece.sub_(shift[rows]).exp_().mul_(factor[rows])
        dlogits[rows] = piece.scatter_add_(1, column[rows], at_target[rows])
    return dlogits


def _pieces(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each copied in turn into one scratch tensor of the statistics' type."""
    tokens, vocab = logits.shape
    dtype = statistics_dtype(logits.dtype)
    step = tokens
    if logits.numel() * logits.element_size() > _UNCUT_BYTES:
        step = min(-(-tokens // _MIN_PIECES), _MAX_PIECE_BYTES // (vocab * dtype.itemsize))
    step = max(step, 1)
    scratch = logits.new_empty((step, vocab), dtype=dtype)
    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        yield rows, scratch[: tokens - start].copy_(logits[rows])


def _columns(target: Tensor, part: int, vocab: int) -> tuple[Tensor, Tensor]:
    """A safe column to index for each target, and whether the true one lies outside this part."""
    wanted = target.long() - part * vocab
    column = wanted.clamp(0, vocab - 1)
    return column[:, None], column != wanted


def _empty_results(logits: Tensor, target: Tensor, part: int) -> tuple[Tensor, Tensor]:
    shape, dtype = logits.shape[:1], statistics_dtype(logits.dtype)
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=dtype)


def _empty_gradient(grad_lse: Tensor, grad_picked: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, ctx.part = inputs
    ctx.save_for_backward(logits, target, output[0])


def _differentiate(ctx: Any, grad_lse: Tensor, grad_picked: Tensor) -> tuple[Tensor | None, ...]:
    return token_scores_backward(grad_lse, grad_picked, *ctx.saved_tensors, ctx.part), None, None


token_scores.register_fake(_empty_results)
token_scores_backward.register_fake(_empty_gradient)
token_scores.register_autograd(_differentiate, setup_context=_save)
