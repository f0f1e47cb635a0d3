"""Orders that estimates cannot rank, on networks where messages and collectives meet."""

import json
import math
import time
from types import SimpleNamespace

import pytest

from piper.compiler.auto import planner
from piper.compiler.compile import compile_subject
from piper.job import load_job
from sim import simulate
from tests.tune.test_search import problem
from tune import tune_job
from tune.search import loop
from tune.search.evaluate import Evaluator
from tune.search.loop import Budget
from tune.searching import searched
from tune.setting import setting_of
from tune.validate import validator

JOB = {"model.name": "mixtral-8x7b", "model.seq_len": 8192, "cluster.profile": "h100"}
JOB |= {"cluster.devices_per_node": 4}
STRATEGY = {"schedule": "auto", "virtual_stages": 1, "zero": 1, "sequence_parallel": True}
STRATEGY |= {"recompute": "none", "offload": [], "bucket_mib": 1024}
ON_COMPUTE = {"reduce": "compute", "gather": "compute"}


def job(layers, devices, gbps, **fields):
    keys = {"model.layers": layers, "cluster.devices": devices, "train.global_batch": devices}
    fixed = {f"strategy.{name}": value for name, value in (STRATEGY | fields).items()}
    return load_job(None, JOB | keys | fixed | {"cluster.inter_node_gbps": gbps})


def test_the_winner_has_its_best_order_and_so_has_a_baseline(tmp_path):
    fields = {"pp": 4, "tp": 2, "cp": 2, "ep": 4, "microbatches": 16, "reserved_sms": 4}
    fields |= {"cp_exchange": "ring", "mesh_order": ["tp", "cp", "dp", "pp"]}
    own = job(4, 16, 50, **fields, streams=ON_COMPUTE | {"ep": "compute"})
    result = tune_job(own, trials=1, validate=0, cores=1, out=tmp_path, baseline=own)
    posed, (best,) = result.evaluator.problem, result.candidates
    quick = Evaluator(posed).predict(best.strategy)
    assert best.predicted.step_seconds < 0.97 * quick.step_seconds
    written = json.loads((tmp_path / "best.directives.json").read_text())
    again = simulate(compile_subject(posed.subject, written), posed.cluster)
    assert again.step_seconds == pytest.approx(best.predicted.step_seconds)


def test_a_trial_drops_overlapped_slots_that_the_network_makes_slower(monkeypatch):
    fields = {"pp": 3, "dp": 2, "tp": 4, "ep": 8, "ep_per_node": 4, "microbatches": 12}
    fields |= {"zero": 3, "prefetch": 4, "reshard": "step", "reserved_sms": 4}
    fields |= {"recompute": ["selective", "none", "none"]}
    own = job(3, 24, 100, **fields, streams=ON_COMPUTE | {"ep": "dp_stream"})
    with setting_of(own) as setting:
        posed, strategy = setting.problem, own.fixed_strategy(24)
    judged = Evaluator(posed).predict(strategy).step_seconds
    monkeypatch.setattr(planner, "_DOUBTED_ENTRIES", 0)
    assert judged < 0.97 * Evaluator(posed).predict(strategy).step_seconds


def test_validation_loads_the_plans_that_are_reported(monkeypatch):
    keys = {"model.name": "tiny", "model.seq_len": 2048, "train.global_batch": 128}
    keys |= {"cluster.profile": "h100", "cluster.devices": 8, "cluster.devices_per_node": 1}
    keys |= {"cluster.inter_node_gbps": 10, "strategy.pp": 4, "strategy.dp": 2}
    keys |= {"strategy.microbatches": 8, "strategy.schedule": "auto", "strategy.virtual_stages": 1}
    loaded = []

    def load_only(chosen, load, *rest):
        loaded.extend(load(each.strategy, None).directives for each in chosen)
        return chosen

    monkeypatch.setattr(validator, "validate", load_only)
    monkeypatch.setattr(validator, "Training", lambda subject, program, *_, **__: program)
    for name in ("mismatch", "check_memory"):
        monkeypatch.setattr(validator, name, lambda *_: None)
    with setting_of(load_job(None, keys)) as setting:
        monkeypatch.setattr(setting.workers, "hardware", lambda kind: SimpleNamespace(ranks=8))
        result = searched(setting, Budget(1), 0, None)
        validator.Validator(setting).proved(result, 1)
    assert loaded == [result.evaluator.polished[result.best.strategy].directives]


def test_a_time_budget_keeps_time_for_the_finalists(monkeypatch):
    ends = []
    monkeypatch.setattr(loop, "polishing_seconds", lambda *_: math.inf)
    monkeypatch.setattr(loop, "_POLISHING_SHARE", 1.0)
    monkeypatch.setattr(loop, "polished", lambda _, trials, deadline: ends.append(deadline) or ())
    budget = Budget(5, deadline=time.monotonic() + 600)
    outcome = loop.search(problem(2), budget)
    assert len(outcome.trials) == 1 and outcome.cut_short and ends == [budget.deadline]
