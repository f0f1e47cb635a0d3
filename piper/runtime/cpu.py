"""The host's cores, and how a worker that trains on them is scheduled and given memory."""

import contextlib
import ctypes
import math
import os
from pathlib import Path

# From glibc's malloc.h. The second value is the most that it allows.
_TRIM_THRESHOLD, _NEVER = -1, 2**31 - 1
_MMAP_THRESHOLD, _LARGEST_BYTES = -3, 32 * 2**20


def usable_cores() -> int:
    """Count the cores that this process may use, which in a container are fewer than the host's."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # no such cgroup, or its quota is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def prepare_process() -> None:
    # When a message wakes Gloo's thread, it may preempt one that holds the lock it needs, and then
    # spin for a whole time slice. Under the batch policy, which threads inherit, none preempts.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Memory that goes back to the system after each microbatch returns a page fault at a time.
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _LARGEST_BYTES)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, _NEVER)


def release_memory() -> None:
    """Give back what a plan that has ended left in the heap."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
