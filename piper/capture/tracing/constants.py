"""Evaluate the nodes of Dynamo's graph that depend on no weight and no input."""

from typing import Any

import torch
from torch import fx

from piper.capture.tracing.cutting import example, is_number
from piper.capture.tracing.tidying import call, changes_in_place


class _NotConstantError(Exception):
    pass


class ConstantFolder:
    """Computes the value of a node that needs no weight or input, for a batch of two."""

    def __init__(self) -> None:
        self._known: dict[fx.Node, Any] = {}

    def value(self, node: Any) -> Any:
        """None if `node` is not a constant."""
        try:
            return self._evaluated(node) if isinstance(node, fx.Node) else node
        except _NotConstantError:
            return None

    def _evaluated(self, node: fx.Node) -> Any:
        if node in self._known:
            return self._known[node]
        if is_number(node):
            return fx.node.map_aggregate(example(node), _for_two)
        random = any(word in name_of(node) for word in ("rand", "bernoulli"))
        if node.op not in ("call_function", "call_method") or random or is_changed(node):
            raise _NotConstantError
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._evaluated)
        self._known[node] = call(node, node.target, args, kwargs)
        return self._known[node]


def name_of(node: fx.Node) -> str:
    """What a node calls, whether as an operator, a method or a function of torch."""
    return getattr(node.target, "__name__", str(node.target)).strip("_")


def mark_changes(graph: fx.Graph) -> None:
    """Note each node whose memory the model writes to, itself or through any view."""
    written = [changes_in_place(node) for node in graph.nodes]
    written += [example(node) for node in graph.nodes if "out" in node.kwargs]
    storages = {x.untyped_storage()._cdata for x in written if torch.is_tensor(x)}
    for node in graph.nodes:
        x = example(node)
        node.meta["changed"] = torch.is_tensor(x) and x.untyped_storage()._cdata in storages


def is_changed(node: fx.Node) -> bool:
    """Whether the model writes to the node's memory, so that its value changes over time."""
    return node.meta["changed"]


def _for_two(number: Any) -> Any:
    if not isinstance(number, torch.SymInt):
        return number
    return int(number.node.expr.xreplace(dict.fromkeys(number.node.expr.free_symbols, 2)))
