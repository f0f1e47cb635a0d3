"""The files that a plan leaves."""

import re
from pathlib import Path

from piper.errors import InputError
from piper.files import json_text, prepare_folder, write_text
from piper.job import Job, write_job
from piper.report.files import REPORT_FILE
from piper.report.results import keep_others
from tune.defaults import PLAN
from tune.plan.options import Option
from tune.plan.planning import Plan


def job_file(option: Option) -> str:
    return f"{re.sub(r'[^A-Za-z0-9.-]', '_', option.profile)}-{option.devices}.toml"


def prepare(job: Job, out: Path) -> None:
    if job.places.file and job.places.file.resolve().parent == out.resolve():
        raise InputError(f"The job file is in {out}, and may be overwritten. Give another --out.")
    prepare_folder(out, PLAN, REPORT_FILE)
    keep_others(out, "prediction")


def other_jobs(plan: Plan, out: Path) -> list[str]:
    """The job files in `out` that look like this plan's, and are not."""
    names = (path.name for path in out.glob("*-[0-9]*.toml"))
    return sorted({*names} - {*map(job_file, plan.fitting)})


def write(plan: Plan, out: Path) -> None:
    for option in plan.fitting:
        job, every = option.job, option.steps and option.losses.checkpoint_every
        if every and option.losses is option.least_losses:
            job = job.changed(train={"checkpoint_every": every})
        write_job(job, option.best.strategy, out / job_file(option))
    write_text(out / PLAN, json_text(plan.as_dict()) + "\n")
    if plan.options:
        from tune.plan.page import plan_page  # Plotly is slow to import

        write_text(out / REPORT_FILE, plan_page(plan).html())
    else:
        (out / REPORT_FILE).unlink(missing_ok=True)  # it would pass for this plan's
