"""Orders that estimates cannot rank, on networks where messages and collectives meet."""

import json

import pytest

from piper.compiler.auto import planner
from piper.compiler.compile import compile_subject
from piper.job import load_job
from sim import simulate
from tune import tune_job
from tune.search.evaluate import Evaluator
from tune.setting import setting_of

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
    problem, (best,) = result.evaluator.problem, result.candidates
    quick = Evaluator(problem).predict(best.strategy)
    assert best.predicted.step_seconds < 0.97 * quick.step_seconds
    written = json.loads((tmp_path / "best.directives.json").read_text())
    again = simulate(compile_subject(problem.subject, written), problem.cluster)
    assert again.step_seconds == pytest.approx(best.predicted.step_seconds)


def test_a_trial_drops_overlapped_slots_that_the_network_makes_slower(monkeypatch):
    fields = {"pp": 3, "dp": 2, "tp": 4, "ep": 8, "ep_per_node": 4, "microbatches": 12}
    fields |= {"zero": 3, "prefetch": 4, "reshard": "step", "reserved_sms": 4}
    fields |= {"recompute": ["selective", "none", "none"]}
    own = job(3, 24, 100, **fields, streams=ON_COMPUTE | {"ep": "dp_stream"})
    with setting_of(own) as setting:
        problem, strategy = setting.problem, own.fixed_strategy(24)
    judged = Evaluator(problem).predict(strategy).step_seconds
    monkeypatch.setattr(planner, "_DOUBTED_ENTRIES", 0)
    assert judged < 0.97 * Evaluator(problem).predict(strategy).step_seconds
