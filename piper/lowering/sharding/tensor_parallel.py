"""Tensor parallelism: each rank runs its part of a chunk, with collectives between chunks.

Every rank takes 1/tp of the loss, and every collective's backward pass is its transpose. So the
gradient of whatever the ranks hold whole is the sum of theirs, and needs no rule of its own.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from piper.errors import InputError
from piper.ir.bucket import Cut
from piper.ir.dag import Sharding
from piper.ir.instructions import CollectiveKind
from piper.ir.kernels.functions import OWN_BACKWARD
from piper.ir.kernels.graph import Graph, Op, Ref, Spec, ancestors, subgraph
from piper.lowering.groups import Axis
from piper.lowering.sharding.divider import Held, Layout, blocks_of, local_spec, swap_graph
from piper.lowering.sharding.weight_cuts import Divided, divide
from piper.lowering.steps import Exchange, GraphRun, KeepWholeError, Part, Script

# The last two are how a model spells a norm that no pattern knows.
_NORMS = ("piper.rms_norm", "aten.native_layer_norm", "aten.sum", "aten.mean")


class TensorParallel:
    """Adds runs to a script in order, and remembers how the ranks hold each value."""

    def __init__(
        self,
        script: Script,
        parameters: set[str],
        sharding: Sharding,
        whole: set[str],
        routes_locally: bool,
        add: Callable[[int, GraphRun], None],
    ) -> None:
        """`add` puts one rank's run into a region of the script."""
        self._add = add
        self.layouts: dict[str, Layout] = {}
        self.sharding = sharding
        self._script, self._parameters, self._whole = script, parameters, whole
        self._routes_locally = routes_locally
        self._ranks = sharding.size
        self._scopes: dict[str, int | None] = {}
        self._converted: dict[tuple[str, Layout], str] = {}
        self._stretch: object = None

    def add(self, region: int, run: GraphRun, continues: bool) -> None:
        """`continues` says that the next chunk belongs to the same `TP` scope."""
        halves = _halves(run.graph, self._routes_locally and self.sharding.sequence_parallel)
        for piece in self._pieces(run, halves) if halves else [run]:
            try:
                divided = self._divided(piece, continues)
            except (InputError, KeepWholeError):
                if not self._add_around_norm(region, piece, continues):
                    raise
            else:
                self._add_divided(region, piece, divided)

    def _add_around_norm(self, region: int, run: GraphRun, continues: bool) -> bool:
        """A norm over all heads or all of an MLP's width, as in BitNet, needs them gathered. So
        what comes before it is divided as one region, and the rest as another."""
        halves = _around_norm(run.graph) if run.node.tensor_shardings else None
        if halves is None:
            return False
        first, second = self._pieces(run, halves)
        try:
            self.add(region, first, continues=True)
            self._scopes.update(dict.fromkeys(first.outputs))
            self._add_divided(region, second, self._divided(second, continues))
        except InputError:
            return False
        return True

    def _add_divided(self, region: int, run: GraphRun, divided: Divided) -> None:
        names = []
        for name, layout in zip(run.inputs, divided.inputs, strict=True):
            if name in self._parameters:
                self._settle(name, layout)
            names.append(self.converted(region, run, name, layout))
        self._add(region, replace(run, graph=divided.graph, inputs=tuple(names)))
        self.layouts.update(zip(run.outputs, divided.outputs, strict=True))
        self._scopes.update(dict.fromkeys(run.outputs, run.node.tags.get("TP")))

    def _settle(self, name: str, layout: Layout) -> None:
        if name not in self.layouts:
            self._script.specs[name] = local_spec(self._script.specs[name], layout, self._ranks)
            self.layouts[name] = layout
        self._script.divide(
            name, Part(layout, Axis(self._ranks)) if isinstance(layout, Cut) else None
        )

    def _divided(self, run: GraphRun, continues: bool) -> Divided:
        held = [self.layouts.get(name, Held.WHOLE) for name in run.inputs]
        unsettled = [
            n in self._parameters and n not in self.layouts and n not in self._whole
            for n in run.inputs
        ]
        free = frozenset(at for at, is_open in enumerate(unsettled) if is_open)
        if run.node.tensor_shardings:
            scope = run.node.tags.get("TP")
            stays = [
                n in self._parameters or (scope is not None and self._scopes.get(n) == scope)
                for n in run.inputs
            ]
            given = tuple(
                h if stay and isinstance(h, Cut) else Held.WHOLE
                for h, stay in zip(held, stays, strict=True)
            )
            may_end_cut = continues or "HEAD" in run.node.tags or _weight_matmuls(run.graph) == 1
            divided = divide(run.graph, given, self._ranks, free, may_end_cut, False)
            if isinstance(divided, Divided):
                return divided
            # An odd vocabulary only leaves the embedding and the head whole.
            if free and not {"EMBED", "HEAD"} & run.node.tags.keys() and _weight_matmuls(run.graph):
                raise InputError(
                    f"{self.sharding.where}: {run.node.label} cannot be divided among "
                    f"{self._ranks} devices: {divided}. Change tp, or leave this module whole."
                )
        for given in self._candidates(run, held):
            divided = divide(run.graph, given, self._ranks, frozenset(), True, self._routes_locally)
            if isinstance(divided, Divided):
                return divided
        raise KeepWholeError(
            {
                n
                for n, h in zip(run.inputs, held, strict=True)
                if n in self._parameters and h != Held.WHOLE
            }
        )

    def _candidates(self, run: GraphRun, held: list[Layout]) -> Iterator[tuple[Layout, ...]]:
        """Layouts for the inputs of a chunk outside the sharded regions, the cheapest first."""
        if _has(run.graph, "piper.combine"):
            yield tuple(held)
        specs = [run.graph.specs[value] for value in run.graph.inputs]
        peers = {spec: h for spec, h in zip(specs, held, strict=True) if isinstance(h, Cut)}

        def reduced(layout: Layout, spec: Spec) -> Layout:
            if layout is Held.SUM and self.sharding.sequence_parallel and len(spec.shape) >= 3:
                if spec.sizes()[1] % self._ranks:
                    raise InputError(
                        f"{self.sharding.where}: sequences of {spec.shape[1]} do not divide among "
                        f"{self._ranks} devices. Change their length, or turn sequence_parallel "
                        "off."
                    )
                return Cut(1)
            if layout is Held.SUM and self.sharding.sequence_parallel:
                return peers.get(spec, Held.WHOLE)
            return Held.WHOLE if layout in (Held.SUM, Held.LOG_SUM) else layout

        yield tuple(map(reduced, held, specs))
        yield tuple(
            h if n in self._parameters else Held.WHOLE
            for n, h in zip(run.inputs, held, strict=True)
        )

    def converted(self, region: int, at: GraphRun, name: str, layout: Layout) -> str:
        """`name` in another layout. Neighbouring chunks of one layer share the collective."""
        held = self.layouts.get(name, Held.WHOLE)
        if held == layout:
            return name
        stretch = (region, at.node.tags.get("LAYER"), at.node.recompute)
        if stretch != self._stretch:
            self._stretch, self._converted = stretch, {}
        if (name, layout) not in self._converted:
            self._converted[name, layout] = self._convert(region, at, name, held, layout)
        return self._converted[name, layout]

    def _convert(self, region: int, at: GraphRun, name: str, held: Layout, layout: Layout) -> str:
        spec, ranks = self._script.specs[name], self._ranks

        def exchange(kind: CollectiveKind, source: str, result: Spec) -> str:
            target = self._script.derived(source, result)
            step = Exchange(
                at.node,
                at.number,
                "tp",
                kind,
                Axis(ranks),
                self.sharding.stream,
                (source,),
                (target,),
            )
            self._script.add(region, step)
            return target

        def run(graph: Graph | None, source: str) -> str:
            if graph is None:
                return source
            target = self._script.derived(source)
            self._script.add(region, GraphRun(at.node, at.number, graph, (source,), (target,)))
            return target

        if held is Held.ROWS:
            raise KeepWholeError
        if held is Held.LOG_SUM:
            return run(
                _log_sum(spec, ranks),
                exchange("all_gather", name, Spec((ranks, *spec.shape), spec.dtype)),
            )
        if isinstance(held, Cut):
            shape = list(spec.sizes())
            shape[held.dim] *= ranks
            whole = Spec(tuple(shape), spec.dtype)
            steps = self._script.regions[region]
            first = len(steps)
            parts = exchange("all_gather", name, whole)
            gathered = run(swap_graph(whole, ranks, blocks_of(whole, held)), parts)
            if self.sharding.sequence_parallel and name not in self._parameters:
                self._script.remakes[gathered] = steps[first:]
            return gathered
        if isinstance(layout, Cut):
            by_rank = run(swap_graph(spec, blocks_of(spec, layout), ranks), name)
            return exchange("reduce_scatter", by_rank, local_spec(spec, layout, ranks))
        return exchange("all_reduce", name, spec)

    def _pieces(self, run: GraphRun, halves: tuple[Graph, Graph]) -> list[GraphRun]:
        """Cut a run in two where it needs a collective inside."""
        first, second = halves
        names = dict(zip(run.graph.inputs, run.inputs, strict=True))
        flowing = {value for value, name in names.items() if name in self._script.differentiable}
        for op in first.ops:
            if op.name != "aten.detach" and not flowing.isdisjoint(op.reads):
                flowing.update(v for v in op.results if run.graph.specs[v].dtype.is_floating_point)
        results = [*zip(run.graph.outputs, run.outputs, strict=True)]
        between = {v: f"%{run.number}:{v}" for v in first.outputs if v not in run.graph.outputs}
        self._script.differentiable.update(name for v, name in between.items() if v in flowing)
        early = [name for value, name in results if value in first.outputs]
        late = [name for value, name in results if value not in first.outputs]
        names |= {value: name for value, name in results if value in first.outputs} | between
        return [
            replace(run, graph=half, inputs=tuple(names[v] for v in half.inputs), outputs=made)
            for half, made in ((first, (*early, *between.values())), (second, tuple(late)))
        ]


@functools.lru_cache(maxsize=256)
def _halves(graph: Graph, routes_locally: bool) -> tuple[Graph, Graph] | None:
    """For a loss over a sharded vocabulary, or a balance loss when each rank routes its own
    tokens."""
    scores = [value for op in graph.ops if op.name == "piper.token_scores" for value in op.results]
    counted = {op.results[1] for op in graph.ops if op.name == "piper.dispatch"}
    if scores:
        first = ancestors(graph.ops, scores)
    elif routes_locally and counted:
        first = []
        for op in graph.ops:
            if counted.isdisjoint(op.reads):
                first.append(op)
            else:
                counted.update(op.results)
    else:
        return None
    before, after = _cut_after(graph, first)
    # Only sums over tokens may be left for after the counts are added up.
    has_tokens = any(len(graph.specs[value].shape) > 1 for value in after.inputs)
    return None if not scores and (not after.outputs or has_tokens) else (before, after)


@functools.lru_cache(maxsize=256)
def _around_norm(graph: Graph) -> tuple[Graph, Graph] | None:
    """Cut before the last norm, and before the casts and squares that lead up to it."""
    norms = [op for op in graph.ops if op.name in _NORMS]
    if not norms or _has(graph, OWN_BACKWARD):
        return None
    first = ancestors(graph.ops, norms[-1].reads[:1])
    while first and first[-1].traits.elementwise and len(first[-1].reads) == 1:
        first.pop()
    before, after = _cut_after(graph, first)
    return (before, after) if _weight_matmuls(before) else None


def _cut_after(graph: Graph, first: list[Op]) -> tuple[Graph, Graph]:
    """Each half returns its share of the outputs, and the first then what the second needs."""
    made = {value for op in first for value in op.results}
    late = [value for value in graph.outputs if value not in made]
    second = subgraph(ancestors(graph.ops, late, made), late, graph.specs)
    early = [value for value in graph.outputs if value in made]
    between = [value for value in second.inputs if value in made and value not in early]
    return subgraph(first, [*early, *between], graph.specs), second


@functools.lru_cache(maxsize=1024)
def _has(graph: Graph, name: str) -> bool:
    return any(op.name == name for op in graph.ops)


@functools.lru_cache(maxsize=1024)
def _weight_matmuls(graph: Graph) -> int:
    return sum(op.traits.sharding == "matmul" and not op.traits.batched for op in graph.ops)


@functools.lru_cache(maxsize=256)
def _log_sum(spec: Spec, ranks: int) -> Graph:
    op = Op("aten.logsumexp.default", (Ref(0), (0,)), outputs=(1,))
    return Graph((0,), (op,), (1,), {0: Spec((ranks, *spec.shape), spec.dtype), 1: spec})
