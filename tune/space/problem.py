"""What there is to tune: a model, a cluster, and what the user has decided already."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from piper.capture.subject import Subject
from piper.errors import InputError
from piper.frameworks.catalogue import Framework
from piper.frameworks.common.rules import Rules
from piper.ir.analysis.memory import ADAM_STATES
from piper.ir.model import Model
from piper.schedules.strategy import Strategy
from profiles import Cluster
from sim.confidence import Confidence, confidence


@dataclass(frozen=True, eq=False)
class Problem:
    """`fixed` and `listed` hold fields of `Strategy`, with one value and with several.

    If the profile is `measured` on demand, each new shape of a kernel costs real time. Another
    framework's `rules` also read the `facts` of the job. The search begins near `start`.
    """

    subject: Subject
    cluster: Cluster
    devices: int
    fixed: Mapping[str, Any] = field(default_factory=dict)
    listed: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    tokens_per_sample: int | None = None
    optimizer_states: int = ADAM_STATES
    measured: bool = False
    expert_load: float = 1.0
    framework: Framework | None = None
    rules: Rules | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    start: Strategy | None = None

    @functools.cached_property
    def limited(self) -> dict[str, tuple[Hashable, ...]]:
        """The choices that the framework has for a field, where they are not the declared ones."""
        if self.rules is None:
            return {}
        usual = self.start or Strategy()
        return {**self.rules.choices, **{name: (getattr(usual, name),) for name in self.rules.kept}}

    def faults(self, fields: Mapping[str, Any]) -> list[str]:
        """Why the framework cannot run a strategy with these fields."""
        return [*self.rules.faults({**self.facts, **fields})] if self.rules else []

    @property
    def conditions(self) -> dict[str, Any]:
        """What each simulation assumes."""
        return {
            "expert_load": self.expert_load,
            "optimizer_states": self.optimizer_states,
            "framework": self.framework,
        }

    def confidence(self, strategy: Strategy) -> Confidence:
        routed, spread = bool(self.model.count("EP")), bool(strategy.ep > 1 or strategy.directives)
        load = self.expert_load
        return confidence(
            self.cluster, self.framework, self.devices, routed, load, spread, self.model.fallbacks
        )

    @property
    def model(self) -> Model:
        return self.subject.model

    @property
    def global_batch(self) -> int:
        return self.subject.form.samples

    def with_batch(self, samples: int) -> "Problem":
        form = replace(self.subject.form, samples=samples)
        return replace(self, subject=replace(self.subject, form=form))

    @functools.cached_property
    def reach(self) -> int:
        """How many neighbouring devices need no NIC to reach each other."""
        return self.cluster.reach(self.devices)

    @property
    def on_cpu(self) -> bool:
        return self.cluster.profile.device.kind == "cpu"

    @functools.cached_property
    def untimed_cluster(self) -> Cluster:
        """The cluster without the kernel times that a search adds, so that those of an earlier
        search change neither what this one tries nor how `auto` orders it."""
        if not self.measured:
            return self.cluster
        profile = self.cluster.profile
        tables = profile.tables.model_copy(update={"kernels": {}})
        return replace(self.cluster, profile=profile.model_copy(update={"tables": tables}))

    def fields(self, point: Mapping[str, Any]) -> Mapping[str, Any]:
        """The fields of `Strategy`, as far as a point has decided them."""
        fields = {**self._defaults, **point}
        if "samples" in point:
            replicas = point.get("replicas", fields["dp"])
            fields["microbatches"] = self.global_batch // (replicas * point["samples"])
        return fields

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return dict(Strategy())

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
    def parameters(self) -> frozenset[str]:
        """The parameters that the model reads."""
        read = {name for chunk in self.model.chunks for name in chunk.inputs}
        sources = self.model.sources
        return frozenset(
            name for name in read & sources.keys() if sources[name].kind == "parameter"
        )

    @functools.cached_property
    def experts(self) -> int:
        """What `ep` must divide: experts lie along the first dimension of their weights."""
        routed = {n for c in self.model.chunks if c.tag("EP") is not None for n in c.inputs}
        shapes = [self.model.sources[name].spec.sizes() for name in routed & self.parameters]
        return math.gcd(*(shape[0] for shape in shapes if shape)) or 1


def _checked(name: str, values: Sequence[Any]) -> tuple[Hashable, ...]:
    if not values:
        raise InputError(f"[search] {name} lists no choice. Give it one, or leave it out.")
    checked = []
    for value in values:
        held = Strategy.checked(name, value)
        checked.append(tuple(sorted(held.items())) if isinstance(held, dict) else held)
    return tuple(dict.fromkeys(checked))
