"""All that a run checks and makes before it starts a worker, the cheapest first."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

from piper.capture.batch import BatchForm
from piper.capture.subject import Subject
from piper.cli import plans
from piper.cli.running.dashboards import check_dashboards, dashboards
from piper.cli.running.loop import Loop
from piper.cli.running.metrics import METRICS_FILE, Metrics
from piper.cli.running.resuming import Checkpoints, checkpoint_folder
from piper.cluster import is_local
from piper.errors import InputError, several
from piper.files import prepare_folder, sole_use
from piper.ir.plan import Program
from piper.job import Job
from piper.job.cluster import on_this_host
from piper.job.data.batches import JobData, job_data
from piper.job.data.reading import ReadData, read_data
from piper.job.optimizer import check_groups
from piper.job.tables import LOCAL
from piper.machine import check_devices, gpu_count, local_kind
from piper.progress import note, progress
from piper.report import results
from piper.schedules.strategy import Strategy
from piper.training import capacity
from piper.training.evaluation import Evaluation
from piper.training.storage.adapters import adapter_of
from piper.training.storage.export import weight_files
from piper.training.storage.folders import is_ours
from piper.training.storage.pretrained import INDEX_FILE, WEIGHTS_FILE, Found

ADAPTER_FOLDER = "adapter"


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
    data: ReadData | None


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
    check_dashboards(job, out)
    series = _claim_folders(job, options, held)
    read = {key: _read(job, key) for key in ("data", "eval_data") if getattr(job.train, key)}
    if job.train.epochs:
        job = job.with_steps(_steps_for_epochs(job, read["data"].samples))
    blank, program = plans.compiled(job, strategy)
    check_groups(job, blank.module)
    if here:
        _, device = _on_this_machine(job, options, program.devices, "")
        if options.device is None and device == "cpu" and gpu_count():
            note(f"This host has one GPU, so the {program.devices} devices are CPU ranks.")
        with job.places.blame(""):
            capacity.check_memory(blank, program, job.train.optimizer_states, device == "cuda")
    _check_export(job, blank, out)
    data = job_data(job.source, blank, "data", read.get("data"))
    validation = (
        _validation(job, blank, program, read["eval_data"]) if job.train.eval_data else None
    )
    with progress("Finding the weights"):
        subject, pretrained = job.source.starting_point(blank)
    checkpoints = Checkpoints(job, data, subject.module, pretrained, series, options.resume)
    taken, position = checkpoints.progress
    if job.train.epochs and position not in (None, taken * program.global_batch):
        job = job.with_steps(_steps_for_epochs(job, read["data"].samples, taken, position or 0))
    if subject.model is not blank.model:
        program = job.compile(subject, strategy)
    if not checkpoints.resumes:
        note(f"The model begins with {job.source.origin(pretrained)}.")
    _forewarn(job, out, checkpoints)
    if out is not None:
        results.keep_others(out, "run")
    timeline = out is not None and options.report
    metrics = Metrics(out, dashboards(job, out, held) if out else ())
    own = read.get("data")
    loop = Loop(
        job, data, validation, checkpoints, metrics, timeline, options.kernels, own and own.samples
    )
    return Prepared(job, subject, program, pretrained, device, loop, own)


def _read(job: Job, key: str) -> ReadData:
    with progress(f"Reading the {key.replace('eval_', 'evaluation ')}"):
        found = read_data(job.source, key)
    note(f"{'The data has' if key == 'data' else 'The evaluation has'} {found.summary}")
    return found


def _steps_for_epochs(job: Job, samples: int | None, taken: int = 0, position: int = 0) -> int:
    """The steps that were `taken` up to a `position` in the data may have had another batch."""
    if samples is None:
        raise job.places.error("train.epochs", "a stream has no known length. Give steps instead.")
    size = BatchForm.of(job.source.batch(), job.model.broadcast or ()).samples
    left = max((job.train.epochs or 0) * samples - position, 0)
    steps = math.ceil(round(left / size, 9)) or int(not taken)
    count = several(steps, "more step" if taken else "step")
    note(f"epochs = {job.train.epochs:g} takes {count}, at a batch of {size}.")
    return taken + steps


def _check_export(job: Job, subject: Subject, out: Path | None) -> None:
    merges = bool(job.model.lora and job.model.lora.merge)
    if merges and (adapter := adapter_of(subject.module)):
        with job.places.blame("model.lora.merge"):
            adapter.check_merges()
    if out is not None:
        capacity.check_space(out, subject, merges)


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
        exports = [out, *[out / ADAPTER_FOLDER] * bool(job.model.lora and job.model.lora.merge)]
        for folder in (each for each in exports if each.resolve() in _model_folders(job)):
            raise InputError(f"{folder} holds the model's own files. Give --out another folder.")
        reports = results.RUN_FILES if options.report else ()
        prepare_folder(out, results.RESULT_FILE, WEIGHTS_FILE, METRICS_FILE, *reports)
        for path in (path for each in exports if each.is_dir() for path in weight_files(each)):
            if path.name != INDEX_FILE and not is_ours(path):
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


def _validation(
    job: Job, subject: Subject, program: Program, read: ReadData
) -> tuple[Evaluation, JobData]:
    with progress("Compiling the evaluation"):
        data = job_data(job.source, subject, "eval_data", read)
        if next(data.once(), None) is None:
            message = f"it has fewer samples than one batch of {program.global_batch}. Add some."
            raise job.places.error("train.eval_data", message)
        return Evaluation.of(subject, program, lambda: job.source.recaptured(subject)), data
