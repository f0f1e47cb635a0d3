"""Every command of the guides runs, and prints the words that its guide shows.

`pytest -s tests/release/test_guides.py` prints each command's whole output, to refresh a guide
from. With `PIPER_LONG=1`, the fine-tune takes its real model from the Hub in place of a tiny one.

A guide is read block by block, in a folder that has a copy of `examples`:

- A block that starts with `# NAME` is that file. One in `examples` must be there already.
- `sh` holds commands, and `text` excerpts of their output, with `...` where lines are left out.
- `python` is a script.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from piper.cli import planner, profile, run, sim, tune
from piper.cli.running import train
from piper.training import checking

ROOT = Path(__file__).parents[2]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
IN_FULL = bool(os.environ.get("PIPER_LONG"))
APPS = {"plan": planner, "profile": profile, "run": run, "sim": sim, "tune": tune}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUMBER = r"\d[\d,.]*(e-\d+)?[kMB]?( (ms|s|[KMG]iB|minutes|hours|days)\b)?"


def words(text):
    """Without the numbers and their units, or the lengths of the lines in tables and diagrams."""
    masked = re.sub(NUMBER, "N", " ".join(text.split()))
    return " ".join(re.sub(r"[-─~.]{2,}|\bO+\b", " ", masked).split())


def follow(page, execute):
    """Do what the page says in this folder, and return the excerpts that were not printed.

    `execute` runs a command, and returns its output.
    """
    output, missing = "", []
    for kind, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text()):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            if (file := Path(named[1])).parent.name == "examples":
                assert file.read_text().endswith(text[named.end() :])
            else:
                file.write_text(text)
        elif kind == "sh":
            output = ""
            for line in text.replace("\\\n", "").splitlines():
                printed = execute(line)
                print(f"$ {line}\n{printed}")
                output += printed
        elif kind == "text":
            parts = re.split(r"(?m)^\.\.\.$", text)
            missing += [part for part in parts if words(part) not in words(output)]
        elif kind == "python":
            exec(text, {})
        else:
            assert kind == "console", "only a command that needs a cluster is not run"
    return missing


def in_this_process(line):
    name, *arguments = shlex.split(line, comments=True)
    if not name.startswith("piper-"):
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed")
        return subprocess.check_output(line, shell=True, text=True)
    app = APPS[name.removeprefix("piper-")].app
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stderr + result.stdout


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_does_what_it_shows(guide, tmp_path, monkeypatch, workers):
    def shared(*_, **__):
        monkeypatch.setattr(type(workers()), "__exit__", lambda *_: None)
        return workers()

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    if not IN_FULL:
        monkeypatch.setattr(train, "start_workers", shared)
        monkeypatch.setattr(checking, "start_workers", shared)
        if HUB_MODEL in guide.read_text():
            # A folder beside the job takes the place of the Hub's model of that name.
            pytest.importorskip("tests.chat_models").saved_chat_model(Path("examples", HUB_MODEL))
    assert follow(guide, in_this_process) == []
