"""Which keys each table of a job has, and what to say of any other."""

import difflib
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from piper.errors import InputError, suggest
from piper.inputs.places import Places
from piper.job.other_tools import advice_on
from piper.job.tables import ClusterTable, ModelTable, TrainTable
from piper.schedules.strategy import Strategy

_KINDS: dict[str, type[BaseModel]] = {
    "model": ModelTable,
    "cluster": ClusterTable,
    "train": TrainTable,
}
TABLES = (*_KINDS, "strategy", "search")


def _keys(table: str) -> Collection[str]:
    return _KINDS.get(table, Strategy).model_fields


def check_keys(tables: dict[str, dict[str, Any]], places: Places) -> None:
    """The other keys that [model] may have depend on the model, and are checked with it."""
    for name, table in tables.items():
        for key in table:
            is_checked = name != "model" or ("name" not in table and _may_mean_name(key))
            if is_checked and key not in _keys(name):
                raise unknown_key(places, name, key, _keys(name))
    if "name" not in tables["model"]:
        message = 'the job names no model. Write name = "tiny" under [model], or give --model.'
        if places.file is None:
            message = "Give a job file, or name a model with --model. See --help."
        raise places.error("model", message)


def _may_mean_name(key: str) -> bool:
    return bool(difflib.get_close_matches(key.lower(), ["name"]) or advice_on(key, ()))


def unknown_key(places: Places, table: str, key: str, known: Collection[str]) -> InputError:
    fix = home_of(key, but=table) or advice_on(key, known) or suggest(key.lower(), known)
    return places.error(f"{table}.{key}", f"unknown key '{key}' in [{table}]. {fix}")


def home_of(key: str, but: str = "") -> str | None:
    homes = (name for name in TABLES if name != but and key in _keys(name))
    return next((f"It belongs under [{name}]." for name in homes), None)
