"""The gated activation: one launch forward and one backward."""

import triton
import triton.language as tl
from torch import Tensor

from piper.ops.fused.tiles import Block, Number, Pointer, load, matrix, place, tiling


def forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out = gate.new_empty(gate.shape)
    gate, up = matrix(gate), matrix(up)
    grid, tile = tiling(*gate.shape)
    _gated[grid](out, gate, gate.stride(0), up, up.stride(0), *gate.shape, activation, **tile)
    return out


def backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, dgate: Tensor, dup: Tensor
) -> None:
    """Fill `dgate` and `dup`, which are dense or the two halves of one dense tensor."""
    grad, gate, up = matrix(grad), matrix(gate), matrix(up)
    grid, tile = tiling(*gate.shape)
    _gated_backward[grid](
        dgate, dup, matrix(dgate).stride(0), grad, grad.stride(0), gate, gate.stride(0), up,
        up.stride(0), *gate.shape, activation, **tile,
    )  # fmt: skip


@triton.jit
def _activated(x: Block, ACTIVATION: tl.constexpr) -> Block:
    """The activation and its slope. Each is x times a share that rises from 0 to 1."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        rise = share * (1 - share)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        rise = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    return x * share, share + x * rise


@triton.jit(do_not_specialize=["rows"])
def _gated(
    out: Pointer, gate: Pointer, gate_stride: Number, up: Pointer, up_stride: Number,
    rows: Number, width: Number, ACTIVATION: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = place(rows, width, ROWS, COLUMNS)
    active, _ = _activated(load(gate + row * gate_stride + column, inside), ACTIVATION)
    result = active * load(up + row * up_stride + column, inside)
    tl.store(out + row * width + column, result, inside)


@triton.jit(do_not_specialize=["rows"])
def _gated_backward(
    dgate: Pointer, dup: Pointer, out_stride: Number, grad: Pointer, grad_stride: Number,
    gate: Pointer, gate_stride: Number, up: Pointer, up_stride: Number, rows: Number,
    width: Number, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = place(rows, width, ROWS, COLUMNS)
    active, slope = _activated(load(gate + row * gate_stride + column, inside), ACTIVATION)
    given = load(grad + row * grad_stride + column, inside)
    through_gate = given * slope * load(up + row * up_stride + column, inside)
    tl.store(dgate + row * out_stride + column, through_gate, inside)
    tl.store(dup + row * out_stride + column, given * active, inside)
