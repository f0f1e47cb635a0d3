"""Rewrite a model so that the mean of its microbatches' losses is the whole batch's loss.

Each total, such as a count of targets, becomes an input that the driver works out from the whole
batch. The batch size, where the model computes with it, becomes the whole batch's. Each sum over a
microbatch's samples is multiplied by the number of microbatches. A balance loss reads none of
these.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from piper.capture.batch import Inputs
from piper.capture.chunks import needed
from piper.capture.splitting.flow import Flows, GraphFlows, batch_numbers
from piper.capture.splitting.reading import Reading, reading
from piper.ir.kernels.graph import Graph, Op, Ref, Sym, map_leaves
from piper.ir.kernels.traits import overload
from piper.ir.model import Chunk, Model, ModelInput


@dataclass(frozen=True)
class Totals:
    """How to work out each total, by the name of the input that it becomes."""

    readings: Mapping[str, Reading]

    @property
    def sources(self) -> set[str]:
        """The inputs and buffers that they need."""
        return {name for each in self.readings.values() for name in each.sources}

    def of(self, tensors: Mapping[str, torch.Tensor], samples: int) -> Inputs:
        return {name: each.of(tensors, samples) for name, each in self.readings.items()}


def with_totals(model: Model, flows: Flows, samples: int) -> tuple[Model, Totals]:
    """The model for batches of `samples`, however they are split."""
    chunks, differentiable = [], set(model.differentiable)
    totals: dict[str, tuple[Chunk, int]] = {}
    for chunk in model.chunks:
        made = _rewritten(chunk.graph, flows.chunks[chunk], samples)
        names = [f"<total {len(totals) + at}>" for at in range(len(made.totals))]
        totals |= {name: (chunk, value) for name, value in zip(names, made.totals, strict=True)}
        inputs = (*chunk.inputs, *(_whole(chunk.inputs[at]) for at in made.inputs), *names)
        outputs = (*chunk.outputs, *(_whole(chunk.outputs[at]) for at in made.outputs))
        differentiable |= {_whole(name) for name in model.differentiable & {*chunk.outputs}}
        chunks.append(replace(chunk, graph=made.graph, inputs=inputs, outputs=outputs))
    loss = _whole(model.loss) if flows.loss.scaled else model.loss
    chunks = needed(chunks, wanted := {loss, *(update.counts for update in model.bias_updates)})
    sources, readings = dict(model.sources), {}
    for name, (chunk, value) in totals.items():
        if name in wanted:
            sources[name] = ModelInput("total", chunk.graph.specs[value])
            readings[name] = reading(model, chunk, value)
    changed = replace(
        model,
        chunks=tuple(chunks),
        sources=sources,
        loss=loss,
        differentiable=frozenset(differentiable),
    )
    return changed, Totals(readings)


def _whole(name: str) -> str:
    return f"{name} of the batch"


class _Rewritten(NamedTuple):
    """After its own inputs, `graph` takes the whole batch's version of those at the positions
    `inputs`, and then the values `totals`. It also gives that version of those at `outputs`."""

    graph: Graph
    inputs: list[int]
    totals: list[int]
    outputs: list[int]


@functools.lru_cache(maxsize=256)
def _rewritten(graph: Graph, flows: GraphFlows, samples: int) -> _Rewritten:
    specs, ops = dict(graph.specs), list[Op]()
    whole: dict[int, int] = {}  # for a value, the one that stands for the whole batch
    totals: list[int] = []

    def new(like: int) -> int:
        specs[value := max(specs) + 1] = specs[like]
        return value

    def for_batch(op: Op) -> Op:
        for value in op.reads:
            if flows.values[value].kind == "total" and value not in whole:
                whole[value] = new(value)
                totals.append(value)
        op = op.mapped(lambda x: Ref(whole.get(x.value, x.value)) if isinstance(x, Ref) else x)
        return _with_batch_size(op, batch_numbers(op, specs), samples)

    def add(op: Op, outputs: Mapping[int, int]) -> None:
        """`op` with other `outputs`, of which the sums are multiplied."""
        first = {v: new(v) if v in flows.sums else outputs[v] for v in outputs}
        ops.append(replace(op, outputs=tuple(first.get(v, v) for v in op.outputs)))  # type: ignore[arg-type]
        for value in flows.sums & outputs.keys():
            ops.append(_times_pieces(first[value], outputs[value], samples))

    inputs = [at for at, value in enumerate(graph.inputs) if flows.values[value].scaled]
    whole |= {graph.inputs[at]: new(graph.inputs[at]) for at in inputs}
    for op in graph.ops:
        results = [flows.values[value] for value in op.results]
        if op.traits.samples in ("by_expert", "dispatch"):
            ops.append(op)
            for value in flows.sums & {*op.results}:
                whole[value] = new(value)
                ops.append(_times_pieces(value, whole[value], samples))
        elif any(flow.kind in ("rows", "fixed") for flow in results):
            add(for_batch(op), {value: value for value in op.results})
        else:
            ops.append(op)
            if any(flow.scaled for flow in results):
                twin = for_batch(op)
                whole |= (twins := {value: new(value) for value in op.results})
                add(twin, twins)
    outputs = [at for at, value in enumerate(graph.outputs) if flows.values[value].scaled]
    taken = (*(graph.inputs[at] for at in inputs), *totals)
    given = (*graph.outputs, *(whole[graph.outputs[at]] for at in outputs))
    rewritten = Graph((*graph.inputs, *(whole[v] for v in taken)), tuple(ops), given, specs)
    return _Rewritten(rewritten, inputs, totals, outputs)


def _times_pieces(value: int, result: int, samples: int) -> Op:
    return Op("aten.mul.Tensor", (Ref(value), Sym(f"{samples} // b")), outputs=(result,))


def _with_batch_size(op: Op, names: set[str], samples: int) -> Op:
    def bound(name: str, argument: Any) -> Any:
        if name not in names:
            return argument
        return map_leaves(lambda x: x.bind(b=samples) if isinstance(x, Sym) else x, argument)

    formals = (formal.name for formal in overload(op.target)._schema.arguments)
    kwargs = tuple((name, bound(name, argument)) for name, argument in op.kwargs)
    return replace(op, args=tuple(map(bound, formals, op.args)), kwargs=kwargs)
