"""One device's plan, alone, with stubs for its links."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tune
from piper.job import load_job
from piper.runtime.interpreter import Settings
from piper.runtime.rehearsal import StubLink
from piper.schedules.strategy import Strategy
from profiles import Cluster, load_profile
from sim import simulate
from tune import workers as tune_workers
from tune.report.summary import summary
from tune.validate.rehearse import hindrance, rehearsed

JOB = {"model.name": "tiny-moe", "model.layers": 2, "cluster.profile": "h100"}
JOB |= {"cluster.devices": 32, "train.global_batch": 32}


def test_stubs_give_the_experts_even_shares_of_as_many_rows_as_leave():
    arrived = torch.empty(4, dtype=torch.int32)
    StubLink(2, torch.ones(3)).all_to_all(torch.tensor([0, 10, 0, 0], dtype=torch.int32), arrived)
    assert arrived.tolist() == [3, 3, 2, 2]


@pytest.mark.parametrize(
    "fields",
    [
        {"dp": 8, "tp": 2, "ep": 4, "zero": 3, "sequence_parallel": True},
        {"dp": 16, "ep": 2, "zero": 1, "schedule": "zerobubble"},
    ],
)
def test_each_rank_of_a_large_cluster_runs_alone_in_its_planned_memory(workers, fields):
    job = load_job(None, JOB)
    subject = job.subject(real_weights=False)
    program = job.compile(subject, Strategy(pp=2, microbatches=2, **fields))
    prediction = simulate(program, Cluster(load_profile("h100")))
    batch = subject.form.checked(next(job.batches(subject)))
    done = rehearsed(subject, prediction, workers, batch, job.optimizer(), Settings())
    assert done.failure is None and [rank.device for rank in done.ranks] == [0, 16]
    for rank in done.ranks:
        assert rank.compute_seconds > 0
        assert rank.peak_memory_bytes == pytest.approx(rank.predicted_peak_memory_bytes, rel=0.1)
    assert "a rank needs" in hindrance(prediction, prediction.peak_memory_bytes - 1)


@pytest.mark.parametrize("roomy", [True, False])
def test_too_few_devices_rehearse_what_fits_and_pick_no_winner(workers, monkeypatch, roomy):
    """CPU workers stand in for one H100."""
    at_hand = tune_workers.Hardware(1, "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(tune_workers.Workers, "hardware", lambda self, kind: at_hand)
    monkeypatch.setattr(tune_workers.Workers, "pool", lambda self: workers())
    if not roomy:
        monkeypatch.setattr(tune_workers.Workers, "free_bytes", lambda self: 1000)
    job = load_job(None, JOB | {"strategy.tp": 1, "strategy.ep": 2})
    result = tune.tune_job(job, trials=3, validate=2)
    simulated = tune.tune_job(job, trials=3, validate=0)
    assert tuple(replace(c, rehearsed=None) for c in result.candidates) == simulated.candidates
    assert "can run 1" in result.skipped
    assert sum(bool(c.rehearsed and c.rehearsed.ranks) for c in result.candidates) == 2 * roomy
    assert ("Rehearsal: each rank alone" if roomy else "Nothing was rehearsed") in " ".join(
        map(str, summary(result, Path("out")))
    )
