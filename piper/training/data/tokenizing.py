"""Turn documents into one sequence of tokens, a piece at a time, and keep a long one on disk."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from piper.capture.cache import cache_folder
from piper.errors import InputError
from piper.files import replacing
from piper.training.data.documents import cells, records, text_pieces
from piper.training.data.kinds import kind_of
from piper.training.data.tokens import Array, TokenFile, token_file

_FORMAT_VERSION = 2
# The tokens of files up to this size stay in memory, and are sent to the workers.
_MOST_BYTES_IN_MEMORY = 2**22
_BATCH_CHARACTERS = 2**22
_CONTEXT_CHARACTERS = 64


@dataclass(frozen=True)
class Tokenizer:
    """`encode` takes texts, and whether to add special tokens. `separator` ends a document."""

    encode: Callable[[list[str], bool], Sequence[Sequence[int]]]
    separator: int
    size: int
    identity: str

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        return cls(lambda texts, _: [text.encode() for text in texts], ord("\n"), 256, "bytes")

    @classmethod
    def of_transformers(cls, tokenizer: Any) -> "Tokenizer":
        def encode(texts: list[str], special: bool) -> Sequence[Sequence[int]]:
            options = {"return_attention_mask": False, "verbose": False}
            return tokenizer(texts, add_special_tokens=special, **options)["input_ids"]

        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(tokenizer.get_vocab().items()))
        ends = (tokenizer.eos_token_id, tokenizer.sep_token_id, *encode(["\n"], False)[0][-1:], 0)
        separator = next(token for token in ends if token is not None)
        size = max(tokenizer.get_vocab().values()) + 1
        return cls(encode, separator, size, f"{encode([''], True)} {separator} {rules}")


def tokenized(
    paths: Sequence[Path], tokenizer: Tokenizer, text_key: str, vocab: int | None
) -> TokenFile | Array:
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
    runs = (_checked(np.fromiter(run, dtype), vocab) for run in _runs(paths, tokenizer, text_key))
    statuses = [path.stat() for path in paths]
    if sum(status.st_size for status in statuses) <= _MOST_BYTES_IN_MEMORY:
        return np.concatenate([np.zeros(0, dtype), *runs])
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    key = hashlib.sha256(repr((paths, stamps, tokenizer.identity, text_key, vocab)).encode())
    path = cache_folder().absolute() / "tokens" / f"v{_FORMAT_VERSION}-{key.hexdigest()[:32]}.bin"
    if not path.exists():
        _write(runs, path)
    return token_file(path, "bare", dtype.name, vocab)


def _runs(paths: Sequence[Path], tokenizer: Tokenizer, text_key: str) -> Iterator[Iterable[int]]:
    end = [tokenizer.separator]
    for path in paths:
        if read := {"json": records, "table": cells}.get(kind_of(path)):
            for texts in _batched(read(path, text_key)):
                encoded = (list(tokens) for tokens in tokenizer.encode(texts, True))
                yield itertools.chain(*(t if t[-1:] == end else t + end for t in encoded))
        else:
            yield from _continued(text_pieces(path), tokenizer)
            yield end if len(paths) > 1 else []


def _continued(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[Sequence[int]]:
    """The tokens that the whole text would give. Some tokenizers mark the start of a text, so each
    piece is encoded after the end of the one before."""
    last = ""
    for texts in _batched(pieces):
        contexts = [text[-_CONTEXT_CHARACTERS:] for text in (last, *texts[:-1])]
        joined = [context + text for context, text in zip(contexts, texts, strict=True)]
        encoded = tokenizer.encode([*contexts, *joined], False)
        for text, context, tokens in zip(texts, encoded, encoded[len(texts) :], strict=False):
            follows = tokens[: len(context)] == context
            yield tokens[len(context) :] if follows else tokenizer.encode([text], False)[0]
        last = texts[-1]


def _batched(texts: Iterable[str]) -> Iterator[list[str]]:
    """A tokenizer spreads the texts of one call over the cores."""
    batch: list[str] = []
    characters = 0
    for text in texts:
        batch.append(text)
        if (characters := characters + len(text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _checked(tokens: Array, vocab: int | None) -> Array:
    if vocab and len(tokens) and tokens.max() >= vocab:
        raise InputError(
            f"the text has token {tokens.max()}, but the model's vocabulary has {vocab} tokens. "
            "Enlarge it, or choose another tokenizer."
        )
    return tokens


def _write(runs: Iterable[Array], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines(tokens.data for tokens in runs)
    except OSError as error:
        raise InputError(
            f"cannot keep the tokens in {path.parent}: {error.strerror}. Set PIPER_CACHE to "
            "another folder."
        ) from None
