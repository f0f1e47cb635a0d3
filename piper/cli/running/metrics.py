"""The run's metrics, as JSON Lines."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from piper.files import VERSION, finite, writing

METRICS_FILE = "metrics.jsonl"


class Metrics:
    """Without a folder, it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / METRICS_FILE

    def rewind(self, step: int) -> None:
        """Drop the lines of later steps, which will be taken again, and any that was cut off."""
        if self._path is None:
            return
        with writing(self._path), self._path.open("a+b") as file:
            file.seek(0)
            length = 0
            for line in file:
                if not _is_by(line, step):
                    break
                length += len(line)
            file.truncate(length)

    def add(self, records: Iterable[Mapping[str, Any]]) -> None:
        if self._path is not None:
            with writing(self._path), self._path.open("a", encoding="utf-8") as file:
                file.writelines(
                    f"{json.dumps(finite({'version': VERSION, **r}))}\n" for r in records
                )


def _is_by(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and (line.isspace() or json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):
        return False
