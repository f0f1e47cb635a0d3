"""The manual's examples run, and its links lead somewhere."""

import json
import re
import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# `test_install.py` follows the README, and `test_guides.py` the guides.
REFERENCE = [page for page in PAGES[1:] if page.parent.name != "guides"]


def examples(page):
    """A block that is fenced as `py` is a fragment."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


# The examples of the first release's manual must run too. Most are today's, and run once.
RELEASED = json.loads((Path(__file__).with_name("v1") / "manual.json").read_text())["python"]
TODAYS = {page.name: examples(page) for page in REFERENCE if examples(page)}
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


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / name for name in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert {*PAGES[1:]} - listed == {index}
