"""A job from a launch configuration, with the keys that the user gave beside it."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from piper.errors import InputError
from piper.frameworks.catalogue import framework_of
from piper.frameworks.common.reading import Given, Launch
from piper.frameworks.dialects import DIALECTS
from piper.frameworks.launches import read
from piper.inputs.places import Places
from piper.inputs.text import shown
from piper.job.job import Job
from piper.job.load import job_of, tables_of
from piper.job.tables import options_in
from piper.schedules.strategy import Strategy

Tables = dict[str, dict[str, Any]]
_LORA = "model.lora"
_OPTIONS, _BATCH = "train.framework_options", "train.global_batch"


def environment_of(pairs: Sequence[str]) -> dict[str, str]:
    for pair in (pair for pair in pairs if "=" not in pair[1:]):
        raise InputError(f"--env takes NAME=VALUE, not {pair!r:.60}.")
    return {name: value for name, _, value in (pair.partition("=") for pair in pairs)}


def job_from(
    launch: Launch,
    path: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    as_written: bool = False,
) -> Job:
    """The job file at `path` and the `overrides` take the place of what the launch says.

    `as_written` keeps the launch's own strategy, and takes theirs only where it has none.
    """
    tables, places = tables_of(path, overrides)
    keys = {
        f"{name}.{key}": value for name, table in tables.items() for key, value in table.items()
    }
    keys = {key: options_in(value) if key == _OPTIONS else value for key, value in keys.items()}
    alone = _alone(tables, places)  # The readers compute with these, so they are checked first.
    fills = {
        key: keys.pop(key)
        for key in [*keys]
        if as_written and key.startswith(("strategy.", "search."))
    }
    if as_written:
        keys = {
            key: value for key, value in keys.items() if key not in ("train.framework", _OPTIONS)
        }
    keys |= {f"strategy.{key}": value for key, value in _typed(alone).items() if not as_written}
    keys |= _own_batch(launch, Given(keys, fills, lambda: _layers(alone)))
    reading = read(launch, Given(keys, fills, lambda: _layers(alone)))
    merged = (
        reading.keys
        | keys
        | {_OPTIONS: _options(reading.keys, reading.dialect) | keys.get(_OPTIONS, {})}
    )
    merged = {key: value for key, value in merged.items() if value != {} or key == _LORA}
    merged |= {_LORA: reading.keys[_LORA]} if _LORA in reading.keys else {}
    origin = str(shown(launch.file))
    read_at = {"": origin} | {
        key: reading.places.get(key, origin) for key in merged.keys() - keys.keys()
    }
    places = dataclasses.replace(places, flags=places.flags & keys.keys(), read=read_at)
    whole = {
        name: {key.partition(".")[2]: v for key, v in merged.items() if key.startswith(f"{name}.")}
        for name in tables
    }
    whole["search"] = {
        key: choices for key, choices in whole["search"].items() if key not in whole["strategy"]
    }
    return dataclasses.replace(job_of(whole, places), reading=reading)


def _own_batch(launch: Launch, given: Given) -> dict[str, int]:
    """A file may give its batch for each replica. Another strategy must not change it."""
    fields = {key: value for key, value in given.keys.items() if key.startswith("strategy.")}
    rest = {key: value for key, value in given.keys.items() if key not in fields}
    with contextlib.suppress(InputError):
        if fields and _BATCH not in rest:
            own = read(launch, given._replace(keys=rest, fills=fields)).keys[_BATCH]
            return {} if own == read(launch, given).keys[_BATCH] else {_BATCH: own}
    return {}


def search_of(job: Job, path: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Job:
    """`job` with its strategy left open, but for what the job file and the `overrides` fix."""
    tables, places = tables_of(path, overrides)
    asked, strategy = _alone(tables, places), job.fixed_strategy()
    framework = tables["train"].get("framework", job.train.framework)
    options = (framework == job.train.framework and job.train.framework_options) or {}
    options = options | options_in(tables["train"].get("framework_options", {}))
    with places.blame(_OPTIONS):
        framework_of(framework, options)
    train = {
        "framework": framework,
        "framework_options": options or None,
        "global_batch": job.global_batch,
    }
    devices = job.cluster.devices or (None if strategy.directives else strategy.devices)
    places = dataclasses.replace(job.places, flags=job.places.flags | places.flags)
    whole = job.changed(train=train, cluster={"devices": devices})
    return dataclasses.replace(whole, strategy=asked.strategy, search=asked.search, places=places)


def _alone(tables: Tables, places: Places) -> Job:
    """The user's keys, checked as far as they can be without the rest of the job."""
    train = {**tables["train"]}
    if isinstance(options_in(train.get("framework_options")), dict):
        del train["framework_options"]
    return job_of({**tables, "model": {"name": "tiny", **tables["model"]}, "train": train}, places)


def _typed(job: Job) -> dict[str, Any]:
    """A flag gives a list as text."""
    return {
        key: list(Strategy.checked(key, job.strategy[key]))
        for key in ("offload", "recompute_modules")
        if key in job.strategy
    }


def _layers(job: Job) -> int:
    sizes = job.source.sizes
    if "layers" not in sizes:
        raise job.places.error(
            "model.name", "with --from, this must be a preset or a Hugging Face model."
        )
    return sizes["layers"] + sizes.get("mtp_layers", 0)


def _options(keys: Mapping[str, Any], dialect: str) -> dict[str, Any]:
    """Those that are not the framework's usual ones. Another framework gets none."""
    framework = framework_of(keys["train.framework"])
    if framework is None or framework.name != DIALECTS[dialect].framework:
        return {}
    return {
        name: value
        for name, value in keys.get(_OPTIONS, {}).items()
        if value != getattr(framework.options, name)
    }
