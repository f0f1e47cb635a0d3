"""How the kernels cut a matrix into tiles, one for each program."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

# Triton allows only its own types in a kernel's annotations.
Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

_TILE_ELEMENTS = 2048


# Triton's own forms of these two take ten times as long, and the host calls them at each launch.
def cdiv(total: int, each: int) -> int:
    return -(-total // each)


def power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


def matrix(x: Tensor) -> Tensor:
    """`x` as rows with a dense last dimension. It is copied only if its strides allow no view."""
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def tile(width: int, whole_rows: bool = False) -> tuple[int, int]:
    """The rows and columns of a tile. Narrow rows share one, so that each load is long."""
    columns = power_of_2(width)
    if not whole_rows:
        columns = min(columns, _TILE_ELEMENTS // 4)
    return max(_TILE_ELEMENTS // columns, 1), columns


def tiling(rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the constants for a kernel that calls `place`."""
    height, columns = tile(width)
    grid = (cdiv(rows, height), cdiv(width, columns))
    return grid, {"ROWS": height, "COLUMNS": columns}


@triton.jit
def place(rows: Number, width: Number, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """This program's rows [ROWS, 1] and columns [1, COLUMNS], and which lie inside the matrix."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def load(pointers: Block, inside: Block) -> Block:
    """Values in fp32, with zeros outside."""
    return tl.load(pointers, inside, 0.0).to(tl.float32)
