"""Recognise that memory has run out."""

import contextlib
from pathlib import Path

_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "std::bad_alloc",
    "_status_alloc_failed",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Torch has a class for its CUDA allocator only; elsewhere there is just the message."""
    for _ in range(10):  # a chain of causes may loop
        if error is None:
            break
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return True
        if isinstance(error, RuntimeError | OSError) and any(
            sign in str(error).lower() for sign in _SIGNS
        ):
            return True
        error = error.__cause__
    return False


def kernel_kills() -> int:
    """Count the kernel's kills for want of memory: in this control group, or else on this host."""
    files = [Path("/proc/vmstat")]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                files.insert(0, Path(f"/sys/fs/cgroup{line[3:]}/memory.events"))
    for file in files:
        with contextlib.suppress(OSError):
            for line in file.read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return 0
