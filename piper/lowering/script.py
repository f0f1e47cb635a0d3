"""Turn the DAG's chunks into the steps that a device runs."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from piper.capture.chunks import pruned
from piper.errors import InputError
from piper.ir.dag import Dag, Node, Sharding
from piper.ir.kernels.graph import Graph, ancestors, bind_samples
from piper.lowering.groups import Axis, Groups
from piper.lowering.regions import Region
from piper.lowering.sharding.divider import Held
from piper.lowering.sharding.expert_parallel import add_experts, find_experts
from piper.lowering.sharding.tensor_parallel import KeepWholeError, TensorParallel
from piper.lowering.steps import GraphRun, Script


def tensor_sharding(dag: Dag, regions: list[Region], groups: Groups) -> Sharding | None:
    """Devices that divide a tensor share their data, so one degree holds for the whole model."""
    found = {}
    for region in regions:
        for shardings in {dag.nodes[at].tensor_shardings for at in region.nodes} - {()}:
            axis, sharding = _common_axis(shardings, region, groups)
            found[axis, sharding.sequence_parallel] = sharding
    if len(found) > 1 or any(axis.stride != 1 for axis, _ in found):
        raise InputError(
            f"{[*found.values()][-1].where}: all shard_tensor directives must have the same size "
            "and sequence_parallel, and divide among neighbours in the list that place gives."
        )
    return next((sharding for sharding in found.values() if sharding.size > 1), None)


def _common_axis(
    shardings: tuple[Sharding, ...], region: Region, groups: Groups
) -> tuple[Axis, Sharding]:
    axes = dict(groups.axis(shardings, group) for group in region.holders)
    if len(axes) > 1:
        raise InputError(
            f"{shardings[-1].where}: a region must be divided alike in all its placements."
        )
    return axes.popitem()


def write_script(
    dag: Dag, regions: list[Region], groups: Groups, samples: int, sharding: Sharding | None
) -> Script:
    runs = list(_runs(dag, regions, samples))
    whole: set[str] = set()
    experts = [run.node for _, run in runs if "EP" in run.node.tags]
    routes_locally = all(
        node.expert_shardings and node.expert_shardings[-1].size > 1 for node in experts
    )
    while True:
        try:
            return _Writer(dag, groups, regions, samples, sharding, whole, routes_locally).write(
                runs
            )
        except KeepWholeError as retreat:
            whole |= retreat.parameters
            routes_locally &= bool(retreat.parameters)


class _Writer:
    def __init__(
        self,
        dag: Dag,
        groups: Groups,
        regions: list[Region],
        samples: int,
        sharding: Sharding | None,
        whole: set[str],
        routes_locally: bool,
    ) -> None:
        model = self._model = dag.model
        self._groups, self._regions = groups, regions
        self._parameters = {name for name, s in model.sources.items() if s.kind == "parameter"}
        specs = {name: source.spec.for_samples(samples) for name, source in model.sources.items()}
        self._script = Script([[] for _ in regions], specs, set(model.differentiable))
        self._tensors = sharding and TensorParallel(
            self._script, self._parameters, sharding, whole, routes_locally
        )

    def write(self, runs: list[tuple[int, GraphRun]]) -> Script:
        script, tensors, loss = self._script, self._tensors, self._model.loss
        scopes = [run.node.tags.get("TP") for _, run in runs]
        for (region, run), scope, following in zip(runs, scopes, [*scopes[1:], None], strict=True):
            if not self._add_experts(region, run):
                if tensors:
                    tensors.add(region, run, scope is not None and scope == following)
                else:
                    self._add_whole(region, run)
            if loss in run.outputs:
                script.results[loss] = (
                    tensors.converted(region, run, loss, Held.WHOLE) if tensors else loss
                )
        return script

    def _add_whole(self, region: int, run: GraphRun) -> None:
        for name in self._parameters.intersection(run.inputs):
            self._script.divide(name, None)
        self._script.add(region, run)

    def _add_experts(self, region: int, run: GraphRun) -> bool:
        if not run.node.expert_shardings:
            return False
        axis, sharding = _common_axis(
            run.node.expert_shardings, self._regions[region], self._groups
        )
        if axis.size == 1:
            return False
        experts = find_experts(run, self._parameters, sharding)
        if tensors := self._tensors:
            local = tensors.layouts.get(run.inputs[experts.rows[0]]) is Held.ROWS
            if local and len(experts.rows) > 1:
                raise KeepWholeError(set())
            kept = (*experts.rows, experts.counts) if local else ()
            names = [
                n if at in kept else tensors.converted(region, run, n, Held.WHOLE)
                for at, n in enumerate(run.inputs)
            ]
            run = replace(run, inputs=tuple(names))
            tensors.layouts.update(dict.fromkeys(run.outputs, Held.ROWS if local else Held.WHOLE))
        for at, name in enumerate(run.inputs):
            if name in self._parameters and at not in experts.weights:
                self._script.divide(name, None)
        add_experts(self._script, region, run, experts, axis, sharding.stream)
        return True


def _runs(dag: Dag, regions: list[Region], samples: int) -> Iterator[tuple[int, GraphRun]]:
    """A run for each chunk. What depends on no parameter, like rotary tables and masks, is made
    again in each region that needs it, which spares a message that would skip stages."""
    model = dag.model
    given = {name for name, source in model.sources.items() if source.kind != "parameter"}
    makers: dict[str, int] = {}
    for region in regions:
        copies: dict[str, str] = {}

        def copied(
            name: str, user: Node, region: Region = region, copies: dict[str, str] = copies
        ) -> Iterator[GraphRun]:
            if name in makers and makers[name] < region.nodes.start and name not in copies:
                chunk = pruned(model.chunks[makers[name]], {name})
                for source in chunk.inputs:
                    yield from copied(source, user)
                copies[name] = f"{name}@{region.index}"
                node = Node(chunk, {**dict(chunk.tags), "PP": user.tags.get("PP", 0)})
                inputs = tuple(copies.get(source, source) for source in chunk.inputs)
                yield GraphRun(
                    node, makers[name], bind_samples(chunk.graph, samples), inputs, (copies[name],)
                )

        for position in region.nodes:
            chunk = dag.nodes[position].chunk
            for name in filter(makers.__contains__, chunk.inputs):
                yield from ((region.index, run) for run in copied(name, dag.nodes[position]))
            inputs = tuple(copies.get(name, name) for name in chunk.inputs)
            yield (
                region.index,
                GraphRun(
                    dag.nodes[position],
                    position,
                    bind_samples(chunk.graph, samples),
                    inputs,
                    chunk.outputs,
                ),
            )
            for name, needs in zip(chunk.outputs, _dependencies(chunk.graph), strict=True):
                if needs is not None and all(chunk.inputs[at] in given for at in needs):
                    given.add(name)
                    makers[name] = position


@functools.lru_cache(maxsize=1024)
def _dependencies(graph: Graph) -> tuple[tuple[int, ...] | None, ...]:
    """For each output, the positions of the inputs that it depends on; None if it is random."""
    found = []
    for output in graph.outputs:
        ops = ancestors(graph.ops, [output])
        reads = {output, *(value for op in ops for value in op.reads)}
        positions = tuple(at for at, value in enumerate(graph.inputs) if value in reads)
        found.append(None if any(op.seed is not None for op in ops) else positions)
    return tuple(found)
