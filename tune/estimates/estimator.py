"""From a point to its stages and its estimate."""

import functools
import math
from typing import Any, NamedTuple

from piper.ir.instructions import COMPUTE_STREAM
from piper.schedules.strategy import Strategy
from profiles.collectives import transfer_cost
from tune.estimates.communicators import usable_memory_bytes
from tune.estimates.memory import peak_memory_bytes
from tune.estimates.tables import COMPUTE, EP, LAUNCH, TP, Tables
from tune.estimates.teams import Teams, teams_of
from tune.estimates.timing import Parts, Timing, stream_of
from tune.probes import Cut, Probes
from tune.problem import Problem
from tune.space import Point, key_of
from tune.staging import Stages, Staging, modes_in


class Estimate(NamedTuple):
    """`entries` is roughly the length of all plans, to which the cost of simulating them is due."""

    step_seconds: float
    peak_memory_bytes: float
    parts: Parts = Parts()
    entries: float = 0.0
    usable_memory_bytes: float = math.inf

    @property
    def excess_bytes(self) -> float:
        return self.peak_memory_bytes - self.usable_memory_bytes


class Estimator:
    """For a directive file, or a model that cannot be split, it expects the same of every point."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._staging = problem, Staging(problem)
        self.informed = "directives" not in problem.given and not problem.model.mixes_samples
        self.probes = Probes(problem)
        self._known: dict[Any, Estimate | None] = {}
        cluster = problem.untimed_cluster
        transfer = functools.cache(lambda *key: transfer_cost(cluster, *key).total_seconds)
        self._teams = functools.cache(functools.partial(teams_of, problem))
        self._tables = Tables(self.probes, transfer)
        self._timing = Timing(problem, self.probes.costs, transfer)

    def __call__(self, point: Point) -> Estimate | None:
        """None if the compiler refuses the point's way of sharding a layer."""
        if (key := key_of(point)) not in self._known:
            self._known[key] = self._estimate(point)
        return self._known[key]

    def strategy(self, point: Point) -> Strategy:
        stages = None if "directives" in point else self._stages(point)
        return self._staging.strategy(point, stages)

    def _stages(self, point: Any) -> Stages:
        if not self.informed or not all(self.probes.pieces(c) for c in _cuts(point).values()):
            return self._staging.stages(point, None)
        teams = self._teams_at(point)

        def seconds(mode: str) -> list[float]:
            table = self._tables.pieces(Cut.at(point, mode), teams.tp, teams.ep)
            device = sum(table[:, kind][:, :2].sum(axis=1) for kind in (COMPUTE, TP, EP))
            return self._timing.with_host(device, table[:, LAUNCH][:, :2].sum(axis=1)).tolist()

        return self._staging.stages(point, seconds)

    def _estimate(self, point: Any) -> Estimate | None:
        if not self.informed:
            return Estimate(1.0, 0.0)
        cuts = _cuts(point)
        if not all(map(self.probes.pieces, cuts.values())):
            return None
        stages, teams = self._stages(point), self._teams_at(point)
        count = self._problem.global_batch // (point["dp"] * point["samples"])
        ranks = self._tables.ranks(stages, tuple(cuts.values()), teams.tp, teams.ep, count)
        seconds, parts = self._timing.step(point, stages, teams, ranks, count)
        per_microbatch = 6 * len(stages.layers) + self._problem.model.layers * (
            30 * (point["zero"] > 1 and point["reshard"] != "step")
            + 25 * (point["ep"] > 1)
            + 25 * (point["tp"] > 1 and stream_of(point, "tp") != COMPUTE_STREAM)
        )
        peak = peak_memory_bytes(point, teams, ranks, self._problem.optimizer_states)
        usable = usable_memory_bytes(self._problem.cluster, point, teams)
        return Estimate(seconds, peak, parts, count * per_microbatch, usable)

    def _teams_at(self, point: Any) -> Teams:
        return self._teams(*(point[name] for name in ("pp", "dp", "tp", "ep", "mesh_order")))


def _cuts(point: Any) -> dict[str, Cut]:
    return {mode: Cut.at(point, mode) for mode in modes_in(point)}
