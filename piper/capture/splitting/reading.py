"""Run, on the driver, those parts of a captured model that depend on the batch alone."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from piper.capture.chunks import needed
from piper.codegen.functions import runnable
from piper.ir.kernels.graph import Graph, bind_samples
from piper.ir.kernels.kernel import Kernel
from piper.ir.model import Chunk, Model


@dataclass(frozen=True)
class Reading:
    """Chunks that compute one value, such as the labels, from the model's `sources`."""

    chunks: tuple[Chunk, ...]
    sources: tuple[str, ...]

    def needs_only_the_batch(self, model: Model) -> bool:
        random = any(op.seed is not None for chunk in self.chunks for op in chunk.graph.ops)
        return not random and {model.sources[name].kind for name in self.sources} == {"input"}

    def of(self, inputs: Mapping[str, torch.Tensor], samples: int) -> torch.Tensor:
        values = {name: inputs[name].cpu() for name in self.sources}
        for chunk in self.chunks:
            run = runnable(_kernel(chunk.graph, samples), "cpu")
            with torch.no_grad():
                results = run(0, (), *(values[name] for name in chunk.inputs))
            values.update(zip(chunk.outputs, results, strict=True))
        return results[0]


def reading(model: Model, home: Chunk, value: int) -> Reading:
    """How to make a value of `home`'s graph."""
    graph = replace(home.graph, outputs=(value,))
    wanted = {"read"}
    chunks = needed((*model.chunks, replace(home, graph=graph, outputs=("read",))), wanted)
    return Reading(tuple(chunks), tuple(sorted(wanted & model.sources.keys())))


@functools.lru_cache(maxsize=256)
def _kernel(graph: Graph, samples: int) -> Kernel:
    return Kernel(bind_samples(graph, samples), {})
