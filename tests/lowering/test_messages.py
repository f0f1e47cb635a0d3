"""Where plans launch their messages, and what a wait for a peer costs on a GPU."""

import functools

import pytest

from piper import Strategy
from piper.compiler.compile import compile_subject
from piper.ir import instructions as ir
from piper.job.job import Job
from piper.job.tables import ClusterTable, ModelTable, TrainTable
from piper.lowering.ordering import sequence
from profiles import Cluster, load_profile
from sim import Costs, simulate
from tests.oracle import subject_of

H100 = Cluster(load_profile("h100"))


@functools.cache
def llama():
    model = ModelTable(name="llama3-8b", dtype="bf16", seq_len=8192)
    job = Job(model, ClusterTable(), TrainTable(global_batch=16), {}, {})
    return job.subject(real_weights=False)


def with_and_without_waiting(program):
    free = Costs(H100)
    free.waiting_slowdown = 1.0
    return simulate(program, H100).step_seconds, simulate(program, H100, costs=free).step_seconds


def before_the_job(job, run, due, pass_of):
    return [*(due.popleft()[1] for _ in range(len(due))), *run]


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved_1f1b", "zb_v", "dualpipev"])
def test_receives_neither_spin_through_a_job_nor_expose_their_data(monkeypatch, schedule):
    strategy = Strategy(pp=4, microbatches=16, schedule=schedule)
    seconds, _ = with_and_without_waiting(compile_subject(llama(), strategy))
    monkeypatch.setattr(sequence, "_with_receives", before_the_job)
    early, ideal = with_and_without_waiting(compile_subject(llama(), strategy))
    assert early > 1.06 * ideal
    assert seconds < 1.025 * ideal


def test_a_receive_is_launched_between_the_layers_at_which_its_data_is_ready():
    """The first stage takes a quarter of the time of the second."""
    program = compile_subject(
        subject_of(layers=8),
        [
            {"op": "stages", "layers": [4, 4]},
            {"op": "split", "filter": {}, "dim_name": "MB", "num_microbatches": 2},
            *({"op": "place", "filter": {"PP": at}, "devices": [at]} for at in (0, 1)),
            {"op": "cost", "filter": {"PP": 0}, "seconds": {"F": 1.0, "B": 1.0}},
            {"op": "cost", "filter": {"PP": 1}, "seconds": {"F": 4.0, "B": 4.0}},
        ],
    )
    events = [
        f"receive {microbatch}" if isinstance(i, ir.Receive) else dict(i.origin.tags).get("LAYER")
        for i, microbatch in program.plans[1].flat()
        if isinstance(i, ir.Receive | ir.Compute)
    ]
    assert list(dict.fromkeys(filter(None, events)))[:6] == ["receive 0", 4, "receive 1", 5, 6, 7]
