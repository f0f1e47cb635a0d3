"""The strategy field that docs/background/architecture.md adds, in a copy of the source."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FLAGS = "--model tiny --profile h100 --devices 1 --microbatches 1 --recompute none --validate 0"


def test_a_declaration_and_an_effect_make_a_field_that_is_searched(tmp_path):
    for package in ("piper", "profiles", "sim", "tune"):
        shutil.copytree(ROOT / package, tmp_path / package)
    manual = (ROOT / "docs/background/architecture.md").read_text()
    (patch,) = re.findall(r"(?s)```diff\n(.*?)```", manual)
    for name, hunk in re.findall(r"(?ms)^--- (\S+)\n(.*?)(?=^---|\Z)", patch):
        lines, file = hunk.splitlines(keepends=True), tmp_path / name
        before = "".join(line[1:] for line in lines if line[0] != "+")
        assert file.read_text().count(before) == 1
        file.write_text(file.read_text().replace(before, "".join(line[1:] for line in lines)))

    def choices(flags):
        command = [sys.executable, "-c", "from piper.cli.entry import tune; tune()", "--json"]
        printed = subprocess.check_output([*command, *flags.split()], cwd=tmp_path)
        found = json.loads(printed)["candidates"]
        return {c["strategy"]["recompute_head"]: c["predicted"]["step_seconds"] for c in found}

    seconds = choices(FLAGS)
    assert seconds[True] > seconds[False]
    assert choices(f"{FLAGS} --recompute-head") == {True: seconds[True]}
