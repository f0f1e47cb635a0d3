"""The ways to lay a strategy's stages on its ranks, among which `auto` chooses."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from piper.compiler.auto.probes import Probes
from piper.directives.stages import balanced_layers, weighted_ends
from piper.errors import InputError
from piper.schedules.complete import homes_left_to_order, overruled


class StageLayout(NamedTuple):
    """Stage `s` lies on rank `homes[s]`. Without `layers`, the strategy decides the cuts."""

    homes: tuple[int, ...]
    layers: tuple[int, ...] | None
    mirrored: bool = False


def own_layouts(probes: Probes) -> Iterator[StageLayout]:
    """One stage on each rank, or several: back and forth like a V, or round and round.

    A directive file leaves no choice.
    """
    strategy = probes.strategy
    if strategy.directives:
        if not (placed := homes_left_to_order(strategy.directives)):
            raise overruled(strategy, "schedule")
        yield StageLayout(placed, strategy.stage_layers)
        return
    for turns in _stages_per_rank(probes):
        down = tuple(range(strategy.pp))
        folded = tuple(rank for turn in range(turns) for rank in down[:: -1 if turn % 2 else 1])
        for homes in dict.fromkeys((folded, down * turns)):
            yield StageLayout(homes, strategy.stage_layers or probes.balanced_layers(homes))


def mirrored_layouts(probes: Probes, first: StageLayout) -> Iterator[StageLayout]:
    """DualPipe's, in which each stage is also on the opposite rank, unless something is fixed."""
    strategy, pp = probes.strategy, probes.strategy.pp
    fixed = strategy.virtual_stages or strategy.in_flight or strategy.directives
    if not fixed and len(first.homes) == pp and pp % 2 == 0 and strategy.microbatches > 1:
        pairs = [min(stage, pp - 1 - stage) for stage in range(pp)]
        yield StageLayout(first.homes, strategy.stage_layers or probes.balanced_layers(pairs), True)


def default_cuts(probes: Probes, layout: StageLayout) -> Iterator[StageLayout]:
    """The layout as a named family would cut it, if that differs."""
    if layout.layers != probes.strategy.stage_layers:
        with contextlib.suppress(InputError):
            layers = tuple(balanced_layers(probes.model, len(layout.homes)))
            if layers != layout.layers:
                yield layout._replace(layers=layers)


def _stages_per_rank(probes: Probes) -> tuple[int, ...]:
    strategy, model = probes.strategy, probes.model
    pp, wanted, modes = strategy.pp, strategy.virtual_stages, strategy.recompute
    field, entries = "stage_layers", len(strategy.stage_layers or ())
    if not entries and not isinstance(modes, str) and len(modes) != pp:
        field, entries = "recompute", len(modes)
    if entries and (entries % pp or wanted not in (None, entries // pp)):
        need = f"{pp * wanted} stages" if wanted else f"a multiple of pp = {pp} stages"
        raise InputError(f"{field} has {entries} entries, but there are {need}. Give one for each.")
    if entries or wanted:
        return (wanted or entries // pp,)
    return (1, 2) if 2 < 2 * pp <= model.layers + sum(weighted_ends(model)) else (1,)
