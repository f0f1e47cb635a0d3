"""What all directives have in common."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainValidator

from piper.errors import InputError
from piper.ir.dag import PASSES, Dag, Node
from piper.ir.filters import ABSENT, ANY, Filter, Matcher
from piper.ir.mesh import MAX_DEVICES


def _checked_filter(value: Any) -> Filter:
    if not isinstance(value, dict):
        raise ValueError('a filter is an object, such as {"PP": 0}')
    checked = {}
    for name, pattern in value.items():
        listed = isinstance(pattern, list | tuple)
        items = pattern if listed else [pattern]
        if name == "PASS":
            if pattern != ANY and not all(item in PASSES for item in items):
                raise ValueError(f"PASS is one of {', '.join(PASSES)}, not {pattern!r}")
        elif pattern not in (ANY, ABSENT) and not all(type(i) is int and i >= 0 for i in items):
            raise ValueError(
                f'{name} takes an index, a list of indices, "*" or "-", not {pattern!r}'
            )
        checked[name] = tuple(pattern) if listed else pattern
    return checked


def _checked_devices(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | range) or not value or {*map(type, value)} != {int}:
        raise ValueError("devices is a list of device numbers, such as [0, 1]")
    return _distinct_devices(tuple(value))


# Several directives list the same devices, of which there may be thousands.
@functools.lru_cache(maxsize=64)
def _distinct_devices(value: tuple[int, ...]) -> tuple[int, ...]:
    if min(value) < 0 or max(value) >= MAX_DEVICES:
        raise ValueError(f"devices are numbered from 0 to {MAX_DEVICES - 1}")
    if len(set(value)) < len(value):
        raise ValueError(f"device {Counter(value).most_common(1)[0][0]} is listed twice")
    return value


FilterField = Annotated[Filter, PlainValidator(_checked_filter)]
DevicesField = Annotated[tuple[int, ...], PlainValidator(_checked_devices)]


class Directive(BaseModel):
    """The fields of a directive's JSON object, less `op`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def rewrite(self, dag: Dag, where: str) -> Dag:
        """`where` says which directive this is, for errors that only lowering can find."""
        return dag


def whole_chunks(dag: Dag, filter_: Filter) -> frozenset[int]:
    """The nodes that a filter matches, for a directive that holds for all their work."""
    selection = Matcher(dag).select(filter_)
    if selection.passes != PASSES or len(selection.microbatches) < dag.microbatches:
        raise InputError(
            "it holds for all passes and microbatches alike. Take them out of its filter."
        )
    return selection.nodes


def changed(dag: Dag, positions: frozenset[int], change: Callable[[Node], Node]) -> Dag:
    nodes = list(dag.nodes)
    for position in positions:
        nodes[position] = change(nodes[position])
    return replace(dag, nodes=tuple(nodes))
