"""`piper-plan`."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from piper.cli.command import command, new_app
from piper.cli.flags import JOB_FLAGS, STRATEGY_FLAGS, Flag, numbers, option
from piper.cli.output import Report
from piper.cli.requests import Request
from piper.errors import InputError
from piper.progress import note
from tune.defaults import MTBF_HOURS, PLAN_OUT, PLAN_TRIALS, RESTART_MINUTES

if TYPE_CHECKING:
    from piper.job import Job

app = new_app()

_FLAGS = [flag for flag in JOB_FLAGS if flag.key not in ("cluster.profile", "cluster.devices")]
_TOKENS = Flag("train.tokens", str, "Tokens to train on, such as 2T or 300B.")
_MOST_OPTIONS, _MOST_DEVICES = 64, 2**20


@app.command()
@command(_TOKENS, *_FLAGS, *STRATEGY_FLAGS)
def plan(
    request: Request,
    profile: Annotated[
        list[str] | None, option("P", "A GPU such as h100, or a file. Give it for each kind.")
    ] = None,
    devices: Annotated[str | None, option("N,N,...", "Consider only these sizes.")] = None,
    price: Annotated[
        list[str] | None, option("P=2.5", "What an hour of one such GPU costs you.")
    ] = None,
    days: Annotated[float | None, option("D", "Find the cheapest way to finish by then.")] = None,
    mtbf_hours: Annotated[
        float, option("H", "Mean time between the failures of one GPU, or inf.")
    ] = MTBF_HOURS,
    restart_minutes: Annotated[
        float, option("M", "From a failure until training goes on.")
    ] = RESTART_MINUTES,
    checkpoint_seconds: Annotated[
        float | None, option("S", "How long a checkpoint stops training. By default by its size.")
    ] = None,
    trials: Annotated[int, option("N", "Strategies to simulate for each option.")] = PLAN_TRIALS,
    cores: Annotated[int | None, option("N", "Cores for the searches. By default all.")] = None,
    out: Annotated[Path, option("DIR", "For the page and the job files.")] = Path(PLAN_OUT),
) -> Report:
    """Find the smallest cluster that a job fits on. With --tokens, compare days and costs."""
    sizes = sorted({*numbers("--devices", devices)})
    names = [*dict.fromkeys(name for given in profile or () for name in _names(given))]
    if not all(1 <= size <= _MOST_DEVICES for size in sizes):
        raise InputError(f"--devices must be numbers from 1 to {_MOST_DEVICES}: {devices}.")
    if max(len(sizes), 4) * max(len(names), 1) > _MOST_OPTIONS:
        raise InputError(f"A plan has at most {_MOST_OPTIONS} options. Give fewer sizes or GPUs.")
    if min(trials, 1 if cores is None else cores) < 1:
        raise InputError("--trials and --cores must be 1 or more.")

    from tune.plan.outages import Outages

    outages = Outages(mtbf_hours, restart_minutes, checkpoint_seconds)
    unnamed: list[str | None] = [None]
    jobs = _priced(
        [_job(request, name, sizes, len(names) > 1) for name in [*names] or unnamed], price or []
    )
    if (trials, cores) != (PLAN_TRIALS, None) and not jobs[0].train.tokens:
        raise InputError(
            "--trials and --cores are for the searches of a run, so give --tokens too. Whether a "
            "job fits is found without a search."
        )

    from tune.plan import files
    from tune.plan.planning import plan_jobs
    from tune.plan.summary import summary

    files.prepare(jobs[0], out)
    found = plan_jobs(jobs, sizes, days, outages, trials, cores)
    files.write(found, out)
    return Report(found.as_dict(), [*summary(found, out)])


def _names(given: str) -> list[str]:
    return [given] if given.endswith(".json") else given.replace(",", " ").split() or [given]


def _job(request: Request, profile: str | None, sizes: list[int], several: bool) -> "Job":
    """A job's own price is that of its own profile. Without one, it is none of `several`'s."""
    keys = {**request.overrides, **({} if profile is None else {"cluster.profile": profile})}
    try:
        job, _ = dataclasses.replace(request, overrides=keys).search(None)
    except InputError:
        if not (request.source and sizes):
            raise
        keys["cluster.devices"] = sizes[-1]  # the file may not say
        job, _ = dataclasses.replace(request, overrides=keys).search(None)
    if job.cluster.price_per_hour is not None and request.file and profile:
        from piper.job.load import tables_of

        own = tables_of(request.file, {})[0]["cluster"].get("profile", "" if several else profile)
        if Path(own).name.lower() != Path(profile).name.lower():
            note(f"The job's price_per_hour is not taken for {profile}, which it does not name.")
            return job.changed(cluster={"price_per_hour": None})
    return job


def _priced(jobs: list["Job"], prices: list[str]) -> list["Job"]:
    from piper.job.cluster import stored_profile

    if prices and not jobs[0].train.tokens:
        raise InputError("--price needs to know how long the run is. Give --tokens, such as 2T.")
    for given in prices:
        name, _, text = given.rpartition("=")
        try:
            price = float(text.strip().removeprefix("$"))
        except ValueError:
            price = math.nan
        if not 0 <= price <= 1e9 or (not name and len(jobs) > 1):
            raise InputError(f"--price takes a GPU and its price, such as h100=2.5, not {given!r}.")
        known = [(stored_profile(job).name, Path(job.cluster.profile).name) for job in jobs]
        meant = [not name or Path(name).name.lower() in map(str.lower, names) for names in known]
        if not any(meant):
            raise InputError(f"--price names {name}, which is no --profile of this plan. Add it.")
        jobs = [
            job.changed(cluster={"price_per_hour": price}) if is_meant else job
            for job, is_meant in zip(jobs, meant, strict=True)
        ]
    return jobs
