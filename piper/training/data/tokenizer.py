"""A tokenizer, and the tokens of texts of any length."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from piper.training.data.answers import Encode

_BATCH_CHARACTERS = 2**22
_CONTEXT_CHARACTERS = 64


@dataclass(frozen=True)
class Tokenizer:
    """`encode` takes texts, and whether to add special tokens. `separator` ends a document.
    `chat` is the tokenizer of transformers, which applies its chat template."""

    encode: Encode
    separator: int
    size: int
    identity: str
    chat: Any = None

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
        identity = f"{encode([''], True)} {separator} {rules} {tokenizer.chat_template}"
        return cls(encode, separator, size, identity, tokenizer)


def continued(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[Sequence[int]]:
    """The tokens that the whole text would give. Some tokenizers mark the start of a text, so each
    piece is encoded after the end of the one before."""
    last = ""
    for texts in batched(pieces):
        contexts = [text[-_CONTEXT_CHARACTERS:] for text in (last, *texts[:-1])]
        joined = [context + text for context, text in zip(contexts, texts, strict=True)]
        encoded = tokenizer.encode([*contexts, *joined], False)
        for text, context, tokens in zip(texts, encoded, encoded[len(texts) :], strict=False):
            follows = tokens[: len(context)] == context
            yield tokens[len(context) :] if follows else tokenizer.encode([text], False)[0]
        last = texts[-1]


def batched(texts: Iterable[str]) -> Iterator[list[str]]:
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
