"""Trials: what came of each strategy that a search compiled."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from piper.schedules.strategy import Strategy
from tune.candidates import Candidate, Predicted, ranked, shortlist
from tune.search import steady
from tune.search.evaluate import Evaluator, Verdict
from tune.space.points import Point
from tune.space.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Trial(Verdict):
    point: Point
    strategy: Strategy


def candidates_of(trials: Sequence[Trial]) -> tuple[Candidate, ...]:
    """One for each simulation, best first. All of them fit."""
    return ranked(
        Candidate(trial.strategy, trial.predicted)
        for trial in trials
        if trial.predicted and trial.outcome == "simulated"
    )


@dataclass(frozen=True)
class Bar:
    """To be worth a simulation, a strategy must have a chance of the shortlist or of a place on
    the frontier. `rivals` are pairs of seconds and bytes."""

    shortlist_seconds: float = math.inf
    rivals: tuple[tuple[float, int], ...] = ()

    @classmethod
    def after(cls, trials: Sequence[Trial], places: int) -> "Bar":
        candidates = candidates_of(trials)
        chosen = shortlist(candidates, places)
        if len({candidate.outline for candidate in chosen}) < places:
            return cls()
        rivals = ((c.predicted.step_seconds, c.predicted.peak_memory_bytes) for c in candidates)
        return cls(chosen[-1].predicted.step_seconds, tuple(rivals))

    def rules_out(self, least_seconds: float, peak_bytes: int) -> bool:
        return least_seconds > self.shortlist_seconds and any(
            seconds <= least_seconds and peak <= peak_bytes for seconds, peak in self.rivals
        )


def run_trial(
    evaluator: Evaluator, strategy: Strategy, bar: Bar, simulated: Mapping[str, Predicted]
) -> Verdict:
    """`simulated` has earlier predictions by fingerprint, so equal plans are simulated once."""
    if counts := steady.short_counts(evaluator.problem, strategy):
        return _from_short_steps(evaluator.problem, strategy, counts)
    verdict = evaluator.inspect(strategy)
    if verdict.outcome != "fits":
        return verdict
    if bar.rivals:
        verdict = replace(verdict, least_seconds=evaluator.least_seconds(strategy))
    if bar.rules_out(verdict.least_seconds, verdict.peak_memory_bytes or 0):
        return replace(verdict, outcome="too slow")
    predicted = simulated.get(verdict.fingerprint) or evaluator.predict(strategy)
    return replace(verdict, outcome="simulated", predicted=predicted)


def _from_short_steps(problem: Problem, strategy: Strategy, counts: tuple[int, ...]) -> Verdict:
    found, count = [], strategy.microbatches
    for few in counts:
        part, short = steady.shortened(problem, strategy, few)
        verdict = (evaluator := Evaluator(part)).inspect(short)
        if verdict.outcome != "fits":
            return replace(verdict, fingerprint="", least_seconds=0.0)
        found.append(evaluator.predict(short))
    predicted = steady.extended(found[0], found[1], counts, count)
    return replace(
        verdict,
        outcome="simulated" if predicted.fits else "too large",
        fingerprint=f"{verdict.fingerprint} for {count}",
        peak_memory_bytes=predicted.peak_memory_bytes,
        least_seconds=0.0,
        entries=verdict.entries * sum(counts) // counts[1],
        predicted=predicted if predicted.fits else None,
    )
