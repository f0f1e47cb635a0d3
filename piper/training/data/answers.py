"""Which tokens of a conversation, or of a prompt and its completion, are the answers'."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from piper.errors import InputError, cause_of
from piper.training.data.records import ASSISTANT, Conversation, Encoded, Message, Pair

Encode = Callable[[list[str], bool], Sequence[Sequence[int]]]
"""From texts, and whether to add special tokens, to their tokens."""

_MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_END_OF_THOUGHT = "</think>"
_LONGEST_OPENING = len("<think>\n\n</think>\n\n")


def encoded_pair(pair: Pair, encode: Encode, end: int) -> Encoded:
    """The two are tokenised as one text, which gets the `end` token."""
    prompt, joined = map(list, encode([pair.prompt, pair.prompt + pair.completion], True))
    tokens, start = joined + [end] * (joined[-1:] != [end]), _shared(prompt, joined)
    return Encoded(tokens, [bool(pair.completion) and at >= start for at in range(len(tokens))])


def encoded_conversation(conversation: Conversation, tokenizer: Any, encode: Encode) -> Encoded:
    """An answer runs from the end of the template's generation prompt to the end of its turn,
    unless the template marks the answers itself."""
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(
            "a conversation needs a chat template, and the tokenizer has none. Set tokenizer under "
            "[train] to that of the model's instruct version, or give prompts and completions."
        )
    messages, first, tools = conversation
    answers = [at for at, message in enumerate(messages) if at and message["role"] == ASSISTANT]
    counted = [at for at in answers if at >= first and messages[at].get("weight", 1)]
    if not counted:
        return Encoded([], [])
    template = tokenizer.get_chat_template(tools=tools)

    def rendered(count: int, **options: Any) -> Any:
        try:
            return tokenizer.apply_chat_template(
                messages[:count], tools=tools, **{"tokenize": False} | options
            )
        except Exception as error:  # a template raises what it likes
            raise InputError(f"the chat template refuses it: {cause_of(error)}.") from None

    if any(messages[at].get("tool_calls") for at in counted) and "tool_calls" not in template:
        raise InputError(
            "the chat template leaves out tool_calls. Use one that has them, or write each call "
            "in the message's content."
        )
    if counted == answers and _MARKS_ANSWERS.search(template):
        found = rendered(len(messages), tokenize=True, return_assistant_tokens_mask=True)
        return Encoded(found["input_ids"], found["assistant_masks"])
    whole = rendered(len(messages))
    edges = [
        edge
        for at in counted
        for edge in _span(
            whole,
            rendered(at, add_generation_prompt=True),
            rendered(at + 1),
            messages[at - 1 : at + 1],
        )
    ]
    tokens, *starts = map(list, encode([whole, *(whole[:edge] for edge in edges)], False))
    places: Iterator[int] = (_shared(start, tokens) for start in starts)
    targets = [False] * len(tokens)
    for start, stop in zip(places, places, strict=True):
        targets[start:stop] = [True] * (stop - start)
    return Encoded(tokens, targets)


def _span(whole: str, asked: str, answered: str, turn: Sequence[Message]) -> tuple[int, int]:
    """Where an answer lies in the `whole` text. A template may write a turn otherwise once more
    follow: it may drop its reasoning, or an end token."""
    start, (question, content) = _shared(asked, whole), (each["content"].strip() for each in turn)
    # A generation prompt may open more than the turn has, but the question must be as it was.
    is_asked = question not in asked[start:] or len(asked) - start <= _LONGEST_OPENING
    if is_asked and whole.startswith(answered):
        return start, len(answered)
    # A message with no content is a call of a tool, which the template writes.
    content = (
        (content or answered[_shared(asked, answered) :]).rpartition(_END_OF_THOUGHT)[2].strip()
    )
    if not (is_asked and content) or (at := whole.find(content, start)) < 0:
        raise InputError(
            "the chat template rewrites earlier turns, so the answers cannot be found. Use one "
            "that marks them with {% generation %}, or give a prompt and a completion."
        )
    end = at + len(content)
    return start, end + _shared(answered.rpartition(content)[2], whole[end:])


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of their common start."""
    return len(os.path.commonprefix([first, second]))  # type: ignore[list-item]  # noqa: RUF071
