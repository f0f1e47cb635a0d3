"""The tuner: search strategies in simulation, and let real runs pick among the best."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune.api import Candidate, Result, tune_job

__all__ = ["Candidate", "Result", "tune_job"]


def __getattr__(name: str) -> Any:
    """Importing torch and Optuna takes seconds, which `piper-tune --help` should not cost."""
    if name not in __all__:
        raise AttributeError(f"module 'tune' has no attribute '{name}'")
    from tune import api

    return getattr(api, name)
