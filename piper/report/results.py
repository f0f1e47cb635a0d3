"""The commands give some files the same names. None may cost a folder another one's results."""

import contextlib
import filecmp
import json
import shutil
from pathlib import Path
from typing import Literal

from piper.errors import InputError
from piper.progress import note
from piper.report.files import OPERATIONS_FILE, REPORT_FILE, TRACE_FILE

RESULT_FILE = "result.json"
RUN_FILES = (REPORT_FILE, TRACE_FILE, OPERATIONS_FILE)

# For each kind of result: a key that only it has, and the files that go with it.
_KINDS = {"search": ("candidates", (REPORT_FILE,)), "run": ("losses", RUN_FILES)}


def keep_others(folder: Path, own: Literal["search", "run", "prediction"]) -> None:
    """Copy a result that is not of our kind, and its report, to names such as `search-result.json`.

    Each result is copied once, since a prediction may have replaced its report afterwards.
    """
    kind, result = _kind_in(folder), folder / RESULT_FILE
    if kind is None or kind == own:
        return
    kept = folder / f"{kind}-{RESULT_FILE}"
    try:
        if kept.exists() and filecmp.cmp(result, kept, shallow=False):
            return
        for name in (*_KINDS[kind][1], RESULT_FILE):
            (copy := folder / f"{kind}-{name}").unlink(missing_ok=True)
            if (folder / name).exists():
                shutil.copy2(folder / name, copy)
    except OSError as error:
        raise InputError(
            f"Cannot keep the {kind}'s files in {folder}: {error.strerror}. "
            "Give --out another folder."
        ) from None
    note(f"{folder} holds a {kind}. Its result and report are kept as {kind}-*.")


def drop_report(folder: Path) -> None:
    """Remove the report of a result that is being replaced. It would pass for the new one's."""
    if kind := _kind_in(folder):
        for name in _KINDS[kind][1]:
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def _kind_in(folder: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        result = json.loads((folder / RESULT_FILE).read_bytes())
        return next((kind for kind, (key, _) in _KINDS.items() if key in result), None)
    return None
