"""The manual's examples run, and its links lead somewhere."""

import json
import re
import runpy
import shutil
from pathlib import Path

import pytest

import piper

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A block that is fenced as `py` is a fragment."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


# The examples of the first release's manual must run too. Most are today's, and run once.
RELEASED = json.loads((Path(__file__).with_name("v1") / "manual.json").read_text())["python"]
TODAYS = {page.name: examples(page) for page in PAGES if examples(page)}
PROGRAMS = TODAYS | {
    f"v1/{name}": old for name, old in RELEASED.items() if old not in TODAYS.values()
}


@pytest.mark.parametrize("blocks", PROGRAMS.values(), ids=PROGRAMS)
def test_the_examples_run(blocks, tmp_path, monkeypatch, capsys):
    assert all(len(code.splitlines()) < 40 for code in blocks)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(blocks))
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
    if "print(" in Path("example.py").read_text():
        assert capsys.readouterr().out


def test_the_model_in_the_readme_compiles():
    names = {}
    exec(*examples(ROOT / "README.md"), names)
    assert piper.compile(*names["build"](), piper.Strategy(pp=2, microbatches=2)).devices == 2


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
