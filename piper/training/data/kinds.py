"""What a data file holds, told by its first bytes. Its name decides only what they leave open."""

import contextlib
import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from piper.errors import InputError
from piper.inputs.text import decoded, refuse_pointer, shown

Kind = Literal["text", "json", "table", "parquet", "arrow", "numpy", "llm.c", "megatron", "bare"]
TOKEN_KINDS = ("numpy", "llm.c", "megatron", "bare")
MEGATRON_MAGIC = b"MMIDIDX\0\0"
# The first number of llm.c's header, and the type of the tokens that follow.
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
DELIMITERS = ",\t;|"

_START_BYTES = 2**16
_GZIP = b"\x1f\x8b\x08"
_COLUMNAR: dict[bytes, Kind] = {
    rb"PAR1\x15": "parquet",
    rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0": "arrow",
}
_UNREAD = {
    rb"PK\x03\x04": "a zip archive, as torch.save and np.savez write",
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\n": "a pickle",
    rb".{4}\0{4}\{\"": "a safetensors file",
    rb"\x89HDF": "an HDF5 file",
    rb"SQLite format": "an SQLite database",
    rb"MMIDIDX": "a Megatron index with no .bin of the same name beside it",
    rb"\x28\xb5\x2f\xfd": "packed with Zstandard",
    rb"BZh\d1AY&SY": "packed with bzip2",
    rb"\xfd7zXZ": "packed with xz",
    rb".{257}ustar(\0| +\0)": "a tar archive",
}
_BY_SUFFIX: dict[str, Kind] = {".bin": "bare", ".parquet": "parquet", ".arrow": "arrow"}
_COLUMN = re.compile(r"[^\W\d][\w.-]*( \w+)?")
_TELLING_ROWS = 20


def kind_of(path: Path) -> Kind:
    with opened(path) as raw:
        refuse_pointer(path)
        start, is_packed = raw.read(_START_BYTES), isinstance(raw, gzip.GzipFile)
    for signature, what in _UNREAD.items():
        if re.match(signature, start, re.DOTALL):
            raise InputError(
                f"{shown(path)} is {what}, which Piper does not read. Unpack or convert it to "
                "text, JSON, CSV, Parquet or .npy, or load it in a file.py:function."
            )
    if has_megatron_index(path):
        return "megatron"
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    columnar = (kind for sign, kind in _COLUMNAR.items() if re.match(sign, start, re.DOTALL))
    if kind := next(columnar, None) or _binary_kind(start, suffix):
        if is_packed:
            raise InputError(f"{shown(path)} is read in place. Unpack it with gunzip.")
        return kind
    return _text_kind(path, decoded(start, "replace"), suffix)


def has_megatron_index(path: Path) -> bool:
    if path.suffix != ".bin" or not (index := path.with_suffix(".idx")).is_file():
        return False
    with opened(index) as raw:
        refuse_pointer(index)
        return raw.read(len(MEGATRON_MAGIC)) == MEGATRON_MAGIC


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's bytes, unpacked if they are gzipped."""
    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(3).startswith(_GZIP) else raw
    except UnicodeError:
        raise InputError(f"{shown(path)}: the data file is not text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{shown(path)}: cannot read the data file: {cause}.") from None


def reads_as_text(start: bytes) -> bool:
    """Tokens of two bytes or more soon have a byte that no text has."""
    return len(start) >= 32 and not re.search(
        "[\0-\x08\x0e-\x1f\ufffd]", start.decode(errors="replace")[:-3]
    )


def _binary_kind(start: bytes, suffix: str) -> Kind | None:
    if start.startswith(b"\x93NUMPY") or suffix == ".npy":
        return "numpy"
    if int.from_bytes(start[:4], "little") in LLMC_TYPES:
        return "llm.c"
    return _BY_SUFFIX.get(suffix)


def _text_kind(path: Path, start: str, suffix: str) -> Kind:
    if suffix == ".text":
        return "text"
    lines = [line for line in start.split("\n") if line.strip()]
    if re.match(r"(?i)\s*<(!doctype html|html)", start) and suffix not in (".html", ".htm"):
        raise InputError(
            f"{shown(path)} is a web page, as a failed download leaves. Fetch the data again or, "
            "to train on the page, give it the suffix .html."
        )
    if (
        suffix in (".jsonl", ".ndjson", ".json")
        or _are_objects(lines)
        or re.match(r'\s*\[\s*\{\s*"', start)
    ):
        return "json"
    is_table = any(_has_columns(lines, delimiter) for delimiter in DELIMITERS)
    return "table" if suffix in (".csv", ".tsv") or is_table else "text"


def _are_objects(lines: list[str]) -> bool:
    if lines and len(lines[0]) > _START_BYTES // 8:  # perhaps cut off
        return lines[0].startswith('{"')
    with contextlib.suppress(ValueError, RecursionError):
        return bool(lines) and isinstance(json.loads(lines[0]), dict)
    return False


def _has_columns(lines: list[str], delimiter: str) -> bool:
    """Whether a row of names comes first, and the next rows have as many cells. Prose has a space
    after a comma, or ends a line with one."""
    with contextlib.suppress(csv.Error, ValueError):
        names, *others = itertools.islice(csv.reader(lines, delimiter=delimiter), _TELLING_ROWS)
        others = others[:-1] if len(others) > 2 else others  # the last may be cut off
        names = [name.strip() for name in names] if "text" in map(str.strip, names) else names
        are_names = all(map(_COLUMN.fullmatch, names[not names[0] :]))
        return are_names and len(names) > 1 < len(others) and {*map(len, others)} == {len(names)}
    return False
