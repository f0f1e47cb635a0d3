"""`piper-tune` as a user meets it, and validation."""

import contextlib
import json
import math
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from piper.cli import sim as sim_command
from piper.cli import tune as tune_command
from piper.errors import OutOfMemoryError
from piper.job import load_job
from piper.schedules.strategy import Strategy
from piper.text import seconds_text
from profiles import load_profile, overlay, save_profile
from sim import refine
from tune import workers
from tune.candidates import Candidate, Predicted, frontier, ranked, shortlist
from tune.report import summary as report
from tune.validate import validator as hardware
from tune.validate.runs import validate

JOB = """
[model]
name = "tiny"
layers = 2
[cluster]
profile = "h100"
devices = 2
[train]
global_batch = 4
[strategy]
tp = 1
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path / "job.toml"


def call(command, *args):
    return CliRunner().invoke(command.app, list(map(str, args)), catch_exceptions=False)


def gib_for(usable_mib):
    device = load_profile("h100").device
    return (device.context_bytes.value + device.workspace_bytes.value + usable_mib * 2**20) / 2**30


def small_devices(usable_mib):
    """Flags for GPUs whose communicators hold nothing, since a tiny model is lost beside them."""
    save_profile(overlay(load_profile("h100"), {"network": {"communicator": None}}), "bare.json")
    return "--profile", "bare.json", "--memory-gib", gib_for(usable_mib)


def test_the_files_reproduce_the_winner(job):
    result = json.loads(call(tune_command, job, "--trials", 4, "--out", "out", "--json").stdout)
    best = result["best"]
    assert best == result["candidates"][0] and len(result["candidates"]) == 4
    assert (best["measured"], best["rehearsed"]) == (None, None)
    assert "no GPU" in result["validation_skipped"]
    assert json.loads(Path("out/result.json").read_text()) == result
    job.write_text(JOB.replace("tp = 1", 'directives = "out/best.directives.json"'))
    for file in ("out/best.toml", job):
        again = json.loads(call(sim_command, file, "--json").stdout)
        assert again["step_seconds"] == best["predicted"]["step_seconds"]
        assert again["peak_memory_bytes"] == best["predicted"]["peak_memory_bytes"]
    assert "would be overwritten" in call(tune_command, "out/best.toml", "--out", "out").stderr


def test_the_summary_fits_80_columns_and_says_what_is_simulated(job):
    text = call(tune_command, job, "--trials", 6).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "simulated" in text and "measured" not in text and "skipped" in text
    places = [int(place) for place in re.findall(r"(?m)^ +(\d+)  [a-z]", text)]
    candidates = json.loads(Path("piper-out/result.json").read_text())["candidates"]
    assert places[0] == 1 and all(
        seconds_text(candidates[place - 1]["predicted"]["step_seconds"]) in text for place in places
    )
    assert text.endswith("piper-run piper-out/best.toml --out piper-out/run\n")


@pytest.mark.parametrize("usable_mib", [0.1, 1.3])
def test_when_nothing_fits_it_says_by_how_much_and_the_advice_works(job, usable_mib):
    """In 0.1 MiB not even the state fits; in 1.3 MiB the activations do not."""
    fixed = ("--trials", 2, "--zero", 0, "--microbatches", 1, *small_devices(usable_mib))
    result = call(tune_command, job, *fixed)
    assert result.exit_code == 2 and not Path("piper-out/best.toml").exists()
    assert "MiB more than the" in result.stderr and "make it fit" in result.stderr
    assert ("to the search: " in result.stderr) == (usable_mib > 1)
    advised = result.stderr.split("memory_gib = ")[1].split()[0]
    assert call(tune_command, job, *fixed, "--memory-gib", advised).exit_code == 0


def test_the_advice_on_memory_leaves_room_for_communicators(job):
    result = call(tune_command, job, "--trials", 2, "--memory-gib", gib_for(20))
    assert result.exit_code == 2 and "MiB NCCL buffers" in result.stderr
    advised = result.stderr.split("memory_gib = ")[1].split()[0]
    assert call(tune_command, job, "--trials", 2, "--memory-gib", advised).exit_code == 0


def test_more_devices_are_advised_only_with_a_plan_that_fits_on_them(job):
    """Replicas alone shrink nothing, so the fixed fields must go too."""
    flags = ("--zero", 0, "--pp", 1, "--global-batch", 8, *small_devices(0.6))
    advice = call(tune_command, job, *flags).stderr
    assert re.search(r"devices = \d+, leaving zero, pp, tp to the search: .* needs", advice)


@pytest.mark.parametrize(
    ("extra", "flags", "message"),
    [
        ("[search]\nzero = [1, 7]", (), "zero"),
        ('directives = "none.json"', (), "match"),
        ("", ("--microbatches", 3), "does not divide"),
        ('[[train.groups]]\nmatch = "none"', (), "gets no parameter"),
        ("", ("--launcher", "rey"), "'rey'"),
        ("", ("--trials", -1), "--trials must be"),
        ("", ("--trials", 0), "has no study.log with trials"),
        ("", ("--time-budget", "nan"), "--time-budget must be"),
        ("", ("--sizes", "2,x"), "--sizes takes numbers"),
        ("", ("--sizes", "2", "--profile", "local"), "this machine alone"),
        ("", ("--out", "job.toml"), "it is a file"),
    ],
)
def test_bad_input_is_refused_before_any_simulation(job, extra, flags, message):
    Path("none.json").write_text('[{"op": "place", "filter": {"EP": 0}, "devices": [0, 1]}]')
    job.write_text(JOB + extra)
    result = call(tune_command, job, *flags)
    assert result.exit_code == 2 and message in result.stderr
    assert "Simulating" not in result.stderr


def test_absent_weights_are_refused_before_a_search_that_will_be_validated(job, monkeypatch):
    monkeypatch.setattr(hardware, "mismatch", lambda *_: None)
    job.write_text(JOB.replace("layers = 2", 'layers = 2\nweights = "absent.safetensors"'))
    result = call(tune_command, job, "--trials", 1)
    assert result.exit_code == 2 and "absent.safetensors" in result.stderr
    assert "Simulating" not in result.stderr


def test_an_interrupted_validation_leaves_the_simulated_winner(job, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(hardware.Validator, "proved", interrupt)
    assert call(tune_command, job, "--trials", 3).exit_code == 130
    assert load_job("piper-out/best.toml").cluster.devices == 2


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [("NVIDIA H100 80GB HBM3", None), ("NVIDIA A100-SXM4-80GB", "A100"), (None, "no GPU")],
)
def test_validation_needs_devices_of_the_profiles_kind(gpu, reason):
    found = workers.mismatch(load_profile("h100"), workers.Hardware(8, gpu))
    assert found is None if reason is None else reason in found


def test_each_cluster_size_has_its_winner_or_a_reason(job):
    flags = ("--trials", 3, "--pp", 1, "--sizes", "1,4,3", "--json")
    sizes = json.loads(call(tune_command, job, *flags).stdout)["sizes"]
    assert [size["best"] and size["best"]["strategy"]["dp"] for size in sizes] == [1, 2, None, 4]
    assert "does not divide" in sizes[2]["reason"]
    again = json.loads(call(sim_command, "piper-out/4-devices/best.toml", "--json").stdout)
    assert again["step_seconds"] == sizes[3]["best"]["predicted"]["step_seconds"]


def test_an_auto_winner_is_written_with_its_directives(job):
    flags = ("--trials", 2, "--pp", 2, "--schedule", "auto", "--json")
    best = json.loads(call(tune_command, job, *flags).stdout)["best"]
    assert best["strategy"]["schedule"] == "auto"
    Path("piper-out").rename("moved")
    assert 'directives = "best.directives.json"' in Path("moved/best.toml").read_text()
    again = json.loads(call(sim_command, "moved/best.toml", "--json").stdout)
    assert again["step_seconds"] == best["predicted"]["step_seconds"]


def candidate(seconds, peak=100, **fields):
    return Candidate(Strategy(**fields), Predicted(seconds, 1, 0.5, 0, peak, 1000, True, 0))


def test_the_shortlist_prefers_candidates_that_really_differ():
    plain, renamed = candidate(1, dp=2), candidate(1.001, dp=2, streams={"gather": "x"})
    slower, piped = candidate(1.05, dp=2, bucket_mib=4), candidate(1.5, pp=2)
    best_first = [plain, renamed, slower, piped]
    assert shortlist(best_first, 2) == [plain, piped]
    assert shortlist(best_first, 3) == [plain, slower, piped]
    assert shortlist(best_first, 5) == best_first


def test_the_frontier_has_what_no_faster_plan_matches_in_memory():
    figures = [(3, 50), (1, 100), (2, 100), (2.5, 60), (4, 55)]
    front = frontier(candidate(*pair, microbatches=n) for n, pair in enumerate(figures, 1))
    assert [c.predicted.step_seconds for c in front] == [1, 2.5, 3]


def test_candidates_take_turns_measurement_ranks_them_and_a_crash_stops_only_its_own():
    entrants = [candidate(1 + count, microbatches=count) for count in (1, 2, 3, 4)]
    loads = []

    @contextlib.contextmanager
    def load(strategy, pool):
        count = strategy.microbatches
        loads.append(count)
        if count == 2:
            raise OutOfMemoryError("Rank 1 died: out of memory.")
        steps = iter([99.0] + [1 / count] * 30)
        peak = 2000 if count == 4 else 100
        yield SimpleNamespace(
            step=lambda batch, **_: SimpleNamespace(seconds=next(steps), peak_memory_bytes=peak)
        )

    ran = ranked(validate(entrants, load, lambda: None, ()))
    assert loads == [1, 2, 3, 4, 3, 4, 1, 3, 4, 1]
    assert [c.strategy.microbatches for c in ran] == [3, 1, 4, 2]
    assert set(ran[0].measured.steps_seconds) == {1 / 3}
    assert not ran[2].measured.fits and "out of memory" in ran[3].failure
    assert [c.out_of_memory for c in ran] == [False, False, False, True]


def test_a_search_is_validated_on_this_machine(job, monkeypatch):
    monkeypatch.setenv("PIPER_CACHE", str(job.parent / "cache"))
    monkeypatch.setattr(refine, "_FURTHEST", math.inf)  # however loaded the machine is
    job.write_text(JOB.replace("h100", "local") + 'recompute = "none"\npp = 1\nmicrobatches = 2')
    flags = ("--trials", 4, "--validate", 2, "--out", "out", "--launcher", "spawn")
    done = call(tune_command, job, *flags)
    assert done.exit_code == 0, done.stderr
    assert max(map(len, done.stdout.splitlines())) <= report.WIDTH and "measured" in done.stdout
    first, second, *rest = json.loads(Path("out/result.json").read_text())["candidates"]
    assert 0 < first["measured"]["step_seconds"] <= second["measured"]["step_seconds"]
    assert first["measured"]["peak_memory_bytes"] > 0
    assert rest and not any(other["measured"] for other in rest)
    refined = [other["refined"]["step_seconds"] for other in rest]
    assert refined == pytest.approx(sorted(refined), rel=1e-5)
    assert load_profile("out/refined-profile.json").device.kind == "cpu"
    assert tomllib.loads(Path("out/best.toml").read_text())["strategy"] == first["strategy"]
