"""A search space: decisions taken in turn, each among the options that the earlier ones leave."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

Point = Mapping[str, Hashable]
"""A value for each decision, by name. None leaves a field at its default."""


@dataclass(frozen=True)
class Decision:
    """`options` gives the `choices` that are valid after the decisions so far.

    Where the decision has no effect there is one option, so that no two points mean the same.
    `ordered` and `major` are as in a field's declaration.
    """

    name: str
    choices: tuple[Hashable, ...]
    options: Callable[[Point], Sequence[Hashable]]
    ordered: bool = False
    major: bool = False

    def nearest_first(self, earlier: Point, wish: Point) -> Sequence[Hashable]:
        options = self.options(earlier)
        if len(options) < 2 or self.name not in wish or wish[self.name] not in self.choices:
            return options
        wanted = self.choices.index(wish[self.name])

        def distance(option: Hashable) -> int:
            steps = abs(self.choices.index(option) - wanted)
            return steps if self.ordered else min(steps, 1)

        return sorted(options, key=distance)


class Space:
    """All valid points."""

    def __init__(self, decisions: Iterable[Decision]) -> None:
        self.decisions = {decision.name: decision for decision in decisions}
        self.open_decisions = [d for d in self.decisions.values() if len(d.choices) > 1]

    def points(self, wish: Point | None = None, depth: int | None = None) -> Iterator[Point]:
        """Every point once, from the nearest to `wish`. With a `depth`, only so many decisions."""
        return _extended({}, [*self.decisions.values()][:depth], wish or {})

    def nearest(self, wish: Point) -> Point | None:
        """The point that grants `wish` as far as it can, earlier decisions first."""
        return next(self.points(wish), None)

    def alternatives(self, point: Point, name: str, steps: int) -> list[Hashable]:
        """The other options of a decision; if they are ordered, up to so many `steps` away."""
        decision = self.decisions[name]
        options = decision.options(point)
        at = options.index(point[name])
        near = options[max(at - steps, 0) : at + steps + 1] if decision.ordered else options
        return [option for option in near if option != point[name]]


def _extended(earlier: Point, rest: Sequence[Decision], wish: Point) -> Iterator[Point]:
    if not rest:
        yield earlier
        return
    for option in rest[0].nearest_first(earlier, wish):
        yield from _extended({**earlier, rest[0].name: option}, rest[1:], wish)


def key_of(point: Point) -> tuple[Hashable, ...]:
    return tuple(point.values())


def distinct(points: Iterable[Point | None]) -> list[Point]:
    return list({key_of(point): point for point in points if point is not None}.values())
