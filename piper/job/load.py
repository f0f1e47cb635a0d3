"""Reading and checking a job file."""

import os
import re
import reprlib
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError

from piper.errors import InputError, suggest
from piper.frameworks.catalogue import framework_of
from piper.inputs.places import Places, key_lines
from piper.inputs.text import read_text, shown
from piper.job.job import Job
from piper.job.keys import TABLES, check_keys, home_of
from piper.job.other_tools import advice_on, lora_advice
from piper.job.paths import anchored, has_data_suffix
from piper.job.tables import (
    OPTIMIZERS,
    VERSION,
    ClusterTable,
    GroupTable,
    JobTable,
    LoraTable,
    ModelTable,
    TrainTable,
    function_in,
)
from piper.schedules.families import builder_in, schedule_file
from piper.schedules.strategy import Strategy

_MAX_MIB = 1
_FROM = "Give another framework's configuration with --from."
_OTHER_FILES = {
    ".json": "Give a schedule with --directives, a profile with --profile, a model with --model. "
    + _FROM,
    ".py": "Give a model with --model file.py:function.",
    **dict.fromkeys((".sh", ".slurm", ".sbatch", ".yaml", ".yml", ".log", ".out"), _FROM),
}
_LENGTHS = {
    "train.steps": ["epochs"],
    "train.tokens": ["epochs"],
    "train.epochs": ["steps", "tokens"],
}
T = TypeVar("T", bound=JobTable)


def load_job(
    path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> Job:
    """The job in the file at `path`, with `overrides` such as `{"train.steps": 5}`.

    Paths in the file start from its folder, and those in `overrides` from the working folder.
    """
    return job_of(*tables_of(path, overrides))


def tables_of(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None
) -> tuple[dict[str, dict[str, Any]], Places]:
    """The job's keys as they were given."""
    overrides = {key: value for key, value in (overrides or {}).items() if value is not None}
    file = None if path is None else Path(path).absolute()
    text = "" if file is None else _read(file)
    data = {} if file is None else _parse(text, file)
    places = Places(file, key_lines(text), frozenset(overrides))
    tables = _tables(data, places)
    for other in _LENGTHS["train.epochs"] if "train.epochs" in overrides else ():
        if f"train.{other}" in overrides:
            raise InputError(f"--{other} and --epochs both say how long the run is. Give one.")
    if overrides.get("model.lora.merge") and not (
        "lora" in tables["model"] or "model.lora.rank" in overrides
    ):
        raise InputError("--merge is for a job with [model.lora]. Remove it.")
    for dotted, value in overrides.items():
        _override(tables, dotted, value)
    return tables, places


def job_of(tables: dict[str, dict[str, Any]], places: Places) -> Job:
    check_keys(tables, places)
    job = Job(
        model=_validated(ModelTable, "model", tables, places),
        cluster=_validated(ClusterTable, "cluster", tables, places),
        train=_validated(TrainTable, "train", tables, places),
        strategy=tables["strategy"],
        search=tables["search"],
        places=places,
    )
    with places.blame("train.framework"):
        framework_of(job.train.framework)
    with places.blame("train.framework_options"):
        framework_of(job.train.framework, job.train.framework_options)
    _check_optimizer(job)
    _check_training(job)
    _check_strategy(job)
    job = anchored(job)
    _check_schedules(job)
    return job


def _read(file: Path) -> str:
    try:
        return read_text(file, "job file", _MAX_MIB)
    except InputError as error:
        if os.path.isdir(file):  # noqa: PTH112 (Path's raises if too long)
            found = [str(shown(path)) for path in sorted(file.glob("*.toml"))[:3]]
            fix = f"Name a file, such as {' or '.join(found) or 'job.toml'}."
        elif file.suffix.lower() != ".toml" and not os.path.exists(file):  # noqa: PTH110
            fix = f"If that is a model, write --model {shown(file)}."
        else:
            raise
        raise InputError(f"{error} {fix}") from None


def _parse(text: str, file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{shown(file)}: nested too deeply to be a job file.") from None
    except ValueError as error:
        message = f"{shown(file)}: this is not valid TOML: {error}."
        if fix := _OTHER_FILES.get(file.suffix.lower()):
            raise InputError(f"{message} {fix}") from None
        if found := re.search(r"at line (\d+), column (\d+)", str(error)):
            line = text.split("\n")[int(found[1]) - 1]
            message += f"\n  {line[:200]}\n{_syntax_fix(line, int(found[2]), str(error))}"
        raise InputError(message.rstrip()) from None


def _syntax_fix(line: str, column: int, cause: str) -> str:
    character = line[column - 1 : column]
    if not character.isascii():
        return f"Retype the {unicodedata.name(character, 'character').lower()} as plain ASCII."
    if "\\" in line:
        return "Write a path with / between its parts."
    if cause.startswith("Invalid value"):
        return 'Text goes in quotes, as in schedule = "1f1b"; true and false are in lower case.'
    return ""


def _tables(data: dict[str, Any], places: Places) -> dict[str, dict[str, Any]]:
    version = data.pop("version", VERSION)
    if type(version) is not int or version != VERSION:
        fix = "Upgrade Piper" if type(version) is int and version > VERSION else "Write that"
        message = f"version = {reprlib.repr(version)}, but this Piper reads version = {VERSION}."
        raise places.error("version", f"{message} {fix}.")
    if "parallelism" in data and "training" in data:
        raise places.error("", f"this looks like TorchTitan's. {_FROM}")
    for name, table in data.items():
        if name not in TABLES:
            kind = f"table [{name}]" if isinstance(table, dict) else f"key '{name}' outside a table"
            fix = (
                home_of(name) or advice_on(name, ()) or suggest(name.lower(), [*TABLES, "version"])
            )
            raise places.error(name, f"unknown {kind}. {fix}")
        if not isinstance(table, dict):
            raise places.error(name, f"{name} is a table. Write [{name}], and its keys below it.")
    return {name: data.get(name, {}) for name in TABLES}


def _override(tables: dict[str, dict[str, Any]], dotted: str, value: Any) -> None:
    name, _, key = dotted.partition(".")
    if name not in tables:
        raise InputError(f"A job has no table [{name}]. {suggest(name, tables)}")
    for other in _LENGTHS.get(dotted, ()):  # a flag for one takes the place of the file's other
        tables[name].pop(other, None)
    if key.startswith("lora."):
        own = tables[name].get("lora", {})
        key, value = (
            "lora",
            {**own, key.removeprefix("lora."): value} if isinstance(own, dict) else own,
        )
    tables[name][key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    if name == "strategy":
        tables["search"].pop(key, None)


def _validated(kind: type[T], name: str, tables: Mapping[str, Any], places: Places) -> T:
    try:
        return kind.model_validate(tables[name])
    except ValidationError as error:
        fault = error.errors()[0]
    key = str(fault["loc"][0])
    if key == "groups" and len(fault["loc"]) > 2:
        inner, known = str(fault["loc"][2]), GroupTable.model_fields
        cause = f"{fault['msg']}." if inner in known else suggest(inner, known)
        message = f"group {int(fault['loc'][1]) + 1} cannot have {inner} = {fault['input']!r:.40}."
        raise places.error("train.groups", f"{message} {cause}")
    if key == "lora" and len(fault["loc"]) > 1:
        inner, known = str(fault["loc"][1]), LoraTable.model_fields
        cause = (
            f"{fault['msg']}." if inner in known else lora_advice(inner) or suggest(inner, known)
        )
        message = f"[model.lora] cannot have {inner} = {fault['input']!r:.40}. {cause}"
        raise places.error(f"model.lora.{inner}", message)
    if key == "lora":
        raise places.error("model.lora", "lora is a table. Write [model.lora], and rank = 8 below.")
    message = f"{key} cannot be {reprlib.repr(tables[name][key])}. {fault['msg']}."
    raise places.error(f"{name}.{key}", message)


def _check_optimizer(job: Job) -> None:
    _, taken = OPTIMIZERS[job.train.optimizer]
    for key in sorted(job.train.optimizer_settings.keys() - taken):
        message = f"{job.train.optimizer} has no {key}. It takes {', '.join(taken)}."
        raise job.places.error(f"train.{key}", message)


def _check_training(job: Job) -> None:
    """A key that would have no effect is more likely a mistake than not."""
    train = job.train
    decays = train.lr_decay != "none"
    needs = {
        "data_args": ("data = file.py:function, or a data set", _takes_arguments(train.data)),
        "eval_data_args": (
            "eval_data = file.py:function, or a data set",
            _takes_arguments(train.eval_data),
        ),
        "epochs": ("data", train.data),
        "eval_every": ("eval_data", train.eval_data),
        "eval_batches": ("eval_data", train.eval_data),
        "min_lr": ("lr_decay", decays),
        "decay_until": ("lr_decay", decays),
    }
    for key, (needed, given) in needs.items():
        if getattr(train, key) is not None and not given:
            message = f"{key} has no effect without {needed}. Set that, or remove {key}."
            raise job.places.error(f"train.{key}", message)
    for key in train.model_fields_set & {"steps", "tokens"} if train.epochs else ():
        message = f"epochs and {key} both say how long the run is. Keep one."
        raise job.places.error("train.epochs", message)
    if train.packing and (function_in(str(train.data)) or function_in(str(train.eval_data))):
        message = (
            "a function's samples are not packed. Give position_ids in each, and remove packing."
        )
        raise job.places.error("train.packing", message)
    if (train.min_lr or 0) > train.base_lr:
        message = f"min_lr = {train.min_lr} is above lr = {train.base_lr}. Lower it."
        raise job.places.error("train.min_lr", message)


def _takes_arguments(names: str | list[str] | None) -> bool:
    listed = [names] if isinstance(names, str) else names or []
    return any(function_in(name) or not has_data_suffix(name) for name in listed)


def _check_strategy(job: Job) -> None:
    for key, value in job.strategy.items():
        _check_field(job.places, "strategy", key, value)
    for key, choices in job.search.items():
        if not isinstance(choices, list) or not choices:
            message = f"{key} in [search] must be a list of choices. Fix one value in [strategy]."
            raise job.places.error(f"search.{key}", message)
        if key in job.strategy:
            message = f"{key} is in both [strategy] and [search]. Keep one."
            raise job.places.error(f"search.{key}", message)
        for choice in choices:
            _check_field(job.places, "search", key, choice)


def _check_schedules(job: Job) -> None:
    listed = {"strategy": [job.strategy.get("schedule")], "search": job.search.get("schedule", [])}
    for table, schedules in listed.items():
        for schedule in filter(schedule_file, schedules):
            with job.places.blame(f"{table}.schedule"):
                builder_in(schedule)


def _check_field(places: Places, table: str, key: str, value: Any) -> None:
    try:
        Strategy.checked(key, value)
    except InputError as error:
        hint = " Choices belong under [search]." if isinstance(value, list) else ""
        is_choices = table == "strategy" and not _takes_list(key)
        raise places.error(f"{table}.{key}", f"{error}{hint if is_choices else ''}") from None


def _takes_list(key: str) -> bool:
    kind = Strategy.model_fields[key].annotation
    return tuple in map(get_origin, (kind, *get_args(kind)))
