"""`piper-sim`, `piper-run` and what all commands share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from piper.cli import run
from piper.cli import sim as cli
from piper.cli.command import command, new_app
from piper.cli.output import Report
from piper.errors import RunError
from piper.training import capacity

ROOT = Path(__file__).parents[2]
TINY = '[model]\nname = "tiny"\nlayers = 2\n[cluster]\nprofile = "h100"\n'
NET = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        {line}
        return y.square().mean()

def build():
    return Net(4, 2), (torch.randn(4, 4),)
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def invoke(app, job, flags=""):
    if job is not None:
        Path("job.toml").write_text(job)
        flags = f"job.toml {flags}"
    return CliRunner().invoke(app, flags.split(), catch_exceptions=False)


def answer(app, job, flags=""):
    result = invoke(app, job, f"{flags} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(app, job, flags=""):
    result = invoke(app, job, f"{flags} --json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.count("error: ") == 1 and "Traceback" not in result.stderr
    return result.stderr.partition("error: ")[2]


def with_directives(*directives):
    Path("schedule.json").write_text(json.dumps(directives))
    return TINY + '[strategy]\ndirectives = "schedule.json"\n'


def place(stage, device):
    return {"op": "place", "filter": {"PP": stage}, "devices": [device]}


def order(stage, *passes):
    filters = [[{"PP": stage, "PASS": kind, "MB": int(mb)}] for kind, mb in passes]
    return {"op": "order", "filters": filters}


def test_a_prediction_and_the_files_that_reproduce_it():
    result = answer(cli.app, TINY, "--devices 4 --pp 2 --microbatches 2 --out out")
    assert result == json.loads(Path("out/prediction.json").read_text())
    assert result["version"] == 1 and result["fits"] is True and result["peak_memory_bytes"] > 0
    assert result["samples_per_second"] == pytest.approx(8 / result["step_seconds"])
    assert result["tokens_per_second"] == pytest.approx(32 * result["samples_per_second"])
    assert 0 < result["mfu"] < 1 and 0 < result["bubble"] < 1
    assert [plan["devices"] for plan in result["plans"]] == [[0, 1], [2, 3]]
    assert "# devices 2-3" in Path("out/plans.txt").read_text()
    again = answer(cli.app, TINY, "--directives out/directives.json")
    assert again["step_seconds"] == result["step_seconds"]
    assert "directives use 4" in refusal(
        cli.app, TINY, "--directives out/directives.json --devices 8"
    )


def test_a_plan_that_does_not_fit_is_a_result():
    result = invoke(cli.app, TINY, "--memory-gib 0.0001 --out [bold]:smile:")
    assert result.exit_code == 0
    assert result.stdout.startswith("Simulated: tiny on 1 × ")
    assert "DOES NOT FIT" in result.stdout and "[bold]:smile:/report.html" in result.stdout


def test_the_captioner_example():
    flags = f"{ROOT}/examples/captioner.toml --profile h100 --pp 2 --microbatches 2 --dtype fp64"
    result = answer(cli.app, None, flags)
    assert result["tokens_per_second"] == pytest.approx(12 * result["samples_per_second"])


def test_a_misspelt_key():
    message = refusal(cli.app, TINY + "devics = 2\n")
    assert (
        message == "job.toml, line 6: unknown key 'devics' in [cluster]. Did you mean 'devices'?\n"
    )


def test_a_filter_that_matches_nothing():
    replicate = {"op": "replicate", "filter": {"EP": 7}, "devices": [0, 1]}
    message = refusal(cli.app, with_directives(place(0, 0), place(1, 1), replicate))
    assert "schedule.json, directive" in message and "match" in message


def test_degrees_may_not_contradict_a_directive_file():
    job = with_directives(place(0, 0), place(1, 1))
    assert answer(cli.app, job, "--pp 2")["devices"] == 2
    assert "--pp: pp = 4, but the directives have 2" in refusal(cli.app, job, "--pp 4")
    assert "--dp: dp = 2, but the directives have 1" in refusal(cli.app, job, "--dp 2")


def test_a_batch_that_does_not_divide():
    message = refusal(cli.app, TINY + "[train]\nglobal_batch = 7\n", "--dp 2 --microbatches 2")
    assert message.startswith("job.toml") and "7" in message


def test_a_graph_break():
    Path("net.py").write_text(NET.format(line="y = y if y.sum() > 0 else -y"))
    message = refusal(cli.app, None, "--model net.py:build --profile h100")
    assert "net.py" in message and "7" in message


def test_an_order_that_deadlocks_across_devices():
    split = {"op": "split", "filter": {}, "dim_name": "MB", "num_microbatches": 2}
    orders = order(0, "F0", "B0", "F1", "B1"), order(1, "F0", "F1", "B0", "B1")
    message = refusal(cli.app, with_directives(place(0, 0), place(1, 1), split, *orders))
    assert "schedule.json" in message and "deadlock" in message


def test_what_this_machine_cannot_do_is_refused_before_it_starts(monkeypatch):
    assert "cannot host 4096" in refusal(cli.app, None, "--model tiny --devices 4096")
    assert "needs 4096 devices" in refusal(run.app, TINY, "--devices 4096")
    Path("taken").touch()
    assert "Cannot write to taken" in refusal(run.app, TINY, "--out taken")
    Path("out/model.safetensors").mkdir(parents=True)
    assert "out/model.safetensors" in refusal(run.app, TINY, "--out out")
    assert "absent.txt" in refusal(run.app, TINY, "--data absent.txt")
    monkeypatch.setattr(capacity, "host_memory_bytes", lambda: 1000)
    assert "of main memory" in refusal(run.app, TINY)


@pytest.mark.parametrize(("error", "status"), [(RunError("lost"), 1), (KeyboardInterrupt(), 130)])
def test_exit_statuses(error, status):
    def fail() -> Report:
        raise error

    app = new_app()
    app.command()(command()(fail))
    result = invoke(app, None)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (status, "", 1)


def test_json_has_no_nan():
    app = new_app()
    app.command("diverge")(command()(lambda: Report({"losses": [1.0, float("nan")]}, [])))
    assert answer(app, None) == {"version": 1, "losses": [1.0, None]}


def start(entry, arguments):
    """Run a command as its console script does, with the working folder first on the path."""
    code = f"from piper.cli.entry import {entry}; {entry}()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([".", str(ROOT)])}
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments.split()],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("entry", "flags"), [("sim", "--profile h100"), ("run", "--steps 1 --launcher spawn")]
)
def test_a_users_own_tune_sim_and_profiles(entry, flags):
    Path("profiles.py").write_text("def scaled(y):\n    return 2 * y\n")
    Path("helper.py").write_text("from profiles import scaled\n")
    Path("sim.py").write_text(
        "import helper, profiles\n" + NET.format(line="y = profiles.scaled(helper.scaled(y))")
    )
    Path("tune.py").write_text(
        "import atexit, os\ndef build():\n    import sim\n    return sim.build()\n"
        "print('early')\nos.write(1, b'native')\natexit.register(print, 'late')\n"
    )
    done = start(entry, f"--model tune.py:build {flags} --json")
    assert json.loads(done.stdout)["tokens_per_second"] is None
    assert all(word in done.stderr for word in ("early", "native", "late"))


def test_help_needs_no_torch():
    Path("torch.py").write_text("raise ImportError")
    assert "--global-batch" in start("run", "--help").stdout


def test_a_flag_that_a_directive_file_overrules_is_refused():
    job = TINY.replace("layers = 2", "layers = 4")
    plan = "--pp 2 --microbatches 4 --schedule gpipe"
    expected = answer(cli.app, job, f"{plan} --out mine")["step_seconds"]
    given = "--directives mine/directives.json"
    for agreeing in (plan, "--schedule gpipe", ""):
        assert answer(cli.app, job, f"{given} {agreeing}")["step_seconds"] == expected
    for flag in ("schedule zb_v", "schedule auto", "virtual-stages 2", "bucket-mib 4"):
        name = flag.split()[0].replace("-", "_")
        assert f"decides that itself. Leave {name} out" in refusal(
            cli.app, job, f"{given} --{flag}"
        )


def test_another_trainers_flag_is_explained():
    refused = invoke(run.app, TINY, "--num-train-epochs 3")
    assert refused.exit_code == 2 and "is epochs" in refused.stderr
