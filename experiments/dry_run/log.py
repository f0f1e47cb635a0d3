"""Read what the stand-in driver has logged."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# What `torch.cuda._sleep` launches, to delay a stream in a test.
SLEEP_KERNEL = "spin_kernel"


class Call(NamedTuple):
    """`kind` is one of these:

    kernel, copy   work on the device; a copy may also be a memset
    nccl           a collective, a send or a receive
    wait           the host waits for the device
    context, communicator, pin
                   one is made, or host memory is pinned
    full           the card had no room for an allocation
    refused        a call that the stand-in has no answer for
    """

    kind: str
    device: int
    stream: int
    name: str
    details: dict[str, int]

    @property
    def is_launch(self) -> bool:
        return self.kind in ("kernel", "copy")


@functools.cache
def driver() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    if not hasattr(library, "stand_in_log"):
        raise RuntimeError("Run this under `python -m experiments.dry_run run`.")
    library.stand_in_take_peak.restype = ctypes.c_size_t
    return library


def position() -> int:
    """How far this process's log has come."""
    return os.fstat(driver().stand_in_log()).st_size


def since(start: int, stop: int | None = None) -> list[Call]:
    size = (position() if stop is None else stop) - start
    return _parsed(os.pread(driver().stand_in_log(), size, start).decode())


@contextlib.contextmanager
def recording() -> Iterator[list[Call]]:
    """Give a list that holds the block's calls once it has ended."""
    calls: list[Call] = []
    start = position()
    yield calls
    calls.extend(since(start))


def read_logs(folder: Path) -> dict[int, list[Call]]:
    """The calls of each process, by its id."""
    return {int(path.stem): _parsed(path.read_text()) for path in folder.glob("*.log")}


def _parsed(text: str) -> list[Call]:
    return [_call(*line.split("\t")) for line in text.splitlines()]


def _call(kind: str, device: str, stream: str, name: str, details: str) -> Call:
    pairs = (pair.split("=") for pair in details.split())
    return Call(kind, int(device), int(stream), _demangled(name), {k: int(v) for k, v in pairs})


@functools.cache
def _demangled(name: str) -> str:
    if not name.startswith("_Z"):
        return name
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    return (demangle(name.encode(), None, None, None) or name.encode()).decode()
