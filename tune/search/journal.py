"""The file that holds a folder's studies: an Optuna journal, with one writer at a time."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from piper.files import sole_use, writing
from piper.progress import note

# A kill can leave Optuna's lock file behind, for which the next search then waits this long.
_LOCK_GRACE_SECONDS = 3


@contextlib.contextmanager
def journal_at(path: Path) -> Iterator[JournalStorage]:
    """A file that cannot be read is kept under another name, and a new one begins."""
    busy = f"Another piper-tune is writing to {path.parent}. Wait for it, or give --out another."
    with path.open("a+b") as file, sole_use(path, busy):
        file.seek(0)
        text = file.read()
        # A kill may have cut the last line short, and the next would be joined to it.
        whole = text.rfind(b"\n") + 1
        try:
            if text[:2] not in (b"", b"{", b'{"'):
                raise ValueError("not a journal")
            for line in text[:whole].splitlines():  # Optuna passes over a bad last line
                json.loads(line)
            file.truncate(whole)
            storage = _opened(path)
        except (ValueError, LookupError, TypeError, AssertionError, RuntimeError):
            _set_aside(text, path)
            file.truncate(0)
            storage = _opened(path)
        yield storage


class _Backend(JournalFileBackend):
    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing("the study"):
            super().append_logs(logs)


def _opened(path: Path) -> JournalStorage:
    lock = JournalFileOpenLock(str(path), _LOCK_GRACE_SECONDS)
    return JournalStorage(_Backend(str(path), lock))


def _set_aside(text: bytes, path: Path) -> None:
    names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
    aside = next(name for name in names if not os.path.lexists(name))
    aside.write_bytes(text)
    note(f"{path} is not a study that can be read. It is kept as {aside.name}.")
