"""The graph that one context-parallel rank runs on its tokens.

Rank c of `cp` has the positions c, c + cp, c + 2 cp and so on, as in Striped Attention (Brandon et
al., 2023). So causal work is even among ranks, also under windows and packed documents.

What follows from the batch alone, such as shifted labels, positions and masks, every rank works
out whole. An op that needs other ranks' tokens gets them through an op with `across`, which
`exchanges.py` turns into communication once tensor parallelism has divided the graph too.
"""

import functools
from dataclasses import replace
from typing import Any

from piper.capture.backward.replay import DIVIDED_BACKWARD
from piper.errors import InputError
from piper.ir.bucket import Cut
from piper.ir.kernels.functions import OWN_BACKWARD, backward_ops
from piper.ir.kernels.graph import CONTEXT_RANK, Graph, Op, Ref, Spec, ancestors
from piper.lowering.sharding.divider import Divider, Held, Layout, swapped
from piper.lowering.sharding.rules import RULES
from piper.lowering.steps import GraphRun, KeepWholeError


class Tokens:
    """Divides runs in order, and remembers how the ranks hold each value."""

    def __init__(self, ranks: int, loss: str, routes_locally: bool) -> None:
        self._ranks, self._loss, self._routes_locally = ranks, loss, routes_locally
        self._layouts: dict[str, Layout] = {}

    @property
    def are_divided(self) -> bool:
        return any(layout is not Held.WHOLE for layout in self._layouts.values())

    def local(self, run: GraphRun) -> GraphRun:
        given = tuple(self._layouts.get(name, Held.WHOLE) for name in run.inputs)
        loss = run.outputs.index(self._loss) if self._loss in run.outputs else None
        graph, made = _divided(run.graph, given, self._ranks, loss, self._routes_locally)
        self._layouts.update(zip(run.outputs, made, strict=True))
        return replace(run, graph=graph)

    def routed(self, run: GraphRun) -> bool:
        """Whether `run` works on rows that each rank has routed. Then so do its results."""
        given = [self._layouts.get(name, Held.WHOLE) for name in run.inputs]
        if "EP" not in run.node.tags or Held.ROWS not in given:
            return False
        for value, layout in zip(run.graph.inputs, given, strict=True):
            floating = run.graph.specs[value].dtype.is_floating_point
            if layout not in (Held.ROWS, Held.WHOLE if floating else Held.SUM):
                raise KeepWholeError(contexts=True)
        self._layouts.update(dict.fromkeys(run.outputs, Held.ROWS))
        return True


@functools.lru_cache(maxsize=2048)
def _divided(
    graph: Graph, given: tuple[Layout, ...], ranks: int, loss: int | None, routes_locally: bool
) -> tuple[Graph, tuple[Layout, ...]]:
    layouts = dict(zip(graph.inputs, given, strict=True))
    d = Divider(graph, layouts, ranks, routes_locally=routes_locally, rank=CONTEXT_RANK)
    whole: dict[int, int] = {}
    backward = {value for op in backward_ops(graph) for value in op.results}
    for op in graph.ops:
        while not _ran(d, op):
            if op.name == OWN_BACKWARD or not backward.isdisjoint(op.results):
                raise InputError(DIVIDED_BACKWARD)
            stuck = [value for value in op.reads if d.layouts[value] is not Held.WHOLE][-1]
            if stuck not in whole:
                whole[stuck] = _made_whole(d, stuck)
            op = swapped(op, {stuck: whole[stuck]}) or op
    outputs = list(graph.outputs)
    if loss is not None and d.layouts[outputs[loss]] is Held.SUM:
        # Each rank answers for 1/cp of the loss that it finds, so this needs no communication.
        times = Op("aten.mul.Tensor", (Ref(outputs[loss]), ranks))
        outputs[loss] = d.new(times, d.specs[outputs[loss]])
    local = d.local_graph()
    local = replace(local, ops=tuple(ancestors(local.ops, outputs)), outputs=tuple(outputs))
    return local, tuple(d.layouts[value] for value in outputs)


def _ran(d: Divider, op: Op) -> bool:
    """Write one rank's op, if it can do without communication."""
    rule, layouts = op.traits.sharding, [d.layouts[value] for value in op.reads]
    if (rule == "embedding" and _lookup(d, op)) or (rule == "attention" and _attention(d, op)):
        return True
    if rule == "own_backward":
        return RULES[rule](d, op)
    if rule == "new" or all(layout is Held.WHOLE for layout in layouts):
        return d.emit(op, Held.WHOLE)
    # Counts of routed rows are added up once, and not again for each value that follows from them.
    pairs = zip(op.reads, layouts, strict=True)
    if any(held is Held.SUM and not d.specs[v].dtype.is_floating_point for v, held in pairs):
        return False
    if op.name in ("aten.sum", "aten.mean") and layouts == [Held.SUM]:
        return d.emit(op, Held.SUM)
    if op.name == "aten.bmm" and layouts[1] is Held.WHOLE and _is_cut(layouts[0], 1):
        return d.emit(op, layouts[0])
    if rule == "token_scores" and _is_cut(layouts[0], 1):
        return False
    return rule not in ("none", "embedding", "attention") and RULES[rule](d, op)


def _is_cut(layout: Layout, dim: int) -> bool:
    return isinstance(layout, Cut) and layout.dim == dim


def _striped(d: Divider, value: int, dim: int) -> Cut:
    return Cut(dim, max(d.shape(value)[dim] // d.ranks, 1))


def _lookup(d: Divider, op: Op) -> bool:
    """Dividing starts where tokens [batch, seq] are looked up."""
    table, ids = op.reads
    cut = d.layouts[ids]
    if d.layouts[table] is not Held.WHOLE or op.argument("scale_grad_by_freq"):
        return False
    if cut is Held.WHOLE and len(d.shape(ids)) == 2:
        cut = _striped(d, ids, 1)
    local = swapped(op, {ids: d.as_cut(ids, cut)}) if isinstance(cut, Cut) else None
    return local is not None and d.emit(local, cut)


def _attention(d: Divider, op: Op) -> bool:
    tensors, others = op.reads[:3], op.reads[3:]
    if any(d.layouts[value] is not Held.WHOLE for value in others):
        return False
    local = swapped(op, {value: d.as_cut(value, _striped(d, value, 2)) for value in tensors})
    if local is None:
        return False
    if seed := op.argument("seed"):
        d.seed_by_rank(seed.value)
    return d.emit(replace(local, across=0), _striped(d, tensors[0], 2))


def _made_whole(d: Divider, value: int) -> int:
    layout: Any = d.layouts[value]
    spec: Spec = d.specs[value]
    if isinstance(layout, Cut):
        parts = (Ref(value),) * d.ranks
        return d.new(Op("aten.cat.default", (parts, layout.dim), across=layout.outer), spec)
    if layout is Held.SUM:
        return d.new(Op("aten.clone.default", (Ref(value),), across=0), spec)
    raise KeepWholeError(contexts=True)
