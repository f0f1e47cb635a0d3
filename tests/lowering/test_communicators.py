"""How many communicators a plan has, and how their memory decides whether it fits."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from piper import Strategy
from piper.compiler.compile import compile_subject
from piper.compiler.programs import evaluation_of
from piper.errors import PlanError
from piper.ir import instructions as ir
from piper.ir.analysis.memory import peak_bytes
from piper.ir.analysis.verify import verify
from piper.ir.traffic import Use
from piper.runtime.loaded import stand_ins
from profiles import Cluster, overlay
from profiles.capacity import shortage
from profiles.communicators import communicator_bytes, room_for
from sim import simulate
from sim.planning import compile_for_cluster
from tests.lowering.test_messages import H100, llama
from tests.oracle import MOE, subject_of

MIB, GIB = 2**20, 2**30


def held_mib(strategy, cluster=H100, subject=None):
    program = compile_subject(subject or llama(), strategy)
    return room_for(program, cluster).communicator_bytes / MIB


def cluster_that_just_holds(program):
    """Its memory would be enough if communicators were free."""
    peak = max(map(peak_bytes, program.plans))
    cluster = Cluster(H100.profile, memory_gib=2.01 + peak / 0.96 / GIB)
    assert peak <= cluster.usable_memory_bytes
    return cluster


@pytest.mark.parametrize(("zero", "count"), [(0, 1), (1, 1), (2, 1), (3, 2)])
def test_operations_that_never_overlap_share_a_communicator(zero, count):
    program = compile_subject(subject_of(), Strategy(dp=4, zero=zero))
    assert len(program.channels) == count


def test_the_verifier_refuses_two_streams_on_one_channel_at_once():
    (plan,) = compile_subject(subject_of(), Strategy(dp=2, zero=1, bucket_mib=0.001)).plans
    first, second, *_ = (i for i, _ in plan.entries if isinstance(i, ir.Collective))
    assert first.channel is second.channel
    moved = replace(second, stream="other")
    entries = tuple((moved if i is second else i, scope) for i, scope in plan.entries)
    with pytest.raises(PlanError, match="its channel needs a wait"):
        verify([replace(plan, entries=entries)])


def test_a_channel_is_connected_only_for_what_it_carries():
    plan = compile_subject(llama(), Strategy(pp=2, dp=2, microbatches=2)).plans[0]
    assert sorted(plan.uses.values()) == sorted(
        [
            Use(sends=True),
            Use(receives=True),
            Use(collectives=True),
            Use(collectives=True, light=True),
        ]
    )


def test_evaluation_needs_no_communicator_of_its_own():
    subject = subject_of(**MOE)
    program = compile_subject(
        subject, Strategy(pp=2, dp=2, ep=2, zero=3, schedule="dualpipev", microbatches=4)
    )
    evaluation = evaluation_of(program, subject.model, subject.model)
    for trains, evaluates in zip(program.plans, evaluation.plans, strict=True):
        found = stand_ins(evaluates.uses, trains.uses)
        assert len({*found.values()} & trains.uses.keys()) == len(found)
        assert all(trains.uses[found[c]].covers(use) for c, use in evaluates.uses.items())


def test_an_all_to_all_among_eight_gpus_holds_what_was_reported():
    """NVIDIA/nccl 1685: the first all-to-all took a GPU from 1.06 to 4.34 GB."""
    use = Use(collectives=True, all_to_all=True)
    held = communicator_bytes(H100.profile.network.communicator, use, 7, 0)
    assert held / GIB == pytest.approx(4.34 - 1.06, rel=0.05)


def test_memory_goes_by_the_kind_of_traffic_and_where_the_peers_are():
    assert held_mib(Strategy()) == 0
    assert held_mib(Strategy(dp=8)) == 688
    assert held_mib(Strategy(dp=8, zero=3)) == 2 * 688
    # An inner stage has four lanes and the communicator of the step's totals.
    pipeline, apart = Strategy(pp=4, microbatches=4), Cluster(H100.profile, devices_per_node=1)
    assert held_mib(pipeline) == 4 * 192 + 5 * 43
    assert held_mib(pipeline, apart) == 4 * 128 + 5 * 43
    experts, subject = Strategy(dp=4, ep=4), subject_of(**MOE)
    split = Cluster(H100.profile, devices_per_node=2)
    assert held_mib(experts, H100, subject) - held_mib(experts, split, subject) == 2 * 384 - 128


def test_a_plan_does_not_fit_in_memory_that_its_communicators_take():
    program = compile_subject(llama(), Strategy(dp=8, zero=3))
    cluster = cluster_that_just_holds(program)
    prediction = simulate(program, cluster)
    assert not prediction.fits
    assert prediction.usable_memory_bytes < prediction.peak_memory_bytes
    total, *parts = prediction.room
    assert total == sum(parts) == cluster.memory_bytes
    older = overlay(H100.profile, {"network": {"communicator": None}})
    assert simulate(program, Cluster(older, memory_gib=cluster.memory_gib)).fits


def test_auto_leaves_room_for_communicators():
    strategy = Strategy(pp=4, microbatches=16, schedule="auto", virtual_stages=1)
    roomy = Cluster(H100.profile, memory_gib=120)
    cluster = cluster_that_just_holds(compile_for_cluster(llama(), strategy, roomy, quick=True))
    program = compile_for_cluster(llama(), strategy, cluster, quick=True)
    assert simulate(program, cluster).fits


def test_a_run_is_warned_of_gpus_that_are_too_small():
    program = compile_subject(llama(), Strategy(dp=8, zero=3))
    nbytes = cluster_that_just_holds(program).memory_bytes

    def pool(memory_bytes):
        placements = [SimpleNamespace(node=0)] * 8
        return SimpleNamespace(size=8, placements=placements, call=lambda *_: [memory_bytes] * 8)

    assert "1.3 GiB NCCL buffers" in shortage(program, pool(nbytes), 2)
    assert shortage(program, pool(nbytes + 2 * GIB), 2) is None
