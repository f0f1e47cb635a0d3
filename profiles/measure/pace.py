"""How fast a CPU is just now, by the time of a fixed yardstick.

A shared core runs at two thirds of its speed for seconds on end, which is longer than kernels are
timed for. So a kernel is timed as a multiple of the yardstick beside it, and the yardstick's own
time is taken from all of a profile's first measuring.

That holds for ranks of one thread. Several threads average over their cores, and under load their
waits for each other would say more about the yardstick than about the machine.
"""

import functools
import statistics
import time
from typing import Any

import torch

from piper.cluster.pool import Pool
from piper.runtime.placement import RankPlacement
from profiles.kernels import kernel_key
from profiles.measure.clock import Call, host_seconds
from profiles.measure.probes import YARDSTICK, call_of

KEY = kernel_key(YARDSTICK)
_MOMENT_SECONDS = 0.05

# This worker's samples, one for each moment, so that a spell counts by its length.
_samples: dict[int, float] = {}


@functools.cache
def _yardstick() -> Call:
    return call_of(YARDSTICK, torch.device("cpu"))


def applies(placement: RankPlacement) -> bool:
    return placement.device == "cpu" and placement.threads == 1


def note() -> float:
    """Time the yardstick, keep the sample and give it. The first run fills the caches."""
    if torch.get_num_threads() > 1:
        return 1.0
    seconds = min(host_seconds(_yardstick()) for _ in range(2))
    _samples[int(time.perf_counter() / _MOMENT_SECONDS)] = seconds
    return seconds


def forget(worker: Any) -> None:
    _samples.clear()


def usual_seconds(pool: Pool, busy: int) -> float:
    """Ranks wait for each other, so at each moment the slowest sets the pace."""
    slowest: dict[int, float] = {}
    for samples in pool.call("apply", [(_noted,)] * pool.size)[:busy]:
        slowest |= {at: max(seconds, slowest.get(at, 0.0)) for at, seconds in samples.items()}
    ordered, cut = sorted(slowest.values()), len(slowest) // 10
    return statistics.fmean(ordered[cut : len(ordered) - cut])


def _noted(worker: Any) -> dict[int, float]:
    note()
    return _samples
