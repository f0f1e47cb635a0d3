"""Read text, JSON Lines and CSV files of any size, as editors on any system save them."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from piper.errors import InputError, suggest
from piper.inputs.text import as_text, check_readable, shown
from piper.training.data.kinds import DELIMITERS, opened

_LONGEST_CELL = 2**28
_BEFORE_HEADER = re.compile(r"(sep=.)?\s*")  # Excel's
_PIECE_CHARACTERS = 2**18
_BLANK_LINES = re.compile(r"\s*\n")
# The end of the last word that a space and another word follow. No tokenizer joins across that.
_LAST_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)


def text_pieces(path: Path) -> Iterator[str]:
    """The text in pieces, without blank lines at its start or white space at its end."""
    held, line, started = "", 1, False
    with _opened(path) as file:
        while more := file.read(_PIECE_CHARACTERS):
            _readable(more, path, line)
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
            _readable(line, path, number)
            # Files that were joined keep their byte order marks.
            if line := line.lstrip("\ufeff").strip():
                try:
                    text = _text_of(line, key)
                except InputError as error:
                    raise InputError(f"{shown(path)}, line {number}: {error}") from None
                if text:
                    yield text


def cells(path: Path, key: str) -> Iterator[str]:
    """The texts in the column that the first row calls `key`. Empty ones are passed over."""
    csv.field_size_limit(_LONGEST_CELL)
    with _opened(path) as file:
        lines = itertools.dropwhile(
            lambda each: _BEFORE_HEADER.fullmatch(each[1]), enumerate(file, 1)
        )
        first, header = next(lines, (1, ""))
        splits = {each: next(csv.reader([header], delimiter=each), []) for each in DELIMITERS}
        delimiter = max(splits, key=lambda d: (bool(_columns(splits[d], key)), len(splits[d])))
        names = splits[delimiter]
        if len(columns := _columns(names, key)) != 1:
            fault = "has more than one column" if columns else "has no column"
            known = suggest(key, [name[:40] for name in names]) if names else ""
            raise InputError(
                f"{shown(path)}, line {first}: the header {fault} '{key}'. Begin the file with the "
                f"columns' names, and set text_key under [train]. {known}".rstrip()
            )
        is_spaced = f"{delimiter} " in header
        readable = (_readable(line, path, number) for number, line in lines)
        rows = csv.reader(readable, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        try:
            # Files that were joined repeat their header.
            for row in (row for row in rows if any(map(str.strip, row)) and row != names):
                if len(row) != len(names):
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(names)}")
                if delimiter == "\t" and any(_swallows_rows(cell, len(names)) for cell in row):
                    raise csv.Error("a quote that opens a cell runs on over the next rows")
                yield from filter(None, [row[columns[0]]])
        except csv.Error as error:
            raise InputError(
                f"{shown(path)}, line {first + rows.line_num}: {error}. Put each text in double "
                "quotes, and double those inside it."
            ) from None


def _columns(names: list[str], key: str) -> list[int]:
    exact = [at for at, name in enumerate(names) if name == key]
    return exact or [at for at, name in enumerate(names) if name.strip(' "').lower() == key.lower()]


def _swallows_rows(cell: str, columns: int) -> bool:
    """Many who write tabs between cells quote nothing."""
    return 0 < cell.count("\t") == cell.count("\n") * (columns - 1)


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
    with opened(path) as raw:
        yield as_text(raw)


def _readable(text: str, path: Path, first_line: int) -> str:
    advice = ", or give a file of tokens the suffix .bin or .npy"
    check_readable(text, path, "data file", first_line, advice)
    return text
