"""From a point to its stages and its estimate: the probes' layers, replayed as a pipeline."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from piper.errors import InputError, PlanError
from piper.schedules.auto.workload import PassCost, Workload
from piper.schedules.strategy import Strategy
from tune.estimates.messages import pipeline_bytes, placement, stages_of
from tune.estimates.probes import Prober
from tune.estimates.reading import LayerCosts, Probe
from tune.estimates.replaying import least_seconds, replayed
from tune.space.points import Point, key_of
from tune.space.problem import Problem
from tune.space.staging import StageSplit, Staging, modes_in

PIPELINE_DECISIONS = (
    "schedule", "virtual_stages", "stage_layers", "in_flight", "recompute", "recomputed",
)  # fmt: skip
"""Points that differ only in these share their probes, and so are quick to estimate."""
# A probe has a few small ops that the whole model lacks, where its layers were joined.
_SAFETY = 0.97
# In a pipeline, the copies of offloaded activations hold up the passes more than in a probe.
_COPYING = 1.1
# The share of the time that is lost where links and devices are equally busy.
_QUEUEING = 0.17
# What the compiler will refuse is tried last, and its trial gives the reason.
_REFUSED_SECONDS = 1e6
_ROOMY = math.log(0.8)


class StepEstimate(NamedTuple):
    """`resident_bytes` and `least_bytes` are bounds, as means over the pipeline's ranks: the state,
    and that with one microbatch's activations. `entries` is roughly the length of all plans.
    `even_seconds` is the step if its layers were spread as evenly as can be, and no rank waited."""

    step_seconds: float = 1.0
    peak_memory_bytes: float = 1.0
    usable_memory_bytes: float = 1.0
    resident_bytes: float = 0.0
    least_bytes: float = 0.0
    entries: float = 0.0
    even_seconds: float = 1.0

    @property
    def fullness(self) -> float:
        """The logarithm of the share of the usable memory that the peak fills."""
        return math.log(self.peak_memory_bytes / max(self.usable_memory_bytes, 1))


class _Pipeline(NamedTuple):
    """A point before its replay. The times in `unreplayed` are the update's, and the passes' if
    they were even. `resting_bytes` are by rank, and `working_seconds` the busiest one's."""

    stages: StageSplit
    workload: Workload
    unreplayed: StepEstimate
    resting_bytes: Any
    working_seconds: float
    drain_seconds: float
    host_share: float
    stretch: float

    def estimate(
        self, reduced: float, busy: float, peaks: Sequence[float], drains: bool = True
    ) -> StepEstimate:
        # While a rank waits for another, its host launches ahead. So bubbles pass at a GPU's pace.
        ahead = self.host_share * max(busy - self.working_seconds, 0.0)
        seconds = self.stretch * max(reduced, busy + drains * self.drain_seconds) - ahead
        update, even = self.unreplayed.step_seconds, self.unreplayed.even_seconds
        return self.unreplayed._replace(
            step_seconds=max(float(seconds + update), 1e-12),
            peak_memory_bytes=max(float((self.resting_bytes + peaks).max()), 1.0),
            even_seconds=max(float(min(even, seconds) + update), 1e-12),
        )


class Estimator:
    """For a directive file, or a model that cannot be split, it expects the same of every point."""

    def __init__(self, problem: Problem, prober: Prober | None = None) -> None:
        self._problem, self._staging = problem, Staging(problem)
        self.informed = "directives" not in problem.given and not problem.model.mixes_samples
        self.prober = prober or Prober(problem)
        self._known: dict[Any, StepEstimate | None] = {}
        self._least: dict[Any, float] = {}
        self._pipelines: dict[Any, _Pipeline | StepEstimate | None] = {}

    def __call__(self, point: Point) -> StepEstimate | None:
        """None if the compiler refuses the point's probe."""
        if (key := key_of(point)) not in self._known:
            self._known[key] = self._estimate(point) if self.informed else StepEstimate()
        return self._known[key]

    def is_roomy(self, point: Point) -> bool:
        """Whether the point has so much memory to spare that to save some cannot make it faster."""
        estimate = self(point)
        return bool(estimate and estimate.fullness < _ROOMY)

    def least_seconds(self, point: Point) -> float:
        """A bound on the point's estimate, which takes no replay."""
        if (key := key_of(point)) not in self._least:
            found = self._pipeline(point) if self.informed else StepEstimate()
            if isinstance(found, _Pipeline):
                least = least_seconds(found.workload, found.stages.schedule)
                found = found.estimate(least, least, [0.0], drains=False)
            self._least[key] = found.step_seconds if found else math.inf
        return self._least[key]

    @property
    def findings(self) -> tuple[dict[Any, Any], ...]:
        """All that it has worked out. Another estimator of the same problem may add to these."""
        return self._known, self._least, self.prober.known, self.prober.refusals

    def floor_seconds(self, points: Iterable[Point]) -> float:
        """The least that the model's kernels take in any of these layouts, if they are spread
        evenly and nothing is recomputed, sent or waited for. It is 0 where that is unknown."""
        if not self.informed or self._problem.measured:
            return 0.0
        times = []
        for point in points:
            strategy = self._staging.strategy(point, None)
            plain = strategy.model_copy(update={"recompute_modules": ()})
            per_node, _ = placement(strategy.mesh, self._problem.reach)
            if probe := self.prober.probe(plain, "none", per_node):
                times.append(probe.kernel_seconds * strategy.microbatches / strategy.pp)
        return min(times, default=0.0)

    def strategy(self, point: Point) -> Strategy:
        strategy = self._staging.strategy(point, None)
        if strategy.directives:
            return strategy
        probes = self._probes(point, strategy) if self.informed and strategy.pp > 1 else None
        return self._staging.strategy(point, self._stages(point, probes))

    def _probes(self, point: Point, strategy: Strategy) -> dict[str, Probe] | None:
        """A probe for each mode of recomputation that the point's stages have."""
        per_node, _ = placement(strategy.mesh, self._problem.reach)
        probes = {}
        for mode in modes_in(self._problem, point):
            if not (probe := self.prober.probe(strategy, mode, per_node)):
                return None
            probes[mode] = probe
        return probes

    def _stages(self, point: Point, probes: dict[str, Probe] | None) -> StageSplit:
        seconds = {mode: _layer_seconds(probe) for mode, probe in (probes or {}).items()}
        return self._staging.stages(point, seconds)

    def _estimate(self, point: Point) -> StepEstimate | None:
        if not isinstance(found := self._pipeline(point), _Pipeline):
            return found
        stages = found.stages
        try:
            reduced, busy, *peaks = replayed(found.workload, stages.schedule, stages.virtual_stages)
        except (InputError, PlanError):
            reduced, busy, peaks = _REFUSED_SECONDS, 0.0, [0.0]
        return found.estimate(reduced, busy, peaks)

    def _pipeline(self, point: Point) -> _Pipeline | StepEstimate | None:
        if (key := key_of(point)) not in self._pipelines:
            self._pipelines[key] = self._laid_out(point)
        return self._pipelines[key]

    def _laid_out(self, point: Point) -> _Pipeline | StepEstimate | None:
        strategy, cluster = self._staging.strategy(point, None), self._problem.untimed_cluster
        if not (probes := self._probes(point, strategy)):
            return None
        stages, count = self._stages(point, probes), strategy.microbatches
        ends = [0, *np.cumsum(stages.layers[:-1]) + 1, None]
        if sum(stages.layers) != self._problem.model.layers or 0 in stages.layers[1:-1]:
            return StepEstimate(_REFUSED_SECONDS, 1.0, cluster.usable_memory_bytes)
        costs = [
            _in_a_row(probes[mode], *span)
            if stages.recomputed_layers is None
            else _partly(probes[mode], probes["none"], stages.recomputed_layers, *span)
            for mode, span in zip(stages.modes, itertools.pairwise(ends), strict=True)
        ]
        holds = np.array([[rank in home for home in stages.homes] for rank in range(strategy.pp)])
        state = holds @ [cost.state_bytes for cost in costs]
        probe = probes[stages.modes[0]]
        usable = cluster.room(
            probe.communicator_bytes + pipeline_bytes(cluster, strategy)
        ).usable_bytes
        resting = state + count * probe.feed_bytes
        timed = stages_of(cluster, strategy, probe, stages.homes, costs)
        room = tuple((usable - resting).tolist())
        workload = Workload(timed, count, room, strategy.in_flight or math.inf)
        # The end of the step grows with the state, of which the probe had only a few layers'.
        share = state / probe.state_bytes
        syncs = holds @ [cost.sync_seconds for cost in costs] / (probe.sync_seconds or 1.0)
        syncing = max(min(probe.sync_seconds - probe.reduce_seconds, probe.update_seconds), 0.0)
        update = (syncs * syncing + share * (probe.update_seconds - syncing)).max()
        update += cluster.profile.host.step_seconds.value + _queueing_seconds(workload)
        kept = sum(layer.passes[0].kept_bytes for layer in [*probes.values()][-1].layers[1:-2])
        working = [*map(workload.busy_seconds, range(strategy.pp))]
        unreplayed = StepEstimate(
            float(update),
            0.0,
            usable,
            probe.resident_bytes / strategy.pp,
            _SAFETY * (probe.resident_bytes + max(kept, 0)) / strategy.pp,
            count * sum(cost.entries for cost in costs),
            sum(working) / strategy.pp * _imbalance(probe, strategy.pp),
        )
        drain = probe.drain_seconds * min(syncs[0], 1)
        return _Pipeline(
            stages,
            workload,
            unreplayed,
            resting,
            max(working),
            drain,
            probe.host_share,
            _COPYING if strategy.pp > 1 and "activations" in strategy.offload else 1.0,
        )


def _queueing_seconds(workload: Workload) -> float:
    """Where links are about as busy as the devices, each often waits for the other."""
    links = [0.0] * workload.ranks
    for stage, following in itertools.pairwise(workload.stages):
        links[stage.rank] += stage.link_seconds
        links[following.rank] += stage.link_seconds
    working = max(map(workload.busy_seconds, range(workload.ranks)))
    less, more = sorted((working, workload.microbatches * max(links)))
    return _QUEUEING * less**2 / more if less else 0.0


@functools.lru_cache(maxsize=1024)
def _imbalance(probe: Probe, ranks: int) -> float:
    """The least that the busiest rank has over its even share, since layers are not divided."""
    _, *layers, head = seconds = _layer_seconds(probe)
    if ranks == 1 or not layers or not (usual := statistics.median(layers)):
        return 1.0
    count = sum(layer >= _SAFETY * usual for layer in layers)
    busiest = min(
        max(head + beside * usual, -((beside - count) // (ranks - 1)) * usual)
        for beside in range(count // ranks + 1)
    )
    return max(busiest * ranks / sum(seconds), 1.0)


@functools.lru_cache(maxsize=256)
def _layer_seconds(probe: Probe) -> list[float]:
    return [layer.passes[0].seconds + layer.passes[1].seconds for layer in probe.layers]


@functools.lru_cache(maxsize=8192)
def _in_a_row(probe: Probe, start: int, stop: int | None) -> LayerCosts:
    """The costs of a stage that has these of the probe's layers."""
    return _summed(probe.layers[start:stop])


@functools.lru_cache(maxsize=8192)
def _partly(first: Probe, rest: Probe, count: int, start: int, stop: int | None) -> LayerCosts:
    """The same, if only the stage's first `count` layers are as in the `first` probe."""
    edge = max(start, 1) + count
    return _summed([*first.layers[:edge], *rest.layers[edge:]][start:stop])


def _summed(layers: Sequence[LayerCosts]) -> LayerCosts:
    passes, *sums = zip(*layers, strict=True)
    forward, *backwards = zip(*passes, strict=True)
    chains = [_chained(forward), *(_chained(costs[::-1]) for costs in backwards)]
    return LayerCosts(tuple(chains), *map(sum, sums))


def _chained(costs: Sequence[PassCost]) -> PassCost:
    seconds, kept, peaks, exposed = zip(*costs, strict=True)
    held = itertools.accumulate(kept[:-1], initial=0)
    peak = max(before + peak for before, peak in zip(held, peaks, strict=True))
    return PassCost(sum(seconds), sum(kept), peak, sum(exposed))
