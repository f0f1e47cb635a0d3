"""Expert parallelism: rows go to the device that holds their expert, and come back."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from piper.capture.backward.autodiff import STAND_IN_ROWS
from piper.capture.recorder import VIEW
from piper.errors import InputError
from piper.ir.bucket import Cut
from piper.ir.buffer import Routing
from piper.ir.dag import Sharding
from piper.ir.kernels.graph import (
    CONTEXT_RANK,
    RANK,
    Graph,
    Op,
    Ref,
    Spec,
    Sym,
    ancestors,
    bind_samples,
    leaves,
    map_leaves,
)
from piper.ir.kernels.traits import overload
from piper.lowering.groups import Axis
from piper.lowering.pen import Pen
from piper.lowering.sharding.divider import Divider, Held, StuckError, moved_dim
from piper.lowering.sharding.rules import propagate
from piper.lowering.sharding.weight_cuts import TRANSPARENT, Divided, divide, stacked_matrices
from piper.lowering.steps import GraphRun, Part, Script

_ROWS = Sym("n")
_APART = frozenset((RANK, CONTEXT_RANK))


@dataclass(frozen=True)
class ExpertGraph:
    """One device's graph for an expert chunk, and the positions of its kinds of input.

    `cuts` says, by position, how the devices that share experts divide their weights.
    """

    graph: Graph
    rows: tuple[int, ...]
    counts: int
    weights: tuple[int, ...]
    cuts: Mapping[int, Cut] = field(default_factory=dict)


def find_experts(
    run: GraphRun, parameters: set[str], axis: Axis, sharding: Sharding
) -> ExpertGraph:
    senders, where = min(sharding.per_node or axis.size, axis.size), sharding.where
    positions = frozenset(at for at, name in enumerate(run.inputs) if name in parameters)
    try:
        return _experts(
            run.node.chunk.graph, positions, axis.size // axis.folds, axis.folds, senders
        )
    except InputError as error:
        raise InputError(f"{where}: cannot shard {run.node.label}: {error}") from None


def place_weights(script: Script, run: GraphRun, experts: ExpertGraph, axis: Axis) -> None:
    by_expert = Axis(axis.size // axis.folds, axis.stride * axis.folds)
    for at in experts.weights:
        script.specs[run.inputs[at]] = experts.graph.specs[experts.graph.inputs[at]]
        cut = experts.cuts.get(at)
        script.divide(run.inputs[at], Part(Cut(0), axis if cut else by_expert, cut))


def write_experts(pen: Pen, experts: ExpertGraph) -> None:
    """Write the exchange of counts, the dispatch, the experts' run and the return.

    Devices that divide an expert each get all its rows, and their results are added up.
    """
    run, graph, copies = pen.at, experts.graph, pen.axis.folds
    sent = pen.script.specs[run.inputs[experts.rows[0]]].sizes()[0] * copies
    name = run.node.chunk.module or f"chunk {run.number}"
    routing = Routing(name, sent, pen.axis.size // copies)
    inputs = list(run.inputs)
    for at in (experts.counts, *experts.rows):
        source = pen.call(_repeated, (copies,), inputs[at])[0] if copies > 1 else inputs[at]
        inputs[at] = pen.exchange(
            "all_to_all", source, graph.specs[graph.inputs[at]], None, routing
        )
    results = pen.run(graph, inputs, routing=routing)
    for result, name in zip(results, run.outputs, strict=True):
        spec = pen.script.specs[result]
        spec, target = Spec((sent, *spec.shape[1:]), spec.dtype), name if copies == 1 else None
        returned = pen.exchange("all_to_all", result, spec, target, routing, returning=True)
        if copies > 1:
            pen.call(_added, (copies,), returned, outputs=[name])


def _repeated(copies: int, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x] * copies)


def _added(copies: int, x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(0, (copies, -1)).sum(0)


@functools.lru_cache(maxsize=256)
def for_fewer_rows(symbolic: Graph, samples: int, ranks: int) -> Graph:
    """An expert chunk's graph for the rows that one of so many `ranks` has routed."""
    graph = bind_samples(symbolic, STAND_IN_ROWS)
    _check_row_by_row(graph, [graph.inputs[at] for at in _rows_of(symbolic)])

    def bound(size: Any) -> Any:
        return size.bind(b=samples) // ranks if isinstance(size, Sym) else size

    specs = {v: Spec(map_leaves(bound, s.shape), s.dtype) for v, s in symbolic.specs.items()}
    ops = tuple(replace(op.mapped(bound), seed_by=_APART) for op in symbolic.ops)
    return replace(symbolic, ops=ops, specs=specs)


def _rows_of(symbolic: Graph) -> list[int]:
    shapes = (symbolic.specs[value].shape for value in symbolic.inputs)
    return [at for at, shape in enumerate(shapes) if any(isinstance(s, Sym) for s in shape)]


@functools.lru_cache(maxsize=256)
def _experts(
    symbolic: Graph, parameters: frozenset[int], ranks: int, folds: int, senders: int
) -> ExpertGraph:
    graph, rows = bind_samples(symbolic, STAND_IN_ROWS), _rows_of(symbolic)
    specs = [graph.specs[value] for value in graph.inputs]
    counts = [at for at, s in enumerate(specs) if at not in rows and not s.dtype.is_floating_point]
    row_counts = {specs[at].shape[0] for at in rows}
    if not _grouped_matmuls(graph) or len(counts) != 1 or len(row_counts) != 1:
        raise InputError(
            "it is not an expert region. That takes rows sorted by expert and a count for each "
            'expert, and multiplies with piper.grouped_mm. Match experts alone, with {"EP": "*"}.'
        )
    number = specs[counts[0]].numel()
    if number % ranks:
        raise InputError(
            f"its {number} experts do not divide among {ranks} devices. Use a size that divides "
            "them."
        )
    graph = _counted_directly(graph, graph.inputs[counts[0]])
    _check_row_by_row(graph, [graph.inputs[at] for at in rows])
    weights = [at for at in sorted(parameters) if _is_per_expert(graph, graph.inputs[at], number)]
    experts = ExpertGraph(graph, tuple(rows), counts[0], tuple(weights))
    if folds > 1:
        experts = _divided(experts, folds)
    return replace(experts, graph=_local(experts, number // ranks, senders))


def _divided(experts: ExpertGraph, ranks: int) -> ExpertGraph:
    """One rank's part of each expert. Its results are that rank's term of a sum."""
    whole = (Held.WHOLE,) * len(experts.graph.inputs)
    found = divide(experts.graph, whole, ranks, frozenset(experts.weights), False, False)
    if isinstance(found, Divided):
        arguments = leaves(tuple(op.args for op in found.graph.ops))
        draws = any(op.seed is not None for op in found.graph.ops)
        cuts = {at: cut for at, cut in enumerate(found.inputs) if isinstance(cut, Cut)}
        if any(cut.dim == 0 for cut in cuts.values()):
            found = "the weights of all experts lie in one matrix"
        elif {*found.outputs} == {Held.SUM} and not draws and RANK not in arguments:
            return replace(experts, graph=found.graph, cuts=cuts)
        else:
            found = "it is not a plain MLP without dropout"
    raise InputError(f"an expert cannot be divided among {ranks} devices: {found}. Change etp.")


def _grouped_matmuls(graph: Graph) -> list[Op]:
    return [op for op in graph.ops if op.traits.flops == "grouped_matmul"]


def _counted_directly(graph: Graph, counts: int) -> Graph:
    """Give each grouped matmul the row counts directly, if the model turned them into offsets."""
    sample = torch.arange(2, 2 + graph.specs[counts].numel(), dtype=graph.specs[counts].dtype) ** 2
    ops = []
    for op in graph.ops:
        if op.name == "piper.grouped_mm" and op.reads[2] != counts:
            found = _evaluate(graph, op.reads[2], {counts: sample})
            if found is None or found.tolist() != sample.tolist():
                raise InputError(
                    "its integer input is not the count of rows for each expert. Pass that in."
                )
            op = replace(op, args=(*op.args[:2], Ref(counts)))
        ops.append(op)
    return replace(graph, ops=tuple(ancestors(ops, graph.outputs)))


def _evaluate(graph: Graph, value: int, known: dict[Any, Any]) -> torch.Tensor | None:
    for op in ancestors(graph.ops, [value]):
        if not known.keys() >= {*op.reads}:
            return None
        args, kwargs = op.arguments(known, "cpu")
        result = overload(op.target)(*args, **kwargs)
        known.update(zip(op.outputs, result if op.many else [result], strict=True))
    return known.get(value)


def _check_row_by_row(graph: Graph, rows: list[int]) -> None:
    """Refuse an expert region that mixes rows, since each row may go to another device."""
    layouts = {value: Cut(0) if value in rows else Held.WHOLE for value in graph.inputs}
    divider = Divider(graph, layouts, STAND_IN_ROWS)  # type: ignore[arg-type]
    try:
        propagate(divider)
    except StuckError as stuck:
        name = stuck.op.name if stuck.op else "an op"
        raise InputError(
            f"{name} does not treat each row by itself. Move it out of the region."
        ) from None
    if any(divider.layouts[v] != Cut(0) for v in graph.outputs) or any(
        op.name == "aten.arange" for op in graph.ops
    ):
        raise InputError(
            "each of its results must be rows that depend on their own input row alone."
        )


def _is_per_expert(graph: Graph, weight: int, experts: int) -> bool:
    """Whether the parameter has one slice for each expert. Any other is held by all devices."""
    shown, uses = {weight}, set()
    repeats = {op.results[0] for op in graph.ops if op.name == "aten.repeat_interleave"}
    for op in graph.ops:
        if not shown.isdisjoint(op.reads):
            if stacked_matrices(graph, op) == experts or (
                op.name in TRANSPARENT
                and moved_dim(op, 0, len(graph.specs[op.reads[0]].shape)) == 0
            ):
                shown.update(op.results)
            else:
                picks = (
                    op.name == "aten.index_select" and op.args[1] == 0 and op.reads[1] in repeats
                )
                uses.add(picks or (op.name == "piper.grouped_mm" and op.reads[1] in shown))
    if uses == {True}:
        return True
    stacks = [op.reads[1] for op in _grouped_matmuls(graph)]
    behind = {value for op in ancestors(graph.ops, stacks) for value in op.reads}
    if True in uses or weight in behind:
        raise InputError(
            f"a weight is not used as one slice for each of its {experts} experts. Keep it as "
            "[experts, ...], and pass it to piper.grouped_mm as it is or transposed."
        )
    return False


def _local(experts: ExpertGraph, own: int, ranks: int) -> Graph:
    """The graph for `n` rows and this device's `own` experts, between two permutations of the
    rows."""
    graph = experts.graph
    total = graph.specs[graph.inputs[experts.rows[0]]].sizes()[0]

    def routed(size: Any) -> Any:
        if type(size) is not int or size < STAND_IN_ROWS or size % STAND_IN_ROWS:
            return size
        if size % total:
            raise InputError("it uses the batch size, which means nothing once rows are routed.")
        return Sym(f"{size // total}*n") if size != total else _ROWS

    specs = {v: Spec(map_leaves(routed, s.shape), s.dtype) for v, s in graph.specs.items()}
    number = specs[graph.inputs[experts.counts]].numel()
    by_expert = {graph.inputs[at] for at in (*experts.weights, experts.counts)}
    stacks: set[int] = set()
    for op in graph.ops:
        shows = op.name in TRANSPARENT or stacked_matrices(graph, op)
        if shows and op.reads[0] in by_expert:
            by_expert.update(op.results)
            stacks.update(op.results if op.target == VIEW else ())
    for value in by_expert:
        first, *rest = specs[value].sizes()
        specs[value] = Spec((first // number * own, *rest), specs[value].dtype)

    def local(op: Op) -> Op:
        if not stacks.isdisjoint(op.results):
            return replace(op, args=(op.args[0], specs[op.results[0]].shape))
        return replace(op.mapped(routed), seed_by=_APART)

    def new(spec: Spec) -> int:
        specs[value := max(specs) + 1] = spec
        return value

    inputs, counts = list(graph.inputs), graph.inputs[experts.counts]
    table = new(Spec((ranks, own), specs[counts].dtype))
    order, inverse = (new(Spec((_ROWS,), torch.int64)) for _ in range(2))
    inputs[experts.counts] = new(Spec((ranks * own,), specs[counts].dtype))
    ops = [
        Op(VIEW, (Ref(inputs[experts.counts]), specs[table].shape), outputs=(table,)),
        Op(
            "piper.regroup.default",
            (Ref(table), _ROWS),
            outputs=(order, inverse, counts),
            many=True,
        ),
    ]

    def permute(source: int, target: int, *orders: int) -> None:
        ops.append(
            Op("piper.permute_rows.default", (Ref(source), *map(Ref, orders)), outputs=(target,))
        )

    for at in experts.rows:
        inputs[at] = new(specs[graph.inputs[at]])
        permute(inputs[at], graph.inputs[at], order, inverse)
    ops.extend(map(local, graph.ops))
    outputs = tuple(new(specs[value]) for value in graph.outputs)
    for value, output in zip(graph.outputs, outputs, strict=True):
        permute(value, output, inverse, order)
    return Graph(tuple(inputs), tuple(ops), outputs, specs)
