"""A whole run: start the workers, start them again after a failure, and write the results."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from piper.cli import output, plans
from piper.cli.running import reporting
from piper.cli.running.outlook import predicted
from piper.cli.running.peak import peak_flops_per_second
from piper.cli.running.preparing import ADAPTER_FOLDER, Prepared, RunOptions, prepare
from piper.cli.running.stopping import stoppable
from piper.cluster import Pool, start_workers
from piper.errors import InputError, OutOfMemoryError, RunError, WorkerError, several
from piper.files import json_text, write_text, writing
from piper.ir.kernels.precision import AnyDtype
from piper.job import Job
from piper.job.models.hub import load_tokenizer
from piper.job.tables import BYTES
from piper.progress import note, progress
from piper.report.results import RESULT_FILE, drop_report
from piper.schedules.strategy import Strategy
from piper.text import bytes_text, facts, rates_text, seconds_text
from piper.training.storage.adapters import ADAPTER_FILE, CONFIG_FILE, holds_adapter
from piper.training.storage.folders import is_ours
from piper.training.training import Training
from profiles.capacity import shortage


def train(job: Job, strategy: Strategy, options: RunOptions) -> output.Report:
    with contextlib.ExitStack() as held:
        run = prepare(job, strategy, options, held)
        restarts = 0
        while True:
            try:
                with _started(run, options, restarts) as training:
                    return _trained(run, training, strategy, options, restarts)
            except WorkerError as error:
                in_vain = isinstance(error, OutOfMemoryError) or not run.loop.checkpoints.in_use
                if in_vain or restarts == job.train.max_restarts:
                    raise
                restarts += 1
                note(f"warning: {error}\nRestart {restarts} of {job.train.max_restarts}.")


@contextlib.contextmanager
def _started(run: Prepared, options: RunOptions, restarts: int) -> Iterator[Training]:
    job, devices = run.job, run.program.devices
    with contextlib.ExitStack() as stack:
        with progress(f"Starting {several(devices, 'worker')}"):
            try:
                pool = start_workers(
                    devices,
                    launcher=options.launcher,
                    device=run.device,
                    address=options.address,
                    devices_per_node=job.cluster.devices_per_node,
                    timeout=job.train.timeout,
                )
            except InputError as error:
                if restarts:  # the job was good, so the cluster has changed
                    raise RunError(str(error)) from None
                raise
            stack.enter_context(pool)
            unchecked = pool.placements[0].backend == "nccl" and not restarts
            if unchecked and (warning := shortage(run.program, pool, job.train.optimizer_states)):
                note(f"warning: {warning}")
            run.loop.peak_flops_per_second = peak_flops_per_second(run.program, pool)
            if job.train.log_to and not restarts:
                run.loop.predicted_seconds = _predicted_seconds(run, pool)
            training = Training(
                run.subject,
                run.program,
                pool,
                optimizer=job.optimizer(),
                clip_norm=job.train.clip_norm,
                seed=job.train.seed,
                pretrained=run.pretrained,
            )
        yield training


def _predicted_seconds(run: Prepared, pool: Pool) -> float | None:
    try:
        return predicted(run.job, run.program, pool)[0].step_seconds
    except InputError as error:
        note(f"The logs will have no predicted step time: {error}")
        return None


def _trained(
    run: Prepared, training: Training, strategy: Strategy, options: RunOptions, restarts: int
) -> output.Report:
    job, loop, pool, out = run.job, run.loop, training.pool, options.out
    with stoppable() as stop, loop.run(training, stop):
        result = {
            **loop.measured(training),
            "restarts": restarts,
            "data_samples": run.data and run.data.samples,
            "data_tokens": run.data and run.data.tokens,
            "model": job.name,
            "devices": run.program.devices,
            "device": pool.device_type,
            "strategy": strategy.as_dict(),
        }
        if out is not None:
            _write(run, training, result, out)
    title = plans.title(job, run.program, pool.device_type)
    rows = {"strategy": str(strategy), **_rows(result, len(loop.warm_seconds))}
    if out is not None:
        is_adapter = (out / ADAPTER_FILE).exists()
        rows["written"] = (
            f"the {'adapter' if is_adapter else 'weights'}, {RESULT_FILE} and the metrics, in {out}"
        )
    if out is not None and options.report and loop.results:
        training.close()
        if written := reporting.write_run_report(
            out,
            job,
            run.program,
            pool,
            title=title,
            terms=strategy.terms(),
            result=result,
            timed=loop.timed,
            profiled=loop.profiled,
        ):
            rows["report"] = f"Open {written[0]}"
    return output.Report(result, [f"Measured: {title}", facts(rows)])


def _write(run: Prepared, training: Training, result: dict[str, Any], out: Path) -> None:
    job = run.job
    with progress("Writing the weights"):
        dtype: AnyDtype | None = job.train.export_dtype
        if merges := bool(job.model.lora and job.model.lora.merge):
            training.export(out / ADAPTER_FOLDER)
            # Weights that the library has loaded have lost the type that they came in.
            is_loaded = not any(weight.is_meta for weight in run.subject.module.parameters())
            dtype = dtype or (job.source.stored_dtype if is_loaded else None)
        training.export(out, dtype, merges)
        if not merges and job.source.adapter_folder != (out / ADAPTER_FOLDER).resolve():
            _drop_adapter(out / ADAPTER_FOLDER)
        if job.source.tokenizer and job.tokenizer != BYTES:
            # A job without text need not have one.
            with contextlib.suppress(InputError), writing(f"the tokenizer to {out}"):
                load_tokenizer(job.tokenizer).save_pretrained(out)
    if result["losses"] or not (out / RESULT_FILE).exists():
        drop_report(out)
        write_text(out / RESULT_FILE, json_text(result) + "\n")


def _drop_adapter(folder: Path) -> None:
    """That of an earlier, merged export would pass for this one's."""
    if holds_adapter(folder) and is_ours(folder / ADAPTER_FILE):
        for name in (ADAPTER_FILE, CONFIG_FILE):
            (folder / name).unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()


def _rows(result: dict[str, Any], timed: int) -> dict[str, str]:
    losses, first = result["losses"], result["first_step"]
    if not losses:
        return {"steps": f"all {first - 1} had been taken before. To go on, raise steps or epochs."}
    basis = f"median of {timed} after warm-up" if timed else "still warming up"
    rates = rates_text(result["samples_per_second"], result["tokens_per_second"])
    last = first + len(losses) - 1
    rows = {
        "loss": f"{losses[0]:.4f} at step {first}, {losses[-1]:.4f} at step {last}",
        "step time": f"{seconds_text(result['step_seconds'])} ({basis})",
        "throughput": f"{rates}, MFU {result['mfu']:.1%}",
    }
    for evaluation in result["evaluations"][-1:]:
        rows["evaluation"] = f"loss {evaluation['loss']:.4f} after step {evaluation['step']}"
    if (peak := result["peak_memory_bytes"]) is not None:
        rows["peak memory"] = f"{bytes_text(peak)} on the worst device"
    if result["restarts"]:
        rows["restarts"] = str(result["restarts"])
    if skipped := result["skipped_steps"]:
        rows["warning"] = (
            f"gradients that were not finite cost {several(len(skipped), 'step')}, the first at "
            f"step {skipped[0]}. Try a lower lr."
        )
    return rows
