"""Will it fit: the smallest cluster that a job fits on, or why there is none."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from piper.errors import InputError, several
from piper.progress import Progress
from piper.schedules.strategy import Strategy
from piper.text import bytes_text, count_text
from sim.explain.explanation import explain
from tune.candidates import Candidate
from tune.estimates.estimator import Estimator
from tune.plan.clusters import Clusters
from tune.plan.options import Option, Unfit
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


def smallest(clusters: Clusters, given: Sequence[int], task: Progress) -> Option | Unfit:
    """Among the `given` sizes, or else all usual ones."""
    if given and max(given) < clusters.least_devices:
        return too_few(clusters, max(given))
    least, tried = float(clusters.least_devices), 0
    nearest: _Leanest | None = None
    refusal = ""
    for devices in given or clusters.sizes():
        if devices < least and (not given or devices < max(given)):
            continue
        task.update(task.done, detail=f"{devices} × {clusters.name}")
        try:
            leanest = _leanest(clusters.problem_on(devices))
        except InputError as error:
            refusal = refusal or f"On {several(devices, 'GPU')}: {error}"
            continue
        if leanest.share <= _DOUBTFUL and (found := _first_to_fit(leanest)):
            return Option(clusters, devices, found)
        nearest = leanest if not nearest or leanest.share < nearest.share else nearest
        # Memory falls no faster than the devices grow. The later tries go in larger steps.
        least = devices * max(leanest.share / _DOUBTFUL, 2 if tried >= _MOST_SIZES // 2 else 1)
        if (tried := tried + 1) == _MOST_SIZES and not given:
            break
    if nearest is None:
        reason = refusal or "A device has too little memory for any cluster to hold the model."
        return Unfit(clusters.name, max(given, default=None), reason)
    return _too_large(clusters, nearest)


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
    return Unfit(clusters.name, devices, reason, parts, (*fixes, *_lora(clusters, devices)))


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
    growing = parts.get("activations", 0) + parts.get("temporaries", 0)
    if problem.tokens_per_sample and growing > excess:
        tokens = int(problem.tokens_per_sample * (1 - excess / growing))
        if tokens > 1:
            yield f"shorter sequences: about {1 << tokens.bit_length() - 1:,} tokens should fit"
    if parts.get("gradients", 0) + parts.get("optimizer", 0) > excess:
        yield from _lora(clusters, problem.devices)
    yield "more GPUs, or GPUs with more memory"


def _lora(clusters: Clusters, devices: int) -> Iterator[str]:
    each = bytes_text(2 * clusters.state.parameters / devices)
    if not clusters.job.model.lora:
        yield f"LoRA, to fine-tune (--lora-rank 16): frozen bf16 weights take {each} a GPU"
