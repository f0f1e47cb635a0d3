"""A model that a user's function builds."""

import inspect
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from piper.capture.batch import Batch, BatchForm, input_name, named
from piper.capture.huggingface import pretrained_modules
from piper.capture.subject import Subject
from piper.errors import InputError
from piper.inputs.user_code import UserFunction
from piper.job.keys import unknown_key
from piper.job.models.data_inputs import with_inputs_of_data, with_positions
from piper.job.models.source import Source
from piper.job.spec import JobSpec
from piper.job.tables import ModelTable
from piper.training.storage.pretrained import Found

_TOKEN_INPUTS = ("input_ids", "tokens")


class FunctionSource(Source):
    """The function is called once, and its model serves both to simulate and to run."""

    def __init__(self, job: JobSpec) -> None:
        super().__init__(job)
        self._check_keys()
        file, name = job.model.function or ("", "")
        self._function = UserFunction(Path(file), name, job.model.args or {})
        with self.seeded():
            random.seed(job.train.seed)
            np.random.seed(job.train.seed % 2**32)
            self._module, batch = self._call()
        with job.places.blame("model.name"):
            batch = self._global(batch)
            if job.dtype:
                self._module.to(self.weight_dtype)
            self._batch = with_inputs_of_data(job, self._module, batch)
        self._batch, self._module = with_positions(job, self._batch), self.adapted(self._module)
        for inner in pretrained_modules(self._module)[:1]:
            folder, vocab = Path(inner.name_or_path), getattr(inner.config, "vocab_size", None)
            is_of_bytes = vocab == 256 and folder.is_dir() and not any(folder.glob("tokenizer*"))
            self.tokenizer = None if is_of_bytes else inner.name_or_path or None
        self.seq_len = self._tokens_per_sample()
        self._subject: Subject | None = None

    def subject(self, real_weights: bool) -> Subject:
        self._subject = self._subject or self.captured(self._module, self._batch)
        return self._subject

    def recaptured(self, subject: Subject) -> Subject:
        return self.captured(subject.module, self._batch)

    def origin(self, found: Found) -> str:
        if found or all(weight.is_meta for weight in self._module.parameters()):
            return super().origin(found)
        return f"the weights that {self._function} gives it"

    def example(self) -> Batch:
        return self._batch

    batch = example

    def _check_keys(self) -> None:
        job, fix = self.job, "The function's arguments go under [model.args]."
        for key in job.model.shape:
            error = unknown_key(job.places, "model", key, ModelTable.model_fields)
            raise InputError(f"{error} {fix}")
        if job.model.seq_len:
            raise job.places.error("model.seq_len", f"the example batch sets seq_len. {fix}")

    def _call(self) -> tuple[nn.Module, Batch]:
        self._function.check(self.job.places, "model.name", "model.args")
        match result := self._function():
            case (nn.Module() as module, batch):
                return module, batch
        raise InputError(
            f"{self._function} must return (model, example_batch), where the model is a "
            f"torch.nn.Module. It returned a {type(result).__name__}."
        )

    def _global(self, batch: Batch) -> Batch:
        """`batch` in the job's type, with its rows repeated or cut to the job's size."""
        form = BatchForm.of(batch, self.job.model.broadcast or ())
        rows = torch.arange(self.job.global_batch or form.samples) % form.samples
        inputs = named(batch)
        for name, tensor in inputs.items():
            if self.job.dtype and tensor.is_floating_point():
                tensor = tensor.to(self.weight_dtype)
            inputs[name] = tensor if name in form.broadcast else tensor[rows]
        return form.as_given(inputs)

    def _tokens_per_sample(self) -> int | None:
        keys: list[Any] = list(_TOKEN_INPUTS)
        positions = list(inspect.signature(self._module.forward).parameters)
        keys += [positions.index(key) for key in _TOKEN_INPUTS if key in positions]
        inputs = named(self._batch)
        found = [inputs[input_name(key)] for key in keys if input_name(key) in inputs]
        return next((t.shape[1] for t in found if t.ndim == 2 and not t.is_floating_point()), None)
