"""Where a device's shards lie in the model's whole tensors.

A device holds a flat range of its part of each parameter, which is a few rectangular boxes of the
whole. Loading, saving and gathering work on boxes, and so need not know the strategy.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from piper.ir.bucket import Member

Offsets = tuple[int, ...]


class Box(NamedTuple):
    """`values` is a view of the elements of the tensor `name` that start at `offsets`."""

    name: str
    offsets: Offsets
    values: Tensor

    def within(self, whole: Tensor) -> Tensor:
        return whole[tuple(map(slice, self.offsets, self.ends))]

    @property
    def ends(self) -> Offsets:
        return tuple(map(sum, zip(self.offsets, self.values.shape, strict=True)))

    def split(self, most_bytes: int) -> Iterator["Box"]:
        """The same elements in boxes of bounded size."""
        shape = self.values.shape
        if self.values.nbytes <= most_bytes or self.values.numel() == 1:
            yield self
            return
        dim = next(dim for dim, size in enumerate(shape) if size > 1)
        rows = max(1, most_bytes * shape[dim] // self.values.nbytes)
        for at, values in enumerate(self.values.split(rows, dim)):
            offsets = _replaced(self.offsets, dim, self.offsets[dim] + at * rows)
            yield from Box(self.name, offsets, values).split(most_bytes)


class OwnedRange(NamedTuple):
    """The elements from `start` on of part number `part` of a parameter, flattened."""

    member: Member
    part: int
    start: int

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.member.whole_shape

    def boxes(self, values: Tensor) -> Iterator[Box]:
        """Views of `values`, which has one number for each element, in order."""
        member = self.member
        for offsets, view in _ranges(values.view(-1), member.shape, self.start):
            boxes = [Box(member.name, offsets, view)]
            for cut, ways, part in member.cuts(self.part):
                width = member.shape[cut.dim] // cut.outer
                boxes = [b for box in boxes for b in _in_whole(box, cut.dim, width, ways, part)]
            yield from boxes


def _in_whole(box: Box, dim: int, width: int, ways: int, part: int) -> Iterator[Box]:
    """Where `box` lies if, along `dim`, the ranks take turns to have `width` elements."""
    first, last = box.offsets[dim], box.ends[dim]
    for block in range(first // width, -(-last // width)):
        start, stop = max(first, block * width), min(last, (block + 1) * width)
        offset = start + (block * (ways - 1) + part) * width
        piece = box.values.narrow(dim, start - first, stop - start)
        yield Box(box.name, _replaced(box.offsets, dim, offset), piece)


def whole_box(name: str, tensor: Tensor) -> Box:
    return Box(name, (0,) * tensor.dim(), tensor)


def _ranges(flat: Tensor, shape: tuple[int, ...], start: int) -> Iterator[tuple[Offsets, Tensor]]:
    """A flat range of a tensor is the end of a row, some whole rows, and the start of a row."""
    if not shape:
        yield (), flat.view(())
        return
    width = math.prod(shape[1:])
    while len(flat):
        row, column = divmod(start, width)
        if column or len(flat) < width:
            taken = min(len(flat), width - column)
            for offsets, view in _ranges(flat[:taken], shape[1:], column):
                yield (row, *offsets), view[None]
        else:
            taken = len(flat) // width * width
            yield (row, *[0] * len(shape[1:])), flat[:taken].view(-1, *shape[1:])
        flat, start = flat[taken:], start + taken


def _replaced(offsets: Offsets, dim: int, offset: int) -> Offsets:
    return (*offsets[:dim], offset, *offsets[dim + 1 :])
