"""All that a run checks and makes before it starts a worker, the cheapest first."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from piper.capture.subject import Subject
from piper.cli import plans
from piper.cli.running.loop import Loop
from piper.cli.running.metrics import METRICS_FILE, Metrics
from piper.cli.running.resuming import Checkpoints, checkpoint_folder
from piper.cluster import is_local
from piper.errors import InputError
from piper.files import prepare_folder, sole_use
from piper.ir.plan import Program
from piper.job import Job
from piper.job.cluster import on_this_host
from piper.job.data import JobData, job_data
from piper.job.optimizer import check_groups
from piper.job.tables import LOCAL
from piper.machine import check_devices, gpu_count, local_kind
from piper.progress import note, progress
from piper.report import results
from piper.schedules.strategy import Strategy
from piper.training import capacity
from piper.training.evaluation import Evaluation
from piper.training.storage.export import is_export, weight_files
from piper.training.storage.pretrained import INDEX_FILE, WEIGHTS_FILE, Found


@dataclass(frozen=True)
class RunOptions:
    """The command's flags."""

    out: Path | None
    resume: Path | None
    device: str | None
    launcher: str | None
    address: str | None
    report: bool
    kernels: bool


@dataclass(frozen=True)
class Prepared:
    """`device` is None where it is for the cluster to say."""

    job: Job
    subject: Subject
    program: Program
    pretrained: Found
    device: str | None
    loop: Loop


def prepare(
    job: Job, strategy: Strategy, options: RunOptions, held: contextlib.ExitStack
) -> Prepared:
    """The run has its folders to itself until `held` is closed."""
    out, here, devices = options.out, is_local(options.address), job.cluster.devices
    if options.kernels and not (out and options.report):
        raise InputError("--kernels adds to the report. Give --out, and not --no-report.")
    device = options.device
    if here:
        job, device = _on_this_machine(job, options, devices or strategy.devices, "cluster.devices")
    series = _claim_folders(job, options, held)
    blank, program = plans.compiled(job, strategy)
    check_groups(job, blank.module)
    if here:
        _, device = _on_this_machine(job, options, program.devices, "")
        if options.device is None and device == "cpu" and gpu_count():
            note(f"This host has one GPU, so the {program.devices} devices are CPU ranks.")
        with job.places.blame(""):
            capacity.check_memory(blank, program, job.train.optimizer_states, device == "cuda")
    if out is not None:
        capacity.check_space(out, blank)
    with progress("Reading the data") if job.train.data else contextlib.nullcontext():
        data = job_data(job.source, blank)
    validation = _validation(job, blank, program) if job.train.eval_data else None
    with progress("Finding the weights"):
        subject, pretrained = job.source.starting_point(blank)
    checkpoints = Checkpoints(job, data, pretrained, series, options.resume)
    if subject.model is not blank.model:
        program = job.compile(subject, strategy)
    if not checkpoints.resumes:
        note(f"The model begins with {job.source.origin(pretrained)}.")
    _forewarn(job, out, checkpoints)
    if out is not None:
        results.keep_others(out, "run")
    timeline = out is not None and options.report
    loop = Loop(job, data, validation, checkpoints, Metrics(out), timeline, options.kernels)
    return Prepared(job, subject, program, pretrained, device, loop)


def _forewarn(job: Job, out: Path | None, checkpoints: Checkpoints) -> None:
    if not job.train.data:
        stand_in = "random tokens" if job.source.example() is None else "its example batch alone"
        note(f"The job names no data, so it trains on {stand_in}. Give some with --data.")
    if out is None and not checkpoints.in_use:
        note("The trained weights will not be saved. To keep them, give --out DIR.")
    if out is not None and not checkpoints.resumes and weight_files(out):
        note(
            f"warning: {out} holds a run's weights, but no checkpoint to go on from. This run "
            "starts afresh, and replaces the weights when it ends."
        )


def _on_this_machine(job: Job, options: RunOptions, devices: int, key: str) -> tuple[Job, str]:
    """A `local` job runs on the devices that piper-tune and piper-sim took it to be for."""
    device = options.device or local_kind()
    if options.device != "cuda" and gpu_count() and job.cluster.profile == LOCAL:
        device = options.device or local_kind(devices)
        job, _ = on_this_host(job, devices)
    with job.places.blame(key):
        check_devices(devices, device)
    return job, device


def _claim_folders(job: Job, options: RunOptions, held: contextlib.ExitStack) -> Path | None:
    series, folders, train = checkpoint_folder(job, options.out), set(), job.train
    if out := options.out:
        if out.resolve() in _model_folders(job):
            raise InputError(f"{out} holds the model's own files. Give --out another folder.")
        reports = results.RUN_FILES if options.report else ()
        prepare_folder(out, results.RESULT_FILE, WEIGHTS_FILE, METRICS_FILE, *reports)
        for path in weight_files(out):
            if path.name != INDEX_FILE and not is_export(path):
                raise InputError(
                    f"{path} is not from Piper, and the run would replace it. Give --out another "
                    "folder, or move the file away."
                )
        folders.add(out.resolve())
    if series and (train.checkpoint_dir or train.checkpoint_every or train.checkpoint_minutes):
        with job.places.blame("train.checkpoint_dir"):
            prepare_folder(series)
        folders.add(series.resolve())
    for folder in folders:  # two runs in one would delete each other's checkpoints
        refusal = f"Another run is using {folder}. Give this one its own."
        held.enter_context(sole_use(folder, refusal))
    return series


def _model_folders(job: Job) -> list[Path]:
    names = [job.model.weights, None if job.model.function else job.model.name]
    paths = [Path(name) for name in names if name and Path(name).is_absolute()]
    return [path if path.is_dir() else path.parent for path in paths]


def _validation(job: Job, subject: Subject, program: Program) -> tuple[Evaluation, JobData]:
    with progress("Compiling the evaluation"):
        data = job_data(job.source, subject, "eval_data")
        if next(data.once(), None) is None:
            message = f"it has fewer samples than one batch of {program.global_batch}. Add some."
            raise job.places.error("train.eval_data", message)
        return Evaluation.of(subject, program, lambda: job.source.recaptured(subject)), data
