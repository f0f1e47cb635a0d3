"""The folder `launch/`: a job's strategy as its framework's own configuration."""

import contextlib
from pathlib import Path

from piper.errors import InputError
from piper.files import prepare_folder, write_text, writing
from piper.frameworks.changes import DIFF_FILE, Written, written
from piper.frameworks.common.rules import facts_of
from piper.frameworks.common.writing import Setup
from piper.frameworks.dialects import unsaid
from piper.frameworks.launches import SCRIPTS
from piper.frameworks.options import Options
from piper.inputs.text import shown
from piper.ir.plan import Program
from piper.job.job import Job
from piper.job.launches.limits import broken_rules, dialect_of, own_reading, refusal
from piper.schedules.strategy import Strategy
from piper.schedules.torch_csv import CSV_FILE, schedule_csv

FOLDER = "launch"
_ALL_FILES = (
    *SCRIPTS,
    DIFF_FILE,
    CSV_FILE,
    "deepspeed.json",
    "accelerate.yaml",
    "axolotl.yaml",
    "fsdp.json",
    "torchtitan.toml",
    "piper_job.py",
)


def prepare_launch(job: Job, out: Path) -> None:
    """Find out now whether the files can be written, and that none of them is an input."""
    folder = (out / FOLDER).resolve()
    for path in job.reading.launch.files.texts if job.reading else ():
        if path.resolve().parent == folder and path.name in _ALL_FILES:
            raise InputError(
                f"The job reads {shown(path)}, which would be overwritten. Give another --out."
            )
    if not (dialect := dialect_of(job)):
        return
    train = job.train
    if what := unsaid(
        dialect.framework, bool(job.model.lora), train.optimizer, bool(train.epochs), train.packing
    ):
        raise InputError(
            f"Piper cannot write a launch of {dialect.rules.title} with {what}. Without --out, "
            "piper-sim simulates the job as it is."
        )
    if folder.exists():
        prepare_folder(folder, *_ALL_FILES)


def launch_files(
    job: Job, strategy: Strategy, program: Program, devices_per_node: int, out: Path
) -> Written | None:
    """None for a framework that is only simulated. What the framework cannot run is refused."""
    if (dialect := dialect_of(job, strategy)) is None:
        return None
    reading, framework = own_reading(job), job.train.other_framework
    if faults := broken_rules(job, strategy, program):
        raise InputError(refusal(job, faults))
    if job.source.seq_len is None:
        raise InputError(
            f"{dialect.rules.title} takes a preset or a Hugging Face model, not {job.name}."
        )
    csv = None
    with contextlib.suppress(InputError):  # the writer says so, if it needs one
        csv = schedule_csv(program) if strategy.pp > 1 else None
    setup = Setup(
        job.model.name,
        job.model.shape,
        job.source.shape,
        job.source.seq_len,
        job.dtype or "fp32",
        job.grad_dtype or "fp32",
        program.global_batch,
        devices_per_node,
        strategy.model_copy(update={"stage_layers": facts_of(strategy, program)["stage_layers"]}),
        framework.options if framework else Options(),
        job.train.model_dump(exclude_none=True) | {"lr": job.train.base_lr},
        csv,
        (out / FOLDER).resolve(),
        job.model.lora.model_dump(exclude_none=True) if job.model.lora else None,
    )
    return written(dialect, setup, reading)


def write_launch(found: Written | None, out: Path) -> None:
    """Files of an earlier strategy go, since they would pass for this one's."""
    folder = out / FOLDER
    with writing(f"to {folder}"):
        for name in {*_ALL_FILES} - {*(found.files if found else ())} if folder.is_dir() else ():
            (folder / name).unlink(missing_ok=True)
        for name, text in found.files.items() if found else ():
            folder.mkdir(exist_ok=True)
            write_text(folder / name, text)
            if name in SCRIPTS:
                (folder / name).chmod((folder / name).stat().st_mode | 0o111)
