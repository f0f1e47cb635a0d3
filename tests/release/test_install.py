"""Piper works when installed away from the checkout: the README's commands, and beside a user's
own `tune.py`. With `PIPER_LONG=1`, those commands run in full and must print what the README shows.
"""

import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.release.test_guides import IN_FULL, follow

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("piper", "profiles", "sim", "tune")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet")
# Flags that shorten the README's commands, by a word of each.
QUICKER = {
    "piper-plan": "--devices 2",
    "train.sh": "--trials 1 --tp 1 --pp 1 --cp 1",
    "net.py:build": "--profile h100 --trials 1 --validate 0",
    "piper-run": "--launcher spawn --device cpu --steps 1 --no-report",
}

MODEL = """
import sys
from pathlib import Path

import torch
import tune


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(tune.WIDTH, tune.WIDTH) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


def build():
    Path("origins.txt").write_text(f"{tune.__file__}\\n{sys.modules['piper'].__file__}")
    return Regressor(), (torch.randn(4, tune.WIDTH),)
"""


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since a stale `build` folder would supply files that a user lacks."""
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    for name in (*PACKAGES, "experiments", "tests"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("*.pyc"))
    for path in filter(Path.is_file, CHECKOUT.iterdir()):
        shutil.copy(path, source)
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, source, cwd=folder)
    return next(folder.glob("piper_train-*.whl"))


def installed(requirement, folder):
    """A new environment that borrows this one's packages.

    Python reads no `.pth` file in a borrowed folder, so an editable checkout stays out of sight.
    """
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    borrowed = [*site.getsitepackages(), site.getusersitepackages()]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    pip = (folder / "bin" / "python", "-m", "pip", "install", "--ignore-installed", "--no-compile")
    run(*pip, *OFFLINE, requirement, cwd=folder)
    return packages


@pytest.fixture(scope="module")
def from_wheel(wheel):
    return installed(wheel, wheel.parent / "venv")


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    if not (shutil.which("git") and (CHECKOUT / ".git").exists()):
        pytest.skip("this is not a git checkout")
    return installed(f"git+{CHECKOUT.as_uri()}", tmp_path_factory.mktemp("git"))


def script(packages, name):
    return packages.parents[2] / "bin" / name


def test_the_wheel_holds_the_four_packages_whole_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for name in PACKAGES for path in (wheel.parent / "source" / name).rglob("*"))
    assert held == {str(p.relative_to(wheel.parent / "source")) for p in files if p.is_file()}


def test_an_install_from_git_has_all_that_git_has(from_git):
    files = (path for name in PACKAGES for path in (from_git / name).rglob("*") if path.is_file())
    held = {str(path.relative_to(from_git)) for path in files if path.suffix != ".pyc"}
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", *PACKAGES, cwd=CHECKOUT)
    assert held == {*tracked.splitlines()}


@pytest.mark.parametrize("install", ["from_wheel", "from_git"])
def test_the_readmes_commands_work_in_an_empty_folder(install, request, tmp_path, monkeypatch):
    def execute(line):
        name, *arguments = words = shlex.split(line)
        if not IN_FULL:
            arguments += next(QUICKER[word] for word in words if word in QUICKER).split()
        return run(script(request.getfixturevalue(install), name), *arguments, cwd=tmp_path)

    monkeypatch.chdir(tmp_path)
    not_printed = follow(CHECKOUT / "README.md", execute)
    assert not (IN_FULL and not_printed)


def test_the_installed_tuner_runs_beside_a_users_tune_py(from_wheel, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "tune.py").write_text("WIDTH = 16\n")
    (project / "model.py").write_text(MODEL)

    command = "--model model.py:build --profile h100 --devices 2 --trials 3 --validate 0 --out out"
    output = run(script(from_wheel, "piper-tune"), *command.split(), "--json", cwd=project)

    best = json.loads(output)["best"]
    assert best["predicted"]["step_seconds"] > 0
    assert "model.py:build" in (project / "out" / "best.toml").read_text()
    origins = [Path(line).resolve() for line in (project / "origins.txt").read_text().splitlines()]
    assert origins == [
        (project / "tune.py").resolve(),
        (from_wheel / "piper/__init__.py").resolve(),
    ]
