"""This machine's cores, memory and GPUs, and how many ranks it can host."""

import contextlib
import math
import os
from pathlib import Path
from typing import Literal

import psutil

from piper.errors import InputError, several

MAX_CPU_RANKS = 16


def usable_cores() -> int:
    """Count the cores that this process may use, which in a container are fewer than the host's."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # no such cgroup, or its quota is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def host_memory_bytes() -> int:
    """The machine's memory, or a container's share of it."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # no such cgroup, or its limit is "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def free_memory_bytes() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, IndexError):  # no such cgroup
        fields = Path("/sys/fs/cgroup/memory.stat").read_text().split()
        held = sum(int(fields[fields.index(kind) + 1]) for kind in ("anon", "shmem"))
        return min(free, host_memory_bytes() - held)
    return free


def gpu_count() -> int:
    import torch  # a worker imports this module before it may import torch

    return torch.cuda.device_count()


def local_kind(devices: int = 1) -> Literal["cpu", "cuda"]:
    """What so many ranks run on. A lone GPU has no link to measure, so CPU ranks stand in."""
    gpus = gpu_count()
    return "cpu" if not gpus or gpus == 1 < devices <= MAX_CPU_RANKS else "cuda"


def most_ranks(kind: str) -> int:
    return gpu_count() if kind == "cuda" else MAX_CPU_RANKS


def check_devices(devices: int, kind: str) -> None:
    if devices > (most := most_ranks(kind)):
        on_cpu = f"runs at most {most} ranks on its CPU"
        has = f"has {several(most, 'GPU')}" if kind == "cuda" else on_cpu
        raise InputError(
            f"the job needs {devices} devices, but this machine {has}. "
            "Use fewer devices, or predict the job with piper-sim."
        )
