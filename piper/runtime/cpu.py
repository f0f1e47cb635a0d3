"""How a worker that trains on a CPU is scheduled and given memory."""

import contextlib
import ctypes
import os

# From glibc's malloc.h. The second value is the most that it allows.
_TRIM_THRESHOLD, _NEVER = -1, 2**31 - 1
_MMAP_THRESHOLD, _LARGEST_BYTES = -3, 32 * 2**20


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
