"""Refining a profile, on step times that the simulator made from known factors."""

import json
import math

import pytest
import torch
from typer.testing import CliRunner

from piper.capture.subject import capture_subject
from piper.cli.profile import app
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.job import load_job
from piper.models import Transformer, preset
from piper.schedules.strategy import Strategy
from profiles import Cluster, load_profile, overlay, save_profile
from profiles.scaling import Scales, scaled
from sim import simulate
from sim.refine import refine, refinement

H100 = load_profile("h100")
NODES = {"devices_per_node": 2, "inter_node_gbps": 200}


@pytest.fixture(scope="module")
def programs():
    with torch.device("meta"):
        model = Transformer(preset("paper-1b", layers=2, experts=0))
    tokens = torch.zeros(32, 512, dtype=torch.long)
    subject = capture_subject(model, (tokens, tokens), compute_dtype=torch.bfloat16)
    strategies = (
        Strategy(),
        Strategy(dp=4, zero=3, microbatches=2),
        Strategy(pp=2, microbatches=4),
        Strategy(dp=4),
        Strategy(dp=2, tp=2),
        Strategy(dp=4, zero=2, microbatches=4),
    )
    return [compile_subject(subject, strategy) for strategy in strategies]


def times(programs, cluster):
    return [simulate(program, cluster).step_seconds for program in programs]


def truth(programs, *factors):
    return times(programs, Cluster(scaled(H100, Scales(*factors)), **NODES))


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
@pytest.mark.parametrize("curves", [H100.curves, None])
def test_equal_factors_scale_every_step_alike(programs, kind, curves):
    base = overlay(H100, {"device": {"kind": kind}, "curves": curves})
    once, twice = (Cluster(scaled(base, Scales(f, f, f)), **NODES) for f in (1, 2))
    assert times(programs, twice) == pytest.approx([2 * t for t in times(programs, once)])
    assert times(programs, once) == pytest.approx(times(programs, Cluster(base, **NODES)), rel=0.05)


def test_five_steps_give_the_factors_and_predict_a_sixth(programs):
    seconds = truth(programs, 1.2, 2.5, 1.0)
    result = refinement(Cluster(H100, **NODES), zip(programs[:5], seconds[:5], strict=True))
    assert result.scales[:2] == pytest.approx((1.2, 2.5), rel=0.05)
    assert times(programs, result.cluster) == pytest.approx(seconds, rel=0.03)


@pytest.mark.parametrize("factor", [0.7, 1.4, 20])
def test_one_step_is_met_and_leaves_alone_what_it_does_not_use(programs, factor):
    seconds = factor * times(programs[:1], Cluster(H100))[0]
    result = refinement(Cluster(H100), [(programs[0], seconds)])
    assert result.after_seconds[0] == pytest.approx(seconds, rel=0.01)
    assert result.scales.communication == pytest.approx(1)


def test_one_disturbed_step_among_six_hardly_counts(programs):
    seconds = truth(programs, 1.1, 1.1, 1.1)
    disturbed = [*seconds[:3], 2 * seconds[3], *seconds[4:]]
    refined = refine(Cluster(H100, **NODES), zip(programs, disturbed, strict=True))
    assert times(programs, refined) == pytest.approx(seconds, rel=0.04)


def test_a_refined_profile_says_so_and_can_be_saved(programs, tmp_path):
    before = simulate(programs[3], Cluster(H100))
    refined = refine(Cluster(H100, memory_gib=40), [(programs[3], 1.3 * before.step_seconds)])
    save_profile(refined.profile, tmp_path / "refined.json")
    saved = load_profile(tmp_path / "refined.json")
    after = simulate(programs[3], Cluster(saved))
    assert (saved, refined.memory_gib) == (refined.profile, 40)
    assert "to fit 1 measured step time" in saved.credits["refined"]
    assert saved.curves["matmul"].origin.source.endswith("refined")
    assert after.mfu * after.step_seconds == pytest.approx(before.mfu * before.step_seconds)


@pytest.mark.parametrize("seconds", [0, -1.0, math.nan, math.inf, "1", None, 1e5])
def test_an_impossible_time_is_refused(programs, seconds):
    with pytest.raises(InputError, match="seconds"):
        refine(Cluster(H100), [(programs[0], seconds)])


def test_nothing_to_fit_is_refused():
    with pytest.raises(InputError, match="at least one"):
        refine(Cluster(H100), [])


JOB = ["--model", "tiny", "--profile", "h100", "--devices", "2", "--global-batch", "8"]
RUN = {
    "version": 1,
    "losses": [1.0],
    "step_seconds": 0.02,
    "samples_per_second": 800.0,
    "device": "cuda",
    "strategy": Strategy(pp=2, dp=2, microbatches=2).as_dict(),
}
TUNED = {
    "version": 1,
    "model": "tiny",
    "global_batch": 8,
    "candidates": [
        {"strategy": Strategy(dp=2, zero=1).as_dict(), "measured": {"step_seconds": 0.011}},
        {"strategy": Strategy(tp=2).as_dict(), "measured": None},
    ],
}


def test_the_command_takes_results_and_typed_times(tmp_path, capfd):
    (tmp_path / "result.json").write_text(json.dumps(RUN))
    (tmp_path / "tuned.json").write_text(json.dumps(TUNED), encoding="utf-16")
    out = tmp_path / "ours.json"
    results = ["--result", str(tmp_path), "--result", str(tmp_path / "tuned.json")]
    steps = ["--step", "0.01", "--step", "19 ms pp=2, schedule=gpipe microbatches=2"]
    app(["refine", *JOB, *results, *steps, "--out", str(out), "--json"], standalone_mode=False)
    steps = json.loads(capfd.readouterr().out)["steps"]
    assert [(s["strategy"]["pp"], s["strategy"]["dp"], s["measured_seconds"]) for s in steps] == [
        (2, 2, 0.02),
        (1, 2, 0.011),
        (1, 2, 0.01),
        (2, 1, 0.019),
    ]
    job = load_job(None, {"model.name": "tiny", "train.global_batch": 8})
    program = job.compile(job.subject(real_weights=False), Strategy(dp=2))
    assert times([program], Cluster(load_profile(out))) == [steps[2]["after_seconds"]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "nothing to fit"),
        (["--step", "1,5"], "write a time in seconds"),
        (["--step", "1 zero"], "write a time in seconds"),
        (["--step", "1 zeor=1"], "Did you mean 'zero'"),
        (["--step", "1 pp=x"], "field pp"),
        (["--step", "9000"], "Check that the time is in seconds"),
        ({**RUN, "device": "cpu"}, "ran on cpu"),
        ({**RUN, "tokens_per_second": 800.0 * 7}, "had 7 tokens"),
        ({**RUN, "version": 2}, "Upgrade Piper"),
        ({"step_seconds": 1.0, "fits": True}, "no measured step"),
        ({**TUNED, "model": "tiny-moe"}, "not tiny"),
        ({**TUNED, "candidates": TUNED["candidates"][1:]}, "no candidate was run"),
    ],
)
def test_the_command_refuses_what_is_not_a_step_of_the_job(tmp_path, given, message):
    if isinstance(given, dict):
        (tmp_path / "result.json").write_text(json.dumps(given))
        given = ["--result", str(tmp_path)]
    result = CliRunner().invoke(app, ["refine", *JOB, *given])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
