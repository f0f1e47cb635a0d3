"""What to expect of a point: its estimate, corrected by how far those of like trials were off.

The errors are taken for a Gaussian process over the decisions. Each value of a decision has an
error of its own, and so has each combination, which points share the more the fewer decisions they
differ in. So one trial shows that a schedule is mispriced, for all layouts.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tune.estimates.estimator import Estimator, StepEstimate
from tune.search.trials import Trial
from tune.space.points import Point, Space

# The usual errors in a logarithm: of all estimates alike, of one value of a major decision, of a
# combination, and of a single point.
_COMMON, _OF_VALUE, _OF_COMBINATION, _OF_POINT = 0.05, 0.02, 0.03, 0.004
# A minor decision has this share of a major one's variance, and two points that differ in one major
# decision share exp(-_APART) of their combinations' error.
_MINOR, _APART = 0.25, 0.6
# These seldom change an estimate's error by more than half a percent, so they have this share.
_DETAILS = ("bucket_mib", "prefetch", "mesh_order", "cp_exchange", "streams.gather")
_DETAIL = 0.02
# A greater error rules a point out all the same, and would be blamed on all of its values.
_GREATEST = 0.25
# The usual errors weigh as so many trials do. Those may show greater ones, up to this multiple.
_PRIOR_TRIALS, _MOST_SCALE = 4, 2.0


class Expected(NamedTuple):
    """The logarithms of a point's seconds and of the share of the usable memory that it fills, and
    the standard deviation of the former."""

    seconds: float
    fullness: float
    doubt: float


class Expectation:
    def __init__(self, space: Space, estimator: Estimator, trials: Sequence[Trial]) -> None:
        self._decisions, self._estimator = space.open_decisions, estimator
        weights = [
            1.0 if each.major else _DETAIL if each.name in _DETAILS else _MINOR
            for each in self._decisions
        ]
        counts = [len(each.choices) for each in self._decisions]
        self._total, self._weights = sum(weights), np.repeat(weights, counts)
        self._firsts = np.cumsum([0, *counts])[:-1]
        # A trial that was too slow to simulate still has a bound.
        timed = [(t.point, t.seconds if t.predicted else t.least_seconds) for t in trials]
        self._seconds = self._fitted(
            [(point, math.log(s) - self._estimated(point)[0]) for point, s in timed if s]
        )
        sized = [trial for trial in trials if trial.peak_memory_bytes]
        self._fullness = self._fitted(
            [(t.point, t.fullness - self._estimated(t.point)[1]) for t in sized]
        )

    def __call__(self, point: Point) -> Expected:
        (seconds, fullness), codes = self._estimated(point), self._codes(point)
        error, doubt = self._predicted(self._seconds, codes)
        return Expected(
            seconds + error, fullness + self._predicted(self._fullness, codes)[0], doubt
        )

    def _estimated(self, point: Point) -> tuple[float, float]:
        estimate = self._estimator(point) or StepEstimate()
        return math.log(estimate.step_seconds), estimate.fullness

    def _codes(self, point: Point) -> Any:
        """A 1 for each of the point's values, among the choices of all decisions."""
        codes = np.zeros(len(self._weights))
        indices = [each.choices.index(point[each.name]) for each in self._decisions]
        codes[self._firsts + np.array(indices, int)] = 1
        return codes

    def _covariance(self, rows: Any, codes: Any) -> Any:
        shared = rows @ (codes * self._weights).T
        apart = self._total - shared
        return _COMMON**2 + _OF_VALUE**2 * shared + _OF_COMBINATION**2 * np.exp(-_APART * apart)

    def _fitted(self, found: Sequence[tuple[Point, float]]) -> "_Fit":
        rows = np.array([self._codes(point) for point, _ in found])
        rows = rows.reshape(len(found), len(self._weights))
        errors = np.array([error for _, error in found])
        usual = float(np.median(errors)) if found else 0.0
        if self._estimator.informed:
            errors = errors.clip(usual - _GREATEST, usual + _GREATEST)
        covariance = self._covariance(rows, rows) + _OF_POINT**2 * np.eye(len(found))
        inverse = np.linalg.inv(covariance)
        weights = inverse @ (errors - usual)
        # Where the estimates have been far off, more may be hoped of what has not been tried.
        scale = math.sqrt(
            (_PRIOR_TRIALS + weights @ (errors - usual)) / (_PRIOR_TRIALS + len(found))
        )
        return _Fit(rows, usual, inverse, weights, min(scale, _MOST_SCALE))

    def _predicted(self, fit: "_Fit", codes: Any) -> tuple[float, float]:
        shared = self._covariance(fit.rows, codes)
        variance = self._covariance(codes, codes) - shared @ fit.inverse @ shared
        return fit.usual + float(shared @ fit.weights), fit.scale * math.sqrt(max(variance, 0.0))


class _Fit(NamedTuple):
    rows: Any
    usual: float
    inverse: Any
    weights: Any
    scale: float
