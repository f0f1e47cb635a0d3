"""Cut Dynamo's graph at tag boundaries."""

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from piper.capture.annotate import enter_scope, leave_scope
from piper.capture.tracing.dynamo import mark_loss
from piper.ir.model import Tags

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size, int, float)
_BIAS_UPDATE = "piper.balance_bias"


@dataclass
class ChunkNodes:
    """The nodes of one chunk."""

    tags: Tags
    module: str
    nodes: list[fx.Node] = field(default_factory=list)


@dataclass
class Cuts:
    pieces: list[ChunkNodes] = field(default_factory=list)
    bias_updates: list[fx.Node] = field(default_factory=list)
    loss: Any = None


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_number(node: fx.Node) -> bool:
    """Whether `node` is a size or arithmetic on sizes. Those become expressions, not ops."""
    return isinstance(example(node), _NUMBERS)


def cut(graph: fx.Graph) -> Cuts:
    """Group the graph's nodes into chunks. Those made under `no_grad` get `meta["frozen"]`."""
    scopes = _Scopes(graph)
    cuts, frozen = Cuts(), False
    homes: dict[object, ChunkNodes] = {}
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        if node.op in ("placeholder", "output") or is_number(node):
            continue
        if node.target is enter_scope:
            scopes.enter(*node.args)
        elif node.target is leave_scope:
            scopes.leave()
        elif node.target is mark_loss:
            cuts.loss = node.args[0]
        elif name == "_set_grad_enabled":
            frozen = not node.args[0]
        elif name in ("_enter_autocast", "_exit_autocast"):
            continue  # it is switched off, or the model would have been refused
        elif str(node.target).startswith(_BIAS_UPDATE):
            cuts.bias_updates.append(node)
        else:
            node.meta["frozen"] = frozen
            if _unpacks(node):
                homes[node] = homes[node.args[0]]
            elif cuts.pieces and cuts.pieces[-1].tags == scopes.tags:
                homes[node] = cuts.pieces[-1]
            else:
                homes[node] = ChunkNodes(scopes.tags, scopes.module)
                cuts.pieces.append(homes[node])
            homes[node].nodes.append(node)
    return cuts


def _unpacks(node: fx.Node) -> bool:
    """Only tensors cross between chunks, so a tuple is unpacked where it is made."""
    if node.target is not operator.getitem or not isinstance(node.args[0], fx.Node):
        return False
    return isinstance(example(node.args[0]), tuple | list)


class _Scopes:
    """The open scopes. A name that the model annotates itself is not also taken from modules."""

    def __init__(self, graph: fx.Graph) -> None:
        entries = graph.find_nodes(op="call_function", target=enter_scope)
        self._annotated = {node.args[0] for node in entries if node.args[1] is None}
        self._counts: Counter[str] = Counter()
        self._open: list[tuple[Tags, str]] = [((), "")]

    @property
    def tags(self) -> Tags:
        return self._open[-1][0]

    @property
    def module(self) -> str:
        return self._open[-1][1]

    def enter(self, name: str, module: str | None) -> None:
        tags = dict(self.tags)
        # An expert region that the model marks itself stays one chunk, whatever modules it calls.
        closed = "EP" in self._annotated and "EP" in tags
        if module is None or not (name in self._annotated or name in tags or closed):
            tags[name] = self._counts[name]
            self._counts[name] += 1
        self._open.append((tuple(tags.items()), module or self.module))

    def leave(self) -> None:
        self._open.pop()
