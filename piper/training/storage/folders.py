"""Checkpoint folders: committing one, and keeping the last few of a series.

Each save names its data files anew, and counts only once its manifest is in place. So a save that
is cut off leaves the folder's earlier checkpoint whole. Only files of those names are ever deleted.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from piper.errors import InputError, RunError
from piper.training.storage.adapters import ADAPTER_FILE, CONFIG_FILE
from piper.training.storage.chunks import METADATA_FILE
from piper.training.storage.manifest import DATA_FILE_PATTERN, MANIFEST_FILE

VERSION_KEY = "piper_version"

_DRAFT_PATTERN = r"^\.piper_[0-9a-f]{12}_\d\.draft$"
_STEP_PATTERN = r"step-(\d+)"


class PendingSave:
    """A save that is under way."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.token = folder, secrets.token_hex(6)

    def data_file(self, writer: int | str) -> Path:
        return self.folder / f"__{writer}_piper_{self.token}.distcp"

    def commit(self, contents: Mapping[str, bytes], files: Collection[str]) -> None:
        """Write the `contents`, of which the manifest is the last. Other data `files` go."""
        drafts = [self.folder / f".piper_{self.token}_{at}.draft" for at in range(len(contents))]
        for draft, content in zip(drafts, contents.values(), strict=True):
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        sync(self.folder)
        self.token = ""  # from here on, its files may be the checkpoint's
        for draft, name in zip(drafts, contents, strict=True):
            draft.replace(self.folder / name)
        sync(self.folder)
        sync(self.folder.parent)
        for path in _ours(self.folder):
            if path.name not in files:
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def drafted(folder: Path, has_adapter: bool = False) -> Iterator[PendingSave]:
    """A draft that leaves nothing behind unless it is committed."""
    draft, made = PendingSave(folder), False
    try:
        made = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        for name in (METADATA_FILE, MANIFEST_FILE, *[ADAPTER_FILE] * has_adapter):
            if (folder / name).exists() and not (_ours(folder) or is_ours(folder / name)):
                raise InputError(f"{folder / name} is not Piper's. Save to another folder.")
        yield draft
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise RunError(f"Cannot write the checkpoint {folder}: {cause}.") from None
    finally:
        with contextlib.suppress(OSError):
            for path in _ours(folder) if draft.token else ():
                if draft.token in path.name:
                    path.unlink()
            if made:
                folder.rmdir()


def step_folder(series: Path, step: int) -> Path:
    return series / f"step-{step:08d}"


def checkpoints_in(series: Path) -> list[Path]:
    """The committed checkpoints, the latest first."""
    return [folder for _, folder in _numbered(series) if is_checkpoint(folder)]


def is_checkpoint(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST_FILE)  # noqa: PTH113 (Path's raises if it may not look)


def prune(series: Path, step: int, keep: int, but: int | None = None) -> None:
    """Of the steps up to `step`, delete all but the last `keep`, and saves that never ended.

    The step `but` stays in any case.
    """
    earlier = [folder for number, folder in _numbered(series) if number <= step]
    kept = [folder for folder in earlier if is_checkpoint(folder)][:keep]
    for folder in earlier:
        if folder not in (*kept, step_folder(series, but or -1)) and not folder.is_symlink():
            remove(folder)


def remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if files := _ours(folder):
            if is_ours(folder / ADAPTER_FILE):
                files += [folder / ADAPTER_FILE, folder / CONFIG_FILE]
            for path in (folder / MANIFEST_FILE, folder / METADATA_FILE, *files):
                path.unlink(missing_ok=True)
        folder.rmdir()


def is_ours(file: Path) -> bool:
    """Whether Piper wrote this safetensors file."""
    with contextlib.suppress(OSError, SafetensorError), safe_open(file, "pt") as opened:
        return VERSION_KEY in (opened.metadata() or {})
    return False


def _numbered(series: Path) -> list[tuple[int, Path]]:
    matches = ((re.fullmatch(_STEP_PATTERN, path.name), path) for path in series.glob("step-*"))
    return sorted(((int(found[1]), path) for found, path in matches if found), reverse=True)


def _ours(folder: Path) -> list[Path]:
    pattern = re.compile(f"{DATA_FILE_PATTERN}|{_DRAFT_PATTERN}")
    return [path for path in folder.iterdir() if pattern.match(path.name)]


def sync(folder: Path) -> None:
    """Make the folder's entries outlast a loss of power, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
