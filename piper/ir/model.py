"""A captured model: chunks joined by named values."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from piper.ir.kernels.graph import Graph, Spec, Sym
from piper.ir.kernels.precision import Precision

Tags = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class ModelInput:
    """A parameter, a buffer, a tensor of the batch, or a total that the driver works out from the
    whole batch. A tied parameter goes by its first name."""

    kind: Literal["parameter", "buffer", "input", "total"]
    spec: Spec


@dataclass(frozen=True, eq=False)
class Chunk:
    """What was traced between two tag boundaries. It names the inputs and outputs of `graph`."""

    graph: Graph
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tags: Tags
    module: str

    def tag(self, name: str) -> int | None:
        return next((index for tag, index in self.tags if tag == name), None)


@dataclass(frozen=True)
class BiasUpdate:
    """Once a step, nudge `buffer` by `rate` against the sum of `counts` over the whole batch."""

    buffer: str
    counts: str
    rate: float


@dataclass(frozen=True, eq=False)
class Model:
    """Chunks in running order, for a microbatch of any size `b` that meets `guards`.

    `differentiable` names the values that have a gradient. `literals` holds the tensors that the
    model uses without registering them. `mixes_samples` says where one sample's result depends on
    another's, if anywhere: such a model cannot be split into microbatches. Samples go together in
    groups of `grain`, as pairs do in a preference loss. The optimizer orthogonalizes the updates of
    the parameters in `muon`. `fallbacks` names the kinds of layer that were captured as a library's
    slow substitute for a fused kernel.
    """

    chunks: tuple[Chunk, ...]
    sources: Mapping[str, ModelInput]
    loss: str
    differentiable: frozenset[str]
    bias_updates: tuple[BiasUpdate, ...] = ()
    guards: tuple[Sym, ...] = ()
    literals: Mapping[str, torch.Tensor] = field(default_factory=dict)
    mixes_samples: str | None = None
    has_balance_loss: bool = False
    grain: int = 1
    precision: Precision = field(default_factory=Precision)
    muon: frozenset[str] = frozenset()
    fallbacks: tuple[str, ...] = ()

    def count(self, tag: str) -> int:
        """How many scopes bear `tag`."""
        return self._scopes[tag]

    @functools.cached_property
    def _scopes(self) -> Counter[str]:
        return Counter(tag for tag, _ in {pair for chunk in self.chunks for pair in chunk.tags})

    @property
    def layers(self) -> int:
        """How many pieces the model can be cut into: its `PP` scopes, or else its layers."""
        return self.count("PP") or self.count("LAYER") or 1

    @property
    def parameters(self) -> int:
        return sum(s.spec.numel() for s in self.sources.values() if s.kind == "parameter")
