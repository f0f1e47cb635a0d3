"""What there is to tune: a model, a cluster, and what the user has decided already."""

import copy
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from piper.capture.subject import Subject
from piper.directives.stages import layer_of_chunks
from piper.errors import InputError
from piper.ir.analysis.memory import ADAM_STATES
from piper.ir.kernels.graph import Sym
from piper.ir.model import Model
from piper.schedules.strategy import Strategy
from profiles import Cluster

STREAM_AXIS = "streams."


@dataclass(frozen=True, eq=False)
class Problem:
    """`fixed` and `listed` hold fields of `Strategy`, with one value and with several.

    If the profile is `measured` on demand, each new shape of a kernel costs real time.
    """

    subject: Subject
    cluster: Cluster
    devices: int
    fixed: Mapping[str, Any] = field(default_factory=dict)
    listed: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    tokens_per_sample: int | None = None
    optimizer_states: int = ADAM_STATES
    measured: bool = False

    @property
    def model(self) -> Model:
        return self.subject.model

    @property
    def global_batch(self) -> int:
        return self.subject.form.samples

    @property
    def on_cpu(self) -> bool:
        return self.cluster.profile.device.kind == "cpu"

    @functools.cached_property
    def untimed_cluster(self) -> Cluster:
        """The cluster without the kernel times that a search adds, so that those of an earlier
        search change neither what this one tries nor how `auto` orders it."""
        if not self.measured:
            return self.cluster
        cluster, profile = copy.copy(self.cluster), self.cluster.profile
        tables = profile.tables.model_copy(update={"kernels": {}})
        cluster.profile = profile.model_copy(update={"tables": tables})
        return cluster

    def boundary_bytes(self, samples: int) -> int:
        """What a microbatch carries from one layer to the next, in the middle of the model."""
        return samples * self._boundary_bytes

    @functools.cached_property
    def _boundary_bytes(self) -> int:
        made: dict[str, int] = {}
        read: set[str] = set()
        for chunk, layer in zip(self.model.chunks, layer_of_chunks(self.model), strict=True):
            if layer >= self.model.layers // 2:
                read.update(chunk.inputs)
                continue
            for name, value in zip(chunk.outputs, chunk.graph.outputs, strict=True):
                spec = chunk.graph.specs[value]
                sizes = (n.bind(b=1, n=1) if isinstance(n, Sym) else n for n in spec.shape)
                made[name] = math.prod(sizes) * spec.dtype.itemsize
        return sum(made.get(name, 0) for name in read & self.model.differentiable)

    @functools.cached_property
    def given(self) -> dict[str, tuple[Hashable, ...]]:
        """The choices of each field that the user fixed or listed, checked and hashable."""
        given = {**self.listed, **{name: [value] for name, value in self.fixed.items()}}
        if "directives" in self.listed:
            raise InputError(
                "[search] cannot list directive files. Name one in [strategy], and tune each."
            )
        return {name: _checked(name, values) for name, values in given.items()}

    @functools.cached_property
    def expert_parameters(self) -> frozenset[str]:
        routed = (chunk for chunk in self.model.chunks if chunk.tag("EP") is not None)
        return self.parameters.intersection(name for chunk in routed for name in chunk.inputs)

    @functools.cached_property
    def parameters(self) -> frozenset[str]:
        """The parameters that the model reads."""
        read = {name for chunk in self.model.chunks for name in chunk.inputs}
        sources = self.model.sources
        return frozenset(
            name for name in read & sources.keys() if sources[name].kind == "parameter"
        )

    @property
    def experts(self) -> int:
        """What `ep` must divide: experts lie along the first dimension of their weights."""
        shapes = [self.model.sources[name].spec.sizes() for name in self.expert_parameters]
        return math.gcd(*(shape[0] for shape in shapes if shape)) or 1


def _checked(name: str, values: Sequence[Any]) -> tuple[Hashable, ...]:
    if not values:
        raise InputError(f"[search] {name} lists no choice. Give it one, or leave it out.")
    checked = []
    for value in values:
        carved = name == "ep" and type(value) is int and value > 0
        room: dict[str, Any] = {"dp": value} if carved else {}
        room = {"schedule": "auto"} if name == "in_flight" else room
        held = getattr(Strategy(**{name: value}, **room), name)
        checked.append(tuple(sorted(held.items())) if isinstance(held, dict) else held)
    return tuple(dict.fromkeys(checked))
