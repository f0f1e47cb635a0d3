"""The workers and models that the checks share, and a program loaded on them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from experiments.dry_run import watching
from experiments.dry_run.machine import Machine
from experiments.dry_run.supplied import DEFAULT_EXPERT_LOAD
from experiments.subjects import meta_subject
from piper.capture.subject import Subject
from piper.cluster import Pool, start_workers
from piper.ir.plan import Program
from piper.runtime.worker import StepRequest
from piper.training.storage.weights import Weights
from piper.training.training import Training

RANKS = 4
PRESETS = {"dense": "llama3-8b", "moe": "qwen3-30b-a3b"}
_LAYERS = 4


def subject_of(model: str, global_batch: int, **shape: Any) -> Subject:
    """A few layers of a preset in bf16, at its own widths and sequence length."""
    return meta_subject(PRESETS[model], global_batch, **{"layers": _LAYERS, **shape})


class Bench:
    """Four workers, each on a GPU of its own. They are replaced if a check ends them."""

    def __init__(self) -> None:
        self._pool: Pool | None = None

    def pool(self) -> Pool:
        if self._pool is None or not self._pool.alive:
            self._pool = start_workers(RANKS, launcher="spawn", device="cuda")
        return self._pool

    def on_workers(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return self.pool().call("apply", [(function, *args)] * RANKS)

    @contextlib.contextmanager
    def loaded(
        self,
        subject: Subject,
        program: Program,
        memory_bytes: int = Machine.memory_bytes,
        expert_load: float = DEFAULT_EXPERT_LOAD,
        **options: Any,
    ) -> Iterator[Training]:
        """The cards have `memory_bytes`. The weights stay blank, since no kernel reads them."""
        self.on_workers(watching.prepare, memory_bytes, expert_load)
        options = {"optimizer": torch.optim.AdamW, "clip_norm": 1.0, **options}
        with mock.patch.object(Weights, "fill"):
            training = Training(subject, program, self.pool(), **options)
        with training:
            yield training

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()


def batch_of(subject: Subject) -> dict[str, Tensor]:
    tokens = torch.ones(next(iter(subject.form.shapes.values())), dtype=torch.int64)
    return {"input_ids": tokens, "labels": tokens}


def watched_step(training: Training, step: Callable[..., Any]) -> list[Any]:
    """What `step`, one of those in `watching`, returns on each of the program's devices."""
    shares, _ = training.shares(training.subject, batch_of(training.subject), training.plans)
    results = training.run(
        "apply", [(step, StepRequest(training.steps), share) for share in shares]
    )
    training.steps += 1
    return results[: training.program.devices]
