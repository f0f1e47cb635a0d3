"""A job, and what a command needs from it. Torch is imported only once a model is asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from piper.errors import InputError
from piper.job.spec import JobSpec
from piper.text import amount_text, count_text, days_text

if TYPE_CHECKING:
    import torch

    from piper.capture.batch import Batch
    from piper.capture.subject import Subject
    from piper.ir.plan import Program
    from piper.job.models.source import Source
    from piper.schedules.strategy import Strategy

_PRICED_STEPS = 1000


class Job(JobSpec):
    """A job file's tables, with the model, data, optimizer and plans that they describe."""

    @functools.cached_property
    def source(self) -> Source:
        from piper.job.models.sources import source_of

        return source_of(self)

    def subject(self, real_weights: bool) -> Subject:
        """The captured model. Without `real_weights` it is on the meta device, where it can be."""
        return self.source.subject(real_weights)

    def batches(self, subject: Subject) -> Iterator[Batch]:
        """The global batch of each step, without end. Bad data is refused at the call."""
        from piper.job.data.batches import job_data

        return job_data(self.source, subject).batches()

    @property
    def tokenizer(self) -> str:
        return self.source.job_tokenizer

    def optimizer(self) -> Callable[[Any], torch.optim.Optimizer]:
        from piper.job.optimizer import JobOptimizer

        is_muon = self.train.optimizer == "muon"
        return JobOptimizer(self.train, self.subject(False).model.muon if is_muon else frozenset())

    def with_steps(self, steps: int) -> Job:
        """The same model, which is not built again."""
        job = self.changed(train={"steps": steps})
        vars(job)["source"] = self.source
        return job

    def tokens_per_step(self, subject: Subject) -> int | None:
        seq_len = self.source.seq_len
        return None if seq_len is None else subject.form.samples * seq_len

    def steps_for_tokens(self) -> int | None:
        """How many steps the job's `tokens` take, if it gives any."""
        if not (tokens := self.train.tokens):
            return None
        if not (self.source.seq_len and self.global_batch):
            message = "a model of the form file.py:function has no tokens to count. Remove tokens."
            raise self.places.error("train.tokens", message)
        return -(-tokens // (self.source.seq_len * self.global_batch))

    def bill(self, step_seconds: float, devices: int) -> str:
        """What the job's `tokens` and `price_per_hour` come to, if it gives either."""
        steps, price = self.steps_for_tokens(), self.cluster.price_per_hour
        hours = (steps or _PRICED_STEPS) * step_seconds / 3600
        cost = "" if price is None else f", and cost {amount_text(hours * devices * price)}"
        what = (
            f"{count_text(self.train.tokens or 0)} tokens" if steps else f"{_PRICED_STEPS:,} steps"
        )
        text = f"{what} take {days_text(hours / 24)}{cost} (simulated, with no failures)."
        return text if steps or cost else ""

    def compile(self, subject: Subject, strategy: Strategy) -> Program:
        """The plans for `strategy`, with errors traced to the job."""
        from piper.compiler.compile import compile_subject
        from piper.frameworks.strategies import as_run

        try:
            strategy = as_run(strategy, self.train.other_framework)
            if strategy.schedule == "auto":
                from piper.job.cluster import compile_for_job

                program = compile_for_job(self, subject, strategy)
            else:
                program = compile_subject(subject, strategy)
        except InputError as error:
            files = [Path(file).name for file in (strategy.directives, self.places.file) if file]
            if any(name in str(error) for name in files):
                raise
            raise self.places.error("", str(error)) from None
        if self.cluster.devices not in (None, program.devices):
            raise self.places.error(
                "cluster.devices",
                f"devices = {self.cluster.devices}, but the directives use {program.devices}. "
                "Make them agree, or leave devices out.",
            )
        found = {"pp": len(program.plans), "dp": program.replicas}
        for key, degree in found.items() if strategy.directives else ():
            if (given := getattr(strategy, key)) not in (1, degree):
                message = f"{key} = {given}, but the directives have {degree}. Leave {key} out."
                raise self.places.error(f"strategy.{key}", message)
        return program
