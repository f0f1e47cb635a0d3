"""Running the best candidates for real."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from piper.capture.batch import Batch
from piper.cluster.pool import Pool
from piper.errors import OutOfMemoryError, PiperError
from piper.schedules.strategy import Strategy
from tune.candidates import Candidate, Measured

Load = Callable[[Strategy, Pool], AbstractContextManager[Any]]
"""Loads a strategy on a pool, and gives what takes its steps."""

_MOST_ROUNDS = 3
# Further rounds are run only if they take no longer than this together.
_LATER_ROUNDS_SECONDS = 60.0
# A turn has three timed steps, more if they are quick, and fewer if they are slow.
_STEPS, _MOST_STEPS = 3, 20
_SHORT_TURN_SECONDS, _LONG_TURN_SECONDS = 0.5, 30.0


@dataclass
class _Entrant:
    candidate: Candidate
    steps_seconds: list[float] = field(default_factory=list)
    peak_memory_bytes: int | None = None
    failure: PiperError | None = None

    def outcome(self) -> Candidate:
        if self.failure:
            lacked = isinstance(self.failure, OutOfMemoryError)
            return replace(self.candidate, failure=str(self.failure), out_of_memory=lacked)
        peak = self.peak_memory_bytes
        fits = (peak or 0) <= self.candidate.predicted.usable_memory_bytes
        return replace(self.candidate, measured=Measured(tuple(self.steps_seconds), peak, fits))


def validate(
    candidates: Sequence[Candidate],
    load: Load,
    pool: Callable[[], Pool],
    batch: Batch,
    on_progress: Callable[[int, int, str], None] = lambda done, total, doing: None,
) -> list[Candidate]:
    """The candidates with their measurements, or with the cause of their failure.

    They take turns, so that a slow spell of the machine falls on all alike. `pool` is called
    before each turn, and must replace a pool that a failure has closed.
    """
    entrants = [_Entrant(candidate) for candidate in candidates]
    count, rounds = len(entrants), _MOST_ROUNDS
    done, seconds = 0, 0.0

    def report(doing: str) -> None:
        on_progress(done, rounds * count, doing)

    while done < rounds * count:
        entrant = entrants[(done + done // count) % count]  # each round starts one further on
        if not entrant.failure:
            seconds += _turn(entrant, load, pool(), batch, report)
        done += 1
        if done == count:
            rounds = min(rounds, 1 + int(_LATER_ROUNDS_SECONDS / max(seconds, 1e-9)))
    report("")
    return [entrant.outcome() for entrant in entrants]


def _turn(
    entrant: _Entrant, load: Load, pool: Pool, batch: Batch, report: Callable[[str], None]
) -> float:
    """Load, warm up and time some steps. Give the seconds that all of it took."""
    start = time.monotonic()
    timed: list[float] = []
    try:
        report("loading")
        with load(entrant.candidate.strategy, pool) as training:
            report("warming up")
            training.step(batch)  # makes the optimizer's state and the communicators
            if not entrant.steps_seconds:
                report("measuring memory")
                result = training.step(batch, measure_memory=True)
                entrant.peak_memory_bytes = result.peak_memory_bytes
                # Counting memory costs time for each op, which only a very long step hides.
                if result.seconds >= _LONG_TURN_SECONDS:
                    timed.append(result.seconds)
            while not _enough(timed):
                report(f"timing step {len(timed) + 1}")
                timed.append(training.step(batch).seconds)
        entrant.steps_seconds.extend(timed)
    except PiperError as error:
        entrant.failure = error
    return time.monotonic() - start


def _enough(timed: list[float]) -> bool:
    if len(timed) < _STEPS:
        return sum(timed) >= _LONG_TURN_SECONDS
    return sum(timed) >= _SHORT_TURN_SECONDS or len(timed) >= _MOST_STEPS
