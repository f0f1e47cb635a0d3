"""A tensor that lies in files as blocks of plain numbers, of which a process reads what it needs.

Safetensors files and checkpoints are both read this way, so reading runs no code from either.
"""

import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from piper.errors import InputError
from piper.runtime.parts import Box, Offsets, whole_box

# The most that reading or writing a block holds beside the tensor itself.
BLOCK_BYTES = 2**26
SHARING_ADVICE = "It must be on a file system that all hosts share."


class DamagedError(InputError):
    """A file is not as it was written."""


class FileBlock(NamedTuple):
    """The box at `offsets` of a tensor, in row-major order from byte `start` of a file."""

    path: str
    start: int
    dtype: torch.dtype
    offsets: Offsets
    sizes: tuple[int, ...]
    crc32: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    def overlap(self, box: Box) -> tuple[Offsets, Offsets] | None:
        """Where the elements that it shares with `box` start and end."""
        starts = tuple(map(max, self.offsets, box.offsets))
        ends = tuple(map(min, map(sum, zip(self.offsets, self.sizes, strict=True)), box.ends))
        return (starts, ends) if all(map(int.__lt__, starts, ends)) else None

    def verify(self) -> None:
        if self.nbytes and zlib.crc32(self._read(0, self.nbytes)) != self.crc32:
            raise DamagedError(f"{self.path} is damaged: its checksum is wrong.")

    def head(self, most_bytes: int) -> bytearray:
        return self._read(0, min(most_bytes, self.nbytes))

    def rows(self, first: int, count: int) -> Tensor:
        """Part of dimension 0, or all of a scalar."""
        row_bytes = math.prod(self.sizes[1:]) * self.dtype.itemsize
        raw = self._read(first * row_bytes, count * row_bytes)
        shape = (count, *self.sizes[1:]) if self.sizes else ()
        return torch.frombuffer(raw, dtype=self.dtype).view(shape)

    def _read(self, skipped: int, count: int) -> bytearray:
        raw = bytearray(count)
        try:
            with Path(self.path).open("rb") as file:
                file.seek(self.start + skipped)
                if file.readinto(raw) < count:
                    raise DamagedError(f"{self.path} is cut short.")
        except OSError as error:
            advice = SHARING_ADVICE if isinstance(error, FileNotFoundError) else ""
            raise InputError(f"Cannot read {self.path}: {error.strerror}. {advice}") from None
        return raw


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: tuple[FileBlock, ...]

    def behind(self, boxes: Iterable[Box]) -> Iterator[FileBlock]:
        """The blocks that hold any of `boxes`."""
        return (block for box in boxes for block in self.blocks if block.overlap(box))

    def fill(self, box: Box) -> None:
        for block in self.blocks:
            if overlap := block.overlap(box):
                for piece in _narrowed(box, *overlap).split(BLOCK_BYTES):
                    _copy(block, piece)

    def whole(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.fill(whole_box("", tensor))
        return tensor


def _narrowed(box: Box, starts: Offsets, ends: Offsets) -> Box:
    inside = zip(starts, ends, box.offsets, strict=True)
    return Box(box.name, starts, box.values[tuple(slice(a - o, b - o) for a, b, o in inside)])


def _copy(block: FileBlock, box: Box) -> None:
    starts = [at - offset for at, offset in zip(box.offsets, block.offsets, strict=True)]
    rows = block.rows(starts[0], len(box.values)) if starts else block.rows(0, 1)
    box.values.copy_(box._replace(offsets=(0, *starts[1:])[: len(starts)]).within(rows))
