"""What the trials so far say of the estimates' errors: two Gaussian processes, on logarithms."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune.estimates.estimator import Estimator, StepEstimate
from tune.search.trials import Trial
from tune.space.points import Point, Space

Array = NDArray[np.float64]

# Deviations of logarithms, before any trial.
_ERROR, _UNINFORMED_ERROR, _NOISE = 0.03, 0.2, 0.001
_MOST_TRIALS = 200
# A refusal teaches that its neighbours are doubtful, as a step this many times too long would.
_REFUSED_FACTOR = 1.5


class Belief(NamedTuple):
    """For each of some points: the logarithms of its seconds and of the share of the usable memory
    that it fills, and their deviations."""

    seconds: Array
    seconds_error: Array
    fullness: Array
    fullness_error: Array


class Surrogate:
    """`pending` points have no result yet. They count as what is expected of them, so that their
    neighbours, which would teach the same, are not tried beside them."""

    def __init__(
        self, space: Space, estimator: Estimator, trials: Sequence[Trial], pending: Sequence[Point]
    ) -> None:
        self._decisions, self._estimator = space.open_decisions, estimator
        self._error = _ERROR if estimator.informed else _UNINFORMED_ERROR
        trials = sorted(trials, key=lambda trial: trial.seconds)[:_MOST_TRIALS]
        self._codes, *estimates = self._rows([*(trial.point for trial in trials), *pending])
        seconds = [self._seconds(*pair) for pair in zip(trials, estimates[0], strict=False)]
        fullness = [trial.fullness for trial in trials]
        self._likeness_of_trials = self._likeness(self._codes)
        self._errors = [
            np.array(found) - prior[: len(trials)]
            for found, prior in zip((seconds, fullness), estimates, strict=True)
        ]

    def believe(self, points: Sequence[Point]) -> Belief:
        codes, *estimates = self._rows(points)
        likeness, figures = self._likeness(codes), []
        for errors, estimate in zip(self._errors, estimates, strict=True):
            mean, deviation = self._posterior(errors, likeness)
            figures += [estimate + mean, deviation]
        return Belief(*figures)

    def _rows(self, points: Sequence[Point]) -> tuple[Array, Array, Array]:
        codes = [[d.choices.index(point[d.name]) for d in self._decisions] for point in points]
        estimates = [self._estimator(point) or StepEstimate() for point in points]
        return (
            np.array(codes).reshape(len(points), len(self._decisions)),
            np.log([estimate.step_seconds for estimate in estimates]),
            np.array([estimate.fullness for estimate in estimates]),
        )

    def _seconds(self, trial: Trial, estimate: float) -> float:
        informed = self._estimator.informed
        if trial.predicted:
            return math.log(max(trial.seconds, 1e-12))
        if trial.outcome == "too slow":
            return max(math.log(trial.least_seconds), estimate if informed else -math.inf)
        refused = informed and trial.outcome != "too large"
        return estimate + math.log(_REFUSED_FACTOR) if refused else math.nan

    def _likeness(self, codes: Array) -> Array:
        """From 1 for a trial's own decisions down: part is common to all points, part is due to
        each decision alone, and part to how they combine."""
        apart = (codes[:, None, :] != self._codes[None, :, :]).sum(axis=2)
        return 0.6 - 0.4 * apart / max(len(self._decisions), 1) + 0.4 * np.exp(-apart / 2)

    def _posterior(self, errors: Array, likeness: Array) -> tuple[Array, Array]:
        """`errors` are the trials', and NaN where a trial has none."""
        known = np.flatnonzero(~np.isnan(errors))
        every = np.append(known, np.arange(len(errors), len(self._codes)))
        level = 0.0 if self._estimator.informed or not len(known) else errors[known].mean()
        noisy = self._likeness_of_trials + 0.01 * np.eye(len(self._codes))
        weights = np.linalg.solve(noisy[np.ix_(known, known)], errors[known] - level)
        beside = likeness[:, every]
        left = 1 - (np.linalg.solve(noisy[np.ix_(every, every)], beside.T).T * beside).sum(axis=1)
        # The errors may be larger or smaller than was thought; the prior counts as four trials.
        variance = (4 * self._error**2 + (errors[known] - level) @ weights) / (4 + len(known))
        variance = min(variance, 4 * self._error**2) * np.maximum(left, 0.0)
        return level + likeness[:, known] @ weights, np.sqrt(variance + _NOISE**2)
