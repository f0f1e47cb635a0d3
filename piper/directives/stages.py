"""`stages`: group the model's layers into pipeline stages."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field, StrictInt

from piper.directives.base import Directive
from piper.directives.partition import partition
from piper.errors import InputError
from piper.ir.dag import Dag
from piper.ir.kernels.graph import bind_samples
from piper.ir.kernels.kernel import Kernel
from piper.ir.model import Model


class Stages(Directive):
    """Tag the first `layers[0]` layers `PP` 0, and so on.

    A model's own `PP` scopes are its layers.
    """

    layers: Annotated[tuple[Annotated[StrictInt, Field(ge=0)], ...], Field(min_length=1)]

    def rewrite(self, dag: Dag, where: str) -> Dag:
        if sum(self.layers) != dag.model.layers:
            raise InputError(
                f"the stages hold {sum(self.layers)} layers, but the model has {dag.model.layers}. "
                "Make them add up."
            )
        stages = stage_of_chunks(dag.model, self.layers)
        for stage in set(range(len(self.layers))) - set(stages):
            raise InputError(f"stage {stage} would be empty. Give it a layer.")
        nodes = [
            replace(n, tags={**n.tags, "PP": s}) for n, s in zip(dag.nodes, stages, strict=True)
        ]
        return replace(dag, nodes=tuple(nodes))


def stage_of_chunks(model: Model, layers: Sequence[int]) -> list[int]:
    homes = [stage for stage, count in enumerate(layers) for _ in range(count)]
    homes = [0, *homes, len(layers) - 1]
    return [homes[layer + 1] for layer in layer_of_chunks(model)]


def layer_of_chunks(model: Model) -> list[int]:
    """What comes before the first layer counts as -1, what comes after the last as one more than
    it, and what lies between two layers goes with the earlier."""
    name = "PP" if model.count("PP") else "LAYER"
    tags = [chunk.tag(name) for chunk in model.chunks]
    numbers = {tag: at for at, tag in enumerate(dict.fromkeys(t for t in tags if t is not None))}
    if not numbers:
        return [0] * len(tags)
    last = max(at for at, tag in enumerate(tags) if tag is not None)
    own = [-1 if tag is None else numbers[tag] for tag in tags[: last + 1]]
    return [*itertools.accumulate(own, max), *[len(numbers)] * (len(tags) - last - 1)]


def weighted_ends(model: Model) -> tuple[bool, bool]:
    """Whether there are weights before the first layer and after the last, such as an embedding
    and a head. Each can then be a stage of its own."""
    weighted = {
        layer
        for chunk, layer in zip(model.chunks, layer_of_chunks(model), strict=True)
        if any(n in model.sources and model.sources[n].kind == "parameter" for n in chunk.inputs)
    }
    return -1 in weighted, model.layers in weighted


def check_stage_count(model: Model, stages: int, spare: int = 0) -> None:
    """Refuse more stages than the model has layers, and `spare` pieces besides."""
    if stages > model.layers + spare:
        what = "PP scopes" if model.count("PP") else "layers"
        raise InputError(
            f"The model has {model.layers} {what}, too few for {stages} stages. Lower pp or "
            "virtual_stages, or take a schedule with one stage on each device."
        )


def balanced_layers(model: Model, stages: int) -> list[int]:
    """Layers for each stage, such that forward FLOPs, the head's included, are about even."""
    check_stage_count(model, stages)
    graphs = {chunk.graph for chunk in model.chunks}
    flops = {graph: Kernel(bind_samples(graph, model.grain), {}).flops() for graph in graphs}
    costs = [1] * model.layers
    for chunk, layer in zip(model.chunks, layer_of_chunks(model), strict=True):
        costs[min(max(layer, 0), model.layers - 1)] += flops[chunk.graph]
    return partition([costs] * stages, range(stages))
