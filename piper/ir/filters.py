"""Filters: which chunks, microbatches and passes a directive speaks of."""

import functools
import json
from collections.abc import Mapping

from piper.errors import InputError, suggest
from piper.ir.dag import PASSES, Dag, Selection

Pattern = int | str | tuple[int | str, ...]
Filter = Mapping[str, Pattern]
_Pairs = tuple[tuple[str, Pattern], ...]

ANY, ABSENT = "*", "-"


class Matcher:
    """Matches filters against one DAG. An order has many similar filters, so it caches."""

    def __init__(self, dag: Dag) -> None:
        self._dag = dag
        self._nodes = functools.cache(self._match_nodes)
        self._microbatches = functools.cache(functools.partial(microbatches_of, dag.splits))

    def select(self, filter_: Filter) -> Selection:
        splits = self._dag.splits
        tags = tuple((k, v) for k, v in filter_.items() if k != "PASS" and k not in splits)
        dims = tuple((k, v) for k, v in filter_.items() if k in splits)
        nodes, microbatches = self._nodes(tags), self._microbatches(dims)
        passes = passes_of(filter_.get("PASS", ANY))
        if not (nodes and microbatches and passes):
            raise InputError(
                f"the filter {json.dumps(filter_)} matches nothing. {self._why(filter_)}"
            )
        return Selection(nodes, microbatches, passes)

    def _match_nodes(self, pairs: _Pairs) -> frozenset[int]:
        nodes = self._dag.nodes
        matched: list[int] | range = range(len(nodes))
        for name, pattern in pairs:
            matched = [at for at in matched if holds(pattern, nodes[at].tags.get(name))]
        return frozenset(matched)

    def _why(self, filter_: Filter) -> str:
        indices: dict[str, set[int]] = {name: {0, n - 1} for name, n in self._dag.splits.items()}
        for node in self._dag.nodes:
            for name, index in node.tags.items():
                indices.setdefault(name, set()).add(index)
        for name, pattern in filter_.items():
            if name not in indices and name != "PASS" and pattern != ABSENT:
                fixes = {
                    "MB": "Add a split directive that makes it.",
                    "EP": "The model has no experts.",
                }
                fix = fixes.get(name) or suggest(name, [*indices, "PASS"])
                return f"Nothing is tagged {name}. {fix}"
        ranges = [
            f"{n} runs from {min(indices[n])} to {max(indices[n])}" for n in filter_ if n in indices
        ]
        known = "; ".join(ranges) or "Everything has a PASS"
        return f"{known}, and all of a filter's pairs must hold at once."


def microbatches_of(splits: Mapping[str, int], pairs: _Pairs) -> tuple[int, ...]:
    """The microbatches that a filter's `pairs` match, given the size of each split dimension."""
    patterns, matched = dict(pairs), [0]
    for name, size in splits.items():
        pattern = patterns.get(name, ANY)
        if isinstance(pattern, int):
            indices = [pattern] if pattern < size else []
        else:
            indices = [index for index in range(size) if holds(pattern, index)]
        matched = [outer * size + index for outer in matched for index in indices]
    return tuple(matched)


def holds(pattern: Pattern, index: int | None) -> bool:
    if isinstance(pattern, tuple):
        return index in pattern
    if pattern == ANY:
        return index is not None
    return index is None if pattern == ABSENT else index == pattern


def passes_of(pattern: Pattern) -> tuple[str, ...]:
    """B stands for the whole backward pass, whether it is fused or split."""
    if pattern == ANY:
        return PASSES
    named = pattern if isinstance(pattern, tuple) else (pattern,)
    return tuple(p for p in PASSES if p in named or (p != "F" and "B" in named))
