"""RMS norm: one launch forward, one for the input's gradient and two for the weight's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from piper.ops.fused.tiles import Number, Pointer, cdiv, load, matrix, place, tile

# A program holds whole rows in its registers.
MAX_WIDTH = 32768
# The weight's gradient is summed over tiles of this size, by about this many programs.
_SUM_TILE = {"ROWS": 32, "COLUMNS": 128}
_SUM_PROGRAMS = 1024


def forward(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    out, rstd = x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    x = matrix(x)
    grid, options = _by_rows(x)
    _rms_norm[grid](out, rstd, x, x.stride(0), _dense(weight), *x.shape, eps, **options)
    return out, rstd


def backward(grad: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor) -> Tensor:
    dx = x.new_empty(x.shape)
    grad, x = matrix(grad), matrix(x)
    grid, options = _by_rows(x)
    _rms_norm_backward[grid](
        dx, grad, grad.stride(0), x, x.stride(0), _dense(weight), rstd.contiguous(), *x.shape,
        **options,
    )  # fmt: skip
    return dx


def backward_weight(grad: Tensor, x: Tensor, rstd: Tensor) -> Tensor:
    """Partial sums are added in a second launch, so that the result is repeatable."""
    grad, x = matrix(grad), matrix(x)
    rows, width = x.shape
    across = cdiv(width, _SUM_TILE["COLUMNS"])
    down = min(cdiv(_SUM_PROGRAMS, across), cdiv(rows, _SUM_TILE["ROWS"]))
    partial, total = x.new_empty((down, width), dtype=torch.float32), x.new_empty(width)
    _rms_norm_backward_weight[down, across](
        partial, grad, grad.stride(0), x, x.stride(0), rstd.contiguous(), rows, width, **_SUM_TILE
    )
    _column_sums[1, cdiv(width, 32)](total, partial, down, width, ROWS=128, COLUMNS=32)
    return total


def _by_rows(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    rows, columns = tile(x.shape[1], whole_rows=True)
    warps = min(max(columns // 512, 4), 32)
    return (cdiv(len(x), rows),), {"ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def _dense(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.contiguous()


@triton.jit
def _rms_norm(
    out: Pointer, rstd: Pointer, x: Pointer, x_stride: Number, weight: Pointer, rows: Number,
    width: Number, eps: Number, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = place(rows, width, ROWS, COLUMNS)
    values = load(x + row * x_stride + column, inside)
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    values *= factor
    if weight is not None:
        values *= load(weight + column, column < width)
    tl.store(out + row * width + column, values, inside)
    tl.store(rstd + row, factor, row < rows)


@triton.jit
def _rms_norm_backward(
    dx: Pointer, grad: Pointer, grad_stride: Number, x: Pointer, x_stride: Number,
    weight: Pointer, rstd: Pointer, rows: Number, width: Number, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = place(rows, width, ROWS, COLUMNS)
    factor = load(rstd + row, row < rows)
    normed = load(x + row * x_stride + column, inside) * factor
    scaled = load(grad + row * grad_stride + column, inside)
    if weight is not None:
        scaled *= load(weight + column, column < width)
    along_x = tl.sum(scaled * normed, 1, keep_dims=True) / width
    tl.store(dx + row * width + column, (scaled - normed * along_x) * factor, inside)


@triton.jit
def _rms_norm_backward_weight(
    partial: Pointer, grad: Pointer, grad_stride: Number, x: Pointer, x_stride: Number,
    rstd: Pointer, rows: Number, width: Number, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    first, column, _ = place(rows, width, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for offset in range(0, rows, tl.num_programs(0) * ROWS):
        row = first + offset
        inside = (row < rows) & (column < width)
        normed = load(x + row * x_stride + column, inside) * load(rstd + row, row < rows)
        total += normed * load(grad + row * grad_stride + column, inside)
    sums = tl.sum(total, 0, keep_dims=True)
    tl.store(partial + tl.program_id(0) * width + column, sums, column < width)


@triton.jit
def _column_sums(
    out: Pointer, x: Pointer, rows: Number, width: Number, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    first, column, _ = place(rows, width, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for offset in range(0, rows, ROWS):
        row = first + offset
        total += load(x + row * width + column, (row < rows) & (column < width))
    tl.store(out + column, tl.sum(total, 0, keep_dims=True), column < width)
