"""RMS norm that saves only its input, with separate input and weight gradients."""

from typing import Any

import torch
from torch import Tensor

from piper.ops import fused
from piper.ops.registry import piper_op, statistics_dtype


@piper_op("rms_norm")
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Normalise the last dimension. Also returns the reciprocal of each row's root mean square."""
    if _has_fused_kernel(x):
        return fused.norm.forward(x, weight, eps)
    x = x.contiguous()
    rstd = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=statistics_dtype(x.dtype))
    rstd.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    out = x * rstd
    if weight is not None:
        out.mul_(weight)
    return out.to(x.dtype), rstd


@piper_op("rms_norm_backward")
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor) -> Tensor:
    """Gradient of the input."""
    if _has_fused_kernel(x):
        return fused.norm.backward(grad, x, weight, rstd)
    dx = grad.contiguous() * rstd
    if weight is not None:
        dx.mul_(weight)
    along_x = (dx * x).sum(-1, keepdim=True).mul_(rstd).mul_(rstd)
    return dx.addcmul_(x, along_x, value=-1 / x.shape[-1]).to(x.dtype)


@piper_op("rms_norm_backward_weight")
def rms_norm_backward_weight(grad: Tensor, x: Tensor, rstd: Tensor) -> Tensor:
    """Gradient of the weight, in the type of `x`."""
    if _has_fused_kernel(x):
        return fused.norm.backward_weight(grad, x, rstd)
    return (x * rstd).mul_(grad).reshape(-1, x.shape[-1]).sum(0).to(x.dtype)


def _has_fused_kernel(x: Tensor) -> bool:
    return fused.runs_on(x) and x.shape[-1] <= fused.norm.MAX_WIDTH


def _empty_results(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=statistics_dtype(x.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, rstd = ctx.saved_tensors
    dx = dw = None
    if ctx.needs_input_grad[0]:
        dx = rms_norm_backward(grad, x, weight, rstd)
    if weight is not None and ctx.needs_input_grad[1]:
        dw = rms_norm_backward_weight(grad, x, rstd).to(weight.dtype)
    return dx, dw, None


rms_norm.register_fake(_empty_results)
rms_norm_backward.register_fake(lambda grad, x, weight, rstd: x.new_empty(x.shape))
rms_norm_backward_weight.register_fake(lambda grad, x, rstd: x.new_empty(x.shape[-1:]))
rms_norm.register_autograd(_differentiate, setup_context=_save)
