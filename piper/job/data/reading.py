"""From the names under `data` to samples. It needs no captured model."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from piper.capture.batch import BatchForm
from piper.errors import InputError, several
from piper.inputs.text import WHERE_PATHS_START, shown
from piper.job.models.data_inputs import data_function
from piper.job.models.hub import load_tokenizer
from piper.job.models.source import Source
from piper.job.spec import JobSpec
from piper.job.tables import BYTES
from piper.progress import note
from piper.training.data.columnar import NamedSet
from piper.training.data.custom import custom_data
from piper.training.data.kinds import TOKEN_KINDS, Kind, has_megatron_index, kind_of
from piper.training.data.megatron import indexed_documents
from piper.training.data.order import Data, Epochs, Samples
from piper.training.data.packing import AnswerSamples, Documents, Listed, PackedTokens, Separated
from piper.training.data.tokenizer import Tokenizer
from piper.training.data.tokenizing import Origin, tokenized
from piper.training.data.tokens import IDS, LABELS, POSITIONS, TokenSamples, array_of, token_file

_SPLITS = {"data": ("train",), "eval_data": ("validation", "test")}
_SET_FILES = (".json", ".jsonl", ".parquet", ".arrow", ".csv", ".tsv", ".gz")


class ReadData(NamedTuple):
    """The `samples` and `tokens` of one epoch, where they are known, and a sentence on them."""

    data: Data
    samples: int | None
    tokens: int | None
    summary: str


class _Counted(NamedTuple):
    samples: Samples
    tokens: int
    found: str


def read_data(source: Source, key: str) -> ReadData:
    job, train = source.job, source.job.train
    form = BatchForm.of(source.batch(), job.model.broadcast or ())
    if function := data_function(job, key):
        _warn_of_idle_keys(job, set())
        data = custom_data(function, form, train.seed, train.shuffle)
        if not isinstance(data, Epochs):
            return ReadData(data, None, None, f"a stream from {function}, of unknown length.")
        count = len(data.samples)
        tokens = source.seq_len and count * source.seq_len
        summary = _many(count, "sample") + (f", with {tokens:,} tokens" if tokens else "")
        return ReadData(data, count, tokens, f"{summary}.")
    names = getattr(train, key)
    with job.places.blame(f"train.{key}"):
        seq_len = _seq_len(form, train.packing)
        origins = [
            o
            for name in ([names] if isinstance(names, str) else names)
            for o in _origins(job, key, name)
        ]
        kinds: list[Kind] = [kind_of(o) if isinstance(o, Path) else "arrow" for o in origins]
        are_tokens = {kind in TOKEN_KINDS for kind in kinds}
        if len(are_tokens) > 1:
            raise InputError("it names both text and files of tokens. Use one kind.")
    _warn_of_idle_keys(job, {*kinds})
    needs_tokenizer = are_tokens == {False} or (train.packing and {*kinds} != {"megatron"})
    tokenizer = _tokenizer(source, key) if needs_tokenizer else None
    with job.places.blame(f"train.{key}"):
        if tokenizer and are_tokens == {False}:
            samples, tokens, found = _of_documents(source, origins, tokenizer, seq_len)
        else:
            samples, tokens, found = _of_tokens(source, origins, kinds, tokenizer, seq_len)
        if not len(samples):
            where = (
                shown(origins[0])
                if isinstance(origins[0], Path) and not origins[1:]
                else "the data"
            )
            raise InputError(
                f"{where} has {tokens} tokens, but one sample takes {seq_len}"
                f"{' of one file' * (tokens >= seq_len)}. Lower seq_len, or use a longer text."
            )
        _check_vocabulary(samples, form.samples, source.vocab)
    summary = f"{found}: {_many(len(samples), 'sample')} of {seq_len:,} tokens."
    data = Epochs(samples, train.seed if train.shuffle else None)
    return ReadData(data, len(samples), tokens, summary)


def _of_documents(
    source: Source, origins: Sequence[Origin], tokenizer: Tokenizer, seq_len: int
) -> _Counted:
    train = source.job.train
    tokens, ends, targets, noun = tokenized(origins, tokenizer, train.text_key, source.vocab)
    is_guess = not (train.tokenizer or tokenizer.chat or noun.startswith("tokenised"))
    if is_guess and (source.vocab or math.inf) > 256:
        note("The model has no tokenizer, so text is read as bytes. Set tokenizer to change that.")
    documents = _many(len(array_of(ends)), noun)
    if targets is None:
        joined = TokenSamples([tokens], seq_len)
        samples = PackedTokens(joined, [Listed(ends)]) if train.packing else joined
        return _Counted(
            samples, joined.lengths[0], f"{documents}, with {joined.lengths[0]:,} tokens"
        )
    answers = AnswerSamples((tokens, ends, targets), seq_len, tokenizer.separator, train.packing)
    lack = f"no answer within seq_len = {seq_len} tokens"
    if not len(answers):
        raise InputError(f"of its {documents}, each has {lack}. Raise that, or add the answers.")
    if answers.left_out:
        note(f"warning: {answers.left_out:,} of the {documents} are left out, with {lack}.")
    if answers.cut:
        note(f"warning: {answers.cut:,} of the {documents} are cut off at seq_len = {seq_len}.")
    padding = 1 - answers.tokens / (len(answers) * seq_len)
    found = (
        f"{documents}, with {answers.tokens:,} tokens, and the loss on {answers.targets:,}. "
        f"{'Packed' if train.packing else 'One to a sample'}, with {padding:.0%} padding"
    )
    return _Counted(answers, answers.tokens, found)


def _of_tokens(
    source: Source,
    paths: Sequence[Origin],
    kinds: Sequence[Kind],
    tokenizer: Tokenizer | None,
    seq_len: int,
) -> _Counted:
    train, files, documents = source.job.train, [], list[Documents]()
    for path, kind in zip(map(Path, map(str, paths)), kinds, strict=True):
        if kind == "megatron":
            documents.append(index := indexed_documents(path))
            files.append(index.tokens)
            continue
        files.append(token_file(path, kind, train.token_dtype, source.vocab))
        if tokenizer and not (train.tokenizer or tokenizer.chat):
            raise InputError(
                f"packing needs the token that ends a document in {shown(path)}, and the model has "
                "no tokenizer. Set tokenizer under [train] to the one that wrote the file."
            )
        documents += [Separated(tokenizer.separator)] if tokenizer else []
    joined = TokenSamples(files, seq_len)
    samples = PackedTokens(joined, documents) if train.packing else joined
    total = sum(joined.lengths)
    return _Counted(samples, total, f"{_many(len(files), 'file')}, with {total:,} tokens")


def _check_vocabulary(samples: Samples, count: int, vocab: int | None) -> None:
    """In a batch's worth of samples. Each later batch is checked as it is read."""
    tokens = samples.take(range(min(count, len(samples))), 0)[IDS]
    for token in tokens[(tokens < 0) | (tokens >= vocab)][:1].tolist() if vocab else ():
        raise InputError(
            f"it holds {token}, but the model takes 0 to {(vocab or 0) - 1}. Check the tokenizer "
            "that wrote it, and token_dtype."
        )


def _many(count: int, noun: str) -> str:
    return several(count, noun).replace(str(count), f"{count:,}", 1)


def _warn_of_idle_keys(job: JobSpec, kinds: set[Kind]) -> None:
    """Only where there is one set of data, for the other may need them."""
    uses = {
        "text_key": ({"json", "table", "parquet", "arrow"}, "in rows"),
        "token_dtype": ({"bare"}, "bare tokens"),
    }
    for key, (wanted, what) in uses.items():
        if key in job.train.model_fields_set and not (kinds & wanted or job.train.eval_data):
            note(f"warning: {key} has no effect, as the data is not {what}.")


def _seq_len(form: BatchForm, packing: bool) -> int:
    names = {IDS, LABELS, POSITIONS} if packing else {IDS, LABELS}
    if form.shapes.keys() != names or {*form.shapes.values()} != {form.shapes[IDS][:2]}:
        raise InputError(
            "text can only feed a model whose batch is a dict of input_ids and labels. Name a "
            "file.py:function that gives samples, or remove data to train on the example batch."
        )
    return form.shapes[IDS][1]


def _origins(job: JobSpec, key: str, name: str) -> list[Origin]:
    path, options = Path(name), getattr(job.train, f"{key}_args") or {}
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises if too long)
    if not path.is_absolute() or (
        is_folder and any(file.suffix.lower() in _SET_FILES for file in path.rglob("*"))
    ):
        return [NamedSet(name, options, _SPLITS[key])]
    if options:
        raise InputError(f"{key}_args are for a function or a data set, not for {shown(path)}.")
    # Megatron's two files go by the name of either, or by what their names share.
    return [*dict.fromkeys(map(_with_its_tokens, _files(path)))]


def _with_its_tokens(file: Path) -> Path:
    tokens = file.with_suffix(".bin")
    return (
        tokens
        if file.suffix == ".idx" and tokens.is_file() and has_megatron_index(tokens)
        else file
    )


def _files(path: Path) -> list[Path]:
    """The file, or those that a pattern matches, in the order of their names."""
    for file in (path, Path(f"{path}.idx")):
        if os.path.isfile(file):  # noqa: PTH113
            return [file]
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
        return Tokenizer.of_bytes()
    with job.places.blame("train.tokenizer" if job.train.tokenizer else f"train.{key}"):
        return Tokenizer.of_transformers(load_tokenizer(name))
