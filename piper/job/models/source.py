"""What the three kinds of model have in common."""

import abc
import contextlib
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from piper.capture.batch import Batch
from piper.capture.documents import check_keeps_documents_apart
from piper.capture.subject import Subject, capture_subject
from piper.inputs.text import shown
from piper.job.models.data_inputs import with_inputs_of_data, with_positions
from piper.job.models.lora import add_adapters, draw_adapters
from piper.job.optimizer import hidden_matrices
from piper.job.spec import JobSpec
from piper.job.tables import BYTES
from piper.models import ModelConfig
from piper.training.optimizers import with_muon
from piper.training.storage.adapters import holds_adapter
from piper.training.storage.pretrained import Found, find_weights

_MOST_BYTES_BUILT_WHOLE = 2**30
# fp16 is only simulated, and costs what bf16 does.
_COMPUTED_IN: dict[str | None, str | None] = {"fp32": None, "fp64": None, "fp16": "bf16"}


class Source(abc.ABC):
    """Where a job's model comes from. `seq_len` and `vocab` are None where they are unknown."""

    seq_len: int | None = None
    vocab: int | None = None
    tokenizer: str | None = None
    shape: ModelConfig | None = None
    """That of the reference transformer, if the model is one or is built like one."""

    def __init__(self, job: JobSpec) -> None:
        self.job = job

    @property
    def job_tokenizer(self) -> str:
        """The one that the job names, or else the model's own."""
        return self.job.train.tokenizer or self.tokenizer or BYTES

    @property
    def sizes(self) -> dict[str, Any]:
        """The fields of `ModelConfig` that are known of the model."""
        return self.shape.model_dump() if self.shape else {}

    @abc.abstractmethod
    def subject(self, real_weights: bool) -> Subject: ...

    @abc.abstractmethod
    def batch(self) -> Batch:
        """A global batch of the form that the model is captured for."""

    @abc.abstractmethod
    def recaptured(self, subject: Subject) -> Subject:
        """The same module, captured in the mode that it has now."""

    def starting_point(self, blank: Subject | None = None) -> tuple[Subject, Found]:
        """The model to train, and those of its weights that workers read from files.

        A large model stays on the meta device. `blank` is that model, if it is at hand.
        """
        subject, path = blank or self.subject(real_weights=False), self.weight_files()
        with self.job.places.blame("model.weights" if self.job.model.weights else "model.name"):
            found = find_weights(subject.module, path) if path else {}
        if not found and self.is_built_whole(subject):
            subject = self.subject(real_weights=True)
        if self.job.model.lora:
            with self.seeded():
                draw_adapters(subject.module)
        if adapter := self.adapter_folder:
            with self.job.places.blame("model.weights"):
                found |= find_weights(subject.module, adapter)
        return subject, found

    @property
    def adapter_folder(self) -> Path | None:
        """What `weights` names, if that is an adapter. The other weights are then the model's."""
        path = Path(self.job.model.weights or "")
        return path if self.job.model.weights and holds_adapter(path) else None

    @property
    def stored_dtype(self) -> torch.dtype | None:
        """The type of the model's own weights, if its configuration tells."""
        return None

    def origin(self, found: Found) -> str:
        """What the model's weights are, in a few words."""
        if found:
            return f"the weights of {shown(Path(self.job.model.weights or self.job.model.name))}"
        return f"fresh weights, drawn at random from seed {self.job.train.seed}"

    def weight_files(self) -> Path | None:
        is_own = not self.job.model.weights or self.adapter_folder
        return None if is_own else Path(self.job.model.weights or "")

    def is_built_whole(self, subject: Subject) -> bool:
        return sum(p.nbytes for p in subject.module.parameters()) <= _MOST_BYTES_BUILT_WHOLE

    def example(self) -> Batch | None:
        """The model's own global batch, if it has one."""
        return None

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float64 if self.job.dtype == "fp64" else torch.float32

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.job.train.seed)
            yield

    def adapted(self, module: nn.Module) -> nn.Module:
        """With the job's LoRA layers, whose weights are not yet drawn."""
        if lora := self.job.model.lora:
            with self.job.places.blame("model.lora"):
                add_adapters(module, lora, None if self.adapter_folder else self.job.model.weights)
        return module

    def captured(self, module: nn.Module, batch: Batch, cache_key: str | None = None) -> Subject:
        job = self.job
        if cache_key and job.model.lora:
            cache_key += f" {job.model.lora.model_dump_json(exclude={'merge'})} {version('peft')}"
        with job.places.blame("model.name"):
            subject = capture_subject(
                module,
                batch,
                broadcast=job.model.broadcast or (),
                compute_dtype=_COMPUTED_IN.get(job.dtype, job.dtype),
                grad_dtype=job.grad_dtype,
                cache_key=cache_key,
            )
        if job.train.packing:
            with job.places.blame("train.packing"):
                check_keeps_documents_apart(subject.model)
        if job.train.optimizer == "muon":
            if not (matrices := hidden_matrices(module)):
                message = "the model trains no hidden matrix, which Muon is for. Choose adamw."
                raise job.places.error("train.optimizer", message)
            subject = with_muon(subject, matrices)
        return subject


class LanguageSource(Source):
    """A causal language model that its configuration fully describes."""

    seq_len: int
    vocab: int
    cache_key: str
    _batch: Batch | None = None

    def __init__(self, job: JobSpec) -> None:
        super().__init__(job)
        for key in ("args", "broadcast"):
            if getattr(job.model, key):
                message = f"{key} is only for a model of the form file.py:function. Remove it."
                raise job.places.error(f"model.{key}", message)
        if job.model.seq_len == 1:
            message = "a sample of one token has no next token to predict. Raise seq_len."
            raise job.places.error("model.seq_len", message)

    @abc.abstractmethod
    def build(self, real_weights: bool) -> nn.Module: ...

    def module(self, real_weights: bool) -> nn.Module:
        with self.seeded(), contextlib.nullcontext() if real_weights else torch.device("meta"):
            module = self.build(real_weights)
        return self.adapted(module).train()

    def subject(self, real_weights: bool) -> Subject:
        return self.captured(self.module(real_weights), self.batch(), self.cache_key)

    def recaptured(self, subject: Subject) -> Subject:
        return self.captured(subject.module, self.batch(), self.cache_key)

    def batch(self) -> Batch:
        if self._batch is None:
            size = self.job.global_batch or 1
            tokens = torch.zeros(self.seq_len, dtype=torch.long).expand(size, -1)
            batch = with_positions(self.job, {"input_ids": tokens, "labels": tokens})
            if ".py:" in str(self.job.train.data):
                batch = with_inputs_of_data(self.job, self.module(real_weights=False), batch)
            self._batch = batch
        return self._batch
