"""Timing collectives and messages through the executor's links."""

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from piper.cluster.pool import Pool
from piper.ir.buffer import Channel
from piper.runtime.links import GroupLink, Links
from profiles.format import CollectiveTable, Figure, Operation, Origin
from profiles.measure import pace
from profiles.measure.clock import Call, device_seconds, host_seconds, longest, wall_seconds
from profiles.measure.layout import Group, Layout

Points = list[tuple[int, float]]
Size = tuple[Operation, int]
Samples = dict[Size, list[float]]

_SMALLEST_BYTES = 2**10
_LARGEST_BYTES = {"cpu": 16 * 2**20, "cuda": 256 * 2**20}
_ALWAYS_BYTES = 2**20
# Plans reduce activations into a new buffer, and the larger buckets of gradients in place.
_ACTIVATION_BYTES = 2**20
_GROWTH = 4
# By then the time is that of bandwidth, and larger sizes follow from it.
_LONG_SECONDS = 0.03
_SECONDS_PER_SIZE = 0.05
_COMPUTING_SECONDS = 5e-4
_FEWEST_CALLS, _MOST_CALLS = 3, 32
# The longest of so many stalls is the machine's, not the link's.
_FREAKS = 200
_TURNS = 3
_uses = itertools.count()


def measure_group(pool: Pool, layout: Layout, group: Group) -> dict[str, Any]:
    """Changes to a profile: the tables of `group`, and from a pair the rate of its link."""
    by_rank = pool.call("apply", [(_time_group, group)] * pool.size)
    timed = _points([by_rank[rank] for rank in group])
    origin, nodes = Origin(kind="measured"), layout.span(group)
    tables = [
        CollectiveTable(op=op, ranks=len(group), nodes=nodes, points=tuple(points), origin=origin)
        for op, points in timed.items()
    ]
    changes: dict[str, Any] = {"tables": {"collectives": tables}}
    if "p2p" in timed:
        nbytes, seconds = timed["p2p"][-1]
        if nodes == 1:
            link = {"intra_node": {"bytes_per_second": Figure.of(nbytes / seconds, "measured")}}
        else:
            link = {"inter_node": _between_nodes(pool, layout, nbytes, seconds)}
        changes["network"] = link
    return changes


def _between_nodes(pool: Pool, layout: Layout, nbytes: int, alone_seconds: float) -> dict[str, Any]:
    """As many ranks share a NIC as a message is slower when all ranks of a node send at once."""
    seconds = alone_seconds
    if layout.per_node > 1:
        calls = [(_time_messages, layout.crossing_pairs(), nbytes)] * pool.size
        seconds = max(seconds, *pool.call("apply", calls)[: layout.per_node])
    sharers = [count for count in range(1, layout.per_node + 1) if not layout.per_node % count]
    return {
        "bytes_per_second": Figure.of(layout.per_node * nbytes / seconds, "measured"),
        "devices_per_link": min(sharers, key=lambda n: abs(math.log(n * alone_seconds / seconds))),
    }


@contextlib.contextmanager
def group_link(worker: Any, *groups: Group) -> Iterator[GroupLink | None]:
    """The link of this rank's group, or None if it is in none. All ranks must enter."""
    # Opening the worker's own links would close those of a plan that it has loaded.
    shared = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(f"measure {next(_uses)}", shared)
    links = Links(worker.placement.rank, worker.placement.backend, worker.device, store)
    channel = Channel("measure", groups, (0,))
    yield links.open([channel]).get(channel)
    links.open([])


def scratch(nbytes: int, device: torch.device) -> Tensor:
    """Two buffers of `nbytes`, for all operations to share."""
    return torch.zeros(2, nbytes // 4, dtype=torch.float32, device=device)


def operation_call(link: GroupLink | None, op: Operation, nbytes: int, buffers: Tensor) -> Call:
    """One `op` on `nbytes`, as plans do it. `p2p` goes there and back."""
    if link is None:
        return lambda: None
    each = nbytes // 4 // link.size
    whole, other = (buffer[: link.size * each].view(link.size, each) for buffer in buffers)
    if op == "all_reduce":
        target = whole if nbytes > _ACTIVATION_BYTES else other
        return functools.partial(link.all_reduce, whole, target)
    if op == "all_gather":
        return functools.partial(link.all_gather, other[0], whole)
    if op == "reduce_scatter":
        return functools.partial(link.reduce_scatter, whole, other[0], True)
    if op == "all_to_all":
        return functools.partial(link.all_to_all, whole, other)
    first, second = (link.receive, link.send) if link.position else (link.send, link.receive)
    return lambda: (first([whole]), second([whole]))


def _time_group(worker: Any, group: Group) -> Samples:
    """Every rank takes the same steps here, since each decision follows from `longest`."""
    device, ranks = worker.device, len(group)
    buffers = scratch(_LARGEST_BYTES[device.type], device)
    calls: dict[Size, tuple[Call, float]] = {}
    with group_link(worker, group) as link:
        for op in (op for op in get_args(Operation) if op != "p2p" or ranks == 2):
            nbytes, seconds = -(-_SMALLEST_BYTES // (4 * ranks)) * 4 * ranks, 0.0
            while nbytes <= _LARGEST_BYTES[device.type] and (
                seconds < _LONG_SECONDS or nbytes <= _ALWAYS_BYTES
            ):
                call = operation_call(link, op, nbytes, buffers)
                seconds = _once(call, device)
                calls[op, nbytes] = call, seconds
                nbytes *= _GROWTH
        return _sampled(calls, device)


def _time_messages(worker: Any, pairs: tuple[Group, ...], nbytes: int) -> float:
    size: Size = ("p2p", nbytes)
    with group_link(worker, *pairs) as link:
        call = operation_call(link, *size, scratch(nbytes, worker.device))
        samples = _sampled({size: (call, _once(call, worker.device))}, worker.device)
        return statistics.median(samples[size]) / 2


def _once(call: Call, device: torch.device) -> float:
    """The quicker of two calls, the first of which may have had to connect."""
    return longest(min(wall_seconds(call, device) for _ in range(2)))


def _sampled(calls: dict[Size, tuple[Call, float]], device: torch.device) -> Samples:
    """Time each call, given about how long it takes: the longer, the less often."""
    counts = {
        size: min(max(_FEWEST_CALLS, int(_SECONDS_PER_SIZE / seconds)), _MOST_CALLS)
        for size, (_, seconds) in calls.items()
    }
    if device.type != "cpu":
        return {size: [_back_to_back(calls[size][0], n, device)] for size, n in counts.items()}
    # All take turns, so that a slow spell of the machine falls on all alike. A link that limits
    # its rate lets a burst through after a pause, so calls come in runs, the largest first.
    samples: Samples = {size: [] for size in calls}
    for turn in range(_TURNS):
        for op in dict.fromkeys(op for op, _ in calls):
            pace.note()
            for size in [size for size in reversed(calls) if size[0] == op]:
                longest(0.0)  # members leave a long operation far apart
                run = range(turn, counts[size], _TURNS)
                samples[size] += [_after_computing(calls[size][0]) for _ in run]
    return samples


def _back_to_back(call: Call, count: int, device: torch.device) -> float:
    """Only the first call waits for a late member."""

    def several() -> None:
        for _ in range(count):
            call()

    totals = [device_seconds(several, device, count * 1e-4) for _ in range(_FEWEST_CALLS)]
    return longest(min(totals) / count)


def _after_computing(call: Call) -> float:
    """Between kernels, Gloo's threads have gone to sleep and must win their core back."""
    end = time.perf_counter() + _COMPUTING_SECONDS
    while time.perf_counter() < end:
        pass
    return host_seconds(call)


def _points(members: list[Samples]) -> dict[Operation, Points]:
    """Each size's median, plus the mean stall.

    A few calls stall for a whole time slice, and a step pays for those too. They are too rare to
    be counted for each size, and as likely at any.
    """
    stalls = sorted(
        seconds - statistics.median(times)
        for samples in members
        for times in samples.values()
        if len(times) == _MOST_CALLS
        for seconds in times
    )
    stall = max(0.0, statistics.fmean(stalls[: -len(stalls) // _FREAKS] or [0.0]))
    timed: dict[Operation, dict[int, float]] = defaultdict(dict)
    for op, nbytes in members[0]:
        medians = [statistics.median(samples[op, nbytes]) for samples in members]
        # Only the rank that sent a message first sees it come back.
        timed[op][nbytes] = stall + (medians[0] / 2 if op == "p2p" else statistics.fmean(medians))
    return {op: list(zip(by, _rising([*by.values()]), strict=True)) for op, by in timed.items()}


def _rising(times: list[float]) -> list[float]:
    """`times` with each run that falls replaced by its mean: more bytes take no less time."""
    runs: list[list[float]] = []
    for seconds in times:
        runs.append([seconds])
        while len(runs) > 1 and statistics.fmean(runs[-2]) > statistics.fmean(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    return [statistics.fmean(run) for run in runs for _ in run]
