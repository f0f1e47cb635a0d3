"""Read text, JSON and CSV files, as editors on any system save them."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from piper.errors import InputError, suggest
from piper.inputs.text import as_text, check_readable, shown
from piper.training.data.kinds import DELIMITERS, opened
from piper.training.data.records import COMPANIONS, Layout, Record, cell_value

_LONGEST_CELL, _MOST_ARRAY_CHARACTERS = 2**28, 2**30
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


def json_records(path: Path) -> Iterator[Record]:
    """The objects of an array, or one from each line. Blank lines are passed over."""
    with _opened(path) as file:
        lines = ((number, _readable(line, path, number)) for number, line in enumerate(file, 1))
        # Files that were joined keep their byte order marks.
        filled = ((n, text) for n, line in lines if (text := line.lstrip("\ufeff").strip()))
        for at, (number, line) in enumerate(filled):
            if not at and line.startswith("["):
                yield from _items(path, line + "\n" + file.read(_MOST_ARRAY_CHARACTERS), number)
                return
            place = f"{shown(path)}, line {number}"
            yield Record(place, _parsed(line, path, number))


def _items(path: Path, text: str, first_line: int) -> Iterator[Record]:
    if len(text) > _MOST_ARRAY_CHARACTERS:
        raise InputError(
            f"{shown(path)}: a JSON array is read whole, and may have 1 GiB. Save it as JSON Lines "
            "or Parquet."
        )
    for number, item in enumerate(_parsed(_readable(text, path, first_line), path, first_line), 1):
        yield Record(f"{shown(path)}, item {number}", item)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line, cause = first_line, str(error)
        if isinstance(error, json.JSONDecodeError):
            line, cause = line + error.lineno - 1, f"{error.msg} at column {error.colno}"
        raise InputError(
            f"{shown(path)}, line {line}: this is not JSON ({cause}). The file must be one array "
            'of objects, or have one on each line, such as {"text": "..."}.'
        ) from None


def csv_records(path: Path, layouts: Sequence[Layout]) -> Iterator[Record]:
    """The cells of the first of `layouts` whose columns the first row names."""
    csv.field_size_limit(_LONGEST_CELL)
    with _opened(path) as file:
        lines = itertools.dropwhile(
            lambda each: _BEFORE_HEADER.fullmatch(each[1]), enumerate(file, 1)
        )
        first, header = next(lines, (1, ""))
        splits = {each: next(csv.reader([header], delimiter=each), []) for each in DELIMITERS}

        def layout_in(names: list[str]) -> Layout:
            return next((keys for keys in layouts if all(_columns(names, k) for k in keys)), ())

        delimiter = max(splits, key=lambda d: (bool(layout_in(splits[d])), len(splits[d])))
        names = splits[delimiter]
        columns = {key: _columns(names, key) for key in layout_in(names) or layouts[0]}
        for key in (key for key, found in columns.items() if len(found) != 1):
            fault = "has more than one column" if columns[key] else "has no column"
            known = suggest(key, [name[:40] for name in names]) if names else ""
            raise InputError(
                f"{shown(path)}, line {first}: the header {fault} '{key}'. Begin the file with the "
                "columns' names, and set text_key under [train]; or, if it is plain text, give it "
                f"the suffix .text. {known}".rstrip()
            )
        columns |= {key: found for key in COMPANIONS if (found := _columns(names, key))}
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
                cells = {key: cell_value(key, row[at]) for key, (at, *_) in columns.items()}
                yield Record(f"{shown(path)}, line {first + rows.line_num}", cells)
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


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    with opened(path) as raw:
        yield as_text(raw)


def _readable(text: str, path: Path, first_line: int) -> str:
    advice = ", or give a file of tokens the suffix .bin or .npy"
    check_readable(text, path, "data file", first_line, advice)
    return text
