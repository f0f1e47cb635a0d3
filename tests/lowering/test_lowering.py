"""What lowering promises beyond right gradients: what is kept, and what hides under what."""

import itertools

import pytest

from piper import Strategy
from piper.compiler.compile import compile_subject
from piper.compiler.programs import evaluation_of
from piper.ir import instructions as ir
from piper.ir.analysis.memory import Footprints
from tests.oracle import MOE, assert_trains_like_one_process, subject_of, tokens


def saved_bytes(strategy):
    """What the first forward pass leaves behind."""
    (plan,) = compile_subject(subject_of(), strategy).plans
    flat = [instruction for instruction, _ in plan.flat()]
    forward = itertools.takewhile(
        lambda i: getattr(i, "origin", None) is None or i.origin.pass_ == "F", flat
    )
    return sum(Footprints().of(instruction)[1] for instruction in forward)


def test_sequence_parallelism_divides_all_that_a_layer_saves():
    whole = saved_bytes(Strategy())
    assert saved_bytes(Strategy(tp=4, sequence_parallel=True)) < 0.3 * whole


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_weight_gradients_hide_tensor_parallel_traffic(workers, sequence_parallel):
    strategy = Strategy(
        tp=2, dp=2, zero=3, sequence_parallel=sequence_parallel, streams={"tp": "side"}
    )
    program = assert_trains_like_one_process(workers, subject_of(), strategy, [tokens(1)])
    running, covered = set(), set()
    for i, _ in program.plans[0].flat():
        if isinstance(i, ir.Collective) and i.purpose == "tp" and i.origin.pass_ == "B":
            running.add(i)
        elif isinstance(i, ir.Wait):
            running.discard(i.operation)
        elif isinstance(i, ir.Compute) and i.kernel.accumulators:
            covered |= running
    assert len(covered) >= 8  # twice a layer


def test_the_other_microbatch_computes_while_the_host_waits_for_counts():
    overlapped = [[{"MB": 0, "PASS": "F"}], [{"MB": 0, "PASS": "B"}, {"MB": 1, "PASS": "F"}]]
    directives = [
        {"op": "split", "filter": {}, "dim_name": "MB", "num_microbatches": 2},
        {"op": "place", "filter": {}, "devices": [0, 1]},
        {"op": "replicate", "filter": {}, "devices": [0, 1]},
        {"op": "shard", "filter": {"EP": "*"}, "devices": [0, 1], "stream": "ep"},
        {"op": "order", "filters": overlapped},
    ]
    (plan,) = compile_subject(subject_of(**MOE), directives).plans
    before = [
        earlier
        for earlier, (instruction, microbatch) in itertools.pairwise(plan.entries)
        if isinstance(instruction, ir.HostWait) and microbatch == 1
    ]
    assert len(before) == 4
    assert all(isinstance(i, ir.Block) and microbatch == 0 for i, microbatch in before)


@pytest.mark.parametrize(
    "strategy",
    [
        Strategy(pp=2, dp=2, zero=3, ep=2, microbatches=4, schedule="dualpipev"),
        Strategy(pp=2, tp=2, zero=1, microbatches=4, schedule="dualpipe", recompute="full"),
    ],
)
def test_plans_that_evaluate_share_the_layout_and_change_nothing(strategy):
    subject = subject_of(**MOE)
    training = compile_subject(subject, strategy)
    evaluating = evaluation_of(training, subject.model, subject.model)
    for trains, evaluates in zip(training.plans, evaluating.plans, strict=True):
        layouts = [[(b.name, b.spec) for b in plan.resident] for plan in (trains, evaluates)]
        assert layouts[0] == layouts[1]
        work = [i for i, _ in evaluates.flat()]
        assert {i.origin.pass_ for i in work if isinstance(i, ir.Compute)} == {"F"}
        assert not any(isinstance(i, ir.Optimize) for i in work)
