"""From a job on several kinds of GPU to a plan."""

import contextlib
import functools
import itertools
import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import optuna

from piper.capture.subject import Subject
from piper.collector import collector_seldom
from piper.errors import InputError
from piper.job import Job
from piper.job.tables import LOCAL
from piper.machine import usable_cores
from piper.progress import notes_once, progress
from piper.text import seconds_text
from tune.candidates import Candidate
from tune.plan.clusters import Clusters, state_of
from tune.plan.fitting import smallest
from tune.plan.options import Option, Unfit
from tune.plan.outages import Outages
from tune.plan.shortfalls import too_few
from tune.search.loop import Budget, search
from tune.search.processes import Processes, packed, room_for_processes
from tune.space.problem import Problem

_USUAL_STEP_TOKENS, _LEAST_STEPS = 2**22, 1000
# Without sizes or a deadline, the smallest of four sizes takes at most about so many days.
_SIZES, _LONGEST_DAYS = 4, 120
_WORTH_PROCESSES_CHUNKS = 1000
# A run that failures would make so many times as long is taken never to end.
_ENDLESS = 100
_SIZED_FIELDS = ("dp", "microbatches")
_NO_OFFLOAD = "Nothing is offloaded. With --offload optimizer, fewer GPUs may do."


@dataclass(frozen=True)
class Plan:
    """`smallest` has one entry for each kind of GPU. `deadline` is in days."""

    job: Job
    smallest: tuple[Option | Unfit, ...]
    options: tuple[Option, ...]
    unfit: tuple[Unfit, ...]
    outages: Outages
    deadline: float | None
    notes: tuple[str, ...]

    @property
    def fitting(self) -> list[Option]:
        return [each for each in (*self.smallest, *self.options) if isinstance(each, Option)]

    @property
    def has_prices(self) -> bool:
        return bool(self.options) and all(each.cost is not None for each in self.options)

    @property
    def cheapest(self) -> Option | None:
        """Among those that meet the deadline. Without prices, the one with the fewest GPU-hours."""
        timely = (each for each in self.options if each.days <= (self.deadline or math.inf))
        return min(timely, key=self.outlay, default=None)

    def outlay(self, option: Option) -> float:
        return (option.cost or 0.0) if self.has_prices else option.gpu_hours

    def as_dict(self) -> dict[str, Any]:
        return {
            "model": self.job.name,
            "framework": self.job.train.framework,
            "tokens": self.job.train.tokens,
            "deadline_days": self.deadline,
            "smallest": [each.as_dict() for each in self.smallest],
            "options": [each.as_dict() for each in self.options],
            "unfit": [each.as_dict() for each in self.unfit],
            "cheapest": self.cheapest and self.cheapest.as_dict(),
            "assumed": vars(self.outages),
            "notes": [*self.notes],
        }


@collector_seldom()
@notes_once()
def plan_jobs(
    jobs: Sequence[Job],
    sizes: Sequence[int],
    deadline: float | None,
    outages: Outages,
    trials: int,
    cores: int | None = None,
) -> Plan:
    """`jobs` differ only in their profile and price. Each option gets so many `trials`."""
    _check(jobs, deadline)
    if outages != Outages() and not jobs[0].train.tokens:
        raise InputError("Failures and checkpoints are counted over a run. Give --tokens too.")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    notes = [*_left_open(jobs[0], sizes)[1], *_shared_hardware(jobs)]
    if (
        (own := jobs[0].cluster.devices)
        and (sizes or not jobs[0].train.tokens)
        and own not in sizes
    ):
        notes.append(f"The job names {own} GPUs. To plan for that many, give --devices {own}.")
    jobs = [_left_open(job, sizes)[0] for job in jobs]

    @functools.cache
    def subject() -> Subject:
        with progress("Capturing the model"):
            return jobs[0].subject(real_weights=False)

    state = state_of(jobs[0], subject)
    kinds = [Clusters(job, subject, state) for job in jobs]
    if len({kind.name for kind in kinds}) < len(kinds):
        raise InputError("Two profiles have the same name. Give each once, or rename one.")
    if any(not sizes or max(sizes) >= kind.least_devices for kind in kinds):
        subject()
    with progress("Finding the smallest cluster") as task:
        firsts, below = map(
            list, zip(*(smallest(kind, sizes, task) for kind in kinds), strict=True)
        )
    if all(isinstance(first, Unfit) and first.refused for first in firsts):
        raise InputError(f"The job runs on none of the clusters. {firsts[0].reason}")
    firsts = [replace(f, outages=outages) if isinstance(f, Option) else f for f in firsts]
    fewest = min(sizes, default=1)
    if not any(isinstance(first, Option) and first.devices > fewest for first in firsts):
        notes = [note for note in notes if note != _NO_OFFLOAD]
    wanted = [
        (first, devices)
        for first in firsts
        if isinstance(first, Option) and first.steps
        for devices in sizes or _sizes(first, deadline)
        if devices >= first.devices or not sizes
    ]
    found = [*map(_if_it_ends, _searched(wanted, trials, cores or usable_cores()))]
    options = tuple(each for each in found if isinstance(each, Option))
    better = {(each.profile, each.devices): each for each in options}
    firsts = [better.get((f.profile, f.devices), f) if isinstance(f, Option) else f for f in firsts]
    unfit = tuple(each for each in itertools.chain(*below, found) if isinstance(each, Unfit))
    return Plan(jobs[0], tuple(firsts), options, unfit, outages, deadline, tuple(notes))


def _check(jobs: Sequence[Job], deadline: float | None) -> None:
    job = jobs[0]
    if any(each.cluster.profile == LOCAL for each in jobs):
        raise InputError("Name the GPUs to plan for, such as --profile h100 --profile b200.")
    if len({each.dtype for each in jobs}) > 1:
        raise InputError("These profiles have different default precisions. Give --dtype.")
    if "directives" in job.strategy:
        raise InputError("A directive file names its devices, so a plan cannot vary them.")
    if deadline is not None and not 0 < deadline < math.inf:
        raise InputError(f"--days must be a positive number, not {deadline}.")
    if deadline and not job.train.tokens:
        raise InputError("--days needs to know how long the run is. Give --tokens, such as 2T.")
    job.steps_for_tokens()


def _shared_hardware(jobs: Sequence[Job]) -> Iterator[str]:
    own = {"profile", "devices", "price_per_hour"}
    stated = jobs[0].cluster.model_dump(exclude=own, exclude_none=True)
    if stated and len(jobs) > 1:
        keys = ", ".join(f"{key} = {value}" for key, value in stated.items())
        yield f"Every kind of GPU here has {keys}. To vary that, plan each kind on its own."


def _if_it_ends(found: Option | Unfit) -> Option | Unfit:
    if (
        isinstance(found, Unfit)
        or found.losses.failing_seconds < _ENDLESS * found.training_days * 86400
    ):
        return found
    fix = "--mtbf-hours is the time between the failures of one GPU, not of the cluster"
    if found.losses is not found.least_losses:
        fix = "Save more often, or leave the checkpoint interval out of the job"
    between = seconds_text(found.outages.mtbf_hours * 3600 / found.devices)
    reason = f"It would fail every {between}, and hardly ever reach a checkpoint. {fix}."
    return Unfit(found.profile, found.devices, reason)


def _left_open(job: Job, sizes: Sequence[int]) -> tuple[Job, list[str]]:
    """The job as any size of cluster can run it, and what the user should know of that."""
    notes, strategy = [], job.strategy
    if "dp" in strategy and len(sizes) != 1:
        held = [name for name in _SIZED_FIELDS if name in strategy]
        strategy = {name: value for name, value in strategy.items() if name not in held}
        notes.append(f"Left to the search, as the size of the cluster varies: {', '.join(held)}.")
    if (
        "offload" not in strategy
        and "offload" not in job.search
        and "offload_layers" not in strategy
    ):
        strategy = {**strategy, "offload": []}
        notes.append(_NO_OFFLOAD)
    if (
        (tokens := job.train.tokens)
        and (length := job.source.seq_len)
        and not job.train.global_batch
    ):
        samples = max(min(_USUAL_STEP_TOKENS, tokens // _LEAST_STEPS) // length, 8)
        job = job.changed(train={"global_batch": (batch := 1 << samples.bit_length() - 1)})
        notes.append(f"A step is taken to have {batch:,} samples. Give yours with --global-batch.")
    return replace(job, strategy=strategy), notes


def _sizes(first: Option, deadline: float | None) -> list[int]:
    """Sizes that double, from below what the deadline should need; and the job's own."""
    node = first.clusters.cluster.devices_per_node
    need = first.training_days * first.devices / (2 * deadline if deadline else _LONGEST_DAYS)
    doubling = [
        size for size in first.clusters.sizes() if size < node or (size // node).bit_count() == 1
    ]
    sizes = [size for size in doubling if size >= max(first.devices, need)] or doubling[-1:]
    own = first.clusters.job.cluster.devices
    return sorted({*sizes[:_SIZES], *filter(None, [own])})


def _searched(
    wanted: Sequence[tuple[Option, int]], trials: int, cores: int
) -> Iterator[Option | Unfit]:
    """Each size gets a search of its own. Large models' searches share the cores."""
    problems = {
        at: first.clusters.problem_on(devices)
        for at, (first, devices) in enumerate(wanted)
        if devices >= first.devices
    }
    work = sum(len(problem.model.chunks) for problem in problems.values())
    count = min(cores, len(problems), room_for_processes())
    with contextlib.ExitStack() as stack:
        futures = {}
        if count > 1 and work >= _WORTH_PROCESSES_CHUNKS:
            processes = stack.enter_context(contextlib.closing(Processes(count)))
            futures = {
                at: processes.send(_best_of, packed(p), trials) for at, p in problems.items()
            }
        task = stack.enter_context(progress("Searching", len(wanted))) if wanted else None
        for at, (first, devices) in enumerate(wanted):
            if devices < first.clusters.least_devices:
                yield too_few(first.clusters, devices)
            elif at not in problems:
                yield Unfit(first.profile, devices, "No strategy was found that runs and fits.")
            else:
                # A process may lack what the driver has, such as a user's own op.
                future = futures.get(at)
                best = (
                    future.result()
                    if future and not future.exception()
                    else _best(problems[at], trials)
                )
                if isinstance(best, str):
                    yield Unfit(first.profile, devices, best)
                else:
                    yield replace(first, devices=devices, best=best)
            if task:
                task.advance()


def _best(problem: Problem, trials: int) -> Candidate | str:
    """The winner, or why there is none."""
    try:
        found = search(problem, Budget(trials)).candidates
    except InputError as error:
        return str(error)
    return found[0] if found else "No strategy was found that fits."


def _best_of(problem: bytes, trials: int) -> Candidate | str:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return _best(pickle.loads(problem), trials)
