"""The bounds on packages whose private parts Piper uses."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from piper.errors import InputError
from piper.job.job import Job
from piper.job.tables import ClusterTable, ModelTable, TrainTable
from piper.releases import OLDEST_TRANSFORMERS, check_transformers
from piper.training.storage.conversions import converted, reverted

CHECKOUT = Path(__file__).parents[2]
OLDEST = ".".join(map(str, OLDEST_TRANSFORMERS))


def allowed(name):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["hf"]
    return next(each.specifier for each in map(Requirement, lines) if each.name == name)


def test_ray_is_held_to_the_release_that_is_tested():
    lines = (CHECKOUT / "constraints.txt").read_text().splitlines()
    tested = next(Version(line.split("==")[1]) for line in lines if line.startswith("ray=="))
    assert tested in allowed("ray")
    assert f"{tested.major}.{tested.minor + 1}.0" not in allowed("ray")


def test_the_installer_and_the_check_agree_on_transformers(monkeypatch):
    assert str(allowed("transformers")) == f">={OLDEST}"
    for release in (f"{OLDEST}.0.dev0", "5.10.1", "6.0.0"):
        monkeypatch.setattr(pytest.importorskip("transformers"), "__version__", release)
        check_transformers()


@pytest.mark.parametrize("release", ["4.57.6", "5.0.0"])
def test_an_older_transformers_is_refused_with_the_fix(monkeypatch, tmp_path, release):
    transformers = pytest.importorskip("transformers")
    transformers.LlamaConfig().save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.__version__", release)
    job = Job(ModelTable(name=str(tmp_path)), ClusterTable(), TrainTable(), {}, {})
    for use in (lambda: job.source, lambda: converted(None, {}), lambda: reverted(None, {})):
        with pytest.raises(InputError, match=f"{release} is installed.*transformers>={OLDEST}"):
            use()
