"""Compile a PyTorch model and a strategy into plans that are both simulated and run."""

from typing import TYPE_CHECKING, Any

from piper.errors import OutOfMemoryError, PiperError, WorkerError

if TYPE_CHECKING:
    from piper.api import Strategy, Trainer, annotate, check, combine, compile, dispatch, grouped_mm

__all__ = [
    "OutOfMemoryError",
    "PiperError",
    "Strategy",
    "Trainer",
    "WorkerError",
    "annotate",
    "check",
    "combine",
    "compile",
    "dispatch",
    "grouped_mm",
]


def __getattr__(name: str) -> Any:
    """Importing torch takes seconds, which `--help` and a misspelt key should not cost."""
    if name not in __all__:
        raise AttributeError(f"module 'piper' has no attribute '{name}'")
    from piper import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
