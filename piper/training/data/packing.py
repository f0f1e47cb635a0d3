"""Samples of several documents. Positions start again at each, which keeps attention within it."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from piper.capture.batch import Inputs
from piper.training.data.records import IGNORED
from piper.training.data.tokens import (
    IDS,
    LABELS,
    POSITIONS,
    Array,
    RandomTokens,
    TokenFile,
    TokenSamples,
    array_of,
    glimpsed,
)


class Documents(Protocol):
    def starts_in(self, row: Array, first: int) -> list[int]:
        """Where documents start in `row`, which has the tokens from number `first` on."""


@dataclass(frozen=True)
class Listed:
    ends: TokenFile | Array

    def starts_in(self, row: Array, first: int) -> list[int]:
        ends = array_of(self.ends)
        low, high = ends.searchsorted([first, first + len(row)])
        return (ends[low:high] - first).tolist()


@dataclass(frozen=True)
class Separated:
    """Each document ends with the `separator`."""

    separator: int

    def starts_in(self, row: Array, first: int) -> list[int]:
        return (np.flatnonzero(row[:-1] == self.separator) + 1).tolist()


@dataclass(frozen=True)
class PackedTokens:
    """The same samples, with the `documents` of each part. Without any, a sample is one."""

    samples: TokenSamples | RandomTokens
    documents: Sequence[Documents] = ()

    @property
    def identity(self) -> str:
        return f"{self.samples.identity} packed"

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, indices: Sequence[int], position: int) -> Inputs:
        rows = self.samples.take(indices, position)[IDS].numpy()
        starts: list[list[int]] = [[] for _ in rows]
        if isinstance(self.samples, TokenSamples):
            places = zip(rows, map(self.samples.place_of, indices), strict=True)
            starts = [self.documents[part].starts_in(row, first) for row, (part, first) in places]
        return _packed(rows, rows.copy(), starts)


class AnswerSamples:
    """Whole documents, of which only the `targets` count: one in each sample or, if `packed`, as
    many as fit. The rest is `padding`.

    A document loses what does not fit in one sample, and is left out if no target remains.
    """

    def __init__(
        self, columns: Sequence[TokenFile | Array], seq_len: int, padding: int, packed: bool
    ) -> None:
        """`columns` are the tokens, the documents' ends, and the targets."""
        self._columns, self._seq_len = columns, seq_len
        self._padding, self._is_packed = padding, packed
        _, ends, targets = (np.asarray(array_of(column)) for column in columns)
        whole = np.diff(ends, prepend=0)
        firsts, lengths = ends - whole, np.minimum(whole, seq_len)
        spans = zip((firsts + 1).tolist(), (firsts + lengths).tolist(), strict=True)
        counts = np.array([np.count_nonzero(targets[start:stop]) for start, stop in spans], int)
        kept = counts > 0
        self._firsts, self._lengths = firsts[kept], lengths[kept]
        self.documents, self.left_out = len(ends), int((~kept).sum())
        self.cut = int((whole > seq_len)[kept].sum())
        self.tokens, self.targets = int(self._lengths.sum()), int(counts.sum())
        homes = _best_fit(self._lengths.tolist(), seq_len) if packed else np.arange(kept.sum())
        self._order = np.argsort(homes, kind="stable")
        self._bounds = np.cumsum([0, *np.bincount(homes)])

    @property
    def identity(self) -> str:
        return (
            f"{glimpsed(self._columns, self._seq_len)} {'packed' if self._is_packed else 'padded'}"
        )

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def take(self, indices: Sequence[int], position: int) -> Inputs:
        tokens, _, targets = map(array_of, self._columns)
        rows = np.full((len(indices), self._seq_len), self._padding, np.int64)
        labels, starts = np.full_like(rows, IGNORED), []
        for at, index in enumerate(indices):
            members = self._order[self._bounds[index] : self._bounds[index + 1]]
            starts.append([0, *np.cumsum(self._lengths[members]).tolist()])
            spans = zip(self._firsts[members], itertools.pairwise(starts[-1]), strict=True)
            for first, (start, stop) in spans:
                own = slice(first, first + stop - start)
                rows[at, start:stop] = tokens[own]
                labels[at, start:stop] = np.where(targets[own], rows[at, start:stop], IGNORED)
        if self._is_packed:
            return _packed(rows, labels, starts)
        return {IDS: torch.from_numpy(rows), LABELS: torch.from_numpy(labels)}


def _best_fit(lengths: Sequence[int], size: int) -> Array:
    """For each document in turn, the number of the fullest sample that has room for it."""
    rooms: list[int] = []
    samples: dict[int, list[int]] = {}
    homes, count = np.zeros(len(lengths), int), 0
    for number, length in enumerate(lengths):
        if (at := bisect.bisect_left(rooms, length)) == len(rooms):
            room, home, count = size, count, count + 1
        else:
            home = samples[room := rooms[at]].pop()
            if not samples[room]:
                del samples[room], rooms[at]
        if room - length not in samples:
            bisect.insort(rooms, room - length)
        samples.setdefault(room - length, []).append(home)
        homes[number] = home
    return homes


def _packed(rows: Array, labels: Array, starts: Sequence[Sequence[int]]) -> Inputs:
    """No token is predicted from the document before its own."""
    places, firsts = np.arange(rows.shape[1]), np.zeros_like(rows)
    for own, some in zip(firsts, starts, strict=True):
        inside = [start for start in some if start < len(own)]
        own[inside] = inside
    positions = places - np.maximum.accumulate(firsts, axis=1)
    labels[positions == 0] = IGNORED
    return dict(
        zip((IDS, LABELS, POSITIONS), map(torch.from_numpy, (rows, labels, positions)), strict=True)
    )
