"""The gated activation of SwiGLU and GEGLU, which saves only its two inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from piper.ops import fused
from piper.ops.registry import piper_op

aten = torch.ops.aten

_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


@piper_op("gated", tags=(torch.Tag.pointwise,))
def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, for tensors of one shape and `silu`, `gelu` or `gelu_tanh`."""
    if fused.runs_on(gate):
        return fused.gated.forward(gate, up, activation)
    return _activated(gate, activation).mul_(up).contiguous()


@piper_op("gated_backward", tags=(torch.Tag.pointwise,))
def gated_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """Gradients of `gate` and `up`."""
    if fused.runs_on(gate):
        dgate, dup = _empty_gradients(grad, gate)
        fused.gated.backward(grad, gate, up, activation, dgate, dup)
        return dgate, dup
    return _plain_backward(grad, gate, up, activation)


@piper_op("gated_backward_joined", tags=(torch.Tag.pointwise,))
def gated_backward_joined(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Both gradients side by side, for a gate and an up projection that are one matmul."""
    if fused.runs_on(gate):
        both = _empty_joined(grad, gate)
        fused.gated.backward(grad, gate, up, activation, *both.chunk(2, -1))
        return both
    return torch.cat(_plain_backward(grad, gate, up, activation), -1)


def _plain_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    if activation == "silu":
        dgate = aten.silu_backward.default(grad, gate)
    else:
        dgate = aten.gelu_backward.default(grad, gate, approximate=_APPROXIMATIONS[activation])
    return dgate.mul_(up).contiguous(), _activated(gate, activation).mul_(grad).contiguous()


def _activated(x: Tensor, activation: str) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_APPROXIMATIONS[activation])


def _empty_gradients(grad: Tensor, gate: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape), gate.new_empty(gate.shape)


def _empty_joined(grad: Tensor, gate: Tensor, *_: Any) -> Tensor:
    return gate.new_empty((*gate.shape[:-1], 2 * gate.shape[-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *gated_backward(grad, *ctx.saved_tensors, ctx.activation), None


gated.register_fake(lambda gate, *_: gate.new_empty(gate.shape))
gated_backward.register_fake(_empty_gradients)
gated_backward_joined.register_fake(_empty_joined)
gated.register_autograd(_differentiate, setup_context=_save)
