"""The node agent: a small process that watches workers on its host and reports to the driver.

It holds no GPU and runs no model, so it still answers when a worker is hung or dead.
"""

import contextlib
import os
import re
import shutil
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from piper.cluster.server import STACK_SIGNAL
from piper.cluster.wire import Frames, connection_of, decode, encode
from piper.runtime import beacon

# A killed process may take this long to release its memory and end.
DYING_SECONDS = 10.0
_DISMISSAL_SECONDS = 3.0


class WorkerStatus(NamedTuple):
    """`death` says how the worker ended, and `output` is what it printed since the last report."""

    position: int = beacon.NOWHERE
    output: bytes = b""
    stopped: bool = False
    death: str | None = None
    out_of_memory: bool = False


class NodeAgent:
    """Reads the files that each `WorkerServer` keeps in `folder`. `dismiss` ends them gently."""

    def __init__(self, pids: Sequence[int], folder: str, dismiss: Any = None) -> None:
        self._folder, self._dismiss = folder, dismiss
        self._workers = [psutil.Process(pid) for pid in pids]
        self._logs = [os.fdopen(os.open(f"{folder}/{pid}.log", os.O_CREAT), "rb") for pid in pids]
        self._positions = [beacon.share(f"{folder}/{pid}.position") for pid in pids]
        self._kills, self._starved_until = _kernel_kills(), 0.0

    def answer(self, request: Frames) -> Frames:
        return encode(getattr(self, decode(request))())

    def report(self) -> list[WorkerStatus]:
        # The kernel counts its kills for want of memory, but names no victim.
        if (kills := _kernel_kills()) != self._kills:
            self._kills, self._starved_until = kills, time.monotonic() + DYING_SECONDS
        statuses = []
        for worker, position, log in zip(self._workers, self._positions, self._logs, strict=True):
            death, starved = None, False
            with contextlib.suppress(psutil.TimeoutExpired):
                code = worker.wait(0)  # None under Ray, whose raylet is the parent
                starved = code in (None, -9) and time.monotonic() < self._starved_until
                death = "the kernel killed it" if starved else _ending(code)
            statuses.append(
                WorkerStatus(position[0], log.read(), _is_stopped(worker), death, starved)
            )
        return statuses

    def dump_stacks(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(psutil.Error):
                worker.send_signal(STACK_SIGNAL)

    def end_if_cut_off(self, driver: tuple[str, int]) -> None:
        """Ray takes minutes to notice that, and the workers would hold their GPUs meanwhile."""
        try:
            connection_of(socket.create_connection(driver)).recv_bytes()
        except (EOFError, ConnectionError):  # the driver has ended, which Ray sees for itself
            return
        except OSError:
            self._dismiss = None
            self.stop()
            os._exit(1)

    def stop(self) -> None:
        if self._dismiss and self._dismiss():  # Ray takes any other end of an actor for a crash
            psutil.wait_procs(self._workers, _DISMISSAL_SECONDS)
        kill_with_descendants(self._workers)
        while self._workers:  # a dead worker's children are still in its process group
            with contextlib.suppress(OSError):
                os.killpg(self._workers.pop().pid, signal.SIGKILL)
        shutil.rmtree(self._folder, ignore_errors=True)


def kill_with_descendants(processes: Sequence[psutil.Process]) -> None:
    """Kill, and wait until `processes` have let go of their memory."""
    doomed = list(processes)
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            doomed += process.children()
            process.kill()
    psutil.wait_procs(processes, DYING_SECONDS)


def _is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def _ending(code: int | None) -> str:
    if code is not None and code < 0:
        return f"it got signal {-code} ({signal.strsignal(-code)})"
    return "its process has ended" if code is None else f"it exited with status {code}"


def _kernel_kills() -> list[str]:
    """A container's own count, or else the host's."""
    own = Path("/sys/fs/cgroup/memory.events")
    return re.findall(r"oom_kill \d+", (own if own.exists() else Path("/proc/vmstat")).read_text())
