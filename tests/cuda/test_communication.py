"""What a worker's communicators and messages do to a GPU's memory."""

import pytest
import torch

from piper import Strategy
from piper.cluster import start_workers
from piper.compiler.compile import compile_subject
from piper.ir.buffer import Channel
from piper.ir.traffic import Use
from profiles import Cluster, load_profile
from profiles.communicators import room_for
from tests.oracle import subject_of

MESSAGE_BYTES = 2**24


@pytest.fixture(scope="module")
def pool():
    with start_workers(4, launcher="spawn", device="cuda") as started:
        yield started


def taken_by_links(worker, plans, channels):
    def outside_the_allocator():
        free, total = torch.cuda.mem_get_info(worker.device)
        return total - free - torch.cuda.memory_reserved(worker.device)

    (plan,) = (plan for plan in plans if worker.placement.rank in plan.devices)
    worker.links.open([])
    before = outside_the_allocator()
    worker.links.open({channel: plan.uses[channel] for channel in channels if channel in plan.uses})
    return outside_the_allocator() - before


@pytest.mark.parametrize("fields", [{"pp": 4}, {"pp": 2, "dp": 2, "zero": 3}, {"dp": 2, "tp": 2}])
def test_communicators_are_connected_as_they_are_counted(pool, fields):
    program = compile_subject(subject_of(), Strategy(microbatches=4, **fields))
    taken = pool.call("apply", [(taken_by_links, program.plans, program.channels)] * pool.size)
    assert max(taken) == room_for(program, Cluster(load_profile("h100"))).communicator_bytes


def held_after_a_message(worker, as_pytorch_does):
    """Memory on which a stream is recorded stays active after it is freed."""
    channel, sends = Channel("pair", ((0, 1), (2, 3)), (0,)), worker.placement.rank % 2 == 0
    link = worker.links.open({channel: Use(sends=sends, receives=not sends)})[channel]
    if as_pytorch_does:
        link._lent = lambda tensor: tensor
    message = torch.empty(MESSAGE_BYTES, dtype=torch.bool, device=worker.device)
    (link.send if sends else link.receive)([message])
    del message
    statistics = torch.cuda.memory_stats(worker.device)
    worker.links.open([])
    return statistics["active_bytes.all.current"] - statistics["allocated_bytes.all.current"]


@pytest.mark.parametrize(("as_pytorch_does", "held"), [(False, 0), (True, MESSAGE_BYTES)])
def test_a_messages_memory_can_be_used_again_once_it_is_freed(pool, as_pytorch_does, held):
    calls = [(held_after_a_message, as_pytorch_does)] * pool.size
    assert pool.call("apply", calls) == [held] * pool.size


def expands(worker):
    kept = torch.empty(MESSAGE_BYTES, device=worker.device)
    return kept.is_cuda and all(part["is_expandable"] for part in torch.cuda.memory_snapshot())


def test_workers_allocate_in_expandable_segments(pool):
    assert all(pool.call("apply", [(expands,)] * pool.size))
