"""A run's metrics in TensorBoard, and in Weights & Biases."""

import contextlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from piper.errors import InputError, cause_of
from piper.files import write_text
from piper.job import Job
from piper.releases import optional

_NAMES = {
    "loss": "train/loss",
    "grad_norm": "train/grad_norm",
    "lr": "train/lr",
    "skipped": "train/skipped",
    "tokens_seen": "train/tokens_seen",
    "epoch": "train/epoch",
    "eval_loss": "eval/loss",
    "elapsed_seconds": "time/elapsed_seconds",
    "step_seconds": "time/step_seconds",
    "predicted_step_seconds": "time/predicted_step_seconds",
    "samples_per_second": "speed/samples_per_second",
    "tokens_per_second": "speed/tokens_per_second",
    "mfu": "speed/mfu",
}
_BESIDE = [_NAMES["step_seconds"], _NAMES["predicted_step_seconds"]]
_FLUSH_SECONDS = 10


class Dashboard(Protocol):
    def rewind(self, step: int) -> None:
        """The steps after this one will be taken again."""

    def add(self, step: int, scalars: Mapping[str, float]) -> None: ...


def scalars_of(record: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(record[key]) for key, name in _NAMES.items() if record.get(key) is not None}


def check_dashboards(job: Job, out: Path | None) -> None:
    with job.places.blame("train.log_to"):
        for name in job.train.log_to or ():
            optional(name, f'log_to = "{name}"')
            if out is None:
                raise InputError("the logs need a folder. Give --out.")


def dashboards(job: Job, out: Path, held: contextlib.ExitStack) -> list[Dashboard]:
    """They stay open until `held` is closed."""
    names, opened = job.train.log_to or (), list[Dashboard]()
    if "tensorboard" in names:
        opened.append(held.enter_context(contextlib.closing(_TensorBoard(out / "tensorboard"))))
    if "wandb" in names:
        with job.places.blame("train.log_to"):
            opened.append(_WeightsAndBiases(job, out, held))
    return opened


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def rewind(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        self._writer = SummaryWriter(self._folder, purge_step=step + 1, flush_secs=_FLUSH_SECONDS)
        self._writer.add_custom_scalars_multilinechart(_BESIDE, "time", "measured and predicted")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class _WeightsAndBiases:
    """The run's id is kept in its folder, so that a resumed run goes on in the same charts."""

    def __init__(self, job: Job, out: Path, held: contextlib.ExitStack) -> None:
        wandb, file = optional("wandb", "Weights & Biases"), out / "wandb-run-id.txt"
        run_id = file.read_text().strip() if file.exists() else None
        run_id = os.environ.get("WANDB_RUN_ID") or run_id or uuid.uuid4().hex[:12]
        tables = {
            name: getattr(job, name).model_dump(exclude_none=True)
            for name in ("model", "cluster", "train")
        }
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "piper"),
                id=run_id,
                resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow",
                dir=out,
                config=tables | {"strategy": job.strategy},
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start: {cause_of(error)}. Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from None
        held.enter_context(self._run)
        write_text(file, f"{run_id}\n")
        # Its own step may never go back, as ours does after a restart.
        self._run.define_metric("*", step_metric="step")

    def rewind(self, step: int) -> None:
        """It keeps both the earlier and the later figures."""

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        self._run.log({**scalars, "step": step})
