"""The batches of a job."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from piper.capture.batch import Batch, Inputs, named
from piper.capture.subject import Subject
from piper.job.data.reading import ReadData, read_data
from piper.job.models.source import Source
from piper.training.data.custom import Example
from piper.training.data.order import Data, Epochs, fingerprint
from piper.training.data.packing import PackedTokens
from piper.training.data.tokens import (
    IDS,
    LABELS,
    RandomTokens,
)
from piper.training.indices import index_checks


@dataclass(frozen=True)
class JobData:
    """`whole` holds the inputs that every microbatch gets whole, which are the example's.

    `first` is a fingerprint of the first sample, where the job names its data.
    """

    data: Data
    whole: Inputs
    subject: Subject
    first: str | None

    def batches(self) -> Iterator[Batch]:
        """The global batch of each step, without end."""
        form = self.subject.form
        for position in itertools.count(step=form.samples):
            yield form.as_given(self.data.rows(position, form.samples) | self.whole)

    def once(self) -> Iterator[Batch]:
        """Each sample once. A last, short batch is filled with samples that have no targets, if
        labels can say so, or else left out."""
        form, loss_weight = self.subject.form, self.subject.loss_weight
        for rows in self.data.once(form.samples):
            if missing := form.samples - len(next(iter(rows.values()))):
                filler = {n: t[:1].expand(missing, *t.shape[1:]) for n, t in rows.items()}
                if LABELS not in rows or rows[LABELS].dtype != torch.int64:
                    return
                filler[LABELS] = torch.full_like(filler[LABELS], -100)
                if not loss_weight or loss_weight(form.as_given(filler | self.whole)):
                    return
                rows = {name: torch.cat((rows[name], filler[name])) for name in rows}
            yield form.as_given(rows | self.whole)


def job_data(
    source: Source, subject: Subject, key: str = "data", read: ReadData | None = None
) -> JobData:
    """That of `key` in [train], unless it has been `read`. What can be found wrong with it at once
    is refused at once."""
    job, example, form = source.job, source.example(), subject.form
    inputs = named(example) if example is not None else {}
    whole = {name: inputs.pop(name) for name in form.broadcast}
    data: Data
    first = None
    if getattr(job.train, key):
        data = (read or read_data(source, key)).data
        with job.places.blame(f"train.{key}"):
            rows = data.rows(0, form.samples)
            for check in index_checks(subject.model):
                check.apply(rows | whole, form.samples)
        first = fingerprint({name: tensor[:1] for name, tensor in rows.items()})
    elif example is not None:
        data = Epochs(Example(inputs), None)
    else:
        tokens = RandomTokens(source.vocab or 1, form.shapes[IDS][1], job.train.seed)
        data = Epochs(PackedTokens(tokens) if job.train.packing else tokens, None)
    return JobData(data, whole, subject, first)
