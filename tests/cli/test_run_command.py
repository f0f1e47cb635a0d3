"""`piper-run`: its loop, and its way through stops and failures."""

import json
import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from piper import OutOfMemoryError, WorkerError
from piper.cli import run
from piper.cli import sim as sim
from piper.cli.running import loop, preparing, train
from piper.files import sole_use
from piper.job import load_job
from piper.models import Transformer, preset
from tests.cli.test_commands import ROOT, answer, invoke, refusal

TEXT = ROOT / "examples/bakery.txt"
JOB = f"""
[model]
name = "tiny"
layers = 2
kv_heads = 2
tied_embeddings = true
dtype = "fp64"

[train]
global_batch = 8
steps = 9
seed = 3
data = "{TEXT}"
lr = 0.01
weight_decay = 0.1
warmup_steps = 2
lr_decay = "cosine"
decay_until = 9
min_lr = 0.002
clip_norm = 0.5
groups = [{{ max_ndim = 1, weight_decay = 0 }}, {{ match = "*.attn.*", lr = 0.03 }}]
"""
OUT = "--out out --no-report"


@pytest.fixture(autouse=True)
def in_own_folder_on_shared_workers(tmp_path, monkeypatch, workers):
    def shared(*_, **__):
        monkeypatch.setattr(type(workers()), "__exit__", lambda *_: None)
        return workers()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(train, "start_workers", shared)


@pytest.fixture(scope="module")
def plain():
    """The job as the manual says that it runs: its losses, rates and final model."""
    torch.manual_seed(3)
    model = Transformer(preset("tiny", layers=2, kv_heads=2, tied_embeddings=True)).double()
    ids = list(TEXT.read_text().rstrip().encode())
    samples = torch.tensor(ids[: len(ids) // 32 * 32]).view(-1, 32)
    epochs = [torch.Generator().manual_seed(3 + epoch) for epoch in range(4)]
    order = torch.cat([torch.randperm(len(samples), generator=g) for g in epochs])
    groups = [{"params": [], "weight_decay": 0}, {"params": [], "lr": 0.03}, {"params": []}]
    for name, p in model.named_parameters():
        groups[0 if p.ndim < 2 else 1 if ".attn." in name else 2]["params"].append(p)
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
    factors = [0.5, 1, *(0.2 + 0.4 * (1 + math.cos(math.pi * at / 7)) for at in range(8))]
    schedule, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__), []
    for batch in samples[order[:72]].split(8):
        optimizer.zero_grad()
        (loss := model(batch, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses, [0.01 * f for f in factors[:9]], model, samples


def metrics():
    return [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]


def test_saved_under_pp_and_dp_then_resumed_under_tp_and_on_one_device(plain):
    losses, rates, model, samples = plain
    job = f'{JOB}checkpoint_every = 2\neval_data = "{TEXT}"\neval_every = 5\n'
    stages = ["--pp 2 --dp 2 --zero 3 --microbatches 2 --steps 3", "--tp 2 --steps 6", ""]
    results = [answer(run.app, job, f"{OUT} {flags}") for flags in stages]
    assert [result["first_step"] for result in results] == [1, 4, 7]
    assert [x for result in results for x in result["losses"]] == pytest.approx(losses, rel=1e-9)
    torch.testing.assert_close(load_file("out/model.safetensors"), model.state_dict())
    assert results[-1] == json.loads(Path("out/result.json").read_text())
    assert results[-1]["step_seconds"] > 0 and results[-1]["peak_memory_bytes"] > 0
    steps = [record for record in metrics() if "loss" in record]
    assert [record["lr"] for record in steps] == pytest.approx(rates)
    assert all(record["mfu"] > 0 and record["tokens_per_second"] > 0 for record in steps)
    assert [record["step"] for record in metrics() if "eval_loss" in record] == [3, 5, 6, 9]
    assert len(samples) % 8, "the last batch is short"
    assert metrics()[-1]["eval_loss"] == pytest.approx(model(samples, samples).item(), rel=1e-9)
    assert sorted(path.name[-1] for path in Path("out/checkpoints").iterdir()) == [*"689"]

    assert answer(run.app, job, OUT)["losses"] == []
    assert "differs in its data" in refusal(
        run.app, job.replace("seed", "shuffle = false\nseed"), OUT
    )
    min(Path("out/checkpoints/step-00000009").glob("__0*")).write_bytes(b"cut")
    again = invoke(run.app, job, f"{OUT} --json")
    assert "is cut short" in again.stderr and "Resuming after step 8" in again.stderr
    assert json.loads(again.stdout)["losses"] == pytest.approx(losses[8:], rel=1e-9)
    chosen = answer(run.app, JOB, "--resume out/checkpoints/step-00000006")
    assert chosen["losses"] == pytest.approx(losses[6:], rel=1e-9)


def test_a_run_from_a_named_checkpoint_keeps_its_own_line_of_them(plain):
    job = f"{JOB}checkpoint_every = 1\n"
    answer(run.app, job, f"{OUT} --steps 2")
    older = "--resume out/checkpoints/step-00000001"
    assert "step-00000002 is not what --resume names" in refusal(run.app, job, f"{OUT} {older}")
    branch = f"{older} --out branch --no-report"
    assert answer(run.app, job, f"{branch} --steps 3")["first_step"] == 2
    again = answer(run.app, job, f"{branch} --steps 4")  # as after a restart by torchrun
    assert again["losses"] == pytest.approx(plain[0][3:4], rel=1e-9)
    assert "step-00000002 is not what" in refusal(run.app, job, f"{OUT} --resume branch")
    ungrouped = JOB.partition("groups")[0]
    assert answer(run.app, ungrouped, "--resume branch --steps 5")["losses"] == pytest.approx(
        plain[0][4:5], rel=1e-9
    )


def test_a_checkpoint_knows_its_job(plain):
    """The notes are part of the format: a later release must find them the same."""
    Path("text.txt").write_text(text := "abcdefgh" * 2000)
    weights = {name: torch.full_like(w, 0.5) for name, w in plain[2].state_dict().items()}
    save_file(weights, "w.safetensors")
    job = JOB.replace(str(TEXT), "text.txt").replace("dtype", 'weights = "w.safetensors"\ndtype')
    flags = f"{OUT} --steps 1 --checkpoint-every 1"
    answer(run.app, job, flags)
    notes = json.loads(Path("out/checkpoints/step-00000001/piper.json").read_text())["notes"]
    assert notes["piper-run"] == {
        "model": '{"kv_heads": 2, "layers": 2, "name": "tiny", "tied_embeddings": true}',
        "weights": "91c2c0fb42dc5697",
        "data": "a6b67f053dd7de0d 3",
        "seed": 3,
        "position": 8,
        "first": "3af5c3b7b95c8a92",
        "origin": None,
    }
    Path("text.txt").write_text(f"{text[:8000]}?{text[8001:]}")
    save_file({name: 2 * weight for name, weight in weights.items()}, "w.safetensors")
    assert "differs in its weights and data" in refusal(run.app, job, flags)


def test_a_run_costs_a_folder_nothing_that_others_left():
    def files(*names):
        return [(Path("out") / name).read_text() for name in names]

    Path("out").mkdir()
    save_file({"mine": torch.ones(1)}, "out/model-00001-of-00002.safetensors")
    assert "is not from Piper" in refusal(run.app, JOB, OUT)
    Path("out/model-00001-of-00002.safetensors").unlink()
    Path("out/result.json").write_text(search := '{"candidates": []}')
    Path("out/report.html").write_text("the search's")
    answer(run.app, JOB, f"{OUT} --steps 1")
    assert files("search-result.json", "search-report.html") == [search, "the search's"]
    assert not Path("out/report.html").exists()

    Path("out/report.html").write_text("the run's")
    for _ in range(2):
        answer(sim.app, JOB, "--out out --profile h100 --dtype fp32")
    assert files("run-result.json", "run-report.html") == [*files("result.json"), "the run's"]
    said = invoke(run.app, JOB, f"{OUT} --steps 1").stderr
    assert said.index("no checkpoint to go on from") < said.index("Starting")


def after_step(monkeypatch, number, action):
    between = loop.Loop._between_steps

    def acting(self, training, *rest):
        between(self, training, *rest)
        if training.steps == number:
            action()

    monkeypatch.setattr(loop.Loop, "_between_steps", acting)


@pytest.mark.parametrize(
    "numbers",
    [[signal.SIGINT], [signal.SIGTERM] * 2, [signal.SIGHUP], [signal.SIGUSR1], [signal.SIGUSR2]],
)
def test_a_signal_saves_and_stops(monkeypatch, plain, numbers):
    after_step(monkeypatch, 3, lambda: [*map(signal.raise_signal, numbers)])
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    stopped = invoke(run.app, JOB, OUT)
    signal.signal(signal.SIGHUP, before)
    assert stopped.exit_code == 128 + numbers[0] and "Saved step 3" in stopped.stderr
    assert answer(run.app, JOB, OUT)["losses"] == pytest.approx(plain[0][3:], rel=1e-9)


def test_restarts_are_bounded(monkeypatch):
    def fail():
        raise WorkerError("Device 0 is gone.", 0)

    after_step(monkeypatch, 3, fail)
    failed = invoke(run.app, f"{JOB}checkpoint_every = 2\nmax_restarts = 2\n", OUT)
    assert failed.exit_code == 1 and failed.stderr.endswith("error: Device 0 is gone.\n")
    assert failed.stderr.count("Starting") == 3
    assert [record["step"] for record in metrics()] == [1, 2, 3]


# Its worker is killed in the save of step 4, and it kills itself in that of step 6.
DOOMED = """
import os, signal
from piper.cli.entry import run
from piper.training.storage import folders, shares

save, begun = shares.save_share, []

def dying(state, path, *_):
    path.write_bytes(b"half")
    os.kill(os.getpid(), signal.SIGKILL)

class Dying(folders.PendingSave):
    def __init__(self, folder):
        super().__init__(folder)
        is_due = folder.name.endswith("4") and folder not in begun
        begun.append(folder)
        shares.save_share = dying if is_due else save

    def commit(self, *parts):
        if self.folder.name.endswith("6"):
            os.kill(os.getpid(), signal.SIGKILL)
        super().commit(*parts)

folders.PendingSave = Dying
run()
"""


def test_kills_inside_saves_lose_nothing(plain):
    Path("job.toml").write_text(job := f"{JOB}checkpoint_every = 2\n")
    flags = f"job.toml {OUT} --launcher spawn --device cpu".split()
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    killed = subprocess.run(
        [sys.executable, "-c", DOOMED, *flags], env=environment, capture_output=True, text=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "Restart 1 of 3" in killed.stderr and "Resuming after step 2" in killed.stderr
    assert any(Path("out/checkpoints/step-00000006").iterdir())
    assert answer(run.app, job, OUT)["first_step"] == 5
    assert [record["loss"] for record in metrics()] == pytest.approx(plain[0], rel=1e-9)
    torch.testing.assert_close(load_file("out/model.safetensors"), plain[2].state_dict())


def test_running_out_of_memory_is_reported_beside_the_predicted_peak(monkeypatch, workers):
    call = workers().call

    def starving(method, *arguments, **options):
        if method == "steps":
            raise OutOfMemoryError("Device 0 ran out of memory.", 0)
        return call(method, *arguments, **options)

    monkeypatch.setattr(workers(), "call", starving)
    failed = invoke(run.app, f"{JOB}checkpoint_every = 2\n", OUT)
    assert failed.exit_code == 1 and failed.stderr.count("Starting") == 1
    assert re.search(r"out of memory.\nThe predicted peak on device 0 is [\d.]+ MiB", failed.stderr)


def test_a_run_without_data_that_will_keep_nothing_says_so_first():
    said = invoke(run.app, JOB.replace("data =", "#"), "--steps 1").stderr
    assert said.index("random tokens") < said.index("will not be saved") < said.index("Starting")


def test_settings_that_cannot_work_are_refused():
    for job, cause in [
        (f"{JOB}checkpoint_every = 2", "checkpoints need a folder"),
        (f"{JOB}eval_every = 2", "no effect without eval_data"),
        (JOB.replace(".attn.", ".atn."), "group 2 gets no parameter"),
        (JOB.replace("max_ndim", "max_dim"), "Did you mean 'max_ndim'?"),
    ]:
        assert cause in refusal(run.app, job)
    assert "no checkpoint in" in refusal(run.app, JOB, "--resume absent")
    Path("out").mkdir()
    with sole_use(Path("out"), ""):
        assert "Another run is using" in refusal(run.app, JOB, OUT)


def test_a_local_job_of_two_devices_on_one_gpu_runs_on_cpu_ranks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    options = preparing.RunOptions(None, None, None, None, None, report=False, kernels=False)
    job = load_job(None, {"model.name": "paper-1b"})
    placed = [preparing._on_this_machine(job, options, devices, "") for devices in (1, 2)]
    assert [(job.dtype, device) for job, device in placed] == [("bf16", "cuda"), ("fp32", "cpu")]
