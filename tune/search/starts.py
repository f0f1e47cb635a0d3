"""Where a search begins: what an expert would try, improved as far as the estimates can tell."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from piper.ir.mesh import DEGREES
from piper.schedules.families import schedule_file
from tune.estimates.estimator import PIPELINE_DECISIONS, Estimator
from tune.search.recipes import recipes, sample_counts
from tune.space.neighbours import Neighbours, layout_of
from tune.space.points import Point, distinct
from tune.space.problem import Problem

# So many layouts are drawn, and then the neighbours of the best few are tried until none is new.
_DRAWN_LAYOUTS, _FOLLOWED_LAYOUTS = 8, 3
# In so many of the best layouts, the pipeline is improved; all that is major; and all the rest.
_IMPROVED = (6, 3, 1)
# A longer search improves all in so many layouts, if they are within this share of the best.
_DEEPENED, _CLOSE = 7, 0.12
# Without a pipeline, these can hide much of the state's traffic that a first try exposes. They are
# improved in so many layouts, if those are within this share: at first, and in a longer search.
_SHARDING = ("samples", "zero", "reshard", "recompute")
_FLAT, _FLAT_DEEPENED, _HIDDEN = 2, 6, 0.5
# So many more points have their pipeline improved, if that could make them the best. Another order
# or cut may save this much memory.
_SECOND_CHANCES, _SPARABLE = 10, math.log(1.3)
# Short of recomputing all, activations shrink to no less than one part in so many.
_MOST_SAVED = 4
# So many of a point's faster neighbours that are too large are made to fit.
_TOO_LARGE = 4
_RESERVING = ("reserved_sms",)
_SWEEPS, _LEAST_GAIN = 3, 0.002


Task = tuple[Any, ...]
"""The name of a method of `Starts`, and its arguments."""


class Starts:
    """`prepare` may run tasks in other processes, and give the estimator what they found. They are
    then run here too, at no cost, so the processes change no result."""

    def __init__(
        self,
        problem: Problem,
        neighbours: Neighbours,
        estimator: Estimator,
        prepare: Callable[[list[Task]], None] = lambda tasks: None,
    ) -> None:
        self._problem, self._neighbours, self._estimator = problem, neighbours, estimator
        self._prepare = prepare
        self._space = space = neighbours.space
        self._sizes = sample_counts(space)
        self._recipes = functools.partial(recipes, problem, space)
        self._layouts = [*space.points(depth=len(DEGREES))]
        self._within_layout = [name for name in space.decisions if name not in DEGREES]

    def plain(self) -> Point | None:
        """Plain data parallelism, or what is nearest to it."""
        return self._space.nearest({**dict.fromkeys(DEGREES, 1), "samples": self._sizes[-1]})

    def fast(self) -> list[Point]:
        """In the likeliest layouts, the usual recipe and each step that improves on it."""
        if not self._estimator.informed:
            wishes = [{"samples": size} for size in self._sizes]
            return distinct(map(self._space.nearest, [*wishes, *self._layouts]))
        paths = self._by_layout(self._until_it_fits, self._doubt)
        if (near := self._near_start()) and self._estimator(near):
            paths.insert(0, [near])
        major = [name for name in self._within_layout if self._space.decisions[name].major]
        scopes = (PIPELINE_DECISIONS, [*major, "recomputed"], self._within_layout)
        for count, names in zip(_IMPROVED, scopes, strict=True):
            # A lone descent is shared out by its first step along each decision.
            parts = [names] if count > 1 else [[name] for name in names]
            self._prepare([("_descent", p[0], part) for p in paths[:count] for part in parts])
            for path in paths[:count]:
                path[:0] = self._descent(path[0], names)
            if names is PIPELINE_DECISIONS:
                self._give_second_chances(paths)
                self._shard_better(paths, _FLAT)
            paths.sort(key=lambda path: self._doubt(path[0]))
        return distinct(point for path in paths for point in path)

    def deeper(self, points: list[Point]) -> list[Point]:
        """For a longer search: every decision improved, in the layouts that may yet be the best."""
        firsts = {layout_of(p): p for p in sorted(points, key=self._doubt)[::-1]}
        ranked = sorted(firsts.values(), key=self._doubt)[:_DEEPENED]
        # Where messages are slow, to reserve SMs for them gains more than all else.
        piped = [point for point in ranked if point.get("pp", 1) != 1]
        self._prepare([("_descent", point, _RESERVING) for point in piped])
        ranked = [[*self._descent(p, _RESERVING * (p in piped)), p][0] for p in ranked]
        least = min(map(self._doubt, ranked), default=0.0)
        close = [point for point in ranked if self._doubt(point) < least + _CLOSE]
        flat = self._shard_better([[point] for point in firsts.values()], _FLAT_DEEPENED)
        close = distinct([*close, *flat[:_FOLLOWED_LAYOUTS]])
        self._prepare([("_descent", point, self._within_layout) for point in close])
        paths = [[*self._descent(point, self._within_layout), point] for point in close]
        best = sorted((path[0] for path in paths), key=self._doubt)[:_FOLLOWED_LAYOUTS]
        return distinct(itertools.chain(*paths, *map(self.made_to_fit, best)))

    def made_to_fit(self, point: Point, turn: int = 0) -> list[Point]:
        """A change that is faster and a little too large may fit after another. Each `turn` takes
        one of the fastest few."""
        near = self._neighbours.of(point, self._within_layout, self._estimator.is_roomy(point))
        large = (each for each in near if 0 < self._fullness(each) < _SPARABLE)
        bar = (1 - _LEAST_GAIN) * self._seconds(point)
        faster = sorted((each for each in large if self._seconds(each) < bar), key=self._seconds)
        if not faster:
            return []
        chosen = faster[turn % min(len(faster), _TOO_LARGE)]
        return self._descent(chosen, [n for n in self._within_layout if chosen[n] == point[n]])

    def rough(self, layouts: int) -> list[Point]:
        """The usual recipe in the layouts that have the most memory to spare, fastest first."""
        roomy = [{name: at[name] for name in DEGREES} for at in self.lean(only_to_fit=True)]
        fitting = (point for at in distinct(roomy)[:layouts] for point in self._until_it_fits(at))
        return sorted(fitting, key=self._doubt)

    def _give_second_chances(self, paths: list[list[Point]]) -> None:
        """A layout is judged by what its pipeline could give at best, and not by its first try."""
        pairs = [(min(path, key=self._bound), path) for path in paths]
        pairs.sort(key=lambda pair: self._bound(pair[0]))

        def may_win(point: Point) -> bool:
            return self._bound(point) + _LEAST_GAIN < min(self._doubt(each[0]) for each in paths)

        hopeful = [(point, path) for point, path in pairs[:_SECOND_CHANCES] if may_win(point)]
        self._prepare([("_descent", point, PIPELINE_DECISIONS) for point, _ in hopeful])
        for point, path in hopeful:
            if may_win(point):
                found = self._descent(point, PIPELINE_DECISIONS)
                path[:] = sorted([*found, *path], key=self._doubt)

    def _shard_better(self, paths: list[list[Point]], count: int) -> list[Point]:
        """Lengthen the best paths without a pipeline. Gives their ends, the best first."""
        ranked = sorted(paths, key=lambda path: self._doubt(path[0]))
        flat = [path for path in ranked if path[0].get("pp", 1) == 1][:count]
        flat = [path for path in flat if self._doubt(path[0]) < self._doubt(ranked[0][0]) + _HIDDEN]
        self._prepare([("_descent", path[0], _SHARDING) for path in flat])
        for path in flat:
            path[:0] = self._descent(path[0], _SHARDING)
        return sorted((path[0] for path in flat), key=self._doubt)

    def _near_start(self) -> Point | None:
        if (start := self._problem.start) is None:
            return None
        samples = self._problem.global_batch // (start.dp * start.microbatches)
        wish = {name: value for name, value in start if isinstance(value, Hashable)}
        return self._space.nearest({**wish, "samples": samples})

    def with_own_schedules(self) -> dict[Hashable, Point]:
        """For each of the user's own builders, its likeliest point in a pipeline."""
        listed = self._problem.given.get("schedule", ())
        found = {}
        for schedule in (each for each in listed if callable(each) or schedule_file(each)):
            layouts = [layout for layout in self._layouts if layout.get("pp", 1) != 1]
            wishes = [
                *self.fast(),
                *(next(self._recipes(at)) | at for at in layouts[:_DRAWN_LAYOUTS]),
            ]
            points = distinct(
                self._space.nearest({**wish, "schedule": schedule}) for wish in wishes
            )
            own = [point for point in points if point["schedule"] == schedule and point["pp"] != 1]
            if own and self._estimator(best := min(own, key=self._doubt)):
                found[schedule] = [
                    *self._descent(best, ["samples", "stage_layers"]),
                    best,
                ][0]
        return found

    def lean(self, only_to_fit: bool = False) -> list[Point]:
        """Everything sharded and recomputed, from the most memory to spare down. If that is
        `only_to_fit`, the leanest is made leaner only where that may decide it."""
        if not self._estimator.informed:
            wishes = (wish | layout for layout in self._layouts for wish in self._recipes(layout))
            return distinct(map(self._space.nearest, [*wishes][::-1]))
        points = [path[0] for path in self._by_layout(self._leanest, self._fullness)]
        if not points or (only_to_fit and not 0 < self._fullness(points[0]) < _SPARABLE):
            return points
        return [*self._descent(points[0], self._within_layout, self._fullness), *points]

    def _leanest(self, layout: Point) -> list[Point]:
        *_, wish = self._recipes(layout)
        return [*filter(None, [self._granted(layout, {**wish, "prefetch": 0})])]

    def _by_layout(
        self, points_in: Callable[[Point], list[Point]], cost: Callable[[Point], float]
    ) -> list[list[Point]]:
        """The points of each layout that was tried. Both come with the least cost first."""
        untried = {layout_of(layout): layout for layout in self._layouts}
        paths: list[list[Point]] = []
        todo = random.Random(0).sample([*untried], min(_DRAWN_LAYOUTS, len(untried)))
        # Experts whose traffic just stays within a node do far better than their neighbours.
        node = self._problem.reach
        within = (key for key, at in untried.items() if (at.get("ep"), at.get("tp")) == (node, 1))
        todo = [*dict.fromkeys([*todo, *within])]
        while todo:
            self._prepare([(points_in.__name__, untried[key]) for key in todo])
            found = (sorted(points_in(untried.pop(key)), key=cost) for key in todo)
            paths = sorted([*paths, *filter(None, found)], key=lambda path: cost(path[0]))
            best = [path[0] for path in paths[:_FOLLOWED_LAYOUTS]]
            if cost == self._doubt:
                hopes = (min(path, key=self._bound) for path in paths)
                best += sorted(hopes, key=self._bound)[:_FOLLOWED_LAYOUTS]
                # These lead to layouts with room enough to recompute nothing.
                plain = (min(path, key=self._seconds) for path in paths)
                best += sorted(plain, key=self._stretched)[: _FOLLOWED_LAYOUTS - 1]
            near = {layout_of(n) for point in best for n in self._neighbours.of(point, DEGREES)}
            # Half the depth often divides the layers as well, where the next depth does not.
            halves = (self._space.nearest({**at, "pp": at.get("pp", 1) // 2}) for at in best)  # type: ignore[operator]
            near |= {layout_of(half) for half in halves if half}
            todo = [key for key in untried if key in near or not paths]
        return paths

    def _until_it_fits(self, layout: Point) -> list[Point]:
        points: list[Point] = []
        for wish in self._recipes(layout):
            if points and self._saves_too_little(points[-1], wish):
                continue
            if point := self._granted(layout, wish):
                points.append(point)
                if self._fullness(point) <= 0:
                    break
        return points

    def _saves_too_little(self, tried: Point, wish: Point) -> bool:
        """Whether `wish` only recomputes more than `tried`, where that cannot make it fit."""
        estimate = self._estimator(tried)
        recomputes = wish["recompute"] != "none" or "recompute_modules" in wish
        if not (estimate and recomputes) or wish["zero"] != tried["zero"] or wish["offload"]:
            return False
        if not self._estimator.informed or wish["samples"] != tried.get("samples"):
            return False
        room = estimate.usable_memory_bytes - estimate.resident_bytes
        activations = estimate.peak_memory_bytes - estimate.resident_bytes
        return room < 0 or (wish.get("recompute") != "full" and activations > _MOST_SAVED * room)

    def _granted(self, layout: Point, wish: Point) -> Point | None:
        """The point nearest to `wish` that compiles, or else a plainer one."""
        wishes = (wish, {**wish, "sequence_parallel": False}, {"samples": self._sizes[-1]})
        points = (self._space.nearest({**wish, **layout}) for wish in wishes)
        within = (point for point in points if point and layout_of(point) == layout_of(layout))
        return next(filter(self._estimator, within), None)

    def _descent(
        self, start: Point, names: Sequence[str], cost: Callable[[Point], float] | None = None
    ) -> list[Point]:
        """Improve one decision at a time, by default in its doubt. The last step comes first."""
        path, unchanged, cost = [start], 0, cost or self._doubt
        for name in [*names] * _SWEEPS:
            roomy = cost == self._doubt and self._estimator.is_roomy(path[-1])
            if step := self._better(self._neighbours.of(path[-1], [name], roomy), path[-1], cost):
                path.append(step)
                unchanged = 0
            elif (unchanged := unchanged + 1) == len(names):
                break
        return path[:0:-1]

    def _better(
        self, points: list[Point], rival: Point, cost: Callable[[Point], float]
    ) -> Point | None:
        """The best of `points`, if it beats `rival`. None is replayed that its bound rules out."""

        def least(point: Point) -> float:
            return (
                math.log(self._estimator.least_seconds(point)) if cost == self._doubt else -math.inf
            )

        best, bar = None, cost(rival) - _LEAST_GAIN
        for point in sorted(points, key=least):
            if least(point) < bar and cost(point) < bar:
                best, bar = point, cost(point)
        return best

    def _doubt(self, point: Point) -> float:
        """The logarithm of the step's time, and a penalty if the point should not fit."""
        estimate, excess = self._estimator(point), self._fullness(point)
        if estimate is None:
            return math.inf
        return math.log(estimate.step_seconds) + (0.02 + 2 * excess if excess > 0 else 0)

    def _seconds(self, point: Point) -> float:
        estimate = self._estimator(point)
        return estimate.even_seconds if estimate else math.inf

    def _stretched(self, point: Point) -> float:
        """Like the doubt, but for the layout alone, and milder on memory."""
        return math.log(self._seconds(point)) + max(self._fullness(point), 0.0) / 2

    def _bound(self, point: Point) -> float:
        """The least doubt that another pipeline of the same layers might leave."""
        estimate = self._estimator(point)
        if estimate is None or estimate.fullness > _SPARABLE:
            return self._doubt(point)
        return min(math.log(estimate.even_seconds), self._doubt(point))

    def _fullness(self, point: Point) -> float:
        estimate = self._estimator(point)
        return estimate.fullness if estimate else math.inf
