"""Reading the JSON that users hand us: schedules, profiles, results and traces."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from piper.errors import InputError
from piper.inputs.text import read_text

MAX_DEPTH = 32


def read_json(path: Path, what: str, max_mib: int) -> Any:
    """A key that appears twice is refused, since one of its values would be ignored."""
    return parsed_json(path, read_text(path, what, max_mib), what, object_pairs_hook=_unique)


def parsed_json(path: Path, text: str, what: str, **options: Any) -> Any:
    """The `text` of the file `path`, which should hold a `what`. `options` go to `json.loads`."""
    if not text or text.isspace():
        raise InputError(f"{path} is empty, so it is not a {what}.")
    deep = InputError(f"{path}: nested more than {MAX_DEPTH} deep, so it is not a {what}.")
    try:
        data = json.loads(text, **options)
    except RecursionError:
        raise deep from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}: this is not valid JSON, or it is cut off: {error.msg} at line "
            f"{error.lineno}, column {error.colno}. JSON takes double quotes, and no comments or "
            "trailing commas."
        ) from None
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    if _too_deep(data):
        raise deep
    return data


def _too_deep(data: Any) -> bool:
    """Whether parsed JSON has objects and lists within each other more than MAX_DEPTH deep."""
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [value for values in inside for value in values if isinstance(value, dict | list)]
    return bool(level)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key '{key[:80]}' appears twice in one object. Keep one")
    return found
