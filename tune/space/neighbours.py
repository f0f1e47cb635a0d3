"""The points that differ from a point in one decision."""

from collections.abc import Container, Hashable, Iterator
from typing import Any

from piper.ir.instructions import COMPUTE_STREAM
from piper.ir.mesh import DEGREES
from tune.space.points import Point, Space, distinct, key_of

# A layer's kernels depend on these, so a long step seldom pays and is slow to estimate.
_SHORT_STEPS = (*DEGREES, "samples")
# Reserved SMs cap each collective that has a stream of its own. They may pay only if these do not.
_UNCAPPED = {"streams.reduce": COMPUTE_STREAM, "streams.gather": COMPUTE_STREAM, "streams.tp": None}
_WITH_RESERVED = (_UNCAPPED, {**_UNCAPPED, "streams.ep": COMPUTE_STREAM})
_WITHOUT_RESERVED = (dict.fromkeys(_WITH_RESERVED[-1]),)
# These only cost time, so they are tried where memory is short.
_SAVERS = ("recompute", "recomputed", "recompute_modules", "offload")


def layout_of(point: Point) -> tuple[Hashable, ...]:
    return tuple(point.get(name) for name in DEGREES)


class Neighbours:
    def __init__(self, space: Space) -> None:
        self.space = space
        self._known: dict[tuple[Hashable, ...], list[Point]] = {}

    def of(
        self, point: Point, names: Container[str] | None = None, roomy: bool = False
    ) -> list[Point]:
        """Those that change one of the decisions `names`, or any one. A `roomy` point has memory to
        spare, and its neighbours recompute and offload no more than it does."""
        found = []
        for name in point:
            if names is not None and name not in names:
                continue
            if roomy and name in _SAVERS:
                found += self._without(point, name)
                continue
            if (key := (name, *key_of(point))) not in self._known:
                self._known[key] = distinct(map(self._prefetching, self._along(point, name)))
            found += self._known[key]
        return [each for each in distinct(found) if each != point]

    def _without(self, point: Point, name: str) -> list[Point]:
        first = self.space.decisions[name].options(point)[0]
        is_on = name != "recomputed" and point[name] != first
        return distinct([self.space.nearest({**point, name: first})] if is_on else [])

    def _prefetching(self, point: Point | None) -> Point | None:
        """Weights that stay for the step cost no memory to gather early. A later stage then gathers
        them while it waits for its input, which no probe shows."""
        if not point or (point.get("zero"), point.get("reshard")) != (3, "step"):
            return point
        if point.get("pp", 1) == 1 or "prefetch" not in point:
            return point
        ahead: Any = self.space.decisions["prefetch"].options(point)
        return self.space.nearest({**point, "prefetch": max(ahead)})

    def _along(self, point: Point, name: str) -> Iterator[Point | None]:
        """A change may give an effect to a later decision, as ZeRO-2 does to `reshard`. It may pay
        only with the right value for that, so those are neighbours too."""
        space = self.space
        for value in space.alternatives(point, name, 1 if name in _SHORT_STEPS else 3):
            yield (moved := space.nearest({**point, name: value}))
            if moved is None or name in DEGREES:
                continue
            if name == "reserved_sms":
                for streams in _WITH_RESERVED if value else _WITHOUT_RESERVED:
                    yield space.nearest({**moved, **streams})
            for later in point:
                if later != name and not space.alternatives(point, later, 1):
                    for other in space.alternatives(moved, later, 3):
                        yield space.nearest({**moved, later: other})
