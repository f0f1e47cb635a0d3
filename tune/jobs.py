"""Tuning a job from end to end: search, validate, and write the winner."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from optuna.storages import BaseStorage

from piper.collector import collector_seldom
from piper.errors import InputError, RunError
from piper.job import Job
from piper.job.tables import LOCAL
from piper.machine import usable_cores
from piper.progress import note, notes_once
from piper.schedules.strategy import Strategy
from tune.baseline.gains import on_piper, switches
from tune.baseline.preparing import baseline_of, calibrated, check_alike, with_overlaps
from tune.defaults import STUDY, VALIDATE
from tune.report import outputs
from tune.report.outputs import with_launch
from tune.report.pictures import write_pictures
from tune.result import Result, Size
from tune.search.journal import journal_at
from tune.search.loop import Budget
from tune.search.processes import start_server
from tune.searching import searched
from tune.setting import TuningSetup, setting_of
from tune.validate.validator import Validator

_MOST_DEVICES = 2**20
# From so many devices on, a search is likely to be worth processes, whatever its model.
_LARGE_CLUSTER = 64


@collector_seldom()
@notes_once()
def tune_job(
    job: Job,
    *,
    trials: int | None = None,
    validate: int = VALIDATE,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    time_budget: float | None = None,
    cores: int | None = None,
    sizes: Sequence[int] = (),
    launcher: str | None = None,
    address: str | None = None,
    baseline: Job | None = None,
) -> Result:
    """Search, and run the best `validate` candidates. The options are those of `piper-tune`.

    With `out`, the study is stored and resumed there, and the winner is written.
    """
    _check_numbers(trials=(trials, 0), validate=(validate, 0), seed=(seed, 0), cores=(cores, 1))
    budget = _budget(trials, time_budget, cores, validate)
    budget = replace(budget, address=address, cores=cores or _MOST_DEVICES) if address else budget
    job, sizes = _sized(job, sizes)
    job.steps_for_tokens()
    folder = None if out is None else Path(out)
    # Workers that only time kernels need no Ray, and plain processes start sooner.
    launcher = launcher or (None if validate or address else "spawn")
    if baseline:
        check_alike(job, baseline)
    with contextlib.ExitStack() as stack:
        storage = stack.enter_context(_storage(job, folder))
        is_large = job.cluster.profile != LOCAL and (job.cluster.devices or 0) >= _LARGE_CLUSTER
        if is_large and budget.cores > 1 and trials != 0 and not address:
            start_server()
        job, logged = calibrated(job, folder)
        setting = stack.enter_context(setting_of(job, launcher, address, _start(job, baseline)))
        own = rival = None
        if baseline:
            own = baseline_of(setting, baseline, logged)
            setting, rival = with_overlaps(setting, own)
        validator = Validator(setting) if validate else None
        budget = replace(budget, cores=1) if setting.measure else budget  # the workers have them
        others = [size for size in sizes if size != setting.problem.devices]
        has_more = bool(baseline and setting.problem.framework)
        result = searched(
            setting, _share(budget, 1 + len(others) + has_more / 4), seed, storage, rival
        )
        result = replace(result, baseline=own, skipped=validator.mismatch if validator else None)
        if has_more:
            ours = on_piper(setting, result.best, _share(budget, 1 + 4 * len(others)), seed)
            result = replace(
                result, on_piper=ours, notes=(*result.notes, *switches(setting, result.best))
            )
        bill = setting.job.bill(result.best.predicted.step_seconds, result.devices)
        result = replace(result, notes=(*result.notes, *filter(None, [bill])))
        result = with_launch(setting.job, result, folder) if folder else result
        _write(setting.job, result, folder)  # so that what follows may be interrupted
        if sizes:
            found = [Size(result.devices, result.best, cut_short=result.cut_short)]
            for at, size in enumerate(others):
                share = _share(budget, len(others) - at)
                found.append(_other_size(setting, size, share, seed, storage, folder))
            result = replace(result, sizes=tuple(sorted(found, key=lambda size: size.devices)))
        if validator:
            result = validator.proved(result, validate)
        if sizes or (validator and not validator.mismatch):
            _write(setting.job, result, folder)
        if folder:
            write_pictures(result, folder)
        _require_a_run(result)
    return result


def _start(job: Job, baseline: Job | None) -> Strategy | None:
    """The baseline's strategy, if it is one for the job's framework."""
    if baseline is None or baseline.train.framework != job.train.framework:
        return None
    strategy = baseline.fixed_strategy(job.cluster.devices)
    return None if strategy.directives else strategy


def _check_numbers(**numbers: tuple[int | None, int]) -> None:
    for name, (value, least) in numbers.items():
        if value is not None and (type(value) is not int or not least <= value < 2**32):
            raise InputError(
                f"--{name} must be a whole number from {least} to {2**32 - 1}, not {value!r}."
            )


def _budget(trials: int | None, seconds: float | None, cores: int | None, places: int) -> Budget:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise InputError(f"--time-budget must be a positive number of seconds, not {seconds!r}.")
    budget = Budget.usual() if trials is None and seconds is None else Budget(math.inf)
    return replace(
        budget,
        simulations=budget.simulations if trials is None else trials,
        deadline=time.monotonic() + (seconds or math.inf),
        cores=cores or usable_cores(),
        places=places,
    )


def _share(budget: Budget, searches: float) -> Budget:
    now = time.monotonic()
    return replace(budget, deadline=now + (budget.deadline - now) / searches)


def _sized(job: Job, sizes: Sequence[int]) -> tuple[Job, list[int]]:
    """A job that names no number of devices takes the largest of `sizes`."""
    if not sizes:
        return job, []
    if not all(type(size) is int and 1 <= size <= _MOST_DEVICES for size in sizes):
        raise InputError(f"--sizes must be numbers of devices from 1 to {_MOST_DEVICES}: {sizes}.")
    if "directives" in job.strategy:
        raise InputError("A directive file names its devices, so --sizes cannot vary them.")
    if job.cluster.profile == LOCAL:
        raise InputError(
            "--sizes needs a profile of a cluster, and 'local' is this machine alone. Give "
            "--profile a shipped one, or a file from piper-profile measure."
        )
    return job.changed(cluster={"devices": job.cluster.devices or max(sizes)}), sorted({*sizes})


@contextlib.contextmanager
def _storage(job: Job, folder: Path | None) -> Iterator[BaseStorage | None]:
    if folder is None:
        yield None
        return
    outputs.prepare(job, folder)
    with journal_at(folder / STUDY) as storage:
        try:
            yield storage
        except KeyboardInterrupt:
            if storage.get_all_studies():
                note(f"The trials so far are in {folder / STUDY}. The same command goes on.")
            raise


def _other_size(
    setting: TuningSetup,
    devices: int,
    budget: Budget,
    seed: int,
    storage: BaseStorage | None,
    folder: Path | None,
) -> Size:
    """The same global batch on another number of devices, in simulation alone."""
    job, problem = setting.job, replace(setting.problem, devices=devices)
    job = job.changed(cluster={"devices": devices}, train={"global_batch": job.global_batch})
    try:
        result = searched(replace(setting, job=job, problem=problem), budget, seed, storage)
    except InputError as error:
        return Size(devices, None, str(error).removeprefix(f"{job.places.of('')}: "))
    if folder:
        outputs.prepare(job, folder / f"{devices}-devices")
        result = with_launch(job, result, folder / f"{devices}-devices")
        outputs.write(job, result, folder / f"{devices}-devices")
    return Size(devices, result.best, cut_short=result.cut_short)


def _write(job: Job, result: Result, folder: Path | None) -> None:
    if folder:
        outputs.write(job, result, folder)


def _require_a_run(result: Result) -> None:
    failed = [candidate for candidate in result.candidates if candidate.failure]
    if failed and not any(candidate.measured for candidate in result.candidates):
        for candidate in failed:
            note(f"{candidate.strategy}: {candidate.failure}")
        raise RunError(
            "Every candidate that was run failed, for the reasons above. "
            "Try more with --validate, or only simulate with --validate 0."
        )
