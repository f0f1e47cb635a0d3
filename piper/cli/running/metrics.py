"""The run's metrics, as JSON Lines and on its dashboards."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from piper.cli.running.dashboards import Dashboard, scalars_of
from piper.files import VERSION, finite, writing

METRICS_FILE = "metrics.jsonl"


class Metrics:
    """Without a folder, it keeps nothing."""

    def __init__(self, folder: Path | None, dashboards: Sequence[Dashboard] = ()) -> None:
        self._path, self._dashboards = folder and folder / METRICS_FILE, dashboards
        self._began = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        """Since the first step, without the time between a stop and its resumption."""
        return time.monotonic() - self._began

    def rewind(self, step: int) -> None:
        """Drop the lines of later steps, which will be taken again, and any that was cut off."""
        if self._path is None:
            return
        with writing(self._path), self._path.open("a+b") as file:
            file.seek(0)
            length, elapsed = 0, 0.0
            for line in file:
                if (record := _record_by(line, step)) is None:
                    break
                length, elapsed = length + len(line), record.get("elapsed_seconds", elapsed)
            file.truncate(length)
        with writing(f"the logs in {self._path.parent}"):
            for dashboard in self._dashboards:
                dashboard.rewind(step)
        self._began = time.monotonic() - elapsed

    def add(self, records: Sequence[Mapping[str, Any]]) -> None:
        if self._path is None:
            return
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.writelines(f"{json.dumps(finite({'version': VERSION, **r}))}\n" for r in records)
        with writing(f"the logs in {self._path.parent}"):
            for dashboard in self._dashboards:
                for record in records:
                    dashboard.add(record["step"], scalars_of(record))


def _record_by(line: bytes, step: int) -> dict[str, Any] | None:
    """None if the line is of a later step, or is not whole."""
    try:
        record = {} if line.isspace() else json.loads(line)
        return record if line.endswith(b"\n") and (not record or record["step"] <= step) else None
    except (ValueError, KeyError, TypeError):
        return None
