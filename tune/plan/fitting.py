"""Will it fit: the smallest cluster that a job fits on, or why there is none."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from piper.errors import InputError, several
from piper.ir.mesh import DEGREES
from piper.progress import Progress
from piper.schedules.strategy import Strategy
from piper.text import bytes_text, count_text
from sim.explain.explanation import explain
from tune.candidates import Candidate
from tune.estimates.estimator import Estimator
from tune.plan.clusters import Clusters
from tune.plan.options import Option, Unfit
from tune.search.advice import freeing
from tune.search.evaluate import Evaluator
from tune.search.starts import Starts
from tune.search.steady import short_counts, shortened
from tune.search.trials import Bar, run_trial
from tune.space.diagnosis import nothing_compiles, valid_space
from tune.space.neighbours import Neighbours
from tune.space.problem import Problem

_MOST_SIZES = 10
# An estimate of memory may be too high by this much.
_DOUBTFUL = 1.02
_LAYOUTS, _TRIALS = 4, 2


class _Leanest(NamedTuple):
    """`share` is that of a device's memory which the strategy is estimated to need. `faster`
    gives others that should fit."""

    problem: Problem
    strategy: Strategy
    share: float
    faster: Callable[[], list[Strategy]]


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
    if found or trying.nearest:
        return found or _too_large(clusters, trying.nearest), unfit  # type: ignore[arg-type]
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
        self.nearest: _Leanest | None = None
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
            leanest = _leanest(self._clusters.problem_on(size))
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


def _leanest(problem: Problem) -> _Leanest:
    estimator = Estimator(problem)
    starts = Starts(problem, Neighbours(valid_space(problem)), estimator)
    points = starts.lean(only_to_fit=True)
    if not points or not (estimate := estimator(points[0])):
        raise nothing_compiles(problem, next(iter(estimator.prober.refusals.values()), ""))

    def faster() -> list[Strategy]:
        found = starts.rough(_LAYOUTS) if estimator.informed else []
        fitting = (each for each in found if (seen := estimator(each)) and seen.fullness <= 0)
        return [*map(estimator.strategy, itertools.islice(fitting, _TRIALS))]

    return _Leanest(problem, estimator.strategy(points[0]), math.exp(estimate.fullness), faster)


def _first_to_fit(leanest: _Leanest) -> Candidate | None:
    evaluator = Evaluator(leanest.problem)
    for strategy in dict.fromkeys([*leanest.faster(), leanest.strategy]):
        if predicted := run_trial(evaluator, strategy, Bar(), {}).predicted:
            return Candidate(strategy, predicted)
    return None


def too_few(clusters: Clusters, devices: int) -> Unfit:
    """A no that follows from the number of parameters."""
    state, usable = clusters.state, clusters.cluster.usable_memory_bytes
    parts = {"weights": state.weights, "gradients": state.gradients, "optimizer": state.optimizer}
    reason = (
        f"Its {count_text(state.parameters)} parameters alone need "
        f"{bytes_text(sum(parts.values()))}, and {several(devices, 'GPU')} can hold "
        f"{bytes_text(devices * usable)}."
    )
    fixes = [f"more GPUs: the parameters alone need {clusters.least_devices}"]
    if (least := clusters.offloading("optimizer").least_devices) < clusters.least_devices:
        fixes.append(
            f"--offload optimizer: the rest needs {several(least, 'GPU')} at least, and "
            f"{bytes_text(state.weights - state.frozen + state.optimizer)} go to main memory"
        )
    return Unfit(clusters.name, devices, reason, parts, (*fixes, *_lora(clusters)))


def _too_large(clusters: Clusters, nearest: _Leanest) -> Unfit:
    problem, strategy = nearest.problem, nearest.strategy
    counts = short_counts(problem, strategy)
    part, short = shortened(problem, strategy, counts[0]) if counts else (problem, strategy)
    explanation = explain(step := Evaluator(part).prediction(short, timeline=True))
    parts: dict[str, int] = {**explanation.memory[explanation.fullest]}  # type: ignore[dict-item]
    if not step.host_memory.fits:
        reason = f"Main memory is short: offloading takes {step.host_memory}."
        return Unfit(clusters.name, problem.devices, reason, parts, ("a larger --host-memory-gib",))
    reason = (
        f"The leanest strategy found needs {bytes_text(step.peak_memory_bytes)} on a GPU, which "
        f"can hold {bytes_text(step.usable_memory_bytes)}. It is {strategy}."
    )
    excess = step.peak_memory_bytes - step.usable_memory_bytes
    return Unfit(
        clusters.name, problem.devices, reason, parts, (*_fixes(clusters, problem, parts, excess),)
    )


def _fixes(
    clusters: Clusters, problem: Problem, parts: dict[str, int], excess: int
) -> Iterator[str]:
    """A fix that names a flag has been compiled, and fits."""
    for what in (
        ()
        if clusters.job.strategy.get("offload")
        else (["optimizer"], ["optimizer", "activations"])
    ):
        with contextlib.suppress(InputError):
            leanest = _leanest(replace(problem, fixed={**problem.fixed, "offload": what}))
            if Evaluator(leanest.problem).inspect(leanest.strategy).outcome == "fits":
                yield f"--offload {','.join(what)}: then it fits"
                break
    # Unless the user gave it, `offload` is held only by the plan.
    yield from freeing(problem, but=() if clusters.job.strategy.get("offload") else ("offload",))
    growing = parts.get("activations", 0) + parts.get("temporaries", 0)
    if problem.tokens_per_sample and growing > excess:
        tokens = int(problem.tokens_per_sample * (1 - excess / growing))
        if tokens > 1:
            yield f"shorter sequences: about {1 << tokens.bit_length() - 1:,} tokens should fit"
    if parts.get("gradients", 0) + parts.get("optimizer", 0) > excess:
        yield from _lora(clusters)
    yield "more GPUs, or GPUs with more memory"


def _lora(clusters: Clusters) -> Iterator[str]:
    frozen = 2 * clusters.state.parameters
    least = -(-frozen // max(clusters.cluster.usable_memory_bytes, 1))
    if not clusters.job.model.lora:
        yield (
            f"LoRA, to fine-tune (--lora-rank 16): the frozen weights take {bytes_text(frozen)}, "
            f"and need {several(least, 'GPU')} at least"
        )
