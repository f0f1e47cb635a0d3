"""Programs that were written against the first release keep working.

`v1/surface.json` lists its flags, calls, attributes and job keys, and `v1/manual.json` holds the
examples of its manual. `test_docs.py` runs those in Python.
"""

import inspect
import json
import pkgutil
import shlex
import tomllib
from pathlib import Path

import pytest
import typer

import profiles
from piper.cli import profile, run, sim, tune
from piper.job import load_job, tables

SURFACE, MANUAL = (
    json.loads((Path(__file__).with_name("v1") / name).read_text())
    for name in ("surface.json", "manual.json")
)
APPS = {"piper-sim": sim, "piper-tune": tune, "piper-run": run, "piper-profile": profile}


def command_of(words):
    """The command that a line starts with, and the rest of the line."""
    command = typer.main.get_command(APPS[words[0]].app)
    if words[0] == "piper-profile":
        return command.commands[words[1]], words[2:]
    return command, words[1:]


def examples(kind):
    return [example for page in MANUAL[kind].values() for example in page]


@pytest.mark.parametrize("name", SURFACE["flags"])
def test_every_flag_is_there(name):
    command, _ = command_of(name.split())
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    assert flags >= {*SURFACE["flags"][name]}


@pytest.mark.parametrize("name", SURFACE["calls"])
def test_every_call_binds_as_it_did(name):
    called, then = pkgutil.resolve_name(name), SURFACE["calls"][name]
    if not any(then.values()):
        assert callable(called)
        return
    signature = inspect.signature(called)
    bound = signature.bind(*then["positional"], **{key: key for key in then["keywords"]})
    assert all(key == value for key, value in bound.arguments.items())
    signature.bind(**dict.fromkeys(then["required"]))


@pytest.mark.parametrize("name", SURFACE["attributes"])
def test_every_attribute_is_there(name):
    kind = pkgutil.resolve_name(name)
    fields = {field for base in kind.__mro__ for field in inspect.get_annotations(base)}
    assert {*dir(kind), *fields} >= {*SURFACE["attributes"][name]}


@pytest.mark.parametrize("table", SURFACE["job_keys"])
def test_every_job_key_is_there(table):
    kind = getattr(tables, f"{table.title()}Table")
    assert kind.model_fields.keys() >= {*SURFACE["job_keys"][table]}


@pytest.mark.parametrize("line", examples("commands"))
def test_the_manuals_command_lines_parse(line):
    command, words = command_of(shlex.split(line))
    assert not command.make_context(line, words).args


@pytest.mark.parametrize("text", examples("toml"), ids=lambda text: text.split()[0])
def test_the_manuals_jobs_load(text, tmp_path):
    written = tomllib.loads(text)
    (tmp_path / "job.toml").write_text(text)
    job = load_job(tmp_path / "job.toml", {} if "model" in written else {"model.name": "tiny"})
    assert (job.strategy, job.search) == (written.get("strategy", {}), written.get("search", {}))
    assert job.train.model_fields_set >= written.get("train", {}).keys()


def test_the_manuals_profile_loads(tmp_path):
    (tmp_path / "mine.json").write_text(*examples("json"))
    assert profiles.load_profile(tmp_path / "mine.json").device.memory_bytes.value == 48e9
