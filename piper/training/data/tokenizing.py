"""Turn documents into one sequence of tokens, a piece at a time, and keep a long one on disk."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from piper.capture.cache import cache_folder
from piper.errors import InputError
from piper.files import replacing
from piper.progress import note
from piper.training.data.answers import encoded_conversation, encoded_pair
from piper.training.data.columnar import NamedSet, columnar_records
from piper.training.data.documents import csv_records, json_records, text_pieces
from piper.training.data.kinds import kind_of
from piper.training.data.records import (
    MASKS,
    Conversation,
    Document,
    Encoded,
    Layout,
    Pair,
    Record,
    document_of,
    layouts_for,
    layouts_in,
)
from piper.training.data.tokenizer import Tokenizer, batched, continued
from piper.training.data.tokens import Array, TokenFile, token_file

Origin = Path | NamedSet

_FORMAT_VERSION = 4
# The tokens of files up to this size stay in memory, and are sent to the workers.
_MOST_BYTES_IN_MEMORY = 2**22
_BATCH_ROWS = 1024
_NOUNS = {str: "text", Conversation: "conversation", Pair: "completion", Encoded: "tokenised row"}


class Corpus(NamedTuple):
    """Documents in a row, with the place where each `ends`. Where the loss is on answers alone,
    `targets` marks their tokens. `noun` says what the documents are."""

    tokens: TokenFile | Array
    ends: TokenFile | Array
    targets: TokenFile | Array | None
    noun: str


def tokenized(
    origins: Sequence[Origin], tokenizer: Tokenizer, text_key: str | list[str], vocab: int | None
) -> Corpus:
    layouts = layouts_for(text_key)
    first = _first_document(origins, layouts)
    noun, has_answers = _NOUNS[type(first)], _has_answers(first)
    size = (vocab or 2**32) if isinstance(first, Encoded) else tokenizer.size
    dtypes = [np.dtype(name) for name in ("<u2" if size <= 2**16 else "<u4", "<i8", "u1")]
    runs = (_runs(each, tokenizer, layouts, has_answers, len(origins) == 1) for each in origins)
    pieces = _columns(itertools.chain.from_iterable(runs), dtypes, vocab)
    if sum(map(_nbytes, origins)) <= _MOST_BYTES_IN_MEMORY:
        columns = zip([np.zeros(0, dtype) for dtype in dtypes], *pieces, strict=True)
        tokens, ends, targets = map(np.concatenate, columns)
        return Corpus(tokens, ends, targets if has_answers else None, noun)
    key = repr(([*map(_stamp, origins)], tokenizer.identity, text_key, vocab))
    name = f"v{_FORMAT_VERSION}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    folder = cache_folder().absolute() / "tokens"
    paths = [folder / f"{name}.{part}" for part in Corpus._fields[:3]]
    if not all(map(Path.exists, paths)):
        _write(pieces, paths)
    files = [token_file(p, "bare", t.name, vocab) for p, t in zip(paths, dtypes, strict=True)]
    return Corpus(files[0], files[1], files[2] if has_answers else None, noun)


def _nbytes(origin: Origin) -> int:
    return origin.nbytes if isinstance(origin, NamedSet) else origin.stat().st_size


def _stamp(origin: Origin) -> object:
    if isinstance(origin, NamedSet):
        return origin.stamp
    status = origin.stat()
    return origin, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _records(origin: Origin, layouts: Sequence[Layout]) -> Iterator[Record] | None:
    """None for a file of plain text."""
    if isinstance(origin, NamedSet):
        return origin.records(layouts)
    if (kind := kind_of(origin)) in ("parquet", "arrow"):
        return columnar_records(origin, kind, layouts)
    if kind == "table":
        return csv_records(origin, layouts)
    return json_records(origin) if kind == "json" else None


def _first_document(origins: Sequence[Origin], layouts: Sequence[Layout]) -> Document:
    for origin in origins:
        if (records := _records(origin, layouts)) is None:
            break
        for record in records:
            document = document_of(record, layouts)
            used, *others = layouts_in(record.row, layouts)
            is_masked = not record.row.keys().isdisjoint({*MASKS} - {"attention_mask"})
            if isinstance(document, str) and (
                rivals := [keys for keys in others if keys != ("input_ids",) or is_masked]
            ):
                key = rivals[0][0] if len(rivals[0]) == 1 else [*rivals[0]]
                note(
                    f"warning: the data's '{used[0]}' is read, with the loss on all of it. For "
                    f"the loss on the answers, set text_key = {json.dumps(key)}."
                )
            return document
    return ""


def _has_answers(document: Document) -> bool:
    if isinstance(document, Encoded):
        return document.targets is not None
    return not isinstance(document, str)


class _Run(NamedTuple):
    """Whole documents or, unless it `ends` them, a piece of one."""

    documents: list[Encoded]
    ends: bool = True


def _runs(
    origin: Origin, tokenizer: Tokenizer, layouts: Sequence[Layout], has_answers: bool, alone: bool
) -> Iterator[_Run]:
    mixed = "it has both texts and answers to learn, which are batched otherwise. Use one kind."
    if (records := _records(origin, layouts)) is None:
        if has_answers:
            raise InputError(mixed)
        for tokens in continued(text_pieces(Path(str(origin))), tokenizer):
            yield _Run([Encoded(tokens)], ends=False)
        yield _Run([Encoded([] if alone else [tokenizer.separator])])
        return
    while batch := [
        (r.place, document_of(r, layouts)) for r in itertools.islice(records, _BATCH_ROWS)
    ]:
        texts = [document for _, document in batch if document and isinstance(document, str)]
        encoded = (list(t) for some in batched(texts) for t in tokenizer.encode(some, True))
        documents, end = [], [tokenizer.separator]
        for place, document in batch:
            try:
                if _has_answers(document) != has_answers:
                    raise InputError(mixed)
                if isinstance(document, Conversation):
                    document = encoded_conversation(document, tokenizer.chat, tokenizer.encode)
                elif isinstance(document, Pair):
                    document = encoded_pair(document, tokenizer.encode, tokenizer.separator)
                elif isinstance(document, str):
                    if not document:
                        continue
                    document = Encoded(t if (t := next(encoded))[-1:] == end else t + end)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            documents.append(document)
        yield _Run(documents)


def _columns(
    runs: Iterable[_Run], dtypes: Sequence[Any], vocab: int | None
) -> Iterator[list[Array]]:
    """For each run, what it adds to a corpus's tokens, ends and targets."""
    length = 0
    for documents, has_ends in runs:
        tokens = np.fromiter(itertools.chain(*(each.tokens for each in documents)), np.int64)
        if vocab and len(tokens) and tokens.max() >= vocab:
            raise InputError(
                f"the text has token {tokens.max()}, but the model's vocabulary has {vocab} "
                "tokens. Enlarge it, or choose another tokenizer."
            )
        ends = length + np.cumsum([len(each.tokens) for each in documents if has_ends])
        targets = np.fromiter(itertools.chain(*(each.targets or () for each in documents)), bool)
        length += len(tokens)
        yield [a.astype(t) for a, t in zip((tokens, ends, targets), dtypes, strict=True)]


def _write(pieces: Iterable[list[Array]], paths: Sequence[Path]) -> None:
    try:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            drafts = [stack.enter_context(replacing(path)) for path in paths]
            files = [stack.enter_context(draft.open("wb")) for draft in drafts]
            for arrays in pieces:
                for file, array in zip(files, arrays, strict=True):
                    file.write(array.data)
    except OSError as error:
        raise InputError(
            f"cannot keep the tokens in {paths[0].parent}: {error.strerror}. Set PIPER_CACHE to "
            "another folder."
        ) from None
