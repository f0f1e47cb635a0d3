"""The points that differ from a point in one decision."""

import operator
from collections.abc import Container, Hashable, Iterator
from typing import Any

from piper.ir.instructions import COMPUTE_STREAM
from piper.ir.mesh import DEGREES
from tune.space.points import Point, Space, distinct, key_of
from tune.space.staging import RECOMPUTE_MODES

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
    """`given` names the decisions whose choices are the user's."""

    def __init__(self, space: Space, given: Container[str] = ()) -> None:
        self.space, self._given = space, given
        self._known: dict[tuple[Hashable, ...], list[Point]] = {}

    def of(
        self, point: Point, names: Container[str] | None = None, roomy: bool = False
    ) -> list[Point]:
        """Those that change one of the decisions `names`, or any one. A `roomy` point has memory to
        spare, and no neighbour that only recomputes or offloads more."""
        found: list[Point] = []
        for name in point:
            if names is not None and name not in names:
                continue
            if (key := (name, *key_of(point))) not in self._known:
                self._known[key] = distinct(map(self._prefetching, self._along(point, name)))
            is_needless = roomy and name in _SAVERS
            found += (n for n in self._known[key] if not (is_needless and _saves_more(n, point)))
        return [each for each in distinct(found) if each != point]

    def _prefetching(self, point: Point | None) -> Point | None:
        """Weights that stay for the step cost no memory to gather early. A later stage then gathers
        them while it waits for its input, which no probe shows."""
        if not point or (point.get("zero"), point.get("reshard")) != (3, "step"):
            return point
        if point.get("pp", 1) == 1 or "prefetch" not in point or "prefetch" in self._given:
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


def _saves_more(point: Point, other: Point) -> bool:
    own, others = _savings(point), _savings(other)
    return own != others and all(map(operator.ge, own, others))


def _savings(point: Any) -> tuple[float, bool, int]:
    """How much it recomputes by mode, whether it recomputes modules, and how much it offloads."""
    modes = point.get("recompute", "none")
    levels = [*map(RECOMPUTE_MODES.index, [modes] if isinstance(modes, str) else modes)]
    level = sum(levels) / len(levels) + point.get("recomputed", 1.0)
    return level, bool(point.get("recompute_modules")), len(point.get("offload", ()))
