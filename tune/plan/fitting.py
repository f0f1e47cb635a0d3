"""Will it fit: the smallest cluster that a job fits on."""

import math
from collections.abc import Sequence

from piper.errors import InputError, several
from piper.ir.mesh import DEGREES
from piper.progress import Progress
from tune.candidates import Candidate
from tune.plan.clusters import Clusters
from tune.plan.leanest import Leanest, leanest_of
from tune.plan.options import Option, Unfit
from tune.plan.shortfalls import too_few, too_large
from tune.search.evaluate import Evaluator
from tune.search.trials import Bar, run_trial

_MOST_SIZES = 10
# An estimate of memory may be too high by this much.
_DOUBTFUL = 1.02


def smallest(
    clusters: Clusters, given: Sequence[int], task: Progress
) -> tuple[Option | Unfit, list[Unfit]]:
    """Among the `given` sizes, or else all usual ones; and the given ones that were passed over."""
    passed = {size: too_few(clusters, size) for size in given if size < clusters.least_devices}
    if given and len(passed) == len(given):
        return passed[max(given)], [*passed.values()]
    trying = _Trying(clusters, task)
    found = trying.first(given) if given else trying.first_usual()
    below = (size for size in given if size not in passed and (not found or size < found.devices))
    unfit = [*passed.values(), *map(trying.unfit, below)]
    if found:
        return found, unfit
    if trying.nearest:
        return too_large(clusters, trying.nearest), unfit
    if not trying.refusals:
        reason = "A device has too little memory for any cluster to hold the model."
        return Unfit(clusters.name, None, reason), unfit
    # At other sizes, the compiler objects to the size before it comes to the real cause.
    fixed = {name: clusters.job.strategy.get(name) or 1 for name in DEGREES}
    whole = math.lcm(fixed.pop("ep"), math.prod(fixed.values()))
    size = min(trying.refusals, key=lambda size: size % whole > 0)
    reason = f"On {several(size, 'GPU')}: {trying.refusals[size]}"
    return Unfit(clusters.name, max(given, default=None), reason, refused=True), unfit


class _Trying:
    """`refusals` are the compiler's, by size. No size below `_least` can fit."""

    def __init__(self, clusters: Clusters, task: Progress) -> None:
        self._clusters, self._task = clusters, task
        self._least = float(clusters.least_devices)
        self.nearest: Leanest | None = None
        self.refusals: dict[int, str] = {}

    def first(self, sizes: Sequence[int]) -> Option | None:
        hopeful = (size for size in sizes if size >= self._least or size == sizes[-1])
        return next(filter(None, map(self._option, hopeful)), None)

    def first_usual(self) -> Option | None:
        """After a few tries the sizes double. A hit is followed by the sizes that it leapt over."""
        tried, leap, skipped = 0, 0, list[int]()
        for size in self._clusters.sizes():
            if size < max(self._least, leap):
                skipped += [size] * (size >= self._least)
            elif found := self._option(size):
                return self.first(skipped) or found
            elif size not in self.refusals:
                tried, skipped = tried + 1, []
                leap = 2 * size * (tried > _MOST_SIZES // 2)
                if tried == _MOST_SIZES:
                    break
        return None

    def unfit(self, size: int) -> Unfit:
        reason = self.refusals.get(size, "No strategy was found that fits in memory.")
        return Unfit(self._clusters.name, size, reason)

    def _option(self, size: int) -> Option | None:
        self._task.update(self._task.done, detail=f"{size} × {self._clusters.name}")
        try:
            leanest = leanest_of(self._clusters.problem_on(size))
        except InputError as error:
            self.refusals[size] = str(error)
            return None
        if leanest.share <= _DOUBTFUL and (found := _first_to_fit(leanest)):
            return Option(self._clusters, size, found)
        if not self.nearest or leanest.share < self.nearest.share:
            self.nearest = leanest
        # Memory falls no faster than the devices grow.
        self._least = max(self._least, size * leanest.share / _DOUBTFUL)
        return None


def _first_to_fit(leanest: Leanest) -> Candidate | None:
    evaluator = Evaluator(leanest.problem)
    for strategy in dict.fromkeys([*leanest.faster(), leanest.strategy]):
        if predicted := run_trial(evaluator, strategy, Bar(), {}).predicted:
            return Candidate(strategy, predicted)
    return None
