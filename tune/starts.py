"""Where a search begins: the plain default, and for each layout what an expert would try."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from tune.estimates import Estimate, Estimator
from tune.neighbours import Neighbours
from tune.problem import Problem
from tune.space import Point, Space, key_of

Wish = dict[str, Any]

_DEGREES = 4  # the first axes: pp, tp, dp and ep
# Microbatches of about so many tokens keep a device busy.
_TOKENS_ON_GPU = 4096
_TOKENS_ON_CPU = 512
_POLISHED_LAYOUTS = 10
_MOST_STEPS = 8


def plain_start(space: Space) -> Point | None:
    return space.nearest({"pp": 1, "tp": 1, "samples": max(_sizes(space), default=None)})


def expert_starts(
    problem: Problem, space: Space, estimator: Estimator, neighbours: Neighbours
) -> list[Point]:
    """For each layout, the usual recipe and ever leaner forms of it, until one should fit. In the
    likeliest layouts, the estimates then improve on it step by step."""
    if not estimator.informed:
        wishes: list[Any] = [{"samples": size} for size in _sizes(space)]
        wishes += space.points(depth=_DEGREES)
        return _distinct([*filter(None, map(space.nearest, wishes))])

    def doubt(point: Point) -> float:
        return _doubt(estimator(point))

    ladders = [
        list(_ladder(problem, space.pinned(layout), dict(layout), estimator))
        for layout in space.points(depth=_DEGREES)
    ]
    firsts = sorted((min(ladder, key=doubt) for ladder in ladders if ladder), key=doubt)
    paths = [_descent(start, neighbours, doubt) for start in firsts[:_POLISHED_LAYOUTS]]
    return _distinct([point for points in (*paths, *ladders) for point in points])


def leanest(problem: Problem, space: Space, estimator: Estimator) -> list[Point]:
    """Everything sharded and recomputed in each layout, from the most memory to spare down."""
    points = []
    for layout in space.points(depth=_DEGREES):
        *_, wish = _recipes(problem, space, dict(layout))
        within = space.pinned(layout)
        for parallel in (True, False):
            point = within.nearest({**wish, "sequence_parallel": parallel, "prefetch": 0})
            if point and estimator(point):
                points.append(point)
                break
    return sorted(points, key=lambda point: (estimator(point) or Estimate(0, 0)).excess_bytes)


def _ladder(problem: Problem, space: Space, layout: Wish, estimator: Estimator) -> Iterator[Point]:
    for wish in _recipes(problem, space, layout):
        point = space.nearest(wish)
        if point and not estimator(point):
            point = space.nearest({**wish, "sequence_parallel": False})
        if point and not estimator(point):
            point = space.nearest({**layout, "samples": max(_sizes(space))})
        if point and (estimate := estimator(point)):
            yield point
            if estimate.peak_memory_bytes <= estimate.usable_memory_bytes:
                return


def _recipes(problem: Problem, space: Space, layout: Wish) -> Iterator[Wish]:
    """From the fastest as a rule to the leanest."""
    sizes = _sizes(space) or [None]
    pp, share = layout.get("pp", 1), problem.global_batch // layout.get("dp", 1)
    most = share if pp == 1 else share // (4 * pp)
    if problem.tokens_per_sample:
        tokens = _TOKENS_ON_CPU if problem.on_cpu else _TOKENS_ON_GPU * layout.get("tp", 1) ** 0.5
        most = min(most, tokens // problem.tokens_per_sample)
    wish = {
        **layout,
        # On GPUs ZeRO-1 costs nothing and divides the optimizer's time; Gloo's scatter is slow.
        "zero": 0 if problem.on_cpu else 1,
        "sequence_parallel": not problem.on_cpu,
        "samples": max((size for size in sizes if size and size <= most), default=sizes[0]),
        "schedule": "interleaved_1f1b",
    }
    lean = {**wish, "zero": 1, "sequence_parallel": True, "samples": sizes[0]}
    yield from (wish, lean, {**lean, "recompute": "selective"})
    if pp == 1:
        yield from ({**lean, "zero": 3}, {**lean, "zero": 3, "recompute": "selective"})
    yield {**lean, "recompute": "full"}
    yield {**lean, "recompute": "full", "schedule": "1f1b", "zero": 3}


def _descent(start: Point, neighbours: Neighbours, doubt: Callable[[Point], float]) -> list[Point]:
    path = [start]
    for _ in range(_MOST_STEPS):
        step = min(neighbours.in_layout(path[-1]), key=doubt, default=start)
        if doubt(step) > doubt(path[-1]) - 0.002:
            break
        path.append(step)
    return path


def _doubt(estimate: Estimate | None) -> float:
    if estimate is None:
        return math.inf
    excess = math.log(estimate.peak_memory_bytes / max(estimate.usable_memory_bytes, 1))
    return math.log(estimate.step_seconds) + (0.02 + 2 * excess if excess > 0 else 0)


def _sizes(space: Space) -> list[Any]:
    return [size for axis in space.axes if axis.name == "samples" for size in axis.choices]


def _distinct(points: list[Point]) -> list[Point]:
    return list({key_of(point): point for point in points}.values())
