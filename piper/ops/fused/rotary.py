"""Rotary embedding: one launch, for any strides, that also serves the backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from piper.ops.fused.tiles import Block, Number, Pointer, load, place, tiling


def turn(
    x: Tensor, cos: Tensor, sin: Tensor, adjacent: tuple[bool, bool], sign: int, backward: bool
) -> Tensor:
    """See `piper.ops.rotary`. `adjacent` is for the forward pass's input and output."""
    out, pairs = x.new_empty(x.shape), x.shape[-1] // 2
    sizes = (1, 1, 1, *x.shape[:-1])[-3:]
    x, cos, sin = (t.expand(*sizes, t.shape[-1]) for t in (x, cos, sin))
    rows = x.numel() // (2 * pairs)
    grid, tile = tiling(rows, pairs)
    _rotary[grid](
        out, x, x.stride(), cos, cos.stride(), sin, sin.stride(), rows, sizes[1], sizes[2], pairs,
        *adjacent, cos.shape[-1] == pairs, sign, backward, **tile,
    )  # fmt: skip
    return out


@triton.jit
def _members(pair: Block, pairs: Number, ADJACENT: tl.constexpr) -> Block:
    """The two columns of each pair."""
    if ADJACENT:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + pairs
    return first, second


@triton.jit
def _read(x: Pointer, strides: Number, at: Block, columns: Block, inside: Block) -> Block:
    start = x + at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]
    first = load(start + columns[0] * strides[3], inside)
    return first, load(start + columns[1] * strides[3], inside)


@triton.jit
def _rotary(
    out: Pointer, x: Pointer, x_strides: Number, cos: Pointer, cos_strides: Number, sin: Pointer,
    sin_strides: Number, rows: Number, middle: tl.constexpr, inner: tl.constexpr,
    pairs: tl.constexpr, ADJACENT_IN: tl.constexpr, ADJACENT_OUT: tl.constexpr,
    SHARED_ANGLES: tl.constexpr, SIGN: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, pair, inside = place(rows, pairs, ROWS, COLUMNS)
    at = (row // inner // middle, row // inner % middle, row % inner)
    before, after = _members(pair, pairs, ADJACENT_IN), _members(pair, pairs, ADJACENT_OUT)
    angles = (pair, pair) if SHARED_ANGLES else after
    cos_a, cos_b = _read(cos, cos_strides, at, angles, inside)
    sin_a, sin_b = _read(sin, sin_strides, at, angles, inside)
    sin_a *= SIGN
    if BACKWARD:
        before, after, sin_a, sin_b = after, before, sin_b, sin_a
    a, b = _read(x, x_strides, at, before, inside)
    tl.store(out + row * (2 * pairs) + after[0], a * cos_a + b * sin_a, inside)
    tl.store(out + row * (2 * pairs) + after[1], b * cos_b + a * sin_b, inside)
