"""Which parameters mattered: how much slower the best strategy is with each other value.

That is in units of step time, and unlike a share of the variance over all trials, it does not
depend on how many hopeless strategies a search happened to try.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from piper.report.page import Cell, Section, Table
from piper.schedules.strategy import Strategy
from tune.candidates import Candidate

_MOST_VALUES = 7
_NOTICEABLE = 0.02
# These follow from the other fields.
_DERIVED = ("dp", "stage_layers")


@dataclass(frozen=True)
class Effect:
    """`losses` has, each value's extra time at its best, as a share. The best is first."""

    field: str
    losses: dict[str, float]

    @property
    def least_loss(self) -> float:
        return [*self.losses.values()][1]

    @property
    def typical_loss(self) -> float:
        return statistics.median([*self.losses.values()][1:])


def effects(candidates: Sequence[Candidate]) -> list[Effect]:
    """By simulation, among the strategies that fit. The largest is first."""
    usable = [c for c in candidates if c.predicted.fits and not c.failure]
    usable.sort(key=lambda candidate: candidate.predicted.step_seconds)
    found = []
    for field in Strategy.model_fields:
        best: dict[str, float] = {}
        for candidate in usable:
            if _applies(field, candidate.strategy):
                value = _value_text(field, getattr(candidate.strategy, field))
                best.setdefault(value, candidate.predicted.step_seconds)
        if len(best) > 1:
            fastest = min(best.values())
            found.append(Effect(field, {value: time / fastest - 1 for value, time in best.items()}))
    return sorted(found, key=lambda effect: -effect.typical_loss)


def _applies(field: str, strategy: Strategy) -> bool:
    """Where a field has no effect, its value says nothing of it."""
    return field not in _DERIVED and strategy.declarations()[field].matters(dict(strategy))


def _value_text(field: str, value: object) -> str:
    if field == "recompute" and isinstance(value, tuple):
        return "by stage"  # each pipeline has lists of its own, which would all be different values
    return "default" if value in (None, {}) else Strategy.declarations()[field].label(value)


def effects_text(found: Sequence[Effect], winner: Strategy) -> list[str]:
    own = [effect for effect in found if _applies(effect.field, winner)]
    largest = [effect for effect in own[:3] if effect.typical_loss >= _NOTICEABLE]
    named = ", ".join(f"{effect.field} (+{effect.typical_loss:.0%})" for effect in largest)
    return [f"What mattered most, by the cost of a typical other value: {named}."] if named else []


def effects_section(found: Sequence[Effect]) -> list[Section]:
    if not found:
        return []
    rows: list[list[Cell | str]] = []
    for effect in found:
        (best, _), *others = effect.losses.items()
        listed = [f"{value} (+{loss:.1%})" for value, loss in others[:_MOST_VALUES]]
        loss, most = effect.typical_loss, found[0].typical_loss or 1.0
        rows.append(
            [
                effect.field,
                best,
                Cell(f"+{loss:.1%}", loss, share=loss / most),
                Cell(f"+{effect.least_loss:.1%}", effect.least_loss),
                ", ".join([*listed, *["..."] * (len(others) > _MOST_VALUES)]),
            ]
        )
    headings = ["parameter", "best value", "a typical other", "the next best", "each other value"]
    remark = (
        "For each value of a parameter: how much longer a step takes under the fastest strategy "
        "that has it and fits, in simulation. Only those count in which it has an effect. "
        "The search tries poor values less often, so their cost may be overstated."
    )
    return [Section("What mattered", [remark, Table("", headings, rows, len(rows))])]
