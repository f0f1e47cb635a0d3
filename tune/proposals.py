"""What to try next. It depends on the seed and on the trials so far, and on nothing else."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tune.bounds import Bounds
from tune.estimates import Estimator
from tune.neighbours import LAYOUT, Neighbours, layout_of
from tune.problem import Problem
from tune.sampling import sampled
from tune.space import Point, Space, key_of
from tune.staging import lighter
from tune.starts import expert_starts, leanest, plain_start
from tune.surrogate import Features, Surrogate
from tune.trials import Bar, Trial

# The first turns go to different layouts. Then a round repeats.
_OPENING = ("best", "layout", "layout", "outline", "layout", "best", "outline", "best", "layout")
_ROUND = ("best", "bold", "outline", "best", "lean", "bold", "layout", "best", "sampled", "lean")
# How many deviations better than expected a point is hoped to be.
_HOPE = {"best": 0.7, "bold": 2.0}
# The limits of the "lean" turns, as shares of the way from the leanest plan up to the best one.
_LEAN_SHARES = (0.5, 0.2, 0.75, 0.05, 0.35, 0.9, 0.62, 0.12)
# An even chance of not fitting weighs like a step that is longer by 0.7 times this share.
_MISFIT = 0.03
# Among plans that are about as fast, those that are far cheaper to simulate go first.
_ENTRIES_PER_PERCENT = 100_000
_CENTRES, _CLIMBS, _SAMPLES = 3, 2, 4
_TRIES_WITHOUT_HOPE = 4
_OUTLINE = (*LAYOUT, "samples", "schedule", "virtual_stages", "zero", "recompute")


@dataclass(frozen=True)
class _Turn:
    """`score` is lower for better points, and `allows` says which may be proposed."""

    score: Callable[[Sequence[Point]], list[float]]
    allows: Callable[[Point], bool]


class Proposer:
    def __init__(self, problem: Problem, whole: Space, estimator: Estimator, seed: int) -> None:
        self._problem, self._whole, self._estimator, self._seed = problem, whole, estimator, seed
        self._limit = problem.cluster.usable_memory_bytes
        self._bounds = Bounds(problem, estimator.probes if estimator.informed else None)
        self._space = whole.where(self._state_fits)
        self._neighbours = Neighbours(self._space)
        self._features = Features(whole, estimator)
        self.exhausted = False

    def propose(self, trials: Sequence[Trial], pending: Sequence[Point], bar: Bar) -> Point | None:
        """A new point that no bound rules out; or None, if there is none or nothing will fit."""
        seen = {key_of(point) for point in (*pending, *(trial.point for trial in trials))}

        def is_open(point: Point) -> bool:
            if key_of(point) in seen or not self._estimator(point) or self._wasteful(point):
                return False
            bounds = self._bounds
            return not bar.rules_out(bounds.step_seconds(point), bounds.peak_memory_bytes(point))

        if not seen and (plain := plain_start(self._space)) and self._might_fit(plain):
            return plain
        surrogate = Surrogate(self._features, trials, pending)
        if not any(trial.predicted for trial in trials) and not self._hopeful(surrogate, seen):
            return self._nearest_miss(seen, surrogate)
        number = len(seen)
        kind = _OPENING[number] if number < len(_OPENING) else _ROUND[number % len(_ROUND)]
        for attempt in dict.fromkeys((kind, "bold")):
            turn = self._turn(attempt, trials, pending, surrogate, is_open)
            if point := self._climb(self._pool(attempt, trials, number), turn):
                return point
        point = next(filter(is_open, self._space.points()), None)
        self.exhausted = point is None and not pending
        return point

    @functools.cached_property
    def _starts(self) -> list[Point]:
        return expert_starts(self._problem, self._space, self._estimator, self._neighbours)

    @functools.cached_property
    def _leanest(self) -> list[Point]:
        return leanest(self._problem, self._space, self._estimator)

    def _state_fits(self, point: Point) -> bool:
        """It is asked as each axis is decided, and the state is known once ZeRO's level is."""
        return [*point][-1] != "zero" or self._bounds.state_bytes(point) <= self._limit

    def _might_fit(self, point: Point) -> bool:
        return bool(self._estimator(point)) and self._bounds.peak_memory_bytes(point) <= self._limit

    def _room(self, points: Sequence[Point]) -> NDArray[np.float64]:
        """The logarithm of the bytes that each point's communicators should leave to tensors."""
        usable = [e.usable_memory_bytes if e else math.inf for e in map(self._estimator, points)]
        return np.array([_log(min(nbytes, self._limit)) for nbytes in usable])

    def _wasteful(self, point: Point) -> bool:
        """To recompute only costs time, but noise in timed kernels can make it look like a gain."""
        mode = point.get("recompute", "none")
        if not self._problem.measured or "recompute" in self._problem.given or mode == "none":
            return False
        less = self._estimator({**point, "recompute": lighter(str(mode)), "recomputed": 1.0})
        return less is not None and less.peak_memory_bytes < 0.5 * self._limit

    def _hopeful(self, surrogate: Surrogate, seen: set[tuple[Hashable, ...]]) -> bool:
        """Whether any start, or any step from the leanest, may yet fit."""

        def may_fit(points: Iterable[Point]) -> bool:
            points = [p for p in points if key_of(p) not in seen and self._might_fit(p)]
            belief = surrogate.believe(points)
            return bool((belief.memory - 2 * belief.memory_error <= self._room(points)).any())

        return may_fit(self._starts) or may_fit(
            point
            for lean in self._leanest[:_CENTRES]
            for point in (lean, *self._neighbours.of(lean))
        )

    def _nearest_miss(self, seen: set[tuple[Hashable, ...]], surrogate: Surrogate) -> Point | None:
        """Nothing is likely to fit. A few of the leanest plans show by how much."""
        lean = leanest(self._problem, self._whole, self._estimator)[:_CENTRES]
        neighbours = Neighbours(self._whole)
        pool = [*lean, *(other for point in lean for other in neighbours.of(point))]
        pool = [point for point in pool if self._estimator(point)]
        memory = (surrogate.believe(pool).memory - self._room(pool)).round(6)
        least = sorted(range(len(pool)), key=lambda at: memory[at])[:_TRIES_WITHOUT_HOPE]
        return next((pool[at] for at in least if key_of(pool[at]) not in seen), None)

    def _turn(
        self,
        kind: str,
        trials: Sequence[Trial],
        pending: Sequence[Point],
        surrogate: Surrogate,
        is_open: Callable[[Point], bool],
    ) -> _Turn:
        number = len(trials) + len(pending)
        limit = self._lean_limit(trials, number) if kind == "lean" else self._limit
        draws = np.random.default_rng([self._seed, number])

        def score(points: Sequence[Point]) -> list[float]:
            belief = surrogate.believe(points)
            hope = _HOPE.get(kind, 1.0) * draws.uniform(0.75, 1.25, len(points))
            excess = belief.memory - np.minimum(self._room(points), _log(limit))
            misfit = np.logaddexp(0, 1.7 * excess / belief.memory_error)
            entries = np.array([e.entries for e in map(self._estimator, points) if e])
            scores = belief.seconds - hope * belief.seconds_error + _MISFIT * misfit
            # Rounding keeps the order from depending on how a machine sums.
            return (scores + entries / (100 * _ENTRIES_PER_PERCENT)).round(6).tolist()

        if kind not in ("layout", "outline"):
            return _Turn(score, is_open)
        tried = [*pending, *(trial.point for trial in trials if trial.predicted)]
        if kind == "layout" and number >= len(_OPENING):
            tried = _fastest(trials)[:1]
        mark = layout_of if kind == "layout" else lambda point: tuple(map(point.get, _OUTLINE))
        taken = set(map(mark, tried))
        return _Turn(score, lambda point: mark(point) not in taken and is_open(point))

    def _lean_limit(self, trials: Sequence[Trial], number: int) -> float:
        best = min(
            (t.predicted for t in trials if t.predicted), key=lambda p: p.step_seconds, default=None
        )
        least = self._estimator(self._leanest[0]) if self._leanest else None
        if best is None or least is None:
            return self._limit
        share = _LEAN_SHARES[number * 2 // len(_ROUND) % len(_LEAN_SHARES)]
        low = min(least.peak_memory_bytes or math.inf, 0.8 * best.peak_memory_bytes)
        return low + share * (best.peak_memory_bytes - low)

    def _pool(self, kind: str, trials: Sequence[Trial], number: int) -> list[Point]:
        if kind == "sampled":
            seed = (self._seed * 1_000_003 + number) % 2**32
            return sampled(self._space, trials, seed, _SAMPLES)
        centres = _fastest(trials)
        rivals = list({layout_of(point): point for point in reversed(centres)}.values())
        rivals.sort(key=centres.index)
        centres = [*centres[:_CENTRES], *rivals[:_CENTRES]]
        pool = [*self._starts, *(other for at in centres for other in self._neighbours.of(at))]
        return pool + self._leanest[:_CENTRES] if kind == "lean" or not centres else pool

    def _climb(self, pool: Iterable[Point], turn: _Turn) -> Point | None:
        """The best point that the turn allows, in the pool or a few steps uphill from its best."""
        scores: dict[tuple[Hashable, ...], tuple[float, Point]] = {}
        for _ in range(_CLIMBS + 1):
            new = {key_of(p): p for p in pool if key_of(p) not in scores and turn.allows(p)}
            if not new:
                break
            points = list(new.values())
            scores.update(zip(new, zip(turn.score(points), points, strict=True), strict=True))
            pool = self._neighbours.of(min(scores.values(), key=_first)[1])
        return min(scores.values(), key=_first)[1] if scores else None


def _fastest(trials: Sequence[Trial]) -> list[Point]:
    timed = [(trial.predicted.step_seconds, trial.point) for trial in trials if trial.predicted]
    return [point for _, point in sorted(timed, key=_first)]


def _first(pair: tuple[float, Point]) -> float:
    return pair[0]


def _log(nbytes: float) -> float:
    return math.log(max(nbytes, 1))
