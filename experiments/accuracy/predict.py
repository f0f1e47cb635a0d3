"""Compile a run's job, and simulate its plans under a framework's constants."""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from experiments.accuracy.costs import FrameworkCosts, extra_bytes
from experiments.accuracy.jobs import job_of
from experiments.accuracy.linear import Stretch, stretches
from experiments.accuracy.runs import Setup
from piper.capture.subject import Subject
from piper.ir import instructions as ir
from piper.ir.analysis.memory import peak_bytes
from piper.ir.plan import Entry, Plan, Program
from piper.job.job import Job
from piper.job.tables import ClusterTable, ModelTable, TrainTable
from profiles import Cluster, Profile, load_profile, overlay
from profiles.format import Figure
from sim.planning import compile_for_cluster
from sim.prediction import Prediction, Timeline
from sim.step import simulate

# The A100 with 40 GB has slower memory than the one with 80.
_SMALL_A100_GIB = 40
_SMALL_A100_BYTES_PER_SECOND = 1555e9
# These schedules do not wait for the gradient norm, so a device starts its next step at once.
_UNSYNCHRONISED = ("zb-2p", "zb-h2")


class Estimate(NamedTuple):
    """A run as simulated. `stretches` is filled only for a fit."""

    step_seconds: float
    peak_memory_bytes: int
    fits: bool
    stretches: tuple[Stretch, ...] = ()


def predict(setup: Setup, factors: Mapping[str, float]) -> Estimate:
    return estimate(setup, compiled(setup), factors)


def compiled(setup: Setup) -> Program:
    """A run that does not say what it recomputes is taken to do the least that fits."""
    for recompute in [setup.recompute] if setup.recompute else ["none", "selective", "full"]:
        program = _compiled(replace(setup, recompute=recompute))
        if setup.recompute or _peak_bytes(setup, program) <= _usable_bytes(setup):
            break
    return program


def _peak_bytes(setup: Setup, program: Program) -> int:
    return max(peak_bytes(plan) + extra_bytes(setup, plan) for plan in program.plans)


def _usable_bytes(setup: Setup) -> int:
    return _cluster(job_of(setup)).usable_memory_bytes


def _compiled(setup: Setup) -> Program:
    job = job_of(setup)
    subject = _subject(shape_of(job))
    subject = replace(subject, form=replace(subject.form, samples=job.train.global_batch or 1))
    return compile_for_cluster(subject, job.fixed_strategy(), _cluster(job), quick=True)


def estimate(
    setup: Setup, program: Program, factors: Mapping[str, float], for_fit: bool = False
) -> Estimate:
    cluster = _cluster(job_of(setup))
    costs = FrameworkCosts(cluster, setup, factors)
    program = replace(program, plans=tuple(map(_with_early_receives, program.plans)))
    overlaps_steps = setup.schedule in _UNSYNCHRONISED
    prediction = simulate(program, cluster, costs=costs, timeline=for_fit or overlaps_steps)
    seconds, timeline = prediction.step_seconds, prediction.timeline
    if timeline and overlaps_steps:
        seconds = _period(prediction, timeline)
    peak = max(
        breakdown.peak_memory_bytes + extra_bytes(setup, plan)
        for plan, breakdown in zip(program.plans, prediction.plans, strict=True)
    )
    path = list(timeline.critical_path) if timeline and for_fit else []
    parts = tuple(stretches(prediction, path, costs)) if path else ()
    return Estimate(seconds, peak, peak <= cluster.usable_memory_bytes, parts)


def _with_early_receives(plan: Plan) -> Plan:
    """Each receive before the kernels that precede it, where Piper posts it as late as it can."""
    entries: list[Entry] = []
    place = 0
    for entry in plan.entries:
        if isinstance(entry[0], ir.Receive):
            entries.insert(place, entry)
            place += 1
        else:
            entries.append(entry)
            place = len(entries) - isinstance(entry[0], ir.Block)
    return replace(plan, entries=tuple(entries))


def shape_of(job: Job) -> str:
    """Equal for jobs that share a capture."""
    return job.model.model_dump_json()


@functools.lru_cache(maxsize=4)
def _subject(shape: str) -> Subject:
    job = Job(ModelTable(**json.loads(shape)), ClusterTable(), TrainTable(global_batch=2), {}, {})
    return job.subject(real_weights=False)


def _cluster(job: Job) -> Cluster:
    table = job.cluster
    small = table.profile == "a100" and (table.memory_gib or 80) <= _SMALL_A100_GIB
    profile = _profile(table.profile, small)
    return Cluster(profile, table.devices_per_node, table.memory_gib, table.inter_node_gbps)


@functools.cache
def _profile(name: str, small_a100: bool) -> Profile:
    rate = Figure.of(_SMALL_A100_BYTES_PER_SECOND, "datasheet")
    changes = {"device": {"memory_bytes_per_second": rate}} if small_a100 else {}
    return overlay(load_profile(name), changes)


def _period(prediction: Prediction, timeline: Timeline) -> float:
    """The longest that a device takes from its first pass to its last, plus the update."""
    plans = prediction.program.plans
    starts: dict[int, float] = {}
    ends: dict[int, float] = {}
    for span in timeline.spans:
        instruction, microbatch = plans[span.plan].entries[span.entry]
        if microbatch is not None and isinstance(instruction, ir.Block):
            starts.setdefault(span.plan, span.start)
            ends[span.plan] = span.end
    busiest = max(ends[plan] - starts[plan] for plan in starts)
    return busiest + prediction.step_seconds - max(ends.values())
