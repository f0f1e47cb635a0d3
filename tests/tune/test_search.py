"""The space and the search, in simulation alone."""

import functools
import itertools
import json
import random
import time
from dataclasses import replace

import optuna
import pytest
import torch

from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.models import Transformer, preset
from piper.schedules.builders.gpipe import gpipe
from piper.schedules.builders.one_f_one_b import one_f_one_b
from piper.schedules.families import FAMILIES
from piper.schedules.strategy import Strategy
from profiles import Cluster, load_profile, overlay
from sim import simulate
from tests.oracle import tokens, transformer
from tune.estimates.estimator import Estimator
from tune.estimates.shortening import shortened
from tune.search import evaluate, finalists, pool
from tune.search.fingerprint import fingerprint
from tune.search.loop import Budget, search
from tune.search.sampler import GuidedSampler
from tune.search.study import Codec, tell
from tune.search.trials import Bar, run_trial
from tune.space.decisions import strategy_space
from tune.space.diagnosis import unusable_choices
from tune.space.problem import Problem
from tune.space.staging import Staging

BATCH = 8
H100 = load_profile("h100")
# With these fixed, what is left of the space is small and quick to compile.
PLAIN = {"tp": 1, "streams": {}, "bucket_mib": 1.0, "prefetch": 1, "reshard": "pass"}


@functools.cache
def subject(name="tiny", compute_dtype=None, layers=4, **shape):
    with torch.device("meta"):
        model = Transformer(preset(name, layers=layers, **shape))
    tokens = torch.zeros(BATCH, 32, dtype=torch.long)
    return capture_subject(model, (tokens, tokens), compute_dtype=compute_dtype)


def problem(devices=4, fixed=None, listed=None, name="tiny", usable_bytes=None, per_node=None):
    profile, gib = H100, None
    if usable_bytes:
        # A tiny model would be lost beside its communicators.
        profile, device = overlay(H100, {"network": {"communicator": None}}), H100.device
        taken = device.context_bytes.value + device.workspace_bytes.value
        gib = (usable_bytes / (1 - device.allocator_headroom.value) + taken) / 2**30
    cluster = Cluster(profile, devices_per_node=per_node, memory_gib=gib)
    return Problem(subject(name), cluster, devices, fixed or {}, listed or {}, 32)


def drawn(space, count):
    draw = random.Random(0)
    for _ in range(count):
        yield space.nearest({d.name: draw.choice(d.choices) for d in space.open_decisions})


def strategies(of):
    return list(map(Estimator(of).strategy, strategy_space(of).points()))


@pytest.mark.parametrize("name", ["tiny", "tiny-moe"])
def test_any_wish_maps_to_a_valid_canonical_strategy(name):
    posed, plain = problem(8, name=name, per_node=4), Strategy()
    space, staging = strategy_space(posed), Staging(posed)
    points = list(drawn(space, 200))
    found = [staging.strategy(point, staging.stages(point, None)) for point in points]
    assert all(space.nearest(point) == point for point in points)
    for s in found:
        assert s.devices == 8 and BATCH % (s.dp * s.microbatches) == 0
        assert s.pp * (s.virtual_stages or 1) <= 4
        assert s.schedule != "interleaved_1f1b" or s.virtual_stages >= 2
        if s.pp == 1 and isinstance(s.recompute, str):
            assert (s.schedule, s.virtual_stages, s.streams.get("pp")) == ("1f1b", None, None)
        if s.dp == 1:
            assert (s.zero, s.bucket_mib, s.streams.get("reduce")) == (0, None, None)
        if s.tp == 1:
            assert not s.sequence_parallel and "tp" not in s.streams
        assert s.zero == 3 or s.prefetch == plain.prefetch
        assert s.zero >= 2 or s.reshard == plain.reshard
    assert {s.schedule for s in found} == {*FAMILIES, "auto"}
    assert any(s.pp == 1 and s.recompute[:2] == ("full", "selective") for s in found)
    assert {s.zero for s in found} == {0, 1, 2, 3}
    assert {s.ep for s in found} == ({1, 2, 4} if name == "tiny-moe" else {1})
    assert len({s.mesh_order for s in found}) > 1


def test_one_node_has_one_mesh_order():
    assert {point["mesh_order"] for point in strategy_space(problem(2)).points()} == {
        ("tp", "dp", "pp")
    }


def test_fixed_and_listed_fields_hold_and_the_rest_is_free():
    listed = {"schedule": ["gpipe", "zb_v"], "microbatches": [2, 4, 3], "pp": [2, 3]}
    posed = problem(4, {**PLAIN, "zero": 2}, listed)
    found = strategies(posed)
    assert {(s.pp, s.dp, s.zero, s.bucket_mib) for s in found} == {(2, 2, 2, 1.0)}
    assert {s.schedule for s in found} == {"gpipe", "zb_v"}
    assert {s.microbatches for s in found} == {2, 4}
    assert {s.recompute for s in found} > {"none", "selective", "full"}
    assert [note.split(",")[0] for note in unusable_choices(posed)] == [
        "Left out pp = 3",
        "Left out microbatches = 3",
    ]


@pytest.mark.parametrize(
    ("fixed", "listed", "message"),
    [
        ({}, {"pp": [3]}, "must be 4, the number of devices, but pp = 3"),
        ({"microbatches": 3}, {}, "global batch of 8 does not divide"),
        ({}, {"schedule": ["1f1b", "gpip"]}, "Did you mean 'gpipe'"),
        ({"pp": 4, "schedule": "zb_v"}, {}, "too few for 8 stages"),
        ({"pp": 4, "stage_layers": [2, 0, 1, 1]}, {}, "stage 1 would be empty"),
        ({"pp": 2, "stage_layers": [8, 8]}, {}, "16"),
        ({"ep": 2}, {}, "no experts"),
        ({"tp": 8}, {}, "(?s)No strategy .* compiles.*its heads"),
    ],
)
def test_an_impossible_space_is_refused_with_the_reason(fixed, listed, message):
    with pytest.raises(InputError, match=message):
        search(problem(fixed.get("tp", 4), fixed, listed))


@pytest.mark.parametrize(("name", "dtype"), [("tiny", torch.bfloat16), ("tiny-moe", None)])
def test_bounds_are_sound_and_estimates_are_near(name, dtype):
    listed = {"tp": [1, 2], "schedule": list(FAMILIES)}
    posed = Problem(subject(name, dtype, 6), Cluster(H100), 4, {}, listed)
    estimator, space = Estimator(posed), strategy_space(posed)
    for point in (space.nearest({**point, "samples": 1}) for point in drawn(space, 8)):
        real = simulate(compile_subject(posed.subject, estimator.strategy(point)), posed.cluster)
        estimate = estimator(point)
        assert 0 < estimate.least_bytes <= real.peak_memory_bytes
        assert 0.89 < estimate.step_seconds / real.step_seconds < 1.2
        assert 0.75 < estimate.peak_memory_bytes / real.peak_memory_bytes < 1.05


def test_a_shortened_model_keeps_its_first_and_last_layers_and_one_between():
    short = shortened(subject("tiny-moe", None, 6).model)
    assert short.stand_ins == (0, 1, 2, 2, 2, 2, 6, 7) and short.model.layers == 3


def test_a_seed_repeats_its_search_and_no_plan_is_simulated_twice(monkeypatch):
    simulated = []

    def counting(program, *args, **options):
        simulated.append(fingerprint(program))
        return simulate(program, *args, **options)

    monkeypatch.setattr(evaluate, "simulate", counting)
    monkeypatch.setattr(finalists, "_MOST", 0)
    posed = problem(4, {"tp": 1}, {"microbatches": [1, 2]})
    first = search(posed, Budget(9), seed=1)
    assert len(first.candidates) == len(simulated) == len(set(simulated)) == 9
    assert not first.exhausted
    assert Strategy(dp=4) in {candidate.strategy for candidate in first.candidates}
    assert search(posed, Budget(9), seed=2).trials != first.trials

    # The same again, with the trials in two other processes.
    local = len(simulated)
    monkeypatch.setattr(pool, "_WORTH_PROCESSES_SECONDS", 0)
    assert search(posed, Budget(9, cores=2), seed=1).trials == first.trials
    assert len(simulated) == local


def test_the_sampler_serves_any_optuna_study():
    posed = problem(2, {**PLAIN, "recompute": "none"})
    codec, estimator = Codec(posed, strategy_space(posed)), Estimator(posed)
    study = optuna.create_study(sampler=GuidedSampler(posed, codec, estimator, seed=0))
    evaluator = evaluate.Evaluator(posed)
    for _ in range(3):
        strategy = estimator.strategy(codec.suggested(trial := study.ask()))
        tell(trial, strategy, run_trial(evaluator, strategy, Bar(), {}))
    assert len({trial.user_attrs["summary"] for trial in study.trials}) == 3
    assert study.best_trial.constraints["memory_gib"] < 0


def test_a_deadline_ends_the_search_once_a_plan_fits():
    found = search(problem(2), Budget(1000, deadline=time.monotonic()))
    assert len(found.candidates) == 1


@functools.cache
def enumerated():
    """Every prediction in a small space."""
    listed = {"recompute": ["none", "full"], "microbatches": [1, 2], "schedule": list(FAMILIES)}
    posed = problem(2, PLAIN, listed)
    programs = [compile_subject(posed.subject, strategy) for strategy in {*strategies(posed)}]
    return posed, [simulate(program, posed.cluster) for program in programs]


@pytest.mark.parametrize("limited", [False, True])
def test_the_search_finds_the_optimum_within_the_memory_limit(limited):
    posed, predictions = enumerated()
    peaks = sorted(prediction.peak_memory_bytes for prediction in predictions)
    limit = peaks[len(peaks) // 4 if limited else -1] + 16
    fitting = [p.step_seconds for p in predictions if p.peak_memory_bytes <= limit]
    assert limited == (min(fitting) > min(p.step_seconds for p in predictions))
    posed = problem(2, posed.fixed, posed.listed, usable_bytes=limit)
    found = search(posed, Budget(len(predictions) // 3))
    assert found.candidates[0].predicted.step_seconds == pytest.approx(min(fitting), rel=1e-5)
    assert all(candidate.predicted.fits for candidate in found.candidates)


def test_the_search_counts_each_plans_own_communicators():
    """ZeRO-3 has the least tensors here, but needs a second communicator."""
    fixed, listed = {**PLAIN, "pp": 1, "recompute": "none", "microbatches": 1}, {"zero": [1, 3]}
    gib = 2 + 1.5 * H100.network.communicator.collective_bytes.value / 2**30
    posed = Problem(subject(vocab=2**15), Cluster(H100, memory_gib=gib), 2, fixed, listed, 32)
    estimator, evaluator = Estimator(posed), evaluate.Evaluator(posed)
    for point in strategy_space(posed).points():
        seen = evaluator.inspect(estimator.strategy(point))
        assert seen.usable_memory_bytes == estimator(point).usable_memory_bytes
        assert (seen.outcome == "fits") == (point["zero"] == 1)
    assert {found.strategy.zero for found in search(posed, Budget(4)).candidates} == {1}


def test_a_small_space_is_exhausted():
    posed = problem(2, {**PLAIN, "pp": 1, "recompute": "none"}, {"microbatches": [1, 2]})
    found = search(posed, Budget(1000))
    assert found.exhausted
    tried = {(t.strategy.zero, t.strategy.microbatches) for t in found.trials}
    assert tried == set(itertools.product(range(4), (1, 2)))


def test_only_as_many_layers_recompute_as_memory_demands():
    fixed = {**PLAIN, "pp": 1, "zero": 0, "microbatches": 1}
    roomy = search(problem(2, fixed), Budget(4)).candidates[0]
    assert roomy.strategy.recompute == "none"
    tight = problem(2, fixed, usable_bytes=0.99 * roomy.predicted.peak_memory_bytes)
    best = search(tight).candidates[0]
    assert best.predicted.fits and {*best.strategy.recompute} == {"selective", "none"}


def test_builders_of_one_name_are_both_tried():
    def renamed(builder):
        return lambda *counts: [*builder(*counts)]

    builders = [renamed(one_f_one_b), renamed(gpipe)]
    fixed = {**PLAIN, "pp": 2, "microbatches": 4, "recompute": "none", "stage_layers": [2, 2]}
    found = search(problem(2, fixed, {"schedule": builders}))
    assert found.exhausted and {c.strategy.schedule for c in found.candidates} == {*builders}


class Rooted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = transformer()

    def forward(self, ids, labels):
        return self.inner(ids, labels).sqrt()


def test_a_model_that_mixes_samples_recomputes_in_order_to_fit():
    mixing, fixed = capture_subject(Rooted(), tokens(0, 256)), {"pp": 1}
    assert mixing.model.mixes_samples
    roomy = search(Problem(mixing, Cluster(H100), 1, fixed), Budget(1)).candidates[0]
    tight = problem(1, usable_bytes=0.9 * roomy.predicted.peak_memory_bytes).cluster
    assert search(Problem(mixing, tight, 1, fixed)).candidates[0].strategy.recompute != "none"


def test_the_further_fields_are_searched_where_they_can_help():
    def options(name, posed, **wish):
        space = strategy_space(posed)
        return [*space.decisions[name].options(space.nearest(wish))]

    large = subject("mixtral-8x7b", layers=2)
    long, short = (Problem(large, Cluster(H100), 64, tokens_per_sample=n) for n in (16384, 4096))
    assert [options("cp", posed, pp=2, tp=4) for posed in (long, short)] == [[1, 2, 4], [1]]
    layout = {"pp": 1, "tp": 8, "cp": 1, "ep": 8, "zero": 3}
    assert options("dp_shard", long, **layout) == [None, 4, 2, 1]
    assert options("dp_shard", long, **layout | {"zero": 0}) == [None]
    assert options("etp", long, **layout) == [None, 2, 4, 8]
    assert options("etp", long, **layout | {"ep": 4}) == [None]
    for name in ("offload", "reserved_sms", "recompute_modules"):
        assert len(options(name, long, **layout)) > 1 == len(options(name, problem(8)))


def test_a_stated_expert_load_is_in_the_objective():
    fixed = {**PLAIN, "pp": 1, "ep": 4, "microbatches": 1, "zero": 0, "recompute": "none"}
    even = problem(4, fixed, name="tiny-moe")
    found = [search(posed).candidates[0] for posed in (even, replace(even, expert_load=2.0))]
    assert found[0].predicted.peak_memory_bytes < found[1].predicted.peak_memory_bytes
    program = compile_subject(even.subject, found[1].strategy)
    skewed = simulate(program, even.cluster, expert_load=2.0)
    assert found[1].predicted.step_seconds == skewed.step_seconds


def test_a_refused_degree_costs_no_trial():
    """The model has four heads, which eight ranks cannot share."""
    found = search(problem(8, listed={"tp": [1, 8]}), Budget(6))
    assert "heads" in found.refusals[0]
    assert {trial.strategy.tp for trial in found.trials} == {1}


def test_what_the_state_bound_rules_out_is_not_simulated():
    state = 16 * subject().model.parameters
    found = search(problem(4, {**PLAIN, "pp": 1}, usable_bytes=0.9 * state), Budget(4))
    assert 0 not in {trial.strategy.zero for trial in found.trials}


@pytest.mark.parametrize("split", [False, True])
def test_with_a_directive_file_only_buckets_streams_and_microbatches_vary(tmp_path, split):
    directives = [
        {"op": "place", "filter": {}, "devices": [0, 1]},
        {"op": "replicate", "filter": {}, "devices": [0, 1]},
        *[{"op": "split", "filter": {}, "dim_name": "MB", "num_microbatches": 2}] * split,
    ]
    (tmp_path / "dp.json").write_text(json.dumps(directives))
    fixed = {"directives": str(tmp_path / "dp.json"), "zero": 0}  # as best.toml has it
    found = search(problem(2, fixed))
    fields = [candidate.strategy.as_dict() for candidate in found.candidates]
    varied = {name for a in fields for name in a if any(a[name] != b.get(name) for b in fields)}
    assert found.exhausted
    assert varied == {"bucket_mib", "streams"} | (set() if split else {"microbatches"})


def test_a_batch_that_suits_no_layout_is_blamed():
    with pytest.raises(
        InputError, match=r"batch of 8 does not suit 50 devices.* such as 50.* as 8"
    ):
        search(Problem(subject(), Cluster(H100), 50, {}), Budget(2))
