"""Where a job's keys were given, for error messages."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from piper.errors import InputError
from piper.inputs.text import shown

_NAME = r"""([\w."' \t-]+)"""
_TABLE = re.compile(rf"\[\[?{_NAME}\]\]?\s*(#|$)")
_FLAGS = {"model.name": "--model", "model.lora.rank": "--lora-rank"}
_KEY = re.compile(rf"{_NAME}=")


@dataclass(frozen=True)
class Places:
    """The line of each dotted key in the job's `file`, and the keys that `flags` replaced.

    The keys that were `read` from another framework's files have their places there.
    """

    file: Path | None = None
    lines: Mapping[str, int] = field(default_factory=dict)
    flags: frozenset[str] = frozenset()
    read: Mapping[str, str] = field(default_factory=dict)

    def of(self, key: str) -> str | None:
        if key in self.flags:
            return flag_of(key)
        if key in self.read or self.file is None:
            return self.read.get(key) or self.read.get("")
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return f"{shown(self.file)}, line {self.lines[key]}" if key else str(shown(self.file))

    def error(self, key: str, message: str) -> InputError:
        place = self.of(key)
        return InputError(f"{place}: {message}" if place else message)

    @contextlib.contextmanager
    def blame(self, key: str) -> Iterator[None]:
        """Say of any bad input found inside that it comes from `key`."""
        try:
            yield
        except InputError as error:
            raise self.error(key, str(error)) from None

    def named_in(self, table: str, keys: Mapping[str, object], message: str) -> str:
        """The dotted key of `table` that `message` names first, or else the table."""
        words = re.findall(r"\w+", message)
        return next((f"{table}.{word}" for word in words if word in keys), table)


def flag_of(key: str) -> str:
    return _FLAGS.get(key) or f"--{key.split('.')[-1]}".replace("_", "-")


def key_lines(text: str) -> dict[str, int]:
    """The line of each table and key in valid TOML, which tomllib does not tell."""
    lines: dict[str, int] = {}
    table: list[str] = []
    for number, line in enumerate(text.split("\n"), start=1):
        if header := _TABLE.match(line.strip()):
            parts = table = _parts(header[1])
        elif key := _KEY.match(line.strip()):
            parts = table + _parts(key[1])
        else:
            continue
        for end in range(1, len(parts) + 1):
            lines.setdefault(".".join(parts[:end]), number)
    return lines


def _parts(dotted: str) -> list[str]:
    return [part.strip("\"' \t") for part in dotted.split(".")]
