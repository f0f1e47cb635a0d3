"""From a strategy whose order is settled to verified plans."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from piper.collector import collector_off
from piper.directives.files import read_directives
from piper.directives.schedule import Entry, apply, parse
from piper.errors import InputError
from piper.ir.analysis.verify import verify
from piper.ir.model import Model
from piper.ir.plan import Program
from piper.lowering.lower import lower
from piper.schedules.complete import completed
from piper.schedules.expand import expand
from piper.schedules.strategy import Strategy

AnyStrategy = Strategy | Sequence[Mapping[str, Any]] | str | os.PathLike[str]


def program_of(
    model: Model, global_batch: int, strategy: AnyStrategy, added: Sequence[Mapping[str, Any]] = ()
) -> Program:
    return verified(probe_of(model, global_batch, strategy, added))


@collector_off()
def verified(program: Program) -> Program:
    verify(program.plans)
    return program


@collector_off()
def probe_of(
    model: Model, global_batch: int, strategy: AnyStrategy, added: Sequence[Mapping[str, Any]] = ()
) -> Program:
    """Plans to read costs from. No worker may run them until they are `verified`.

    `added` are directives that follow the strategy's own.
    """
    entries = _entries(strategy, model) + parse(added, "the strategy")
    return lower(apply(model, entries), global_batch, tuple(entry.raw for entry in entries))


def evaluation_of(program: Program, trained: Model, evaluated: Model) -> Program:
    """Plans that only find the loss of `evaluated`, which is `trained` captured in eval mode.

    Their shared buffers have the names and layouts of `program`'s, whose state they read.
    """
    entries = parse(program.directives, "the schedule")
    dag, trained_as = apply(evaluated, entries), apply(trained, entries)
    return verified(lower(dag, program.global_batch, program.directives, trained_as))


def _entries(strategy: AnyStrategy, model: Model) -> list[Entry]:
    if isinstance(strategy, str | os.PathLike):
        return read_directives(strategy)
    if isinstance(strategy, list | tuple):
        return parse(strategy, "the schedule")
    if not isinstance(strategy, Strategy):
        raise InputError(
            "A strategy is a piper.Strategy, a list of directives or the path of a directive file, "
            f"not a {type(strategy).__name__}."
        )
    fused = parse([{"op": "compile", "filter": {}}] * strategy.compile, "the strategy")
    if strategy.directives is not None:
        return completed(strategy, strategy.directives, model) + fused
    return parse(expand(strategy, model), "the strategy") + fused
