"""How many workers this machine can host, and how much main memory it has."""

import contextlib
from pathlib import Path

import psutil
import torch

from piper.errors import InputError, several

MAX_CPU_RANKS = 16


def check_devices(devices: int, on_gpus: bool) -> None:
    limit = torch.cuda.device_count() if on_gpus else MAX_CPU_RANKS
    if devices <= limit:
        return
    has = f"has {several(limit, 'GPU')}" if on_gpus else f"runs at most {limit} ranks on its CPU"
    raise InputError(
        f"the job needs {devices} devices, but this machine {has}. "
        "Use fewer devices, or predict the job with piper-sim."
    )


def host_memory_bytes() -> int:
    """The machine's memory, or a container's share of it."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # no such cgroup, or its limit is "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
