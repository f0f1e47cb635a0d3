"""The data that a job names."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from piper.capture.batch import Batch, BatchForm, Inputs, named
from piper.capture.subject import Subject
from piper.errors import InputError
from piper.inputs.text import WHERE_PATHS_START, shown
from piper.job.data_inputs import data_function
from piper.job.models.hub import load_tokenizer
from piper.job.models.source import Source
from piper.job.spec import JobSpec
from piper.job.tables import BYTES
from piper.progress import note
from piper.training.data.custom import Example, custom_data
from piper.training.data.kinds import TOKEN_KINDS, Kind, kind_of
from piper.training.data.order import Data, Epochs, fingerprint
from piper.training.data.tokenizing import Tokenizer, tokenized
from piper.training.data.tokens import (
    IDS,
    LABELS,
    RandomTokens,
    TokenSamples,
    token_file,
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


def job_data(source: Source, subject: Subject, key: str = "data") -> JobData:
    """That of `key` in [train]. What can be found wrong with it at once is refused at once."""
    job, example, form = source.job, source.example(), subject.form
    inputs = named(example) if example is not None else {}
    whole = {name: inputs.pop(name) for name in form.broadcast}
    data: Data
    first = None
    if given := getattr(job.train, key):
        data = _named(source, [given] if isinstance(given, str) else given, form, f"train.{key}")
        with job.places.blame(f"train.{key}"):
            rows = data.rows(0, form.samples)
            for check in index_checks(subject.model):
                check.apply(rows | whole, form.samples)
        first = fingerprint({name: tensor[:1] for name, tensor in rows.items()})
    elif example is not None:
        data = Epochs(Example(inputs), None)
    else:
        data = Epochs(RandomTokens(source.vocab or 1, form.shapes[IDS][1], job.train.seed), None)
    return JobData(data, whole, subject, first)


def _named(source: Source, names: Sequence[str], form: BatchForm, key: str) -> Data:
    job, train = source.job, source.job.train
    if function := data_function(job, key.removeprefix("train.")):
        _warn_of_idle_keys(job, set())
        return custom_data(function, form, train.seed, train.shuffle)
    with job.places.blame(key):
        seq_len, paths = _seq_len(form), [path for name in names for path in _files(name)]
        kinds = {path: kind_of(path) for path in paths}
        are_tokens = {kind in TOKEN_KINDS for kind in kinds.values()}
        if len(are_tokens) > 1:
            raise InputError("it names both text and files of tokens. Use one kind.")
    _warn_of_idle_keys(job, {*kinds.values()})
    tokenizer = _tokenizer(source, key) if are_tokens == {False} else None
    with job.places.blame(key):
        if tokenizer:
            parts = [tokenized(paths, tokenizer, train.text_key, source.vocab)]
        else:
            parts = [token_file(p, kinds[p], train.token_dtype, source.vocab) for p in paths]
        if not len(samples := TokenSamples(parts, seq_len)):
            where = shown(paths[0]) if len(paths) == 1 else "the data"
            raise InputError(
                f"{where} has {max(samples.lengths)} tokens, but one sample takes {seq_len}. "
                "Lower seq_len, or use a longer text."
            )
    return Epochs(samples, train.seed if train.shuffle else None)


def _warn_of_idle_keys(job: JobSpec, kinds: set[Kind]) -> None:
    """Only where there is one set of data, for the other may need them."""
    uses = {
        "text_key": ({"json", "table"}, "JSON Lines or CSV"),
        "token_dtype": ({"bare"}, "bare tokens"),
    }
    for key, (wanted, what) in uses.items():
        if key in job.train.model_fields_set and not (kinds & wanted or job.train.eval_data):
            note(f"warning: {key} has no effect, as the data is not {what}.")


def _seq_len(form: BatchForm) -> int:
    if form.shapes.keys() != {IDS, LABELS} or {*form.shapes.values()} != {form.shapes[IDS][:2]}:
        raise InputError(
            "text can only feed a model whose batch is a dict of input_ids and labels. Name a "
            "file.py:function that gives samples, or remove data to train on the example batch."
        )
    return form.shapes[IDS][1]


def _files(name: str) -> list[Path]:
    """The file, or those that a pattern matches, in the order of their names."""
    path = Path(name)
    if os.path.isfile(path):  # noqa: PTH113 (Path's raises if too long)
        return [path]
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{shown(path)} is not a plain file. For a folder's, write folder/*.txt.")
    folder = next(parent for parent in path.parents if os.path.isdir(parent))  # noqa: PTH112
    try:
        found = sorted(filter(Path.is_file, folder.glob(str(path.relative_to(folder)))))
    except (OSError, ValueError):
        found = []
    if not found:
        raise InputError(f"{shown(path)}: there is no such data file. {WHERE_PATHS_START}")
    return found


def _tokenizer(source: Source, key: str) -> Tokenizer:
    job = source.job
    if (name := source.job_tokenizer) == BYTES:
        if not job.train.tokenizer and (source.vocab or math.inf) > 256:
            note(
                "The model has no tokenizer, so the text is read as bytes. Set tokenizer to change "
                "that."
            )
        return Tokenizer.of_bytes()
    with job.places.blame("train.tokenizer" if job.train.tokenizer else key):
        return Tokenizer.of_transformers(load_tokenizer(name))
