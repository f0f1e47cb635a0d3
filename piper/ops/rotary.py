"""Rotary position embedding as one op, which saves only its tables."""

from typing import Any

import torch
from torch import Tensor

from piper.ops import fused
from piper.ops.registry import piper_op


@piper_op("rotary")
def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    adjacent_in: bool,
    adjacent_out: bool,
    sign: int,
    backward: bool = False,
) -> Tensor:
    """Turn each pair (a, b) of the last dimension into (a cos + sign b sin, b cos + a sin).

    A pair's members are adjacent, or else one in each half. The tables broadcast to `x`, and have
    a column for each of the result's, or one for each pair. `x` has at most four dimensions.
    With `backward` this is the transposed map, which takes a gradient back.
    """
    if fused.runs_on(x):
        return fused.rotary.turn(x, cos, sin, (adjacent_in, adjacent_out), sign, backward)
    if cos.shape[-1] == x.shape[-1]:
        (cos_a, cos_b), (sin_a, sin_b) = _members(cos, adjacent_out), _members(sin, adjacent_out)
    else:
        cos_a, cos_b, sin_a, sin_b = cos, cos, sin, sin
    sign_a, sign_b = sign, 1
    if backward:
        adjacent_in, adjacent_out = adjacent_out, adjacent_in
        sin_a, sin_b, sign_a, sign_b = sin_b, sin_a, 1, sign
    a, b = _members(x, adjacent_in)
    turned = (
        (a * cos_a).addcmul_(b, sin_a, value=sign_a),
        (b * cos_b).addcmul_(a, sin_b, value=sign_b),
    )
    out = torch.stack(turned, -1).flatten(-2) if adjacent_out else torch.cat(turned, -1)
    return out.contiguous()


def _members(x: Tensor, adjacent: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, *ctx.options, ctx.transposed = inputs
    ctx.save_for_backward(cos, sin)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    dx = rotary(grad, *ctx.saved_tensors, *ctx.options, not ctx.transposed)
    return dx, *[None] * (len(ctx.needs_input_grad) - 1)


rotary.register_fake(lambda x, *_: x.new_empty(x.shape))
rotary.register_autograd(_differentiate, setup_context=_save)
