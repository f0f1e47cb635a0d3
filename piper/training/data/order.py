"""Data as one endless sequence of samples, and the order in which it takes those of a data set."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from piper.capture.batch import Inputs

# Up to this many samples, an epoch's order is a table. Every worker holds one.
_MOST_TABLED = 2**24
_ROUNDS = 4


class Data(Protocol):
    @property
    def identity(self) -> str:
        """Differs if the sequence does, as far as that is cheap to tell.

        Checkpoints hold it, so its form may not change.
        """

    def rows(self, position: int, count: int) -> Inputs:
        """That many samples from `position` on."""

    def once(self, count: int) -> Iterator[Inputs]:
        """Each sample once, in its own order, at most `count` at a time."""


class Samples(Protocol):
    """A data set that can be pickled, and read in any order."""

    @property
    def identity(self) -> str: ...

    def __len__(self) -> int: ...

    def take(self, indices: Sequence[int], position: int) -> Inputs:
        """The first of them is at `position` in the sequence."""


@dataclass(frozen=True)
class Epochs:
    """Passes over `samples`, each in a new order; or without a `seed`, in their own."""

    samples: Samples
    seed: int | None

    @property
    def identity(self) -> str:
        return f"{self.samples.identity} {self.seed}"

    def rows(self, position: int, count: int) -> Inputs:
        size = len(self.samples)
        places = (divmod(at, size) for at in range(position, position + count))
        indices = [
            at if self.seed is None else permuted(at, size, self.seed + epoch)
            for epoch, at in places
        ]
        return self.samples.take(indices, position)

    def once(self, count: int) -> Iterator[Inputs]:
        everything = range(len(self.samples))
        for start in everything[::count]:
            yield self.samples.take(everything[start : start + count], start)


def permuted(index: int, size: int, seed: int) -> int:
    """Without a table, a Feistel network permutes the numbers of an even bit length, and is applied
    again until it gives one below `size`."""
    if size <= _MOST_TABLED:
        return int(_table(size, seed)[index])
    bits = ((size - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for round_ in range(_ROUNDS):
            left, right = right, left ^ mixed(seed, round_, right) % (1 << bits)
        if (index := left << bits | right) < size:
            return index


@functools.lru_cache(maxsize=2)
def _table(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


def fingerprint(rows: Inputs) -> str:
    digest = hashlib.sha256()
    for name in sorted(rows):
        digest.update(rows[name].contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def mixed(*numbers: int) -> int:
    """32 bits that depend on all of `numbers`, and are the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=4).digest())
