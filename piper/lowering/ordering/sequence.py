"""Each group's work in dispatch order: its jobs, and the messages between them.

A send is launched when its data is ready, and its receive at the boundary between the receiver's
layers that is nearest to that time. On a GPU, whichever end comes first holds SMs until the other
comes, and slows the kernels beside it.

Both ends launch their messages in the order in which the data gets ready. Every plan is thus a
projection of one global order, which is what NCCL needs to be free of deadlocks.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from piper.ir import instructions as ir
from piper.lowering.flow import Edge
from piper.lowering.groups import Groups
from piper.lowering.ordering.interleaving import interleaved
from piper.lowering.ordering.tasks import PassTask
from piper.lowering.ordering.timing import TimedJob
from piper.lowering.ordering.units import Item, PassBody, WorkUnit


class _Message(NamedTuple):
    send: WorkUnit
    sent: WorkUnit
    receive: WorkUnit
    received: WorkUnit


# When a message's data is ready, and its receive.
_Due = tuple[int, Item]


def sequences(
    jobs: list[TimedJob], groups: Groups, pass_of: Callable[[PassTask], PassBody]
) -> list[list[Item]]:
    ends = {task: job.end for job in jobs for task in job.tasks}
    # A bucket's collective starts inside the last task that adds to its gradients.
    last = {h: task for job in jobs for task in job.tasks for h in pass_of(task).sums}
    reducing = {
        mate
        for holding, task in last.items()
        if holding.bucket.replicas
        for mate in (task, *task.mates)
    }
    items: list[list[Item]] = [[] for _ in groups.devices]
    sending: list[list[tuple[int, int, Item]]] = [[] for _ in groups.devices]
    receiving: list[deque[_Due]] = [deque() for _ in groups.devices]
    arrivals: dict[PassTask, list[Item]] = {}
    messages: dict[object, _Message] = {}
    serial = itertools.count()
    for job in jobs:
        group = job.tasks[0].group
        own, unfinished, due = items[group], sending[group], receiving[group]
        while due and due[0][0] <= job.start:
            own.append(due.popleft()[1])
        while unfinished and unfinished[0][0] <= job.start:
            own.append(heapq.heappop(unfinished)[2])
        runs = []
        for task in job.tasks:
            pass_ = pass_of(task)
            units = pass_.units(pass_.moves_state or task in reducing, len(job.tasks) > 1)
            runs.append(
                [*arrivals.pop(task, ()), *[Item(unit, task.microbatch, task) for unit in units]]
            )
        run = runs[0] if len(runs) == 1 else list(interleaved(runs))
        own.extend(_with_receives(job, run, due, pass_of) if due else run)
        for task in job.tasks:
            for edge, receiver in task.sends:
                key = (edge, _placement(task), _placement(receiver))
                if key not in messages:
                    messages[key] = _message(edge, task, receiver, groups)
                message, microbatch = messages[key], task.microbatch
                own.append(Item(message.send, microbatch))
                receiving[receiver.group].append((job.end, Item(message.receive, microbatch)))
                arrivals.setdefault(receiver, []).append(Item(message.received, microbatch))
                sent = Item(message.sent, microbatch)
                # By the time its receiver is done with it, waiting for a send costs nothing.
                heapq.heappush(unfinished, (ends[receiver], next(serial), sent))
    for own, unfinished in zip(items, sending, strict=True):
        own.extend(item for *_, item in sorted(unfinished))
    return items


def _placement(task: PassTask) -> object:
    return task.region and task.region.placements[task.microbatch]


def _with_receives(
    job: TimedJob, run: list[Item], due: deque[_Due], pass_of: Callable[[PassTask], PassBody]
) -> list[Item]:
    """The items of `job`, and among them all of `due`, whose data gets ready while it runs."""
    total, spent = sum([item.unit.cost for item in run]), 0
    merged, rest = [], deque(run)
    while due:
        ready, receive = due.popleft()
        goal = total * (ready - job.start) // (job.end - job.start)
        while rest and spent + rest[0].unit.cost <= goal:
            spent += rest[0].unit.cost
            merged.append(rest.popleft())
        if rest and goal > spent and (task := rest[0].task):
            unit, microbatch, _ = rest.popleft()
            before, after = pass_of(task).cut_near(unit, goal - spent)
            if before:
                spent += before.cost
                merged.append(Item(before, microbatch, task))
            if after:
                rest.appendleft(Item(after, microbatch, task))
        merged.append(receive)
    return [*merged, *rest]


def _message(edge: Edge, sender: PassTask, receiver: PassTask, groups: Groups) -> _Message:
    streams, origins = [], []
    for task, way, peer in ((sender, "to", receiver), (receiver, "from", sender)):
        if task.region:
            placement = task.region.placements[task.microbatch]
            lane = f" {way} {groups.devices[peer.group][0]}" if placement.lanes else ""
            streams.append(placement.stream + lane)
            origins.append(ir.Origin("F" if edge.forward else "B", tags=task.region.tags))
    channel = groups.across(((sender.group, streams[0]), (receiver.group, streams[1])))
    name = f"{'values' if edge.forward else 'gradients'} {edge.source} to {edge.target}"
    buffers = tuple(edge.buffers.values())
    send = ir.Send(origins[0], "pp", channel, streams[0], name, buffers)
    receive = ir.Receive(origins[1], "pp", channel, streams[1], name, buffers)
    parts = ((send,), (ir.Wait(send), ir.Free(buffers)), (receive,), (ir.Wait(receive),))
    return _Message(*map(WorkUnit, parts))
