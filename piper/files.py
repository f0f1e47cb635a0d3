"""Writing results to files."""

import contextlib
import fcntl
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from piper.errors import InputError, RunError

VERSION = 1


def json_text(data: Mapping[str, Any]) -> str:
    """`data` with the format's version. JSON has no infinity or NaN, so they become null."""
    return json.dumps(finite({"version": VERSION, **data}), indent=1, allow_nan=False)


def finite(value: Any) -> Any:
    """`value` as JSON can hold it."""
    if isinstance(value, Mapping):
        return {key: finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [finite(inner) for inner in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def prepare_folder(folder: Path, *names: str) -> None:
    """Make `folder`, and find out now whether files called `names` can be written there later."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for name in names:
            if (folder / name).exists():
                (folder / name).open("ab").close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"Cannot write to {error.filename if folder.is_dir() else folder}: {cause}. "
            "Give --out another folder."
        ) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a file to write, which takes the place of `path` only once it is whole and on disk."""
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)


@contextlib.contextmanager
def writing(what: object) -> Iterator[None]:
    """Report a failure to write `what`, a path or a few words, as a failure of the run."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {what}: {error.strerror or error}.") from None


def write_text(path: Path, text: str | Iterable[str]) -> None:
    with (
        writing(path),
        replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        file.writelines([text] if isinstance(text, str) else text)


@contextlib.contextmanager
def sole_use(path: Path, refusal: str) -> Iterator[None]:
    """Hold a file or folder against other processes, where the file system has such locks."""
    descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(refusal) from None
        yield
    finally:
        os.close(descriptor)


def check_version(where: object, version: int, latest: int) -> None:
    if version > latest:
        raise InputError(
            f"{where}: this has format version {version}, and this Piper reads up to {latest}. "
            "Upgrade Piper."
        )
