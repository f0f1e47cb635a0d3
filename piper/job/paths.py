"""The keys of a job that may hold paths."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from piper.job.job import Job
from piper.job.tables import BYTES, LOCAL
from piper.schedules.families import schedule_file

_ALWAYS_PATHS = (
    "model.weights",
    "train.checkpoint_dir",
    "strategy.directives",
    "search.directives",
    "strategy.schedule",
    "search.schedule",
)


def anchored(job: Job) -> Job:
    """`job` with absolute paths. What is a name, such as a preset or a hub id, stays as it is."""

    def anchor(key: str, value: str) -> str:
        file = job.places.file
        is_elsewhere = key in job.places.flags or key in job.places.read
        folder = Path.cwd() if file is None or is_elsewhere else file.parent
        path = folder / os.path.expanduser(value)  # noqa: PTH111 (Path's raises on a stranger)
        if not os.path.exists(path) and "\\" in value:  # noqa: PTH110 (Path's raises if too long)
            path = folder / value.replace("\\", "/")
        return _absolute(path) if _is_path(key, value, path) else value

    return _changed(job, anchor)


def relative_to(job: Job, folder: Path) -> Job:
    """`job` with its paths as seen from `folder`."""

    def relate(key: str, value: str) -> str:
        if not Path(value).is_absolute():
            return value
        base = folder.resolve()
        if os.path.commonpath([value, base]) == base.anchor:  # they would never move together
            return value
        path = os.path.relpath(value, base)
        is_bare = "/" not in path and not Path(path).suffix
        return f"./{path}" if is_bare else path

    return _changed(job, relate)


def _absolute(path: Path) -> str:
    """A link to a file keeps its own name, which says what it holds and what lies beside it. In
    Hugging Face's cache, and under git-annex or DVC, the file itself is named by a hash."""
    if os.path.isfile(path) and path.suffix != ".py":  # noqa: PTH113
        return str(path.parent.resolve() / path.name)
    return os.path.realpath(path)


def has_data_suffix(name: str) -> bool:
    """The name of a data set may have a dot too, as in v1.5."""
    return bool(re.search(r"\.[a-z]{2,7}$", name.lower()))


def _is_path(key: str, value: str, path: Path) -> bool:
    if key in _ALWAYS_PATHS:
        return True
    if value.startswith((".", "/", "~")) or value.endswith((".json", ".py")):
        return True
    if key in ("train.data", "train.eval_data"):
        is_name = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", value) and not has_data_suffix(value)
        return not is_name or os.path.exists(path.parent)  # noqa: PTH110
    if key == "cluster.profile":
        return value != LOCAL and ("/" in value or os.path.isfile(path))  # noqa: PTH113
    if not os.path.exists(path):  # noqa: PTH110
        return False
    from piper.models import PRESETS

    return value not in (*PRESETS, BYTES)


def _changed(job: Job, change: Callable[[str, str], str]) -> Job:
    file, function = job.model.function or (job.model.name, None)
    name = change("model.name", file) + ("" if function is None else f":{function}")
    profile = change("cluster.profile", job.cluster.profile)
    weights = job.model.weights and change("model.weights", job.model.weights)
    keys = {"data", "eval_data", "tokenizer", "checkpoint_dir"}
    train = {
        key: change(f"train.{key}", value)
        if isinstance(value, str)
        else [change(f"train.{key}", path) for path in value]
        for key, value in job.train.model_dump(include=keys, exclude_none=True).items()
    }
    strategy, search = dict(job.strategy), dict(job.search)
    if "directives" in strategy:
        strategy["directives"] = change("strategy.directives", str(strategy["directives"]))
    if "directives" in search:
        search["directives"] = [change("search.directives", path) for path in search["directives"]]

    def scheduled(key: str, schedule: Any) -> Any:
        file = schedule_file(schedule)
        return change(key, file) + schedule.removeprefix(file) if file else schedule

    if "schedule" in strategy:
        strategy["schedule"] = scheduled("strategy.schedule", strategy["schedule"])
    if "schedule" in search:
        search["schedule"] = [scheduled("search.schedule", each) for each in search["schedule"]]
    model = {"name": name, "weights": weights}
    job = job.changed(model=model, cluster={"profile": profile}, train=train)
    return dataclasses.replace(job, strategy=strategy, search=search)
