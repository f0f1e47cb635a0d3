"""The study's sampler. What it proposes depends on the seed and on the study's trials alone."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from tune.estimates.estimator import PIPELINE_DECISIONS, Estimator, StepEstimate
from tune.search.expectation import Expectation
from tune.search.starts import Starts, Task
from tune.search.study import Codec
from tune.search.trials import Trial
from tune.space.neighbours import Neighbours, layout_of
from tune.space.points import Point, distinct, key_of
from tune.space.problem import Problem
from tune.space.staging import lighter

# The first turns go to different layouts. Then a round repeats.
_OPENING = ("best", "layout", "layout", "outline", "layout", "best", "outline", "best", "layout")
_ROUND = (
    "best", "bold", "outline", "best", "lean", "regime",
    "bold", "layout", "sampled", "lean", "best", "bold",
)  # fmt: skip
# Each estimate is moved at random by up to this share, so that close seconds get their turns.
_JITTER = 0.002
# A turn counts on a point being faster than expected, by so many standard deviations.
_HOPE = {"best": 0.6, "bold": 1.8, "layout": 1.8}
# A point with just the estimate of an earlier one is likely to be as good as the same.
_SAME = 0.015
# The limits of the "lean" turns, as shares of the way from the leanest strategy up to the best.
_LEAN_SHARES = (0.5, 0.2, 0.75, 0.05, 0.35, 0.9, 0.62, 0.12)
# An even chance of not fitting weighs like a step that is longer by 0.7 times this share.
_MISFIT = 0.03
# The share by which an estimate of memory is usually off.
_MEMORY_ERROR = 0.02
# Among strategies that are about as fast, those that are far cheaper to simulate go first.
_ENTRIES_PER_PERCENT = 50_000
# A turn looks at only so many neighbours of the best trials, since each needs a probe.
_PROBED_NEIGHBOURS, _UNPROBED_NEIGHBOURS = 3, 60
_CLIMBS, _LEANEST = 2, 4
# The neighbours of the best trials of so many other regimes are looked at too.
_RIVALS = 2


class GuidedSampler(BaseSampler):
    """Proposes whole strategies: those near the best trials that the estimates favour."""

    def __init__(
        self,
        problem: Problem,
        codec: Codec,
        estimator: Estimator,
        seed: int,
        prepare: Callable[[list[Task]], None] = lambda tasks: None,
    ) -> None:
        self._problem, self._codec, self._estimator, self._seed = problem, codec, estimator, seed
        self._limit, self._space = problem.cluster.usable_memory_bytes, codec.space
        self._neighbours = Neighbours(self._space, problem.given)
        self._starts = Starts(problem, self._neighbours, estimator, prepare)
        self._proposals: dict[tuple[int, int], Point | None] = {}
        self.exhausted = False

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._codec.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        point = self.next_point(study, trial.number)
        return self._codec.params(point) if point else {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> Any:
        """For a parameter that is no part of a strategy, or once no strategy is left."""
        sampler = RandomSampler(self._seed_of(trial.number))
        return sampler.sample_independent(study, trial, name, distribution)

    def next_point(self, study: optuna.Study, before: float = math.inf) -> Point | None:
        """What follows the trials numbered below `before`. It is None if every strategy has been
        tried or ruled out, or if none will fit, and then the study should not be asked."""
        trials = self._codec.finished(study)
        running = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        pending = [self._codec.point(one.params) for one in running if one.number < before]
        if (state := (len(trials), len(pending))) not in self._proposals:
            self._proposals[state] = self._propose(study, trials, pending)
        return self._proposals[state]

    def _propose(
        self, study: optuna.Study, trials: Sequence[Trial], pending: Sequence[Point]
    ) -> Point | None:
        seen = {key_of(point) for point in (*pending, *(trial.point for trial in trials))}
        number = len(seen)
        # A search that is cut short must have the likeliest strategy, so that one comes first.
        plain = self._starts.plain() if number == self._estimator.informed else None
        if plain and key_of(plain) not in seen and self._might_fit(plain):
            return plain
        expect = Expectation(self._space, self._estimator, trials)
        if not any(trial.predicted for trial in trials) and not self._hopeful(expect, seen):
            # A few of the leanest strategies show by how much nothing fits.
            return next((point for point in self._lean if key_of(point) not in seen), None)
        for own in self._own_schedules.values():
            if key_of(own) not in seen:
                return own
        kind = _OPENING[number] if number < len(_OPENING) else _ROUND[number % len(_ROUND)]
        if kind == "sampled" and trials:
            tpe = TPESampler(seed=self._seed_of(number), n_startup_trials=1, constant_liar=False)
            params = tpe.sample_relative(
                study, study.get_trials(deepcopy=False)[-1], self._codec.distributions
            )
            point = self._space.nearest(self._codec.point(params))
            if point and key_of(point) not in seen and self._worth_a_trial(point):
                return point
        for attempt in dict.fromkeys((kind, "bold")):
            is_new = self._novelty(attempt, trials, pending, seen)
            if point := self._best(attempt, trials, pending, number, expect, is_new):
                return point
        unseen = (point for point in self._space.points() if key_of(point) not in seen)
        point = next(filter(self._worth_a_trial, unseen), None)
        self.exhausted = point is None and not pending
        return point

    def _best(
        self,
        kind: str,
        trials: Sequence[Trial],
        pending: Sequence[Point],
        number: int,
        expect: Expectation,
        is_new: Callable[[Point], bool],
    ) -> Point | None:
        """The most promising new point among the starts and around the best trial, or a few
        changes of its pipeline further on."""
        draws = np.random.default_rng(self._seed_of(number))
        most_full = self._lean_limit(trials, number) if kind == "lean" else 0.0

        estimates = map(self._estimator, (*pending, *(trial.point for trial in trials)))
        known = {each.step_seconds for each in estimates if each and self._estimator.informed}

        hope = _HOPE.get(kind if number >= len(_OPENING) else "best", _HOPE["best"])

        def score(point: Point, draws: np.random.Generator = draws) -> float:
            seconds, fullness, doubt = expect(point)
            estimate = self._estimator(point) or StepEstimate()
            jitter = _JITTER * draws.uniform(-1, 1) - hope * doubt
            misfit = np.logaddexp(0, 1.7 * (fullness - most_full) / _MEMORY_ERROR)
            effort = estimate.entries / (100 * _ENTRIES_PER_PERCENT)
            effort += _SAME * (estimate.step_seconds in known and kind != "lean")
            # Rounding keeps the order from depending on how a machine sums.
            return round(seconds + jitter + _MISFIT * misfit + effort, 6)

        def shuffled(points: list[Point]) -> list[Point]:
            return [points[at] for at in draws.permutation(len(points))]

        def around(point: Point, names: Sequence[str] | None = None) -> list[Point]:
            roomy = kind != "lean" and self._estimator.is_roomy(point)
            return self._neighbours.of(point, names, roomy)

        # A new centre has neighbours to probe, so those about as fast take turns by rounds.
        in_round = np.random.default_rng(self._seed_of(number // len(_ROUND)))
        timed = [t.point for t in trials if t.predicted]
        centres = sorted(timed or self._fast, key=lambda point: score(point, in_round))
        near = (n for centre in centres for n in shuffled(around(centre)) if is_new(n))
        most = _PROBED_NEIGHBOURS if self._estimator.informed else _UNPROBED_NEIGHBOURS
        may_fit = any(t.predicted for t in trials) or any(
            self._estimator.informed
            and (is_new(point) or not trials)
            and expect(point).fullness <= 0
            for point in self._fast
        )
        pool = [
            *self._fast,
            *(self._lean if kind == "lean" or not may_fit else ()),
            *itertools.islice(filter(self._worth_a_trial, near), most),
            *(n for centre in centres[:1] for n in around(centre, PIPELINE_DECISIONS)),
        ]
        if number >= len(_OPENING) and self._estimator.informed:
            pool += self._deeper
            if kind == "bold" and centres:
                pool += self._starts.made_to_fit(
                    centres[0], number * _ROUND.count(kind) // len(_ROUND)
                )
            pool += (n for at in (*centres[:1], *_rivals(trials, centres)) for n in around(at))
        best: list[Point] = []
        for _ in range(_CLIMBS + 1):
            new = [point for point in distinct(pool) if is_new(point)]
            best = sorted(filter(self._worth_a_trial, new), key=score)[:1]
            pool = [*best, *(n for at in best for n in around(at, PIPELINE_DECISIONS))]
        return best[0] if best else None

    def _outline(self, point: Point) -> Hashable:
        return tuple(point[d.name] for d in self._space.open_decisions if d.major)

    def _novelty(
        self,
        kind: str,
        trials: Sequence[Trial],
        pending: Sequence[Point],
        seen: set[tuple[Hashable, ...]],
    ) -> Callable[[Point], bool]:
        """A "layout", "outline" or "regime" turn must propose one that has not been tried."""
        marks: dict[str, Callable[[Point], Hashable]] = {
            "layout": layout_of,
            "outline": self._outline,
            "regime": lambda point: (_regime(point), point.get("schedule")),
        }
        if not (mark := marks.get(kind)):
            return lambda point: key_of(point) not in seen
        timed = sorted((t for t in trials if t.predicted), key=lambda trial: trial.seconds)
        tried = [*(trial.point for trial in timed), *pending]
        if kind == "layout" and len(seen) >= len(_OPENING):
            tried = tried[:1]
        taken = set(map(mark, tried))
        return lambda point: mark(point) not in taken and key_of(point) not in seen

    def _lean_limit(self, trials: Sequence[Trial], number: int) -> float:
        best = min(trials, key=lambda trial: trial.seconds, default=None)
        least = self._estimator(self._lean[0]) if self._lean else None
        if not (best and best.predicted and least):
            return 0.0
        share = _LEAN_SHARES[number * 2 // len(_ROUND) % len(_LEAN_SHARES)]
        high = math.exp(best.fullness)
        low = min(math.exp(least.fullness), 0.8 * high) if self._estimator.informed else 0.8 * high
        return math.log(low + share * (high - low))

    @functools.cached_property
    def _fast(self) -> list[Point]:
        return self._starts.fast()

    @functools.cached_property
    def _deeper(self) -> list[Point]:
        return self._starts.deeper(self._fast)

    @functools.cached_property
    def _own_schedules(self) -> dict[Hashable, Point]:
        return self._starts.with_own_schedules()

    @functools.cached_property
    def _lean(self) -> list[Point]:
        return self._starts.lean()[:_LEANEST]

    def _might_fit(self, point: Point) -> bool:
        estimate = self._estimator(point)
        return bool(estimate and estimate.least_bytes <= self._limit)

    def _worth_a_trial(self, point: Point) -> bool:
        """To recompute only costs time, but noise in timed kernels can make it look like a gain."""
        mode = point.get("recompute", "none")
        if self._problem.measured and "recompute" not in self._problem.given and mode != "none":
            less = self._estimator({**point, "recompute": lighter(str(mode)), "recomputed": 1.0})
            if less and less.peak_memory_bytes < 0.5 * self._limit:
                return False
        return self._might_fit(point)

    def _hopeful(self, expect: Expectation, seen: set[tuple[Hashable, ...]]) -> bool:
        """Whether any start, or any of the leanest points, may yet fit."""

        def may_fit(points: list[Point]) -> bool:
            new = (point for point in points if key_of(point) not in seen)
            return any(self._might_fit(p) and expect(p).fullness <= 3 * _MEMORY_ERROR for p in new)

        return may_fit(self._fast) or may_fit(self._lean)

    def _seed_of(self, number: int) -> int:
        return (self._seed * 1_000_003 + number) % 2**32


def _regime(point: Point) -> Hashable:
    """Estimates compare points well only if these are the same."""
    overlaps = (point.get(name) for name in ("streams.tp", "streams.ep"))
    return (*layout_of(point), *overlaps, bool(point.get("reserved_sms")))


def _rivals(trials: Sequence[Trial], centres: Sequence[Point]) -> list[Point]:
    """The fastest trial of each regime but that of the first centre."""
    firsts: dict[Hashable, Point] = {}
    for trial in sorted((t for t in trials if t.predicted), key=lambda trial: trial.seconds):
        firsts.setdefault(_regime(trial.point), trial.point)
    return [at for regime, at in firsts.items() if regime != _regime(centres[0])][:_RIVALS]
