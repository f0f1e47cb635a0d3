"""Samples of tokens for a language model: from memory-mapped files, from memory, or at random."""

import bisect
import functools
import hashlib
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from piper.capture.batch import Inputs, input_name
from piper.errors import InputError
from piper.inputs.text import shown
from piper.training.data.kinds import LLMC_TYPES, Kind, reads_as_text
from piper.training.data.order import mixed

IDS, LABELS, POSITIONS = map(input_name, ("input_ids", "labels", "position_ids"))

_LLMC_HEADER_BYTES = 1024
_GLIMPSE = 4096
# The identity covers this many glimpses in all, which is the whole of a small data set.
_GLIMPSES = 1024

Array = np.ndarray[Any, Any]


class TokenFile(NamedTuple):
    """`length` tokens from byte `start` on. `ends` is a checksum of the first and last few."""

    path: Path
    start: int
    dtype: str
    length: int
    modified_ns: int
    ends: int = 0


def token_file(path: Path, kind: Kind, dtype: str | None, vocab: int | None) -> TokenFile:
    """A header says what a file holds. Without one, it is little-endian numbers of `dtype`."""
    try:
        if kind == "bare":
            file = _bare_file(path, dtype, vocab)
        else:
            file = (_numpy_file if kind == "numpy" else _llmc_file)(path, path.stat().st_mtime_ns)
    except OSError as error:
        raise InputError(f"{shown(path)}: cannot read the data file: {error.strerror}.") from None
    return watched(file)


def watched(file: TokenFile) -> TokenFile:
    """Such that a change to the file is noticed."""
    return file._replace(ends=_ends(_mapped(file)))


def _bare_file(path: Path, dtype: str | None, vocab: int | None) -> TokenFile:
    status = path.stat()
    if dtype is None and reads_as_text(np.fromfile(path, np.uint8, _GLIMPSE).tobytes()):
        raise InputError(
            f"{shown(path)} holds text, not tokens. Give it the suffix .txt, or set token_dtype "
            "under [train]."
        )
    kind = np.dtype(dtype or ("uint16" if (vocab or 0) <= 2**16 else "uint32")).newbyteorder("<")
    length, left = divmod(status.st_size, kind.itemsize)
    file = TokenFile(path, 0, kind.str, length, status.st_mtime_ns)
    first = _mapped(file)[:_GLIMPSE]
    if left or (dtype is None and len(first) > 3 and first.any() and not first[1::2].any()):
        fault = "its size is no multiple of one" if left else "every second one would be 0"
        raise InputError(
            f"{shown(path)} does not hold {kind.name} tokens: {fault}. Set token_dtype under "
            "[train] to the type that it was written in."
        )
    return file


def _llmc_file(path: Path, modified_ns: int) -> TokenFile:
    magic, _, length = (*np.fromfile(path, "<i4", 3).tolist(), 0, 0)[:3]
    dtype = LLMC_TYPES[magic]
    if path.stat().st_size != _LLMC_HEADER_BYTES + length * np.dtype(dtype).itemsize:
        raise InputError(
            f"{shown(path)} has llm.c's header, but not the {length:,} tokens that it counts. "
            "Fetch or write it again."
        )
    return TokenFile(path, _LLMC_HEADER_BYTES, dtype, length, modified_ns)


def _numpy_file(path: Path, modified_ns: int) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f"{shown(path)} is cut short, or is no NumPy array: {error}.") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(
            f"{shown(path)} must hold whole numbers in row-major order, but has {array.dtype} "
            f"{list(array.shape)}. Save np.ascontiguousarray(tokens, dtype=np.uint32)."
        )
    return TokenFile(path, array.offset, array.dtype.str, array.size, modified_ns)


@functools.lru_cache(maxsize=128)  # each holds a file descriptor
def _mapped(file: TokenFile) -> Array:
    try:
        if not file.length:
            return np.zeros(0, file.dtype)
        return np.memmap(file.path, file.dtype, "r", file.start, (file.length,))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it has become shorter")
        raise InputError(f"{shown(file.path)}: cannot read the data file: {cause}.") from None


def array_of(part: TokenFile | Array) -> Array:
    if not isinstance(part, TokenFile):
        return part
    if _ends(tokens := _mapped(part)) != part.ends:
        raise InputError(
            f"{shown(part.path)} has changed since the run started. Put the earlier file back."
        )
    return tokens


def _ends(tokens: Array) -> int:
    return zlib.crc32(tokens[:_GLIMPSE].tobytes() + tokens[-_GLIMPSE:].tobytes())


def glimpsed(parts: Sequence[TokenFile | Array], seq_len: int) -> str:
    """A digest of their lengths, and of numbers that are spread over them."""
    lengths = [part.length if isinstance(part, TokenFile) else len(part) for part in parts]
    digest = hashlib.sha256(np.array([*lengths, seq_len], "<i8").tobytes())
    count = max(1, _GLIMPSES // len(parts))
    for tokens in map(array_of, parts):
        starts = range(0, len(tokens), max(_GLIMPSE, len(tokens) // count))
        for start in (*starts, max(0, len(tokens) - _GLIMPSE)):
            digest.update(tokens[start : start + _GLIMPSE].astype("<i8").tobytes())
    return digest.hexdigest()[:16]


class TokenSamples:
    """Each part is cut into samples of `seq_len`. Tokens that do not fill its last are left out."""

    def __init__(self, parts: Sequence[TokenFile | Array], seq_len: int) -> None:
        self._parts, self._seq_len = parts, seq_len
        self.lengths = [p.length if isinstance(p, TokenFile) else len(p) for p in parts]
        self._firsts = [0, *itertools.accumulate(length // seq_len for length in self.lengths)]

    @property
    def identity(self) -> str:
        return glimpsed(self._parts, self._seq_len)

    def __len__(self) -> int:
        return self._firsts[-1]

    def place_of(self, index: int) -> tuple[int, int]:
        """The number of a sample's part, and that of its first token there."""
        part = bisect.bisect_right(self._firsts, index) - 1
        return part, (index - self._firsts[part]) * self._seq_len

    def take(self, indices: Sequence[int], position: int) -> Inputs:
        rows = np.empty((len(indices), self._seq_len), np.int64)
        for row, index in zip(rows, indices, strict=True):
            part, start = self.place_of(index)
            row[:] = array_of(self._parts[part])[start : start + self._seq_len]
        return _inputs(rows)


@dataclass(frozen=True)
class RandomTokens:
    vocab: int
    seq_len: int
    seed: int

    @property
    def identity(self) -> str:
        return f"random {self.vocab} {self.seq_len} {self.seed}"

    def __len__(self) -> int:
        return 2**62

    def take(self, indices: Sequence[int], position: int) -> Inputs:
        generator, rows = torch.Generator(), torch.empty(len(indices), self.seq_len).long()
        for row, index in zip(rows, indices, strict=True):
            row.random_(self.vocab, generator=generator.manual_seed(mixed(self.seed, index)))
        return _inputs(rows.numpy())


def _inputs(rows: Array) -> Inputs:
    return dict.fromkeys((IDS, LABELS), torch.from_numpy(rows))
