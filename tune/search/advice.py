"""When nothing fits: by how much the nearest strategy misses, and what would make it fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from piper.errors import InputError
from piper.ir.mesh import DEGREES
from piper.schedules.strategy import Strategy
from piper.text import bytes_text
from profiles.capacity import room_text
from profiles.cluster import Room
from profiles.communicators import room_for
from tune.estimates.estimator import Estimator, StepEstimate
from tune.search.evaluate import Evaluator
from tune.search.starts import Starts
from tune.search.trials import Trial
from tune.space.diagnosis import valid_space
from tune.space.neighbours import Neighbours
from tune.space.problem import Problem

_MOST_DOUBLINGS = 8
# A strategy is compiled, to be sure, if its estimate is up to this much over the memory.
_DOUBTFUL_FULLNESS = math.log(1.2)


def explain_no_fit(problem: Problem, trials: Sequence[Trial]) -> str:
    nearest = min((t for t in trials if t.peak_memory_bytes), key=lambda t: t.excess_bytes)
    room = room_for(Evaluator(problem).program(nearest.strategy), problem.cluster)
    peak, usable, rest = nearest.peak_memory_bytes or 0, room.usable_bytes, room_text(room)
    lines = [
        f"No strategy tried fits in memory. The nearest is {nearest.strategy}.",
        f"It needs {bytes_text(peak)} a device (simulated): {bytes_text(peak - usable)} more than "
        f"the {bytes_text(usable)} usable.",
        *([f"Usable are {rest}."] if rest else []),
        "What would make it fit:",
        *(f"  - {fix}" for fix in _fixes(problem, peak, room)),
    ]
    return "\n".join(lines)


def _fixes(problem: Problem, peak_bytes: int, room: Room) -> Iterator[str]:
    """A fix that names a strategy has been compiled, and fits."""
    if "directives" in problem.given:
        yield "ZeRO, recomputation or more microbatches in the directive file"
    else:
        yield from freeing(problem)
        yield _more_devices(problem)
    needed = peak_bytes / (1 - problem.cluster.profile.device.allocator_headroom.value)
    needed += room.context_bytes + room.workspace_bytes + room.communicator_bytes
    yield f"larger devices: memory_gib = {math.ceil(needed / 2**30 * 100) / 100:g} is enough"


def freeing(problem: Problem, but: Sequence[str] = ()) -> Iterator[str]:
    """One field if that is enough, and else all that the job fixes or lists, `but` for some."""
    held = [name for name in _held(problem) if name not in but]
    if not held or not (found := _fitting(_without(problem, held))):
        return
    for name in held if len(held) > 1 else ():
        if alone := _fitting(_without(problem, [name])):
            held, found = [name], alone
            break
    yield f"leaving {', '.join(held)} to the search: {found}"


def _more_devices(problem: Problem) -> str:
    usable = max(problem.cluster.usable_memory_bytes, 1)
    held = _held(problem)
    leanest = _leanest(_without(problem, held))
    state = round(leanest[1].resident_bytes * problem.devices) if leanest else 0
    sizes = [problem.devices << times for times in range(1, _MOST_DOUBLINGS + 1)]
    # This machine's profile knows nothing of a larger cluster.
    sizes = [size for size in sizes if size * usable >= state and not problem.measured][:3]
    least = [name for name in held if name == "dp"]
    for freed in (least, held)[: 1 + (held != least)]:
        for devices in sizes:
            if found := _fitting(replace(_without(problem, freed), devices=devices)):
                leaving = f", leaving {', '.join(freed)} to the search" if freed else ""
                return f"devices = {devices}{leaving}: {found}"
    if state > usable * problem.devices and usable > 1:
        return (
            "a smaller model: its weights, gradients and optimizer state alone would fill "
            f"{-(-state // usable)} devices"
        )
    return "a smaller model, or " + (
        "a shorter seq_len" if problem.tokens_per_sample else "smaller samples"
    )


def _held(problem: Problem) -> list[str]:
    """The fields that the job fixes or lists, the degrees last. `compile` is never searched."""
    names = [name for name in Strategy.model_fields if name in problem.given.keys() - {"compile"}]
    return sorted(names, key=DEGREES.__contains__)


def _without(problem: Problem, names: Sequence[str]) -> Problem:
    fixed, listed = (
        {name: value for name, value in table.items() if name not in names}
        for table in (problem.fixed, problem.listed)
    )
    return replace(problem, fixed=fixed, listed=listed)


def _leanest(problem: Problem) -> tuple[Strategy, StepEstimate] | None:
    try:
        estimator = Estimator(problem)
        points = Starts(problem, Neighbours(valid_space(problem)), estimator).lean()
    except InputError:
        return None
    estimate = estimator(points[0]) if points else None
    return (estimator.strategy(points[0]), estimate) if estimate else None


def _fitting(problem: Problem) -> str | None:
    """The problem's leanest strategy and its memory, if that fits."""
    if (leanest := _leanest(problem)) and leanest[1].fullness < _DOUBTFUL_FULLNESS:
        verdict = Evaluator(problem).inspect(leanest[0])
        if verdict.outcome == "fits":
            return f"{leanest[0]} needs {bytes_text(verdict.peak_memory_bytes or 0)}"
    return None
