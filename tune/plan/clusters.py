"""One job on clusters of any size, of one kind of GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from piper.capture.subject import Subject
from piper.job import Job
from piper.job.cluster import cluster_of, stored_profile
from piper.job.models.source import LanguageSource
from piper.job.optimizer import hidden_matrices
from profiles import Cluster
from tune.setting import problem_of
from tune.space.problem import Problem

_MOST_DEVICES = 2**20


class State(NamedTuple):
    """The least bytes that training holds for a model's `parameters`, however they are divided.
    `frozen` are the bytes among the `weights` that are not trained."""

    parameters: int
    weights: int
    gradients: int
    optimizer: int
    frozen: int

    def on_devices(self, offloaded: bool) -> int:
        """With the optimizer offloaded, a device may hold its trained weights in a quarter of the
        size."""
        kept = (self.weights - self.frozen) // 4 + self.frozen
        return self.gradients + (kept if offloaded else self.weights + self.optimizer)


def state_of(job: Job, subject: Callable[[], Subject]) -> State:
    """A language model need not be captured for this."""
    if isinstance(job.source, LanguageSource):
        module = job.source.module(real_weights=False)
    else:
        module = subject().module
    parameters = [*module.parameters()]
    trained, frozen = (
        sum(each.numel() for each in parameters if each.requires_grad == flag)
        for flag in (True, False)
    )
    size, other = job.source.weight_dtype.itemsize, job.train.other_framework
    gradient = 2 if job.grad_dtype == "bf16" else size
    moment = 2 if other and other.options.bf16_moments else size
    optimizer = trained * moment * job.train.optimizer_states
    if job.train.optimizer == "muon":
        optimizer -= moment * sum(module.get_parameter(n).numel() for n in hidden_matrices(module))
    return State(
        trained + frozen, trained * size + frozen * 2, trained * gradient, optimizer, frozen * 2
    )


@dataclass(frozen=True, eq=False)
class Clusters:
    """`subject` captures the model when it is first needed."""

    job: Job
    subject: Callable[[], Subject]
    state: State

    @functools.cached_property
    def cluster(self) -> Cluster:
        return cluster_of(self.job, stored_profile(self.job))

    @property
    def name(self) -> str:
        return self.cluster.profile.name

    @property
    def least_devices(self) -> int:
        """What the parameters alone need."""
        choices = self.job.search.get("offload", [self.job.strategy.get("offload", ())])
        nbytes = self.state.on_devices(any("optimizer" in each for each in choices))
        return max(-(-nbytes // max(self.cluster.usable_memory_bytes, 1)), 1)

    def offloading(self, *what: str) -> "Clusters":
        job = replace(self.job, strategy={**self.job.strategy, "offload": [*what]})
        return replace(self, job=job)

    def job_on(self, devices: int) -> Job:
        job = self.job.changed(cluster={"devices": devices})
        return job.changed(train={"global_batch": job.global_batch})

    def problem_on(self, devices: int) -> Problem:
        job = self.job_on(devices)
        problem = problem_of(job, self.subject(), self.cluster.profile, devices)
        return problem.with_batch(job.global_batch or problem.global_batch)

    def sizes(self) -> Iterator[int]:
        """Powers of 2 within a node; then whole nodes, in steps of at most a quarter."""
        node = self.cluster.devices_per_node
        yield from (1 << power for power in range((node - 1).bit_length()))
        more = (count << power for power in itertools.count() for count in range(4, 8))
        sizes = (node * count for count in itertools.chain((1, 2, 3), more))
        yield from itertools.takewhile(lambda size: size <= _MOST_DEVICES, sizes)
