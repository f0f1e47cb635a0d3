"""`piper-run` keeps what it has trained, whatever befalls it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from piper.cli import run
from piper.cli.running import saving
from piper.training.storage import shares
from tests.cli.test_commands import ROOT, answer, invoke
from tests.cli.test_run_command import (  # noqa: F401
    JOB,
    OUT,
    TEXT,
    after_step,
    in_own_folder_on_shared_workers,
    metrics,
    plain,
)

NARROW = f"""
[model]
name = "tiny"
layers = 1
[train]
global_batch = 4
data = "{TEXT}"
"""
NAN_AT = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()

def model():
    return Net(2, 2), (torch.ones(1, 2),)

def data(bad):
    return [(torch.full((2,), torch.nan if at + 1 in bad else 1.0),) for at in range(40)]
"""


def steps_in(folder):
    return sorted(int(path.parent.name[5:]) for path in Path(folder).glob("step-*/piper.json"))


def test_a_hangup_stays_ignored_under_nohup(monkeypatch):
    after_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert len(answer(run.app, JOB, OUT)["losses"]) == 9
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_closed_log_saves_and_stops():
    Path("job.toml").write_text(f"{NARROW}steps = 1000000")
    command = [sys.executable, "-c", "from piper.cli.entry import run; run()", "job.toml"]
    with subprocess.Popen(
        [*command, *f"{OUT} --launcher spawn --device cpu".split()],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as driver:
        next(line for line in driver.stdout if line.startswith(b"Training"))
        driver.stdout.close()
    assert driver.returncode == 128 + signal.SIGPIPE
    assert steps_in("out/checkpoints") == [metrics()[-1]["step"]]


@pytest.mark.parametrize(("name", "step"), [("model.safetensors", 9), ("metrics.jsonl", 4)])
def test_a_result_that_cannot_be_written_leaves_a_checkpoint(monkeypatch, plain, name, step):  # noqa: F811
    def block():
        Path("out", name).unlink(missing_ok=True)
        Path("out", name).mkdir()

    job = f'{JOB}checkpoint_dir = "elsewhere"'
    with monkeypatch.context() as patch:
        after_step(patch, 3, block)
        failed = invoke(run.app, job, OUT)
    assert failed.exit_code == 1 and f"Saved step {step}" in failed.stderr
    Path("out", name).rmdir()
    assert answer(run.app, job, OUT)["first_step"] == step + 1
    torch.testing.assert_close(load_file("out/model.safetensors"), plain[2].state_dict())


@pytest.mark.parametrize(("steps", "last"), [(60, 25), (7, 7)])
def test_a_diverged_run_fails_and_keeps_the_good_checkpoint_and_weights(steps, last):
    job = f"{NARROW}checkpoint_every = 1\nkeep_checkpoints = 1\n"
    answer(run.app, job, f"{OUT} --steps 2")
    good = Path("out/model.safetensors").read_bytes()
    failed = invoke(run.app, job, f"{OUT} --steps {steps} --lr 1e9")
    assert failed.exit_code == 1 and f"finite from step 5 to {last}" in failed.stderr
    assert steps_in("out/checkpoints") == [2] and steps_in("out/checkpoints/diverged") == [last]
    assert Path("out/model.safetensors").read_bytes() == good
    again = answer(run.app, job, f"{OUT} --steps 4")
    assert (again["first_step"], again["skipped_steps"]) == (3, [])


def test_bad_samples_are_passed_over_up_to_a_limit():
    Path("net.py").write_text(NAN_AT)
    job = """
        [model]
        name = "net.py:model"
        [train]
        steps = 9
        data = "net.py:data"
        data_args = { bad = [4, 5, 6] }
        shuffle = false
        checkpoint_every = 5
    """
    assert "from step 4 to 6" in invoke(run.app, f"{job}max_skipped_steps = 2", OUT).stderr
    result = invoke(run.app, job, OUT)
    assert json.loads(Path("out/result.json").read_text())["skipped_steps"] == [4, 5, 6]
    assert "step 4 was skipped" in result.stderr and "not finite" in result.stdout
    assert steps_in("out/checkpoints")[0] > 6


def test_a_long_run_saves_by_time_and_a_short_one_does_not(monkeypatch):
    answer(run.app, JOB, "--out short --no-report")
    assert not Path("short/checkpoints").exists()
    monkeypatch.setattr(saving, "_DEFAULT_MINUTES", 1e-9)
    answer(run.app, f"{JOB}checkpoint_minutes = 0", "--out off --no-report")
    assert not Path("off/checkpoints").exists()
    answer(run.app, JOB, OUT)
    assert len(steps_in("out/checkpoints")) == 3 and steps_in("out/checkpoints")[-1] == 9


def test_an_unasked_save_that_fails_costs_the_run_nothing(monkeypatch):
    monkeypatch.setattr(saving, "_DEFAULT_MINUTES", 1e-9)
    Path("out").mkdir()
    Path("out/checkpoints").touch()
    result = invoke(run.app, JOB, OUT)
    assert result.exit_code == 0 and "The run goes on" in result.stderr


def hold_writes(worker, gate):
    write = shares.write_boxes

    def held(*arguments):
        shares.write_boxes = write
        while not Path(gate).exists():
            time.sleep(0.01)
        return write(*arguments)

    shares.write_boxes = held


def test_steps_go_on_while_a_checkpoint_of_an_earlier_one_is_written(monkeypatch, workers, plain):  # noqa: F811
    gate = Path("gate").absolute()
    workers().call("apply", [(hold_writes, gate), *[(bool,)] * 3])
    seen = []
    after_step(monkeypatch, 9, lambda: (seen.append(steps_in("out/checkpoints")), gate.touch()))
    answer(run.app, f"{JOB}checkpoint_every = 5", OUT)
    assert seen == [[]]
    resumed = answer(run.app, JOB, "--resume out/checkpoints/step-00000005")
    assert resumed["losses"] == pytest.approx(plain[0][5:], rel=1e-9)
