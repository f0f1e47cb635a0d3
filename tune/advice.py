"""When nothing fits: by how much the nearest plan misses, and what would make it fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from piper.errors import InputError
from piper.text import bytes_text
from profiles.capacity import room_text
from profiles.cluster import Room
from profiles.communicators import room_for
from tune.bounds import StateBound
from tune.diagnosis import valid_space
from tune.estimates import Estimator
from tune.evaluate import Evaluator, Sighting
from tune.problem import Problem
from tune.starts import leanest
from tune.trials import Trial
from tune.wording import describe

_DEGREES = ("pp", "dp", "tp", "ep")
_SAVERS = (
    "zero", "recompute", "microbatches", "schedule", "virtual_stages", "stage_layers", "in_flight",
    "sequence_parallel", "reshard", "prefetch", "bucket_mib",
)  # fmt: skip
_MOST_DOUBLINGS = 8


def explain_no_fit(problem: Problem, trials: Sequence[Trial]) -> str:
    nearest = min((t for t in trials if t.peak_memory_bytes), key=lambda t: t.excess_bytes)
    room = room_for(Evaluator(problem).program(nearest.strategy), problem.cluster)
    peak, usable, rest = nearest.peak_memory_bytes or 0, room.usable_bytes, room_text(room)
    lines = [
        f"No strategy tried fits in memory. The nearest is {describe(nearest.strategy)}.",
        f"It needs {bytes_text(peak)} a device (simulated): {bytes_text(peak - usable)} more than "
        f"the {bytes_text(usable)} usable.",
        *([f"Usable are {rest}."] if rest else []),
        "What would make it fit:",
        *(f"  - {mend}" for mend in _mends(problem, peak, room)),
    ]
    return "\n".join(lines)


def _mends(problem: Problem, peak_bytes: int, room: Room) -> Iterator[str]:
    """A mend that names a strategy has been compiled, and fits."""
    if "directives" in problem.given:
        yield "ZeRO, recomputation or more microbatches in the directive file"
    else:
        yield from _freeing(problem)
        yield _more_devices(problem)
    needed = peak_bytes / (1 - problem.cluster.profile.device.allocator_headroom.value)
    needed += room.context_bytes + room.workspace_bytes + room.communicator_bytes
    yield f"larger devices: memory_gib = {math.ceil(needed / 2**30 * 100) / 100:g} is enough"


def _freeing(problem: Problem) -> Iterator[str]:
    """One field if that is enough, and else all those that bear on memory."""
    held = _held(problem)
    if not held or not (found := _fitting(_without(problem, held))):
        return
    for name in held if len(held) > 1 else ():
        if alone := _fitting(_without(problem, [name])):
            held, found = [name], alone
            break
    yield f"leaving {', '.join(held)} to the search: {found}"


def _more_devices(problem: Problem) -> str:
    usable = max(problem.cluster.usable_memory_bytes, 1)
    state = StateBound(problem)({"pp": 1, "tp": 1, "ep": 1, "zero": 3}) * problem.devices
    sizes = [problem.devices << times for times in range(1, _MOST_DOUBLINGS + 1)]
    # This machine's profile knows nothing of a larger cluster.
    sizes = [size for size in sizes if size * usable >= state and not problem.measured][:3]
    held = _held(problem)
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
    return [name for name in (*_SAVERS, *_DEGREES) if name in problem.given]


def _without(problem: Problem, names: Sequence[str]) -> Problem:
    fixed, listed = (
        {name: value for name, value in table.items() if name not in names}
        for table in (problem.fixed, problem.listed)
    )
    return replace(problem, fixed=fixed, listed=listed)


def _fitting(problem: Problem) -> str | None:
    """The problem's leanest strategy and its memory, if that fits."""
    usable = problem.cluster.usable_memory_bytes
    try:
        estimator = Estimator(problem)
        points = leanest(problem, valid_space(problem), estimator)
    except InputError:
        return None
    estimate = estimator(points[0]) if points else None
    if estimate is None or estimate.peak_memory_bytes > 1.2 * usable:
        return None
    strategy = estimator.strategy(points[0])
    seen = Evaluator(problem).inspect(strategy)
    if isinstance(seen, Sighting) and seen.fits:
        return f"{describe(strategy)} needs {bytes_text(seen.peak_memory_bytes)}"
    return None
