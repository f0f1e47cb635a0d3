"""Reading, checking and writing job files."""

import shutil
import tomllib
from pathlib import Path

import pytest
import torch

from piper.errors import InputError
from piper.job import load_job, write_job
from piper.schedules.strategy import Strategy

TINY = '[model]\nname = "tiny"\n'
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text, **overrides):
    Path("job.toml").write_text(text, encoding="utf-8")
    return load_job("job.toml", {key.replace("__", "."): v for key, v in overrides.items()})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editor_may_save_a_job(encoding, newline):
    text = f"# café\n\n{TINY}[train]\nsteps = 3\n"
    Path("job.toml").write_text(text, encoding=encoding, newline=newline)
    job = load_job("job.toml")
    assert (job.model.name, job.train.steps) == ("tiny", 3)


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        ("[clustr]\n", 3, "Did you mean 'cluster'?"),
        ("[train]\n\nglobal_bach = 4\n", 5, "Did you mean 'global_batch'?"),
        ("[train]\ndevices = 4\n", 4, "It belongs under [cluster]."),
        ("[strategy]\nmicrobatch = 4\n", 4, "Did you mean 'microbatches'?"),
        ("[search]\nzeros = [1]\n", 4, "Did you mean 'zero'?"),
        ("[search]\npp = 2\n", 4, "must be a list"),
        ("[search]\nzero = [1, 4]\n", 4, "less than or equal to 3"),
        ("[strategy]\npp = 2\n[search]\npp = [2]\n", 6, "Keep one."),
        ("[strategy]\npp = [2, 4]\n", 4, "Choices belong under [search]."),
        ('[strategy]\nschedule = "gpip"\n', 4, "Did you mean 'gpipe'?"),
        ("[cluster]\ndevices = 0\n", 4, "greater than or equal to 1"),
        ("[cluster]\ndevices = true\n", 4, "valid integer"),
        ("[train]\nlr = nan\n", 4, "finite"),
        ("[train]\nmomentum = 0.9\n", 4, "adamw has no momentum"),
        ("layer = 2\n", 3, "Did you mean 'layers'?"),
        ("layers = 0\n", 3, "greater than 0"),
        ("args = {a = 1}\n", 3, "only for a model of the form"),
        ("[cluster]\ndevices = 8\n[strategy]\npp = 3\n", 6, "does not divide the job's 8 devices"),
        ("[cluster]\ndevices = 8\n[strategy]\ndp = 4\n", 6, "is not the job's 8 devices"),
        ("[cluster]\ndevices = 2\n[strategy]\nep = 4\n", 6, "Lower ep"),
    ],
)
def test_a_fault_is_named_with_its_line(text, line, fix):
    with pytest.raises(InputError) as caught:
        job = load(TINY + text)
        job.fixed_strategy()
        job.subject(real_weights=False)
    assert str(caught.value).startswith(f"job.toml, line {line}: ")
    assert fix in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "names no model"),
        (b'[model]\nnme = "tiny"\n', "Did you mean 'name'?"),
        (b'model = "tiny"\n', "model is a table"),
        (b"[model]\nname = tiny\n", "Text goes in quotes"),
        ("[model]\nname =\xa0'tiny'\n".encode(), "Retype the no-break space"),
        (b'[train]\ndata = "text\\a.txt"\n', "Write a path with /"),
        (b"version = 2\n", "Upgrade Piper"),
        (b"\n# caf\xe9\n", "line 2: the job file is not UTF-8"),
        (b"a = " + b"[" * 5000, "job.toml"),
        (b"#" * (2**20 + 1), "at most 1 MiB"),
    ],
    ids=range(10),
)
def test_what_is_no_job_is_refused(content, cause):
    Path("job.toml").write_bytes(content)
    with pytest.raises(InputError) as caught:
        load_job("job.toml")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("name", "fix"),
    [("out", "such as out/best.toml"), ("tiny", "--model tiny"), ("out/d.json", "--directives")],
)
def test_what_is_given_in_place_of_a_job_is_pointed_to_its_flag(name, fix):
    Path("out").mkdir()
    Path("out/best.toml").touch()
    Path("out/d.json").write_text("[\n]")
    with pytest.raises(InputError, match=fix):
        load_job(name)


def test_a_flag_overrides_the_file_and_takes_the_blame():
    job = load(TINY + "[train]\nsteps = 3\n[search]\npp = [1, 2]\n", train__steps=5, strategy__pp=4)
    assert (job.train.steps, job.strategy, job.search) == (5, {"pp": 4}, {})
    with pytest.raises(InputError, match="^--global-batch: "):
        load(TINY, train__global_batch=0)


def test_paths_start_from_the_file_and_flags_from_the_working_folder(tmp_path):
    Path("jobs").mkdir()
    Path("jobs/job.toml").write_text(TINY + '[train]\ndata = "a.txt"\n')
    assert load_job("jobs/job.toml").train.data == str(tmp_path / "jobs/a.txt")
    assert load_job("jobs/job.toml", {"train.data": "a.txt"}).train.data == str(tmp_path / "a.txt")


def test_a_link_keeps_the_name_that_says_what_it_holds(tmp_path):
    names = ("config.json", "model.safetensors.index.json", "train.jsonl")
    Path("snapshot").mkdir()
    for number, name in enumerate(names):
        Path(f"blob{number}").write_text("{}")
        Path("snapshot", name).symlink_to(f"../blob{number}")
    paths = [f"snapshot/{name}" for name in names]
    job = load(TINY, model__name=paths[0], model__weights=paths[1], train__data=paths[2])
    write_job(job, Strategy(), "best.toml")
    job = load_job("best.toml")
    assert [job.model.name, job.model.weights, job.train.data] == [f"{tmp_path}/{p}" for p in paths]


def test_a_folder_does_not_hide_a_preset_or_a_shipped_profile():
    Path("tiny").mkdir()
    Path("h100").mkdir()
    job = load(TINY + '[cluster]\nprofile = "h100"\n')
    assert (job.model.name, job.cluster.profile) == ("tiny", "h100")


def test_dp_takes_the_devices_that_remain():
    assert load(TINY, cluster__devices=16, strategy__pp=2, strategy__tp=2).fixed_strategy().dp == 4
    assert load(TINY, strategy__pp=2).fixed_strategy(8).dp == 4
    assert load(TINY, strategy__dp=3).fixed_strategy(8).devices == 3
    assert load(TINY, strategy__pp=2, strategy__ep=4).fixed_strategy().devices == 8


def test_the_default_batch_divides():
    assert load(TINY).global_batch == 8
    assert load(TINY, cluster__devices=3).global_batch == 9
    job = load(TINY, cluster__devices=64, strategy__pp=4, strategy__microbatches=8)
    assert job.global_batch == 128


def test_default_types(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert load(TINY, cluster__profile="h100").dtype == "fp32"
    assert load(TINY, model__name="llama3-8b", cluster__profile="h100").dtype == "bf16"
    assert load(TINY, model__name="paper-1b").dtype == "fp32"
    Path("mine.json").write_text('{"device": {"kind": "cpu"}}')
    assert load(TINY, model__name="paper-1b", cluster__profile="mine.json").dtype == "fp32"


def test_the_optimizer_keeps_torchs_defaults():
    weights = [("w", torch.nn.Parameter(torch.ones(1)))]
    assert load(TINY).optimizer()(weights).defaults == torch.optim.AdamW(weights).defaults
    job = load(TINY + '[train]\noptimizer = "sgd"\nlr = 1\nmomentum = 0.9\n')
    assert job.optimizer()(weights).defaults == torch.optim.SGD(weights, 1, 0.9).defaults
    assert job.train.optimizer_states == 1


def test_a_written_job_moves_with_its_files(tmp_path):
    Path("project/out").mkdir(parents=True)
    Path("project/job.toml").write_text(
        '[model]\nname = "net.py:build"\nargs = {width = 3}\n[cluster]\nprofile = "mine.json"\n'
        '[train]\ndata = "a.txt"\nbetas = [0.8, 0.9]\n[search]\nzero = [1, 2]\n'
    )
    strategy = Strategy(pp=2, zero=2, streams={"reduce": "x"}, directives="project/out/d.json")
    write_job(load_job("project/job.toml"), strategy, "project/out/best.toml")
    moved = Path(shutil.move("project", tmp_path / "moved"))
    written = tomllib.loads((moved / "out/best.toml").read_text())
    assert written["version"] == 1 and "search" not in written
    job = load_job(moved / "out/best.toml")
    assert (job.model.name, job.model.args) == (f"{moved}/net.py:build", {"width": 3})
    assert (job.cluster.profile, job.train.data) == (f"{moved}/mine.json", f"{moved}/a.txt")
    assert job.fixed_strategy() == strategy.model_copy(update={"directives": f"{moved}/out/d.json"})


def test_a_written_job_keeps_the_defaults_it_was_tuned_with():
    strategy = Strategy(dp=2, microbatches=4)
    write_job(load(TINY + "layers = 2\n"), strategy, "best.toml")
    job = load_job("best.toml")
    assert (job.train.global_batch, job.cluster.devices, job.model.dtype) == (8, 2, "fp32")
    assert (job.model.shape, job.fixed_strategy()) == ({"layers": 2}, strategy)


@pytest.mark.parametrize(
    "path",
    sorted({*EXAMPLES.glob("*.toml")} - {EXAMPLES / "torchtitan.toml"}),
    ids=lambda path: path.name,
)
def test_the_examples_are_jobs(path):
    job = load_job(path)
    assert job.train.data is None or Path(job.train.data).is_file()
    assert job.fixed_strategy().devices == (job.cluster.devices or 1)
