"""Attention as one op that saves nothing of size seq x seq, whatever the device.

Tensors are indexed [batch, heads, seq, size].
"""

from typing import Any

import torch
from torch import Tensor

from piper.errors import InputError
from piper.ops.attending.choice import kernel_for
from piper.ops.attending.layout import empty_gradients, empty_results, laid_out
from piper.ops.attending.options import Options
from piper.ops.registry import piper_op


@piper_op("draw_seed", tags=(torch.Tag.nondeterministic_seeded,))
def draw_seed() -> Tensor:
    """A seed for attention dropout, from the default CPU generator."""
    return torch.randint(2**62, (), dtype=torch.int64, device="cpu")


@piper_op("attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    window: int | None = None,
    query_ids: Tensor | None = None,
    key_ids: Tensor | None = None,
    sees_itself: bool = False,
) -> tuple[Tensor, Tensor]:
    """Scaled dot-matmul attention, and each query's logsumexp for `attention_backward`.

    A query sees a key if all of these allow it:
    - `causal`: the key is not later;
    - `window`: it is fewer than so many positions away;
    - `mask`, which broadcasts to the scores. For padding it is [batch, 1, 1, keys];
    - `query_ids` [batch, 1, queries, 1] and `key_ids` [batch, 1, 1, keys] are equal, as they are
      within a packed document.

    With `sees_itself`, the last two never hide a query's own position.
    """
    if query.numel() == 0 or key.numel() == 0:
        out, lse = empty_results(query, key, value)
        return out.zero_(), lse.zero_()
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    options = Options(mask, seed, dropout, causal, scale, window, query_ids, key_ids, sees_itself)
    out, lse = kernel_for(query, key, value, options).forward(query, key, value, options)
    return laid_out(out, value.shape[-1]), lse.contiguous()


@piper_op("attention_backward")
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    window: int | None = None,
    query_ids: Tensor | None = None,
    key_ids: Tensor | None = None,
    sees_itself: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of the query, the key and the value."""
    if query.numel() == 0 or key.numel() == 0:
        dq, dk, dv = empty_gradients(grad, query, key, value)
        return dq.zero_(), dk.zero_(), dv.zero_()
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    options = Options(mask, seed, dropout, causal, scale, window, query_ids, key_ids, sees_itself)
    kernel = kernel_for(query, key, value, options)
    dq, dk, dv = kernel.backward(grad, (query, key, value), out, lse, options)
    key_size, value_size = key.shape[-1], value.shape[-1]
    return laid_out(dq, key_size), laid_out(dk, key_size), laid_out(dv, value_size)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, mask, seed, *ctx.options, query_ids, key_ids, ctx.sees_itself = inputs
    ctx.save_for_backward(query, key, value, *output, mask, seed, query_ids, key_ids)
    ctx.mark_non_differentiable(output[1])
    if mask is not None and mask.requires_grad:
        raise InputError(
            "An attention mask needs a gradient, which fused attention does not compute. "
            "Detach the mask, or write this attention with matmul and softmax."
        )


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, query_ids, key_ids = ctx.saved_tensors
    grads = attention_backward(grad, *tensors, *ctx.options, query_ids, key_ids, ctx.sees_itself)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


draw_seed.register_fake(lambda: torch.empty((), dtype=torch.int64, device="cpu"))
attention.register_fake(empty_results)
attention_backward.register_fake(empty_gradients)
attention.register_autograd(_differentiate, setup_context=_save)
