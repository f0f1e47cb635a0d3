"""Trials: what came of each point that a search compiled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from piper.schedules.strategy import Strategy
from tune.candidates import Candidate, Predicted, ranked, shortlist
from tune.space import Point

Outcome = Literal["simulated", "repeat", "too large", "too slow", "refused", "faulty"]


@dataclass(frozen=True)
class Trial:
    """A "repeat" has the plans, and so the prediction, of an earlier trial. A trial that is "too
    large" or "too slow" was ruled out by its plans' peak or by `least_seconds`, without simulation.
    The compiler "refused" a strategy, or the verifier found its plans "faulty", for `reason`.
    `entries` is the length of all its plans.
    """

    point: Point
    strategy: Strategy
    outcome: Outcome
    fingerprint: str = ""
    peak_memory_bytes: int | None = None
    least_seconds: float = 0.0
    entries: int = 0
    usable_memory_bytes: int | None = None
    predicted: Predicted | None = None
    reason: str = ""

    @property
    def excess_bytes(self) -> int:
        """By how much its plans miss the memory that their communicators leave them."""
        return (self.peak_memory_bytes or 0) - (self.usable_memory_bytes or 0)


def candidates_of(trials: Sequence[Trial]) -> tuple[Candidate, ...]:
    """One for each simulation, best first. All of them fit."""
    return ranked(
        Candidate(trial.strategy, trial.predicted)
        for trial in trials
        if trial.predicted and trial.outcome == "simulated"
    )


@dataclass(frozen=True)
class Bar:
    """What a plan must clear to be worth a simulation: it must fit, and either have a chance of
    the shortlist or of a place on the frontier. `rivals` are pairs of seconds and bytes.

    `usable_bytes` is the most that any plan has, before its communicators take their part.
    """

    usable_bytes: int
    shortlist_seconds: float = math.inf
    rivals: tuple[tuple[float, int], ...] = ()

    @classmethod
    def after(cls, trials: Sequence[Trial], usable_bytes: int, places: int) -> "Bar":
        candidates = candidates_of(trials)
        chosen = shortlist(candidates, places)
        if len({candidate.outline for candidate in chosen}) < places:
            return cls(usable_bytes)
        rivals = ((c.predicted.step_seconds, c.predicted.peak_memory_bytes) for c in candidates)
        return cls(usable_bytes, chosen[-1].predicted.step_seconds, tuple(rivals))

    def rules_out(self, least_seconds: float, least_bytes: float) -> Outcome | None:
        if least_bytes > self.usable_bytes:
            return "too large"
        beaten = least_seconds > self.shortlist_seconds and any(
            seconds <= least_seconds and peak <= least_bytes for seconds, peak in self.rivals
        )
        return "too slow" if beaten else None
