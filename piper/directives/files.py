"""Schedule files: JSON arrays of directives."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from piper.directives.schedule import FORMAT_VERSION, Entry, parse
from piper.errors import InputError
from piper.files import write_text
from piper.inputs.json_files import read_json

MAX_FILE_MIB = 64


def read_directives(path: str | os.PathLike[str]) -> list[Entry]:
    directives = read_json(Path(path), "schedule file", MAX_FILE_MIB)
    if not isinstance(directives, list):
        raise InputError(f"{path}: a schedule is a JSON array of directives. Put [ ] around them.")
    return parse(directives, str(path))


def write_directives(
    directives: Iterable[Mapping[str, object]], path: str | os.PathLike[str]
) -> None:
    """One directive a line, after the format's version."""
    lines = [
        json.dumps(d, default=list)
        for d in ({"op": "format", "version": FORMAT_VERSION}, *directives)
    ]
    write_text(Path(path), "[\n  " + ",\n  ".join(lines) + "\n]\n")
