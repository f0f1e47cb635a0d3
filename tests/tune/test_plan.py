"""`piper-plan` as a user meets it."""

import json
import math
import random
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from piper.cli import planner, sim, tune
from piper.errors import InputError
from piper.job import Job, load_job
from tests.tune.test_command import call, job, small_devices  # noqa: F401
from tune.plan import fitting
from tune.plan.outages import Outages

RUN = ("job.toml", "--tokens", "20M", "--trials", 1)


def planned(*words):
    result = call(planner, *words, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.usefixtures("job")
def test_the_smallest_cluster_fits_and_none_below_it_does():
    tight = ("job.toml", *small_devices(1.5))
    found = planned(*tight)
    (smallest,) = found["smallest"]
    assert found["options"] == [] and smallest["days"] is None and smallest["devices"] == 2
    again = json.loads(call(sim, "piper-out/plan/h100-2.toml", "--json").stdout)
    assert again["fits"] and again["step_seconds"] == smallest["predicted"]["step_seconds"]
    assert call(tune, *tight, "--devices", 1, "--trials", 1).exit_code == 2


@pytest.mark.usefixtures("job")
def test_a_no_from_the_parameters_captures_nothing(monkeypatch):
    monkeypatch.setattr(Job, "subject", None)
    (found,) = planned("--model", "llama3-70b", "--profile", "l4", "--devices", 2)["smallest"]
    assert (found["devices"], found["tried"]) == (None, 2)
    assert sum(found["memory"].values()) == pytest.approx(16 * 70.55e9, rel=1e-3)
    assert [fix.split()[0] for fix in found["fixes"]] == ["more", "--offload", "LoRA,"]


@pytest.mark.usefixtures("job")
def test_a_no_from_the_activations_names_a_length_that_fits():
    given = ("job.toml", *small_devices(3), "--devices", 1)
    (found,) = planned(*given, "--seq-len", 2048)["smallest"]
    assert found["devices"] is None and found["memory"]["activations"]
    length = next(fix for fix in found["fixes"] if "shorter" in fix).split()[3]
    assert planned(*given, "--seq-len", length.replace(",", ""))["smallest"][0]["devices"] == 1


@pytest.mark.usefixtures("job")
def test_days_hours_and_cost_follow_from_the_step():
    kinds = ("--profile", "h100", "--profile", "a100", "--price", "h100=3", "--price", "a100=0.1")
    found = planned(*RUN, *kinds, "--devices", "1,2", "--mtbf-hours", 1)
    assert [(each["profile"], each["devices"]) for each in found["options"]] == [
        (profile, devices) for profile in ("h100", "a100") for devices in (1, 2)
    ]
    for each in found["options"]:
        seconds = math.ceil(20e6 / (4 * 32)) * each["predicted"]["step_seconds"]
        assert each["training_days"] == pytest.approx(seconds / 86400)
        lost = each["checkpoint_days"] + each["failure_days"]
        assert lost > 0 and each["days"] == pytest.approx(each["training_days"] + lost)
        assert each["gpu_hours"] == pytest.approx(each["days"] * 24 * each["devices"])
        price = {"h100": 3, "a100": 0.1}[each["profile"]]
        assert each["cost"] == pytest.approx(price * each["gpu_hours"])
    assert found["cheapest"] == min(found["options"], key=lambda each: each["cost"])
    assert json.loads(Path("piper-out/plan/plan.json").read_text()) == found
    train = tomllib.loads(Path("piper-out/plan/a100-2.toml").read_text())["train"]
    assert (train["tokens"], train["checkpoint_every"]) == (20_000_000, each["checkpoint_every"])
    assert "20M tokens take" in call(sim, "piper-out/plan/a100-2.toml").stdout


@pytest.mark.usefixtures("job")
def test_without_sizes_a_plan_takes_four_that_double():
    found = planned(*RUN, "--global-batch", 8)
    assert [each["devices"] for each in found["options"]] == [1, 2, 4, 8]


@pytest.mark.usefixtures("job")
def test_a_deadline_that_cannot_be_met_is_a_result():
    result = call(planner, *RUN, "--devices", 1, "--days", 1e-6)
    assert result.exit_code == 0 and "None of these meets" in result.stdout
    assert "--price h100=" in result.stdout


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tokens", "lots"], "such as 2T"),
        (["--tokens", "1,5T"], "such as 2T"),
        (["--days", 3], "Give --tokens"),
        (["--price", "h100=2"], "Give --tokens"),
        (["--tokens", "1B", "--price", "b200=2"], "no --profile of this plan"),
        (["--tokens", "1B", "--price", "h100=2,5"], "such as h100=2.5"),
        (["--devices", "1,024"], "takes numbers"),
        (["--profile", "local"], "Name the GPUs"),
        (["--mtbf-hours", 0], "give inf"),
        (["--mtbf-hours", 100], "Give --tokens"),
        (["--ep", 8], "experts"),
        (["--devices", 4, "--dp", 4, "--tp", 2], "runs on none"),
        (["--out", "."], "may be overwritten"),
    ],
)
def test_bad_input_is_refused(words, cause):
    result = call(planner, "job.toml", *words)
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize("typed", ["2T", "2 t", "2000B", "2e12", 2e12, "2,000,000,000,000"])
def test_tokens_are_read_as_people_write_them(typed):
    assert load_job(None, {"model.name": "tiny", "train.tokens": typed}).train.tokens == 2 * 10**12


def test_half_a_token_is_refused():
    with pytest.raises(InputError, match="whole number"):
        load_job(None, {"model.name": "tiny", "train.tokens": 2.5})


def failing_run(draw, steps, every, saving, restart, between):
    """The seconds of one run with steps of a second, and failures at random."""
    clock, done, begin = 0.0, 0, 0.0
    while done < steps:
        work, lasts = begin + min(every, steps - done) + saving, draw.expovariate(1 / between)
        clock += min(work, lasts)
        done, begin = (done, restart) if lasts < work else (done + every, 0.0)
    return clock


def test_the_losses_are_those_of_runs_that_fail_at_random():
    losses = Outages(mtbf_hours=1000, restart_minutes=5).losses(10**6, 1.0, 1000, 30.0)

    def mean(every):
        draw = random.Random(0)
        return sum(failing_run(draw, 10**6, every, 30, 300, 3600) for _ in range(20)) / 20

    best = losses.checkpoint_every
    assert 10**6 + losses.saving_seconds + losses.failing_seconds == pytest.approx(mean(best), 0.01)
    assert mean(best) < min(mean(best // 2), mean(best * 2))


@pytest.mark.usefixtures("job")
def test_the_jobs_own_checkpoint_interval_is_priced_and_the_best_is_named():
    given = ("--devices", 1, "--mtbf-hours", 0.1, "--restart-minutes", 0)
    (best,) = planned(*RUN, *given)["options"]
    text = Path("job.toml").read_text()
    Path("job.toml").write_text(text.replace("[train]", "[train]\ncheckpoint_every = 100000"))
    (own,) = planned(*RUN, *given)["options"]
    assert own["checkpoint_every"] == 100000 and own["days"] > 1.01 * best["days"]
    said = " ".join(call(planner, *RUN, *given).stdout.split())
    assert f"(checkpoint_every = {best['checkpoint_every']}) would gain" in said


@pytest.mark.usefixtures("job")
def test_a_run_that_fails_faster_than_it_restarts_is_no_option():
    found = planned(*RUN, "--devices", 1, "--mtbf-hours", 0.001)
    assert found["options"] == [] and "failures of one GPU" in found["unfit"][0]["reason"]


@pytest.mark.usefixtures("job")
def test_each_size_that_is_passed_over_has_its_own_reason():
    found = planned("job.toml", *small_devices(1.5), "--devices", "1,2")
    assert [(each["tried"], "parameters alone" in each["reason"]) for each in found["unfit"]] == [
        (1, True)
    ]
    (unfit,) = planned(*RUN, "--devices", "7,8", "--global-batch", 8)["unfit"]
    assert "global batch of 8" in unfit["reason"]


def test_sizes_that_were_leapt_over_are_tried_after_a_hit(monkeypatch):
    sizes, tried = [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64], []

    def option(self, size):
        tried.append(size)
        return size if size >= 40 else None

    monkeypatch.setattr(fitting._Trying, "_option", option)
    clusters = SimpleNamespace(least_devices=1, sizes=lambda: sizes)
    assert fitting._Trying(clusters, None).first_usual() == 40
    assert tried[-4:] == [24, 48, 32, 40]


@pytest.mark.usefixtures("job")
def test_a_field_that_keeps_the_job_from_fitting_is_named():
    fixed = ("--zero", 0, "--tp", 1, "--pp", 1, "--cp", 1)
    (found,) = planned("job.toml", *small_devices(1.5), "--devices", 2, *fixed)["smallest"]
    assert any(fix.startswith("leaving") for fix in found["fixes"])


@pytest.mark.usefixtures("job")
def test_one_price_is_not_taken_for_two_kinds_and_shared_hardware_is_named():
    text = Path("job.toml").read_text().replace('profile = "h100"', "price_per_hour = 2")
    Path("job.toml").write_text(text)
    kinds = ("--profile", "h100,a100", "--devices", 1, "--memory-gib", 40)
    found = planned(*RUN, *kinds)
    assert [each["cost"] for each in found["options"]] == [None, None]
    assert any("Every kind of GPU here has memory_gib = 40" in note for note in found["notes"])
    assert "fewest GPU-hours" in Path("piper-out/plan/report.html").read_text()
    assert "price_per_hour is not taken for a100" in call(planner, *RUN, *kinds).stderr
    assert "a100-1.toml" in call(planner, *RUN, "--profile", "h100", "--devices", 1).stdout
