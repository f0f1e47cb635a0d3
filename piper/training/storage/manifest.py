"""A checkpoint's manifest: where each tensor lies, and all that is not a tensor.

Field names are the keys of the file, so none may change.
"""

import functools
import json
import math
import zlib
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from piper.errors import InputError
from piper.files import check_version
from piper.training.storage.blocks import DamagedError, FileBlock, Stored

MANIFEST_FILE = "piper.json"
VERSION = 1
# The writer, and a token that is new for each save.
DATA_FILE_PATTERN = r"^__(\d+|driver)_piper_[0-9a-f]{12}\.distcp$"

_DataFile = Annotated[str, Field(pattern=DATA_FILE_PATTERN)]
_Sizes = tuple[NonNegativeInt, ...]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class StoredChunk(_Record):
    """A box of a tensor, whose numbers start at byte `start` of `file`."""

    file: _DataFile
    start: NonNegativeInt
    offsets: _Sizes
    sizes: _Sizes
    crc32: int


class StoredTensor(_Record):
    shape: _Sizes
    dtype: str
    chunks: list[StoredChunk]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not isinstance(vars(torch).get(self.dtype), torch.dtype):
            raise ValueError(f"{self.dtype} is no type")
        for chunk in self.chunks:
            spans = zip(chunk.offsets, chunk.sizes, self.shape, strict=True)
            if any(offset + size > whole for offset, size, whole in spans):
                raise ValueError("a chunk lies outside its tensor")
        if sum(math.prod(chunk.sizes) for chunk in self.chunks) != math.prod(self.shape):
            raise ValueError("the chunks do not make up the tensor")
        return self

    def stored(self, folder: Path) -> Stored:
        dtype = vars(torch)[self.dtype]
        blocks = (
            FileBlock(str(folder / c.file), c.start, dtype, c.offsets, c.sizes, c.crc32)
            for c in self.chunks
        )
        return Stored(self.shape, dtype, tuple(blocks))


class Optimized(_Record):
    """What the optimizer keeps for one parameter, and the settings of its group."""

    group: dict[str, Any] = {}
    values: dict[str, Any] = {}
    tensors: dict[str, StoredTensor] = {}


class Manifest(_Record):
    """`files` gives sizes in bytes. In `optimized`, state that is no parameter's is under ""."""

    step: NonNegativeInt
    seed: int
    notes: dict[str, Any]
    files: dict[_DataFile, int]
    model: dict[str, StoredTensor]
    optimizer: str
    optimized: dict[str, Optimized]

    def encoded(self) -> bytes:
        content = self.model_dump()
        return json.dumps({"version": VERSION, "crc32": _checksum(content), **content}).encode()


def read_manifest(folder: Path) -> Manifest:
    """The manifest, once it is known to be intact and its files to have their full lengths."""
    path = folder / MANIFEST_FILE
    try:
        content = json.loads(path.read_bytes())
        version, checksum = content.pop("version"), content.pop("crc32", None)
        check_version(path, version, VERSION)
        if checksum != _checksum(content):
            raise DamagedError(f"{path} is damaged: its checksum is wrong.")
        manifest = Manifest.model_validate(content)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedError(f"{path} is cut short or damaged.") from None
    for name, size in manifest.files.items():
        if not (folder / name).is_file():
            raise DamagedError(f"{folder / name} is missing.")
        if (found := (folder / name).stat().st_size) != size:
            fault = "cut short" if found < size else "damaged"
            raise DamagedError(f"{folder / name} is {fault}: it has {found} of {size} bytes.")
    return manifest


_canonical = functools.partial(json.dumps, sort_keys=True)


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(_canonical(content).encode())
