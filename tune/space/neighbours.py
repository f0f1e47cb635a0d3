"""The points that differ from a point in one decision."""

from collections.abc import Container, Hashable, Iterator

from piper.ir.instructions import COMPUTE_STREAM
from piper.ir.mesh import DEGREES
from tune.space.points import Point, Space, distinct, key_of

# A layer's kernels depend on these, so a long step seldom pays and is slow to estimate.
_SHORT_STEPS = (*DEGREES, "samples")
# Reserved SMs cap each collective that has a stream of its own. They may pay only if these do not.
_UNCAPPED = {"streams.reduce": COMPUTE_STREAM, "streams.gather": COMPUTE_STREAM, "streams.tp": None}
_WITH_RESERVED = (_UNCAPPED, {**_UNCAPPED, "streams.ep": COMPUTE_STREAM})
_WITHOUT_RESERVED = (dict.fromkeys(_WITH_RESERVED[-1]),)


def layout_of(point: Point) -> tuple[Hashable, ...]:
    return tuple(point.get(name) for name in DEGREES)


class Neighbours:
    def __init__(self, space: Space) -> None:
        self.space = space
        self._known: dict[tuple[Hashable, ...], list[Point]] = {}

    def of(self, point: Point, names: Container[str] | None = None) -> list[Point]:
        """Those that change one of the decisions `names`, or any one."""
        found = []
        for name in point:
            if names is None or name in names:
                if (key := (name, *key_of(point))) not in self._known:
                    self._known[key] = distinct(self._along(point, name))
                found += self._known[key]
        return distinct(found)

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
