"""What a row of a data set holds: a text, a conversation, a prompt with its completion, or tokens.

The keys and roles are those of transformers and TRL, and of ShareGPT's files.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from piper.errors import InputError, suggest

Layout = tuple[str, ...]
"""The keys under which a row has its content."""
Message = dict[str, Any]

MASKS = ("labels", "attention_mask", "completion_mask", "assistant_masks")
COMPANIONS = ("tools", "system", *MASKS)
ASSISTANT, IGNORED = "assistant", -100
_TEXT, _IDS = "text", "input_ids"
_USUAL = ((_IDS,), ("messages",), ("conversations",), ("conversation",), ("prompt", "completion"))
_ROLES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT}
_KNOWN_ROLES = ("system", "developer", "user", ASSISTANT, "tool", "ipython")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    """A row, and where it stands."""

    place: str
    row: Any


class Conversation(NamedTuple):
    """The loss is on the assistant's messages from number `first_answer` on."""

    messages: list[Message]
    first_answer: int = 0
    tools: list[Any] | None = None


class Pair(NamedTuple):
    prompt: str
    completion: str


class Encoded(NamedTuple):
    """Without `targets`, the loss is on every token."""

    tokens: Sequence[int]
    targets: Sequence[bool] | None = None


Document = str | Conversation | Pair | Encoded


def layouts_for(text_key: str | Sequence[str]) -> list[Layout]:
    """In the order in which they are looked for."""
    if not isinstance(text_key, str):
        return [tuple(text_key)]
    return [(text_key,), *(_USUAL if text_key == _TEXT else ())]


def layouts_in(keys: Any, layouts: Sequence[Layout]) -> list[Layout]:
    """Those that a row with these keys has. It must have one."""
    if found := [layout for layout in layouts if all(key in keys for key in layout)]:
        return found
    wanted = next(key for key in layouts[0] if key not in keys)
    others = ", 'messages', or 'prompt' and 'completion'" if layouts[1:] else ""
    known = suggest(wanted, keys) if keys else ""
    raise InputError(
        f"it has no '{wanted}'{others}. Set text_key under [train] to the key of a text or a "
        f"conversation, or to a list of a prompt's and an answer's. {known}".rstrip()
    )


def document_of(record: Record, layouts: Sequence[Layout]) -> Document:
    try:
        return _document(record.row, layouts)
    except InputError as error:
        raise InputError(f"{record.place}: {error}") from None


def _document(row: Any, layouts: Sequence[Layout]) -> Document:
    if not isinstance(row, Mapping):
        raise InputError(f'this is no JSON object, such as {{"{layouts[0][0]}": "..."}}.')
    layout = layouts_in(row, layouts)[0]
    if len(layout) == 2:
        return _pair(row, *layout)
    key = layout[0]
    if key == _IDS:
        return _encoded(row)
    if isinstance(row[key], list) or layout in _USUAL:
        return Conversation(_with_system(row, _messages(row, key)), tools=_tools(row))
    return _text(row[key], key)


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"'{key}' is {json.dumps(value, default=str)[:40]}, not text.")
    if _SURROGATE.search(value):
        raise InputError(f"'{key}' has half of a surrogate pair, which is no character. Remove it.")
    return value


def _list(row: Mapping[str, Any], key: str) -> list[Any]:
    """A CSV file has it as JSON in a cell."""
    try:
        value = json.loads(row[key]) if isinstance(row[key], str) else row[key]
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise InputError(f"'{key}' is {row[key]!r:.40}, not a list. In a cell, write it as JSON.")
    return value


def cell_value(key: str, cell: str) -> Any:
    """A table's cell is text, unless it is a list of messages in JSON."""
    if key != _TEXT and re.match(r"\s*\[\s*\{", cell):
        with contextlib.suppress(ValueError, RecursionError):
            if not (found := json.loads(cell))[0].keys().isdisjoint(("role", "from")):
                return found
    return cell


def _tools(row: Mapping[str, Any]) -> list[Any] | None:
    return _list(row, "tools") if row.get("tools") else None


def _pair(row: Mapping[str, Any], prompt: str, completion: str) -> Conversation | Pair:
    if not any(isinstance(row[key], list) for key in (prompt, completion)):
        return Pair(_text(row[prompt], prompt), _text(row[completion], completion))
    asked, answered = (
        _messages(
            row if isinstance(row[key], list) else {key: [{"role": role, "content": row[key]}]}, key
        )
        for key, role in ((prompt, "user"), (completion, ASSISTANT))
    )
    asked = _with_system(row, asked)
    return Conversation([*asked, *answered], len(asked), _tools(row))


def _with_system(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    """ShareGPT's files may have the system prompt beside the messages."""
    own = [each["content"] for each in messages if each["role"] == "system"]
    if not row.get("system") or row["system"] in own:
        return messages
    if own:
        raise InputError("it has a 'system' prompt, and another among its messages. Keep one.")
    return [{"role": "system", "content": _text(row["system"], "system")}, *messages]


def _messages(row: Mapping[str, Any], key: str) -> list[Message]:
    messages = []
    for number, given in enumerate(_list(row, key), 1):
        where = f"message {number} of '{key}'"
        # Arrow gives every message each key that any has.
        pairs = given.items() if isinstance(given, Mapping) else ()
        message = {name: value for name, value in pairs if value is not None}
        role = message.pop("role", None) or message.pop("from", None)
        content = message.pop(
            "content", message.pop("value", "" if "tool_calls" in message else None)
        )
        if not isinstance(role, str) or content is None:
            raise InputError(f'{where} must be like {{"role": "user", "content": "..."}}.')
        if (role := _ROLES.get(role.lower(), role.lower())) not in _KNOWN_ROLES:
            raise InputError(f"{where} has the role {role!r:.40}. {suggest(role, _KNOWN_ROLES)}")
        if isinstance(content, list):
            parts = [each.get("text") if isinstance(each, Mapping) else None for each in content]
            if not all(isinstance(part, str) for part in parts):
                raise InputError(f"{where} has a part that is not text. Remove it.")
            content = "".join(map(str, parts))
        if "weight" in message and message["weight"] not in (0, 1):
            raise InputError(f"{where} has the weight {message['weight']!r:.20}. Give 0 or 1.")
        messages.append({**message, "role": role, "content": _text(content, "content")})
    return messages


def _encoded(row: Mapping[str, Any]) -> Encoded:
    lists = {key: _list(row, key) for key in (_IDS, *MASKS) if row.get(key) is not None}
    tokens = lists.pop(_IDS, None)
    if tokens is None or not all(type(token) is int and 0 <= token < 2**32 for token in tokens):
        raise InputError(f"'{_IDS}' must be a list of tokens, which are whole numbers from 0 up.")
    for key in (key for key, values in lists.items() if len(values) != len(tokens)):
        raise InputError(f"'{key}' has {len(lists[key])} entries, and '{_IDS}' {len(tokens)}.")
    kept = [at for at, seen in enumerate(lists.pop("attention_mask", [1] * len(tokens))) if seen]
    if labels := lists.get("labels"):
        if any(labels[at] not in (IGNORED, tokens[at]) for at in kept):
            raise InputError(f"each label must be its token or {IGNORED}. Do not shift them.")
        lists["labels"] = [label != IGNORED for label in labels]
    targets = [all(mask[at] for mask in lists.values()) for at in kept] if lists else None
    return Encoded([tokens[at] for at in kept], targets)
