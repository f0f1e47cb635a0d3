"""Megatron's indexed data sets: tokens in a `.bin` file, which an `.idx` file describes.

The index has a header, and then each sequence's length, each sequence's first byte, and each
document's first sequence.
"""

import bisect
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from piper.errors import InputError
from piper.inputs.text import shown
from piper.training.data.kinds import MEGATRON_MAGIC, opened
from piper.training.data.tokens import Array, TokenFile, array_of, watched

_HEADER = struct.Struct(f"<{len(MEGATRON_MAGIC)}sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class IndexedDocuments:
    """An index may have billions of entries, so it is searched where it lies."""

    tokens: TokenFile
    first_bytes: TokenFile
    first_sequences: TokenFile

    def starts_in(self, row: Array, first: int) -> list[int]:
        offsets, sequences = array_of(self.first_bytes), array_of(self.first_sequences)[:-1]
        size = np.dtype(self.tokens.dtype).itemsize
        low, high = (
            bisect.bisect_left(sequences, bisect.bisect_left(offsets, token * size))
            for token in (first, first + len(row))
        )
        return (offsets[sequences[low:high]] // size - first).tolist()


def indexed_documents(path: Path) -> IndexedDocuments:
    index = path.with_suffix(".idx")
    with opened(index) as raw:
        _, version, code, sequences, documents = _HEADER.unpack(
            raw.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        )
    own, status, start = index.stat(), path.stat(), _HEADER.size + 4 * sequences
    if version != 1 or code not in _DTYPES or own.st_size < start + 8 * (sequences + documents):
        raise InputError(
            f"{shown(index)} is cut short, or is no index of version 1 for whole numbers. Write it "
            "again with Megatron's preprocess_data.py."
        )
    lengths, offsets, firsts = (
        watched(TokenFile(index, at, dtype, count, own.st_mtime_ns))
        for at, dtype, count in (
            (_HEADER.size, "<i4", sequences),
            (start, "<i8", sequences),
            (start + 8 * sequences, "<i8", documents),
        )
    )
    size = np.dtype(_DTYPES[code]).itemsize
    nbytes = int(array_of(offsets)[-1]) + size * int(array_of(lengths)[-1]) if sequences else 0
    if nbytes != status.st_size:
        raise InputError(
            f"{shown(path)} has {status.st_size:,} bytes, but {index.name} counts {nbytes:,}. "
            "Fetch or write the two again."
        )
    tokens = TokenFile(path, 0, _DTYPES[code], nbytes // size, status.st_mtime_ns)
    return IndexedDocuments(watched(tokens), offsets, firsts)
