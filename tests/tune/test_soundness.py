"""Jobs on which a search once missed the best layout, and the short cuts that it takes."""

import math

import pytest

from piper.cluster import ray_tasks
from piper.job import load_job
from piper.schedules.strategy import Strategy
from tests.tune.test_search import problem
from tune import tune_job
from tune.estimates.estimator import Estimator
from tune.search import finalists, pool
from tune.search.evaluate import Evaluator
from tune.search.expectation import Expectation
from tune.search.loop import Budget, search
from tune.search.starts import Starts
from tune.search.steady import short_counts
from tune.search.trials import Bar, Trial, run_trial
from tune.setting import setting_of
from tune.space.decisions import strategy_space
from tune.space.neighbours import Neighbours

SMALL = {"model.layers": 4, "cluster.devices": 16, "train.global_batch": 32}
THIN = {
    "model.name": "llama3-8b",
    "model.seq_len": 4096,
    "cluster.profile": "a100",
    "cluster.devices_per_node": 4,
    "cluster.inter_node_gbps": 100,
    "cluster.memory_gib": 24,
}
ROUTED = {"model.name": "mixtral-8x7b", "cluster.profile": "h100", "cluster.inter_node_gbps": 400}


def best_seconds(keys, trials, seed=0):
    result = tune_job(load_job(None, keys), trials=trials, validate=0, seed=seed, cores=1)
    assert result.floor_seconds < result.best.predicted.step_seconds and 0 < result.gap < 1
    return result.best.predicted.step_seconds


@pytest.mark.parametrize(
    ("keys", "fixed"), [(THIN, {"strategy.pp": 4}), (ROUTED, {"strategy.ep": 8})]
)
def test_a_free_search_keeps_up_with_one_that_is_told_the_layout(keys, fixed):
    told = best_seconds(SMALL | keys | fixed, 8)
    assert best_seconds(SMALL | keys, 20, seed=1) <= 1.01 * told


def test_a_layout_without_a_pipeline_is_not_dropped_for_its_first_try():
    keys = {"model.name": "qwen3-30b-a3b", "model.layers": 5, "model.seq_len": 8192}
    keys |= {"cluster.profile": "a100", "cluster.devices": 32, "cluster.devices_per_node": 4}
    keys |= {"cluster.inter_node_gbps": 400, "train.global_batch": 64}
    with setting_of(load_job(None, keys)) as setting:
        posed = setting.problem
    starts = Starts(posed, Neighbours(strategy_space(posed)), estimator := Estimator(posed))
    assert min(starts.fast(), key=lambda point: estimator(point).step_seconds)["pp"] == 1


@pytest.mark.parametrize("listed", [{}, {"recompute": ["full", "selective", "none"]}])
def test_a_point_with_memory_to_spare_has_neighbours_that_recompute_less_only(listed):
    space = strategy_space(problem(4, listed=listed))
    near = Neighbours(space).of

    def modes(mode, roomy):
        point = space.nearest({"pp": 2, "recompute": mode})
        return {each["recompute"] for each in near(point, ["recompute"], roomy)}

    assert modes("none", False) == {"selective", "full"}
    assert modes("none", True) == set()
    assert modes("selective", True) == {"none"}
    assert modes("full", True) == {"none", "selective"}


def test_a_search_recomputes_only_as_much_as_the_memory_needs():
    keys = {"model.name": "tiny", "model.seq_len": 4096, "cluster.profile": "h100"}
    keys |= {"cluster.devices": 4, "cluster.memory_gib": 20, "train.global_batch": 1024}
    job = load_job(None, keys | {"strategy.dp": 4, "strategy.microbatches": 1})
    assert tune_job(job, trials=4, validate=0, cores=1).best.strategy.recompute != "full"


def test_a_pipeline_gathers_early_what_it_keeps_for_the_step():
    space = strategy_space(problem(4))
    point = space.nearest({"pp": 2, "tp": 1, "zero": 1})
    sharded = [each for each in Neighbours(space).of(point, ["zero"]) if each["zero"] == 3]
    assert {each["prefetch"] for each in sharded if each["reshard"] == "step"} == {4}


def test_a_listed_prefetch_is_tried_all_the_same():
    posed = problem(4, listed={"prefetch": [0, 1, 2]})
    space = strategy_space(posed)
    point = space.nearest({"pp": 2, "tp": 1, "zero": 3, "reshard": "step", "prefetch": 2})
    near = Neighbours(space, posed.given).of(point, ["prefetch"])
    assert {each["prefetch"] for each in near} == {0, 1}


def test_a_search_that_is_cut_short_says_so_and_beats_a_first_guess():
    keys = {"model.name": "qwen3-30b-a3b", "model.seq_len": 4096, "cluster.profile": "h100"}
    job = load_job(None, keys | {"cluster.devices": 16, "train.global_batch": 2048})
    result = tune_job(job, time_budget=0.001, validate=0, cores=1)
    guess = Strategy(pp=2, dp=8, ep=8, zero=1, microbatches=256, recompute="selective")
    assert result.cut_short and "cut the search short" in " ".join(result.certainty())
    assert (
        result.best.predicted.step_seconds < run_trial(result.evaluator, guess, Bar(), {}).seconds
    )


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved_1f1b", "zb_v", "dualpipev"])
def test_a_long_step_follows_from_two_short_ones(schedule):
    posed = problem(4).with_batch(202)
    virtual = 2 if schedule == "interleaved_1f1b" else None
    strategy = Strategy(pp=2, dp=2, microbatches=101, schedule=schedule, virtual_stages=virtual)
    assert short_counts(posed, strategy)
    short = run_trial(Evaluator(posed), strategy, Bar(), {}).predicted
    whole = Evaluator(posed).predict(strategy)
    assert short.peak_memory_bytes == whole.peak_memory_bytes
    for name in ("step_seconds", "samples_per_second", "mfu", "bubble"):
        assert getattr(short, name) == pytest.approx(getattr(whole, name), rel=0.005)


def test_the_estimate_counts_what_a_framework_overlaps_and_does_not_keep():
    keys = {"model.name": "llama3-70b", "model.layers": 8, "model.dtype": "fp8"}
    keys |= {"cluster.profile": "h100", "cluster.devices": 64, "train.global_batch": 64}
    keys |= {"train.framework": "megatron", "train.framework_options": "overlap_gather"}
    with setting_of(load_job(None, keys)) as setting:
        posed = setting.problem
    wish = {"pp": 4, "tp": 4, "cp": 1, "samples": 1, "zero": 1, "sequence_parallel": True}
    point, estimator = strategy_space(posed).nearest(wish), Estimator(posed)
    simulated = Evaluator(posed).predict(estimator.strategy(point))
    assert estimator(point).step_seconds == pytest.approx(simulated.step_seconds, rel=0.04)
    assert estimator(point).peak_memory_bytes == pytest.approx(simulated.peak_memory_bytes, 0.02)


def test_trials_on_ray_give_the_same_search(monkeypatch, capsys):
    monkeypatch.setattr(finalists, "_MOST", 0)
    here, on_private_ray = search(problem(2), Budget(5)), ray_tasks.RayProcesses
    monkeypatch.setattr(ray_tasks, "RayProcesses", lambda _, most: on_private_ray(None, most))
    monkeypatch.setattr(pool, "_WORTH_PROCESSES_SECONDS", 0)
    monkeypatch.setattr(Evaluator, "inspect", None)
    assert search(problem(2), Budget(5, cores=2, address="auto")).trials == here.trials
    assert "are run here" not in capsys.readouterr().err


def test_a_strategy_with_all_of_its_fields_stated_is_in_the_space():
    """As best.toml states them."""
    stated = Strategy(pp=2, dp=2, microbatches=2).model_dump(exclude_none=True, mode="json")
    keys = {f"strategy.{name}": value for name, value in stated.items()}
    with setting_of(
        load_job(None, keys | {"model.name": "tiny", "cluster.profile": "h100"})
    ) as found:
        assert strategy_space(found.problem).nearest({})["recompute"] == "none"


def test_the_estimate_counts_what_mirrored_stages_send_each_other():
    with setting_of(load_job(None, SMALL | THIN | {"cluster.devices": 8})) as setting:
        posed = setting.problem
    wish = {"pp": 2, "tp": 1, "cp": 1, "samples": 1, "zero": 1, "schedule": "dualpipe"}
    point, estimator = strategy_space(posed).nearest(wish), Estimator(posed)
    simulated = Evaluator(posed).predict(estimator.strategy(point))
    assert estimator(point).step_seconds == pytest.approx(simulated.step_seconds, rel=0.2)


@pytest.mark.parametrize(
    ("keys", "wish"),
    [
        # The messages alone fill the network.
        ({"model.name": "llama3-8b", "cluster.devices": 8}, {"pp": 2, "tp": 4}),
        # They share it with the experts' tokens.
        ({"model.name": "mixtral-8x7b"}, {"pp": 2, "tp": 4, "ep": 8, "streams.ep": "compute"}),
    ],
)
def test_the_estimate_counts_messages_that_queue_on_a_thin_network(keys, wish):
    thin = {"cluster.profile": "h100", "cluster.devices_per_node": 4, "cluster.inter_node_gbps": 25}
    keys = SMALL | thin | {"model.seq_len": 4096, "train.global_batch": 16} | keys
    with setting_of(load_job(None, keys)) as setting:
        posed = setting.problem
    wish |= {"cp": 1, "samples": 1, "zero": 1, "sequence_parallel": True, "schedule": "auto"}
    point, estimator = strategy_space(posed).nearest(wish), Estimator(posed)
    simulated = Evaluator(posed).predict(estimator.strategy(point))
    assert estimator(point).step_seconds == pytest.approx(simulated.step_seconds, rel=0.1)


def test_trials_correct_the_estimates_of_points_that_share_the_value_at_fault():
    posed = problem(4)
    space, estimator = strategy_space(posed), Estimator(posed)

    def point(pp, schedule):
        return space.nearest({"pp": pp, "tp": 1, "samples": 1, "schedule": schedule})

    def trial(point, slowdown):
        seconds = slowdown * estimator(point).step_seconds
        return Trial("too slow", least_seconds=seconds, point=point, strategy=Strategy())

    def error(point):
        return expect(point).seconds - math.log(estimator(point).step_seconds)

    trials = [trial(point(2, "gpipe"), 1.2), trial(point(2, "1f1b"), 1.0)]
    expect = Expectation(space, estimator, trials)
    assert error(point(2, "gpipe")) == pytest.approx(math.log(1.2), abs=0.005)
    assert error(point(4, "gpipe")) > error(point(4, "1f1b")) + 0.05
    assert expect(point(4, "gpipe")).doubt > 3 * expect(point(2, "gpipe")).doubt
