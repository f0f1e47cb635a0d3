"""The end of a search: `auto` simulates its orders against each other for the best strategies."""

import itertools
import time
from collections.abc import Sequence

from piper.schedules.strategy import Strategy
from tune.candidates import Candidate, ranked, shortlist
from tune.search.evaluate import Evaluator
from tune.search.steady import short_counts
from tune.search.trials import Trial, candidates_of
from tune.space.problem import Problem
from tune.space.staging import AUTO

# One finalist for so many simulations, up to so many.
_SIMULATIONS_EACH, _MOST = 5, 12
# Longer plans than these take too long to simulate a dozen times.
_ENTRIES_EACH, _ENTRIES_IN_ALL = 20_000, 60_000
# Another order seldom gains more than this share.
_BEHIND = 0.04
# What polishing takes on one core, roughly.
_SECONDS_PER_ENTRY = 2e-4


def polished(
    evaluator: Evaluator, trials: Sequence[Trial], deadline: float
) -> tuple[Candidate, ...]:
    """The trials' candidates, best first. Past the `deadline`, only the first is polished."""
    found = {candidate.strategy: candidate for candidate in candidates_of(trials)}
    for finalist in _finalists(evaluator.problem, trials):
        found[finalist.strategy] = evaluator.polish(finalist)
        if time.monotonic() >= deadline:
            break
    return ranked(found.values())


def polishing_seconds(problem: Problem, trials: Sequence[Trial]) -> float:
    """About how long the finalists of these trials will take."""
    chosen = {finalist.strategy for finalist in _finalists(problem, trials)}
    return _SECONDS_PER_ENTRY * sum(trial.entries for trial in trials if trial.strategy in chosen)


def as_finalist(evaluator: Evaluator, strategy: Strategy) -> Candidate:
    """A strategy that is compared with a search's best gets the same treatment."""
    candidate = Candidate(strategy, evaluator.predict(strategy))
    if strategy.schedule != AUTO or strategy in evaluator.polished:
        return candidate
    is_worth = _is_worth(evaluator.problem, strategy, evaluator.inspect(strategy).entries)
    return evaluator.polish(candidate) if is_worth else candidate


def _finalists(problem: Problem, trials: Sequence[Trial]) -> list[Candidate]:
    candidates, entries = candidates_of(trials), {t.strategy: t.entries for t in trials}
    close = [
        each
        for each in candidates
        if each.predicted.step_seconds <= (1 + _BEHIND) * candidates[0].predicted.step_seconds
        and _is_worth(problem, each.strategy, entries[each.strategy])
    ]
    chosen = shortlist(close, min(_MOST, len(candidates) // _SIMULATIONS_EACH or 1))
    totals = itertools.accumulate(entries[each.strategy] for each in chosen)
    return [each for each, total in zip(chosen, totals, strict=True) if total <= _ENTRIES_IN_ALL]


def _is_worth(problem: Problem, strategy: Strategy, entries: int) -> bool:
    """`auto` does not see the times that a search has measured, so it cannot judge by those."""
    is_short = entries <= _ENTRIES_EACH and not short_counts(problem, strategy)
    return strategy.schedule == AUTO and is_short and not problem.measured
