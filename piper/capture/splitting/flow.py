"""Follow the batch through a model, to tell how each value depends on it.

The microbatches' losses add up if the loss is linear in sums over samples, and all else that spans
the batch can be worked out from the inputs beforehand. A router's balance loss is the one
exception.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from piper.capture.splitting.rows import Call, MixesError, RowOrder, Rows, batch_dims, rows_per_unit
from piper.capture.splitting.rules import rows_of
from piper.ir.kernels.functions import OWN_BACKWARD, Function, backward_ops, is_linear
from piper.ir.kernels.graph import Graph, Op, Ref, Spec, Sym, leaves
from piper.ir.kernels.traits import overload
from piper.ir.mesh import divisors
from piper.ir.model import Chunk, Model

# fixed:   the same for all microbatches, like a weight
# rows:    each row depends on its own sample
# total:   spans the batch, and depends on the inputs alone, like the number of targets
# sum:     linear in sums and means over samples
# curved:  any other function of those. Only a router's balance loss may be one
# both:    a sum plus something curved
# mixed:   has rows that depend on other samples
Kind = Literal["fixed", "rows", "total", "sum", "curved", "both", "mixed"]
_STATISTICS = ("sum", "curved", "both")
# These arguments shape a result. A batch size in any other is a number that the model computes
# with.
_SIZES = ("size", "repeats", "split_size", "split_sizes", "output_size", "N", "stride")
_LARGEST_GRAIN = 64
_LIKELIHOODS = ("aten._log_softmax", "aten.log_sigmoid_forward", "piper.token_scores")
_GATING = ("aten.mul", "aten.where", "aten.masked_fill")

Makers = frozenset[Hashable]


@dataclass(frozen=True)
class Flow:
    """How a value depends on the batch. `fault` names the op that made it mixed or curved.

    `makers` are the last matmuls with weights that it comes from, `chosen` those among whose
    results it makes a discrete choice, and `bent` those in whose results' sums it is curved. It is
    `altered` if its rows have read a total since then. It is `scaled` if its microbatch's value
    does not stand for the whole batch's as it is, and `scored` if it has become a log-likelihood.
    """

    kind: Kind = "fixed"
    rows: Rows | None = None
    fault: str = ""
    learnt: bool = False
    gradient: bool = False
    random: bool = False
    fed: bool = False
    zero: bool = False
    altered: bool = False
    scaled: bool = False
    scored: bool = False
    makers: Makers = frozenset()
    chosen: Makers = frozenset()
    bent: Makers = frozenset()


@dataclass(frozen=True, eq=False)
class GraphFlows:
    """`sums` are the values that an op adds up over samples. `alters` tells whether anything but a
    statistic reads a total. `routers` are matmuls whose results choose among other matmuls'."""

    values: Mapping[int, Flow]
    sums: frozenset[int]
    alters: bool
    routers: Makers


@dataclass(frozen=True)
class Flows:
    """Samples go together in groups of `grain`. `fault` says why the batch cannot be split."""

    chunks: Mapping[Chunk, GraphFlows]
    loss: Flow
    grain: int
    fault: str | None

    @property
    def alters(self) -> bool:
        return any(flows.alters for flows in self.chunks.values())


def follow_batch(model: Model, broadcast: frozenset[str], samples: int, weighed: bool) -> Flows:
    """If `weighed`, the user says what each microbatch's loss is a mean over, so any count of its
    own may divide it."""
    grain, updated = _grain(model, samples), {update.buffer for update in model.bias_updates}
    named = {}
    for name, source in model.sources.items():
        if source.kind == "input" and name not in broadcast:
            named[name] = Flow("rows", Rows(RowOrder(1, grain)), fed=True)
        else:
            learnt = source.kind == "parameter" or name in updated
            named[name] = Flow(learnt=learnt, gradient=name in model.differentiable)
    chunks = {}
    for chunk in model.chunks:
        given = tuple(named[name] for name in chunk.inputs)
        flows = chunks[chunk] = _followed(chunk.graph, given, grain, weighed)
        for name, value in zip(chunk.outputs, chunk.graph.outputs, strict=True):
            flow, place = flows.values[value], chunk.module or "the model itself"
            named[name] = replace(flow, fault=flow.fault.format(place)) if flow.fault else flow
    routers = frozenset().union(*(flows.routers for flows in chunks.values()))
    ends = [named[model.loss], *(named[update.counts] for update in model.bias_updates)]
    faults = (end.fault for end in ends if end.kind == "mixed" or not end.bent <= routers)
    return Flows(chunks, ends[0], grain, next(faults, None))


def batch_numbers(op: Op, specs: Mapping[int, Spec]) -> set[str]:
    """The names of the arguments in which the op computes with the batch size."""
    if not any(isinstance(leaf, Sym) for leaf in leaves((op.args, op.kwargs))):
        return set()
    if op.traits.samples in ("arange", "slice", "write_slice"):
        dim = 0 if op.traits.samples == "arange" else op.argument("dim")
        if any(isinstance(specs[value].shape[dim], Sym) for value in op.results):
            return set()
    names = (formal.name for formal in overload(op.target)._schema.arguments)
    return {
        name
        for name in names
        if name not in _SIZES and any(isinstance(leaf, Sym) for leaf in leaves(op.argument(name)))
    }


def _grain(model: Model, samples: int) -> int:
    """The fewest samples that give every tensor whole rows: 2 for a loss on pairs."""
    specs = (spec for graph in {c.graph for c in model.chunks} for spec in graph.specs.values())
    sizes = {size for spec in specs for size in spec.shape if isinstance(size, Sym)}
    grains = (grain for grain in divisors(samples) if grain <= _LARGEST_GRAIN)
    return next((g for g in grains if all(rows_per_unit(size, g) for size in sizes)), 1)


@functools.lru_cache(maxsize=1024)
def _followed(graph: Graph, given: tuple[Flow, ...], grain: int, weighed: bool) -> GraphFlows:
    follower = _Follower(graph, dict(zip(graph.inputs, given, strict=True)), grain, weighed)
    for op in graph.ops:
        follower.follow(op)
    sums, routers = frozenset(follower.sums), frozenset(follower.routers)
    return GraphFlows(follower.values, sums, follower.alters, routers)


class _Follower:
    def __init__(self, graph: Graph, values: dict[int, Flow], grain: int, weighed: bool) -> None:
        self.values, self.sums, self.alters = values, set[int](), False
        self.routers: set[Hashable] = set()
        self._graph, self._grain, self._weighed = graph, grain, weighed
        self._backward = {value for op in backward_ops(graph) for value in op.results}

    def follow(self, op: Op) -> None:
        if op.name == OWN_BACKWARD:
            self._follow_function(op)
            return
        reads = [] if op.traits.reads == "shape" else op.reads
        if op.traits.samples == "by_expert":  # its counts are those of the microbatch's own rows
            reads = [v for v in reads if self.values[v].kind not in ("total", *_STATISTICS)]
        operands = [self.values[value] for value in reads]
        rows = {v: flow.rows for v, flow in zip(reads, operands, strict=True) if flow.rows}
        call = Call(self._graph, op, rows, self._grain)
        spans = any(flow.kind == "total" for flow in operands)
        spans = spans or bool(batch_numbers(op, self._graph.specs))
        self._find_routers(op, operands)
        for value in op.results:
            is_routing = op.traits.samples == "dispatch" and value != op.outputs[0]
            joined = self._joined(op, operands[1:] if is_routing else operands, value)
            if batch_dims(self._graph.specs[value]):
                flow = self._rows(call, value, operands, joined, spans)
            else:
                flow = self._pooled(call, value, operands, joined, spans)
            self.alters |= spans and flow.kind in ("rows", "fixed")
            self.values[value] = flow
            if value in self._backward:
                self._follow_gradient(op, value, bool(rows), spans)

    def _follow_gradient(self, op: Op, value: int, reads_rows: bool, spans: bool) -> None:
        """In a function's backward half, a plain sum over samples is a microbatch's term of a
        weight's gradient, and must stay as it is. No other figure of the batch may be taken."""
        flow = replace(self.values[value], learnt=True, gradient=True)
        if flow.kind != "rows" and (spans or (reads_rows and value not in self.sums)):
            flow = replace(flow, kind="mixed")
        self.sums.discard(value)
        self.values[value] = flow

    def _follow_function(self, op: Op) -> None:
        """A sample's rows get their whole gradient at once, so any backward half may work on them.
        A weight gets a term from each microbatch, which only a linear one can take in turn."""
        function = Function.of(op)
        results, _, inputs, gradients = ([self.values[v] for v in part] for part in function)
        kinds, pairs = {flow.kind for flow in results}, set()
        for given, gradient in zip(inputs, gradients, strict=True):
            orders = {flow.rows.order for flow in (given, gradient) if flow.rows} - {None}
            pairs.add((given.kind, gradient.kind if len(orders) <= 1 else "mixed"))
        allowed = {("rows", "rows")} if kinds == {"rows"} else set()
        if kinds in ({"rows"}, {"fixed"}) and is_linear(self._graph, function):
            allowed.add(("fixed", "sum" if kinds == {"rows"} else "fixed"))
        for value, flow in zip(op.results, results, strict=True):
            flow = replace(flow, learnt=True, gradient=True)
            if flow.kind != "mixed" and not pairs <= allowed:
                fault = "the backward of a torch.autograd.Function in {} needs the whole batch"
                flow = replace(flow, kind="mixed", fault=fault)
            self.values[value] = flow

    def _joined(self, op: Op, operands: Sequence[Flow], value: int) -> Flow:
        """What a result inherits, whatever its kind."""
        is_real = (dtype := self._graph.specs[value].dtype).is_floating_point or dtype.is_complex
        makers = frozenset().union(*(flow.makers for flow in operands))
        chosen = frozenset().union(*(flow.chosen for flow in operands))
        altered = any(flow.altered for flow in operands)
        has_weights = any(flow.kind == "fixed" and flow.learnt for flow in operands)
        if has_weights and (op.traits.flops != "memory_bound" or op.name == "aten.embedding"):
            makers, chosen, altered = frozenset([(self._graph, value)]), frozenset(), False
        if op.name in _LIKELIHOODS:
            is_scored = True
        else:
            is_scored = any(f.scored for f in operands) and (self._graph, value) not in makers
        if not is_real:
            chosen = self._choice(op, operands, value, chosen, makers)
        return Flow(
            fault=next((flow.fault for flow in operands if flow.fault), ""),
            learnt=any(flow.learnt for flow in operands),
            gradient=is_real and op.name != "aten.detach" and any(f.gradient for f in operands),
            random=op.traits.random or any(flow.random for flow in operands),
            fed=any(flow.fed for flow in operands),
            zero=op.name in ("aten.zeros", "aten.new_zeros", "aten.zeros_like"),
            altered=altered,
            makers=makers,
            scored=is_scored,
            chosen=chosen,
            bent=frozenset().union(*(flow.bent for flow in operands)),
        )

    def _choice(
        self, op: Op, operands: Sequence[Flow], value: int, chosen: Makers, makers: Makers
    ) -> Makers:
        """Indices choose, and so do scores that are compared with each other. A choice that is
        compared with the labels is only right or wrong."""
        if op.name in ("aten.eq", "aten.ne") and any(f.fed and not f.learnt for f in operands):
            return frozenset()
        is_index = self._graph.specs[value].dtype == torch.int64 and op.name != "aten._to_copy"
        scores = [flow for flow in operands if flow.learnt and flow.makers - flow.chosen]
        are_real = any(self._graph.specs[read].dtype.is_floating_point for read in op.reads)
        compares = sum(flow.learnt for flow in operands) > 1
        return chosen | makers if scores and are_real and (is_index or compares) else chosen

    def _find_routers(self, op: Op, operands: Sequence[Flow]) -> None:
        """A choice routes if it gates the results of other matmuls, or picks among matrices."""
        rule, rows = op.traits.samples, [flow for flow in operands if flow.kind == "rows"]
        picks = rule == "pick" and operands[0].kind == "fixed" and operands[0].learnt
        picks = picks and len(self._graph.specs[op.reads[0]].shape) > 2
        gates = op.name in _GATING or rule in ("pick", "put", "matmul")
        for flow in (flow for flow in rows if flow.chosen):
            meets = any(other.makers - flow.makers and not other.scored for other in rows)
            if (gates and meets) or picks or rule == "dispatch":
                self.routers |= flow.chosen

    def _rows(
        self, call: Call, value: int, operands: Sequence[Flow], joined: Flow, spans: bool
    ) -> Flow:
        if mixed := next((flow for flow in operands if flow.kind == "mixed"), None):
            return replace(joined, kind="mixed", fault=mixed.fault)
        feeds_back = any(flow.kind in _STATISTICS for flow in operands)
        if feeds_back or (spans and self._weighed and call.op.name not in ("aten.mul", "aten.div")):
            return _faulty(
                "mixed", joined, call.op, "gives each sample a figure of the whole batch"
            )
        try:
            rows = rows_of(call, value)
        except MixesError:
            if call.op.traits.samples == "unknown":
                return _faulty("mixed", joined, call.op, "is not known to keep samples apart")
            return _faulty("mixed", joined, call.op, "works across samples")
        return replace(joined, kind="rows", rows=rows, altered=joined.altered or spans)

    def _pooled(
        self, call: Call, value: int, operands: Sequence[Flow], joined: Flow, spans: bool
    ) -> Flow:
        """A result without a batch dimension."""
        kinds = {flow.kind for flow in operands}
        if kinds <= {"fixed"} and not spans:
            return joined
        if not joined.learnt and not joined.random:
            return Flow("total", fed=joined.fed)
        if "mixed" in kinds:
            fault = next(flow.fault for flow in operands if flow.kind == "mixed")
            return replace(joined, kind="mixed", fault=fault)
        if kinds <= {"fixed", "total"}:
            return replace(joined, altered=True)
        if "rows" not in kinds:
            return self._of_statistics(call.op, operands, joined, spans)
        if self._weighed and not joined.gradient:
            return Flow("total", fed=joined.fed)
        joined = replace(joined, makers=joined.makers or frozenset([None]), chosen=frozenset())
        pooling = call.pooling(v for v in call.op.reads if self.values[v].zero)
        if not pooling or kinds & {*_STATISTICS}:
            return self._curved(
                call.op, joined, "takes a figure of the batch that is no sum or mean"
            )
        if pooling == "sum":
            self.sums.add(value)
        if not joined.learnt and not joined.fed:
            # A random mask's count is alike in all microbatches, so one's stands for the batch's.
            self.alters |= pooling == "sum"
            return Flow(random=True)
        return replace(joined, kind="sum", scaled=pooling == "sum" or spans)

    def _of_statistics(self, op: Op, operands: Sequence[Flow], joined: Flow, spans: bool) -> Flow:
        statistics = [flow for flow in operands if flow.kind in _STATISTICS]
        kinds = {flow.kind for flow in statistics}
        if not self._is_linear(op):
            return self._curved(op, joined, "is not linear in a sum over the batch")
        if kinds == {"curved"}:
            return replace(joined, kind="curved")
        if "both" in kinds and spans and not self._weighed:
            return _faulty("mixed", joined, op, "divides a balance loss together with a sum")
        scaled = spans or any(flow.scaled for flow in statistics)
        return replace(joined, kind="sum" if kinds == {"sum"} else "both", scaled=scaled)

    def _curved(self, op: Op, joined: Flow, what: str) -> Flow:
        if joined.altered and not self._weighed:
            return _faulty("mixed", joined, op, what)
        bent = replace(joined, bent=joined.bent | joined.makers)
        # After a balance loss, the first op to bend anything else is the one to name.
        is_new = bent.bent != joined.bent or not joined.fault
        return _faulty("curved", bent, op, what) if is_new else replace(bent, kind="curved")

    def _is_linear(self, op: Op) -> bool:
        """Whether the op is linear in those of its operands that are statistics."""
        specs = self._graph.specs
        statistics = [value for value in op.reads if self.values[value].kind in _STATISTICS]
        are_real = [specs[value].dtype.is_floating_point for value in statistics]
        if any(are_real) and not all(specs[v].dtype.is_floating_point for v in op.results):
            return False
        if op.name == "aten.div":
            return [*map(Ref, statistics)] == [op.args[0]] and not dict(op.kwargs)
        if op.name in ("aten.mul", "aten.mm", "aten.dot", "aten.mv", "aten.bmm"):
            return len(statistics) == 1
        if op.traits.samples == "pick" or op.name in ("aten.where", "aten.masked_fill"):
            return all(are_real)
        return op.traits.linear


def _faulty(kind: Kind, joined: Flow, op: Op, what: str) -> Flow:
    """The place is filled in later, since layers share their graph."""
    return replace(joined, kind=kind, fault=f"{op.name} in {{}} {what}")
