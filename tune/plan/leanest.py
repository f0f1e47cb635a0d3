"""The strategy that needs least memory on a cluster."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from piper.schedules.strategy import Strategy
from tune.estimates.estimator import Estimator
from tune.search.starts import Starts
from tune.space.diagnosis import nothing_compiles, valid_space
from tune.space.neighbours import Neighbours
from tune.space.problem import Problem

_LAYOUTS, _TRIALS = 4, 2


class Leanest(NamedTuple):
    """`share` is that of a device's memory which the strategy is estimated to need. `faster`
    gives others that should fit."""

    problem: Problem
    strategy: Strategy
    share: float
    faster: Callable[[], list[Strategy]]


def leanest_of(problem: Problem) -> Leanest:
    estimator = Estimator(problem)
    starts = Starts(problem, Neighbours(valid_space(problem)), estimator)
    points = starts.lean(only_to_fit=True)
    if not points or not (estimate := estimator(points[0])):
        raise nothing_compiles(problem, next(iter(estimator.prober.refusals.values()), ""))

    def faster() -> list[Strategy]:
        found = starts.rough(_LAYOUTS) if estimator.informed else []
        fitting = (each for each in found if (seen := estimator(each)) and seen.fullness <= 0)
        return [*map(estimator.strategy, itertools.islice(fitting, _TRIALS))]

    return Leanest(problem, estimator.strategy(points[0]), math.exp(estimate.fullness), faster)
