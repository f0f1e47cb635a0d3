"""Read text and JSON Lines files of any size, as editors on any system save them."""

import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from piper.errors import InputError, suggest
from piper.inputs.text import as_text, check_readable, shown

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PIECE_CHARACTERS = 2**18
_BLANK_LINES = re.compile(r"\s*\n")
# The end of the last word that a space and another word follow. No tokenizer joins across that.
_LAST_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)


def is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)


def text_pieces(path: Path) -> Iterator[str]:
    """The text in pieces, without blank lines at its start or white space at its end."""
    held, line, started = "", 1, False
    with _opened(path) as file:
        while more := file.read(_PIECE_CHARACTERS):
            _check_readable(more, path, line)
            held, line = held + more, line + more.count("\n")
            if not started and (blank := _BLANK_LINES.match(held)):
                held = held[blank.end() :]
            started = started or bool(held.strip())
            if len(held) >= _PIECE_CHARACTERS and (end := _cut(held)):
                yield held[:end]
                held = held[end:]
    if held := held.rstrip():
        yield held


def _cut(text: str) -> int:
    if found := _LAST_WORD_END.match(text):
        return found.end()
    # In a script without spaces, the end of a line serves.
    text = text.rstrip()
    return len(text[: text.rfind("\n") + 1].rstrip()) or len(text)


def records(path: Path, key: str) -> Iterator[str]:
    """The text under `key` in each line. Blank lines and empty texts are passed over."""
    with _opened(path) as file:
        for number, line in enumerate(file, start=1):
            _check_readable(line, path, number)
            # Files that were joined keep their byte order marks.
            if line := line.lstrip("\ufeff").strip():
                try:
                    text = _text_of(line, key)
                except InputError as error:
                    raise InputError(f"{shown(path)}, line {number}: {error}") from None
                if text:
                    yield text


def _text_of(line: str, key: str) -> str:
    fix = f'Each line must be one object, such as {{"{key}": "..."}}.'
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        placed = isinstance(error, json.JSONDecodeError) and f"{error.msg} at column {error.colno}"
        cause = placed or error
        raise InputError(f"this is not JSON ({cause}). {fix}") from None
    if not isinstance(record, dict):
        raise InputError(f"this is no JSON object. {fix}")
    if key not in record:
        known = suggest(key, record) if record else ""
        raise InputError(f"it has no '{key}'. Set text_key under [train]. {known}".rstrip())
    if not isinstance(text := record[key], str):
        raise InputError(f"'{key}' is {json.dumps(text)[:40]}, not text. {fix}")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"'{key}' has half of a surrogate pair, which is no character. Remove it.")
    return text


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        raw: Any
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as raw:
            yield as_text(raw)
    except UnicodeError:
        raise InputError(f"{shown(path)}: the data file is not text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{shown(path)}: cannot read the data file: {cause}.") from None


def _check_readable(text: str, path: Path, first_line: int) -> None:
    advice = ", or give a file of tokens the suffix .bin or .npy"
    check_readable(text, path, "data file", first_line, advice)
