"""Each rank's place in a pool: its host, its device, its backend and its share of the cores."""

import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from piper.cluster.crew import Site
from piper.runtime.placement import RankPlacement, StorePlace


@dataclass(frozen=True)
class Greeting:
    """What a keeper first tells the driver. `driver_host` is where it found the driver."""

    host: str
    cores: int
    driver_host: str
    versions: dict[str, str]


def assign_seats(
    sites: Sequence[Site],
    greetings: Sequence[Greeting],
    stores: Sequence[StorePlace],
    timeout_seconds: float,
) -> list[RankPlacement]:
    world = sites[-1].ranks.stop
    on_gpus = sites[0].devices[0] != "cpu"
    sharing = any(len(set(site.devices)) < len(site.devices) for site in sites)
    backend = "gloo" if not on_gpus else "staged" if sharing else "nccl"
    crowds = Counter(g.host for site, g in zip(sites, greetings, strict=True) for _ in site.ranks)
    seats = []
    for site, greeting, store in zip(sites, greetings, stores, strict=True):
        threads = max(1, greeting.cores // crowds[greeting.host])
        place = (site.node, greeting.host, store, timeout_seconds)
        for rank, device in zip(site.ranks, site.devices, strict=True):
            seats.append(RankPlacement(rank, world, device, backend, threads, *place))
    return seats


def usable_cores() -> int:
    """Count the cores that this process may use, which in a container are fewer than the host's."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no such cgroup, or its quota is "max"
        return cores
    return min(cores, math.ceil(quota / period))
