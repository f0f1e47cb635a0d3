"""A job on one cluster: its best strategy, and the days and money that its tokens take there."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from piper.job import Job
from sim.confidence import Confidence
from tune.candidates import Candidate, described
from tune.plan.clusters import Clusters
from tune.plan.outages import Losses, Outages

_DAY_SECONDS = 86400


@dataclass(frozen=True, eq=False)
class Option:
    """Without tokens in the job, it has no steps, days or cost."""

    clusters: Clusters
    devices: int
    best: Candidate
    outages: Outages = field(default_factory=Outages)

    @property
    def profile(self) -> str:
        return self.clusters.name

    @functools.cached_property
    def job(self) -> Job:
        return self.clusters.job_on(self.devices)

    @functools.cached_property
    def confidence(self) -> Confidence:
        return self.clusters.problem_on(self.devices).confidence(self.best.strategy)

    @functools.cached_property
    def steps(self) -> int:
        return self.job.steps_for_tokens() or 0

    @functools.cached_property
    def losses(self) -> Losses:
        """At the job's own checkpoint interval, or else at the best."""
        train, seconds = self.job.train, self.best.predicted.step_seconds
        if not train.checkpoint_every and train.checkpoint_minutes is None:
            return self.least_losses
        timed = math.ceil((train.checkpoint_minutes or 0) * 60 / seconds)
        return self._losses(min(filter(None, (train.checkpoint_every, timed, self.steps or 1))))

    @functools.cached_property
    def least_losses(self) -> Losses:
        return self._losses(None)

    def _losses(self, every: int | None) -> Losses:
        state, node = self.clusters.state, self.clusters.cluster.devices_per_node
        saving = self.outages.saving(
            state.weights - state.frozen + state.optimizer, -(-self.devices // node)
        )
        seconds = self.best.predicted.step_seconds
        return self.outages.losses(self.steps or 1, seconds, self.devices, saving, every)

    @property
    def training_days(self) -> float:
        return self.steps * self.best.predicted.step_seconds / _DAY_SECONDS

    @property
    def days(self) -> float:
        return self.training_days + self.losses.seconds / _DAY_SECONDS

    @property
    def days_range(self) -> tuple[float, float]:
        """The 80% range of the step, in days."""
        return self.confidence.range_seconds(self.days)

    @property
    def gpu_hours(self) -> float:
        return self.days * 24 * self.devices

    @property
    def cost(self) -> float | None:
        price = self.job.cluster.price_per_hour
        return None if price is None else price * self.gpu_hours

    @property
    def strategy_text(self) -> str:
        samples = self.job.global_batch or self.clusters.subject().form.samples
        return described(self.best.strategy, samples)

    def __str__(self) -> str:
        return f"{self.devices:,} × {self.profile}"

    def as_dict(self) -> dict[str, Any]:
        run = {
            "days": self.days,
            "gpu_hours": self.gpu_hours,
            "cost": self.cost,
            "days_range": self.days_range,
            "steps": self.steps,
            "training_days": self.training_days,
            "checkpoint_days": self.losses.saving_seconds / _DAY_SECONDS,
            "failure_days": self.losses.failing_seconds / _DAY_SECONDS,
            "failures": self.losses.failures,
            "checkpoint_every": self.losses.checkpoint_every,
            "checkpoint_seconds": self.losses.checkpoint_seconds,
        }
        return {
            "profile": self.profile,
            "devices": self.devices,
            "global_batch": self.job.global_batch,
            "strategy": self.best.strategy.as_dict(),
            "predicted": dataclasses.asdict(self.best.predicted),
            **(run if self.steps else dict.fromkeys(run)),
        }


@dataclass(frozen=True)
class Unfit:
    """Why a job does not run on `tried` devices. `memory` has the bytes of each kind, and `fixes`
    what would help. If it is `refused`, the cause is not memory."""

    profile: str
    tried: int | None
    reason: str
    memory: Mapping[str, int] = field(default_factory=dict)
    fixes: tuple[str, ...] = ()
    refused: bool = False

    def __str__(self) -> str:
        return f"{self.tried:,} × {self.profile}" if self.tried else self.profile

    def as_dict(self) -> dict[str, Any]:
        absent = ("devices", "strategy", "predicted", "days", "gpu_hours", "cost")
        said = {key: value for key, value in vars(self).items() if key != "refused"}
        return {**dict.fromkeys(absent), **said}
