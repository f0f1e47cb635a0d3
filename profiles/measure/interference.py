"""How computing and communicating at once slow each other."""

import functools
import statistics
import time
from typing import Any

import torch

from piper.cluster.pool import Pool
from piper.runtime.streams import streams_for
from profiles.format import Cores, Figure
from profiles.measure import pace
from profiles.measure.clock import Call, longest, synchronize, wall_seconds
from profiles.measure.inputs import floats
from profiles.measure.layout import Layout
from profiles.measure.network import group_link, operation_call, scratch

_MESSAGE_BYTES = {"cpu": 256 * 2**10, "cuda": 64 * 2**20}
_MATMUL = {"cpu": (192, torch.float32), "cuda": (4096, torch.bfloat16)}
_WINDOW_SECONDS = 0.016
# The rival runs this much longer than what is timed, which it may slow.
_COVER = 3
_ROUNDS = 5
_PROBES = 8


def measure_interference(pool: Pool, layout: Layout, cores: Cores | None) -> dict[str, Any]:
    """Changes to a profile. On CPUs the factors hold only what sharing `cores` does not."""
    ranks = 2 if cores else max(2, layout.per_node)
    results = pool.call("apply", [(_slowdowns, ranks)] * pool.size)[:ranks]
    factors = {name: statistics.fmean(result[name] for result in results) for name in results[0]}
    busy_cores, stretch = factors.pop("busy_cores"), 1.0
    changes: dict[str, Any] = {}
    if cores:
        count, computing = cores.count.value, cores.per_compute.value
        ranks = min(ranks, layout.per_node)
        # Communication that is slowed does the same work, spread over a longer time.
        busy_cores /= factors["communication"]
        stretch = max(1.0, ranks * (computing + busy_cores) / count)
        changes["cores"] = {"per_communication": Figure.of(busy_cores, "measured")}
    rest = {name: Figure.of(max(1.0, by / stretch), "measured") for name, by in factors.items()}
    return {**changes, "interference": rest}


def _slowdowns(worker: Any, ranks: int) -> dict[str, float]:
    device, nbytes = worker.device, _MESSAGE_BYTES[worker.device.type]
    size, dtype = _MATMUL[device.type]
    square, row = floats((size, size), dtype, device), floats((nbytes // 4,), torch.float32, device)
    matmul: Call = functools.partial(torch.mm, square, square)
    addition: Call = functools.partial(torch.add, row, row)
    with group_link(worker, tuple(range(ranks))) as link:
        exchange = operation_call(link, "all_reduce", nbytes, scratch(nbytes, device))
        if link is None:  # a rank outside the group only keeps in step with the others
            matmul = addition = exchange
        return {
            "busy_cores": _busy_cores(exchange, device),
            "matmul": _slowdown(matmul, exchange, device),
            "memory": _slowdown(addition, exchange, device),
            "communication": _slowdown(exchange, matmul, device),
        }


def _busy_cores(call: Call, device: torch.device) -> float:
    """The cores that `call` keeps busy. A slow link leaves them idle."""
    count = _ROUNDS * _calls_in_window(call, device)
    used = time.process_time()
    seconds = wall_seconds(functools.partial(_repeat, call, count), device)
    return (time.process_time() - used) / seconds


def _slowdown(victim: Call, rival: Call, device: torch.device) -> float:
    """The factor on the time of `victim` while `rival` runs on another stream."""
    streams = streams_for(device)
    count, rivals = _calls_in_window(victim, device), _COVER * _calls_in_window(rival, device)

    def timed(rivals: int) -> float:
        pace.note()
        longest(0.0)
        launched = streams.launch("rival", functools.partial(_repeat, rival, rivals))
        start = streams.mark()
        _repeat(victim, count)
        end = streams.mark()
        streams.wait(launched)
        synchronize(device)
        return streams.seconds(start, end)

    beside, alone = zip(*[(timed(rivals), timed(0)) for _ in range(_ROUNDS)], strict=True)
    streams.close()
    return max(1.0, statistics.median(b / a for b, a in zip(beside, alone, strict=True)))


def _calls_in_window(call: Call, device: torch.device) -> int:
    """The same on every rank."""
    call()
    seconds = longest(wall_seconds(functools.partial(_repeat, call, _PROBES), device)) / _PROBES
    return max(1, round(_WINDOW_SECONDS / seconds))


def _repeat(call: Call, count: int) -> None:
    for _ in range(count):
        call()
