"""Which device has which piece of each matrix, and which of them gets the whole."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from piper.ir.bucket import MUON_ROUND, Bucket, Member
from piper.ir.buffer import Channel
from piper.runtime.parts import Box, OwnedRange


class Piece(NamedTuple):
    """Some of a matrix: the elements `start` to `stop` of part number `part` of its parameter."""

    part: int
    start: int
    stop: int


class Matrix(NamedTuple):
    """One of a parameter's, whose `pieces` are by the rank that has each. They are brought
    together on `owner`."""

    member: Member
    pieces: Mapping[int, Piece]
    owner: int

    def boxes(self, rank: int, flat: Tensor) -> Iterator[Box]:
        """Where in the matrix the elements of that rank's piece lie, which are `flat`."""
        part, start, _ = self.pieces[rank]
        for box in OwnedRange(self.member, part, start).boxes(flat):
            yield Box(box.name, box.offsets[-2:], box.values.view(box.values.shape[-2:]))

    def size(self, rank: int) -> int:
        return self.pieces[rank].stop - self.pieces[rank].start


class Matrices:
    """Those of which `device` has some: it has some `alone`, and shares the others in `rounds`.

    All `devices` of a plan work out the same rounds. A rank is a place among them. `starts` has the
    first element that this one owns of each parameter's part.
    """

    def __init__(self, buckets: Sequence[Bucket], devices: Sequence[int], device: int) -> None:
        self.rank, self.size = devices.index(device), len(devices)
        self.starts: dict[str, int] = {}
        self.alone: list[Matrix] = []
        self.rounds: list[list[Matrix]] = []
        busy, loads = np.zeros(len(devices)), list[Any]()
        for member, pieces in self._matrices(buckets, devices):
            owner = min(pieces, key=busy.__getitem__)
            matrix, (rows, columns) = Matrix(member, pieces, owner), member.whole_shape[-2:]
            busy[owner] += rows * columns * min(rows, columns)
            if len(pieces) == 1:
                self.alone += [matrix] * (owner == self.rank)
                continue
            # A rank sends its piece, and the owner takes in the whole.
            added = np.zeros((2, len(devices)))
            added[0, [*pieces]], added[1, owner] = [*map(matrix.size, pieces)], rows * columns
            most = max(MUON_ROUND, rows * columns)
            at = next((n for n, held in enumerate(loads) if (held + added).max() <= most), None)
            if at is None:
                at = len(loads)
                loads.append(np.zeros_like(added))
                self.rounds.append([])
            loads[at] += added
            self.rounds[at] += [matrix] * (self.rank in pieces)

    def _matrices(
        self, buckets: Sequence[Bucket], devices: Sequence[int]
    ) -> Iterator[tuple[Member, dict[int, Piece]]]:
        """Where several ranks have the same piece, each belongs to another set of pieces."""
        places = _Places(devices)
        for bucket in buckets:
            size, shards = bucket.master.spec.numel(), places.of(bucket.replicas, bucket.sharded)
            for member in (member for member in bucket.members if member.muon):
                area, parts = math.prod(member.shape[-2:]), places.of(member.among, True)
                holders: dict[int, dict[Piece, list[int]]] = defaultdict(lambda: defaultdict(list))
                for rank, (shard, part) in enumerate(zip(shards, parts, strict=True)):
                    start = max(shard * size - member.offset, 0)
                    stop = min((shard + 1) * size - member.offset, member.numel)
                    if rank == self.rank:
                        self.starts[member.name] = start
                    for first in range(start - start % area, stop, area) if start < stop else ():
                        piece = Piece(part, max(start, first), min(stop, first + area))
                        holders[_index_of(member, piece)][piece].append(rank)
                for ranks in holders.values():
                    for one_each in zip(*ranks.values(), strict=True):
                        yield member, dict(zip(one_each, ranks, strict=True))


class _Places:
    """Each device's place in its process group of a channel."""

    def __init__(self, devices: Sequence[int]) -> None:
        self._devices, self._known = devices, dict[Channel, list[int]]()

    def of(self, channel: Channel | None, counts: bool) -> Sequence[int]:
        if not (channel and counts):
            return [0] * len(self._devices)
        if channel not in self._known:
            places = dict(itertools.chain(*(zip(g, itertools.count()) for g in channel.groups)))
            self._known[channel] = [places[device] for device in self._devices]
        return self._known[channel]


def _index_of(member: Member, piece: Piece) -> int:
    """The number of the piece's matrix in the whole parameter, such as its expert's."""
    if len(member.shape) == 2:
        return 0
    (box,) = OwnedRange(member, piece.part, piece.start).boxes(torch.empty(1))
    return int(np.ravel_multi_index(box.offsets[:-2], member.whole_shape[:-2]))
