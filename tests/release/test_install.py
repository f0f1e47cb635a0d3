"""Piper works when installed away from the checkout, beside a user's own `tune.py`."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("piper", "profiles", "sim", "tune")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet")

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


def test_the_wheel_holds_the_four_packages_whole_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for name in PACKAGES for path in (wheel.parent / "source" / name).rglob("*"))
    assert held == {str(p.relative_to(wheel.parent / "source")) for p in files if p.is_file()}


def test_an_install_from_git_has_all_that_git_has(tmp_path):
    if not (shutil.which("git") and (CHECKOUT / ".git").exists()):
        pytest.skip("this is not a git checkout")
    packages = installed(f"git+{CHECKOUT.as_uri()}", tmp_path / "venv")
    files = (path for name in PACKAGES for path in (packages / name).rglob("*") if path.is_file())
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", *PACKAGES, cwd=CHECKOUT)
    assert {str(path.relative_to(packages)) for path in files} == {*tracked.splitlines()}
    assert "trials" in run(tmp_path / "venv/bin/piper-tune", "--help", cwd=tmp_path)


def test_the_installed_tuner_runs_beside_a_users_tune_py(wheel, tmp_path):
    packages = installed(wheel, tmp_path / "venv")
    project = tmp_path / "project"
    project.mkdir()
    (project / "tune.py").write_text("WIDTH = 16\n")
    (project / "model.py").write_text(MODEL)

    command = "--model model.py:build --profile h100 --devices 2 --trials 3 --validate 0 --out out"
    output = run(tmp_path / "venv/bin/piper-tune", *command.split(), "--json", cwd=project)

    best = json.loads(output)["best"]
    assert best["predicted"]["step_seconds"] > 0
    assert "model.py:build" in (project / "out" / "best.toml").read_text()
    origins = [Path(line).resolve() for line in (project / "origins.txt").read_text().splitlines()]
    assert origins == [(project / "tune.py").resolve(), (packages / "piper/__init__.py").resolve()]
