"""The errors that Piper raises on purpose."""

import difflib
from collections.abc import Iterable


class PiperError(Exception):
    """Base of every error that Piper raises on purpose."""


class InputError(PiperError):
    """A model, batch, strategy or file cannot be used as given. Commands exit with status 2."""


class RunError(PiperError):
    """A run failed after its input was accepted. Commands exit with status 1."""


class WorkerError(RunError):
    """A worker died, hung, failed or was cut off, and all workers have been stopped.

    `device` is the index in the plan of the one at fault.
    """

    def __init__(self, message: str, device: int | None = None) -> None:
        super().__init__(message)
        self.device = device


class OutOfMemoryError(WorkerError):
    """A worker ran out of memory, on its GPU or on its host."""


class PlanError(PiperError):
    """The verifier objects to a plan. For a plan that Piper compiled, this is a fault in Piper."""


def cause_of(error: Exception) -> str:
    """Give an error's first line, or else its type, to quote inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def several(count: int, noun: str) -> str:
    """Such as "1 node" and "2 nodes"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Say what to write in place of an unknown `word`."""
    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(known)}."
