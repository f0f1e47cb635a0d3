"""Captures kept on disk, since Dynamo takes half a minute on the largest models."""

import contextlib
import functools
import hashlib
import os
import pickle
from collections.abc import Callable
from pathlib import Path

import torch

from piper.files import replacing
from piper.ir.model import Model

_FORMAT_VERSION = 1


def cache_folder() -> Path:
    """Where Piper keeps what it can make again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PIPER_CACHE") or home / "piper")


def remembered(identity: str, capture: Callable[[], Model]) -> Model:
    """A cache that cannot be read or written only costs time."""
    key = hashlib.sha256(f"{_code_version()} {identity}".encode()).hexdigest()[:32]
    path = cache_folder() / "captures" / f"v{_FORMAT_VERSION}-{key}.pickle"
    with contextlib.suppress(Exception):
        model: Model = pickle.loads(path.read_bytes())
        return model
    model = capture()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(pickle.dumps(model))
    return model


@functools.cache
def _code_version() -> str:
    digest = hashlib.sha256(torch.__version__.encode())
    for package in ("capture", "ir", "models", "ops"):
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
