"""Reading text as editors on any system save it."""

import codecs
import json
from pathlib import Path

from piper.errors import InputError

WHERE_PATHS_START = "Paths in a job file start from its folder, so mend them if it has moved."


def read_text(path: Path, what: str, max_mib: int) -> str:
    """UTF-8, UTF-16 or UTF-32 text, without its byte order mark and with LF line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_mib * 2**20 + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"{shown(path)}: cannot read the {what}: {cause}.") from None
    if len(raw) > max_mib * 2**20:
        raise InputError(f"{shown(path)}: a {what} may have at most {max_mib} MiB.")
    encoding = json.detect_encoding(raw)
    if encoding == "utf-8-sig":
        raw, encoding = raw.removeprefix(codecs.BOM_UTF8), "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{shown(path)}, line {line}: the {what} is not UTF-8 text. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{shown(path)}: the {what} holds binary data. Name a UTF-8 text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def shown(path: Path) -> Path:
    """`path` as the user would write it from the working folder."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
