"""`Trainer`: compile a model and a strategy, start the workers, and train."""

import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self

import torch

from piper.capture.batch import Batch, LossWeight
from piper.capture.subject import Subject, capture_subject
from piper.cluster import join_torchrun, start_workers
from piper.compiler.compile import AnyStrategy, compile_subject
from piper.ir.kernels.precision import AnyDtype
from piper.runtime.update.updater import MakeOptimizer
from piper.training.evaluation import Evaluation
from piper.training.optimizers import taken_by_muon, with_muon
from piper.training.storage.pretrained import find_weights
from piper.training.training import AnyPath, StepResult, Training, absolute, check_settings


class Trainer:
    """Trains copies of the model's weights on one worker for each device; `model` is not changed.

    `optimizer` is called on each worker with its `(name, parameter)` pairs. `weights` names
    safetensors files or a checkpoint, from which each worker reads its share. `device` is "cuda" or
    "cpu", and `launcher` "torchrun", "ray" or "spawn"; each defaults to the first that is there.
    `address` is a Ray cluster's, and `timeout` the seconds that a step may take.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        batch: Batch,
        strategy: AnyStrategy,
        optimizer: MakeOptimizer,
        clip_norm: float | None = None,
        *,
        broadcast: Collection[str | int] = (),
        loss_weight: LossWeight | None = None,
        compute_dtype: AnyDtype | None = None,
        grad_dtype: AnyDtype | None = None,
        seed: int = 0,
        weights: AnyPath | None = None,
        device: str | None = None,
        launcher: str | None = None,
        address: str | None = None,
        devices_per_node: int | None = None,
        timeout: float | None = None,
    ) -> None:
        if launcher in (None, "torchrun"):
            join_torchrun()
        options: dict[str, Any] = {
            "broadcast": broadcast,
            "loss_weight": loss_weight,
            "compute_dtype": compute_dtype,
            "grad_dtype": grad_dtype,
        }
        subject = capture_subject(model, batch, **options)
        subject = with_muon(subject, taken_by_muon(optimizer, subject))
        self._capture: Callable[[Batch], Subject] = functools.partial(
            capture_subject, model, **options
        )
        self._evaluation: Evaluation | None = None
        pretrained = None if weights is None else find_weights(model, absolute(weights))
        self.program = compile_subject(subject, strategy)
        check_settings(self.program, optimizer, clip_norm)
        self._pool = start_workers(
            self.program.devices,
            launcher=launcher,
            device=device,
            address=address,
            devices_per_node=devices_per_node,
            timeout=timeout,
        )
        try:
            self._training = Training(
                subject,
                self.program,
                self._pool,
                optimizer=optimizer,
                clip_norm=clip_norm,
                seed=seed,
                pretrained=pretrained,
            )
        except BaseException:
            self._pool.close()
            raise

    @property
    def steps(self) -> int:
        """The steps taken, with those before a loaded checkpoint and those that were skipped."""
        return self._training.steps

    def step(self, batch: Batch, *, lr_factor: float = 1.0) -> StepResult:
        """Train on one global batch, of the shapes that the trainer was made with.

        For this step, each of the optimizer's learning rates is multiplied by `lr_factor`.
        """
        return self._training.step(batch, lr_factor=lr_factor)

    def evaluate(self, batch: Batch) -> float:
        """The loss of one global batch in eval mode, without gradients. It changes nothing.

        The first call compiles the forward passes.
        """
        subject = self._training.subject
        if self._evaluation is None:
            subject.form.checked(batch)
            self._evaluation = Evaluation.of(subject, self.program, lambda: self._capture(batch))
        return self._evaluation.run(self._training, batch).loss

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Whole tensors under the model's own names, ready for `model.load_state_dict`."""
        return self._training.state_dict()

    def save(
        self, folder: AnyPath, *, keep: int | None = None, notes: Mapping[str, Any] | None = None
    ) -> Path:
        """Write a checkpoint of the model, optimizer, step and seed, and return its folder.

        With `keep`, it goes to `folder/step-N`, and only that many stay. `notes` is anything that
        JSON can hold, such as the position in the data.
        """
        return self._training.save(folder, keep=keep, notes=notes)

    def load(self, folder: AnyPath) -> dict[str, Any]:
        """Go on from a checkpoint of any strategy, or the latest of a series. Return its notes.

        If it is damaged or another model's, the trainer stays as it was.
        """
        return self._training.load(folder)

    def export(
        self, folder: AnyPath, *, dtype: AnyDtype | None = None, merge: bool = False
    ) -> None:
        """Write the weights as safetensors; for a Hugging Face model, as `save_pretrained` does.

        Of a peft model it writes the adapter or, with `merge`, the model with the adapter in it.
        `dtype` is by default the model's own type, and for a merged model the one that it came in.
        """
        self._training.export(folder, dtype, merge)

    def close(self) -> None:
        """Stop the workers. The weights go with them."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
