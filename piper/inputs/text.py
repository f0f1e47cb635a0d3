"""Reading text as editors on any system save it."""

import io
import json
import re
from pathlib import Path
from typing import Any, TextIO

from piper.errors import InputError

WHERE_PATHS_START = "Paths in a job file start from its folder, so fix them if it has moved."
# Bytes that are not UTF-8 are read as lone surrogates.
_UNREADABLE = re.compile("[\0\ud800-\udfff]")
_POINTERS = {
    "version https://git-lfs": ("Git LFS", "git lfs pull"),
    "/annex/objects/": ("git-annex", "git annex get"),
}


def as_text(raw: Any, errors: str = "surrogateescape") -> TextIO:
    """A buffered file of UTF-8, UTF-16 or UTF-32, without its byte order mark and with LF ends."""
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors)


def decoded(data: bytes, errors: str = "surrogateescape") -> str:
    return as_text(io.BufferedReader(io.BytesIO(data)), errors).read()


def read_text(path: Path, what: str, max_mib: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_mib * 2**20 + 1)
        if len(data) > max_mib * 2**20:
            raise InputError(f"{shown(path)}: a {what} may have at most {max_mib} MiB.")
        text = decoded(data)
    except UnicodeError:
        raise InputError(f"{shown(path)}: the {what} is not text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"{shown(path)}: cannot read the {what}: {cause}.") from None
    check_readable(text, path, what)
    return text


def check_readable(text: str, path: Path, what: str, first_line: int = 1, advice: str = "") -> None:
    if found := _UNREADABLE.search(text):
        line = first_line + text.count("\n", 0, found.start())
        fault = "holds binary data" if "\0" in text else "is not UTF-8 text"
        raise InputError(
            f"{shown(path)}, line {line}: the {what} {fault}. Save it as UTF-8{advice}."
        )


def refuse_pointer(path: Path) -> None:
    """In a clone, a few lines may stand in for a large file."""
    with path.open("rb") as file:
        start = decoded(file.read(64), "replace").lstrip()
    for sign, (tool, command) in _POINTERS.items():
        if start.startswith(sign):
            raise InputError(
                f"{shown(path)} is a {tool} pointer, not the file itself. Fetch it with "
                f"`{command}`."
            )


def shown(path: Path) -> Path:
    """`path` as the user would write it from the working folder."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
