"""The keeper: a small process that starts some workers on its host, and reports on them.

It holds no GPU and runs no user's code, so it still answers when they are hung or dead. It kills
them when the driver hangs up, dies or is cut off, and when the process that started it ends.
"""

import contextlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import psutil

from piper.cluster import boot
from piper.cluster.door import dial, is_readable
from piper.cluster.environment import gpu_settings
from piper.cluster.host import STACK_SIGNAL
from piper.cluster.janitor import kill_with_descendants
from piper.cluster.line import Line
from piper.cluster.memory import kernel_kills
from piper.cluster.network import interface_settings
from piper.cluster.seats import Greeting, usable_cores
from piper.cluster.sources import versions
from piper.runtime import beacon
from piper.runtime.placement import RankPlacement

REPORT, REPORT_STACKS, STOP = "report", "report stacks", "stop"

_POLL_SECONDS = 0.2
_STACK_SECONDS = 3.0
# A process that the kernel has killed may take this long to release its memory and end.
_SHORT_SECONDS = 15.0


@dataclass(frozen=True)
class Orders:
    """`address` is the one at which other hosts reach this one, if the pool has any."""

    seats: list[RankPlacement]
    settings: boot.Settings
    environment: dict[str, str]
    address: str | None


@dataclass(frozen=True)
class Status:
    """A worker as its keeper sees it. `output` is what it has printed since the last report.

    `death` says how it ended, and `orphaned` that the keeper's parent ended first. `stack` is its
    main thread's, if that was asked for and it answered.
    """

    rank: int
    position: int = beacon.NOWHERE
    stopped: bool = False
    death: str | None = None
    orphaned: bool = False
    out_of_memory: bool = False
    output: bytes = b""
    stack: str = ""


def keeper_label(site: int) -> int:
    """Workers' lines are labelled by their ranks, and keepers' by negative numbers."""
    return ~site


class _Ward:
    """One worker. Its files have no names, so nothing of them can be left behind."""

    def __init__(
        self, seat: RankPlacement, connection: socket.socket, orders: Orders, near: bool
    ) -> None:
        self.rank = seat.rank
        self._log, self._stack, word = (_nameless_file() for _ in range(3))
        self._reported_bytes = 0
        word.truncate(beacon.SIZE_BYTES)
        self._word = beacon.mapped(word.fileno())
        self._word[0] = beacon.NOWHERE
        files = {
            "line": connection.fileno(),
            "beacon": word.fileno(),
            "stack": self._stack.fileno(),
        }
        settings = orders.settings
        path = settings["search_path"] + ([] if near else sys.path)
        folder = settings["working_folder"]
        with connection, word:
            self._child = boot.start(
                ["piper-worker", str(seat.rank)],
                {
                    **settings,
                    **files,
                    "search_path": path,
                    "keeper": os.getpid(),
                    "borrows": not near,
                },
                env=_environment(seat, orders),
                cwd=folder if Path(folder).is_dir() else None,
                stdout=self._log,
                stderr=self._log,
                pass_fds=list(files.values()),
            )
        if self._child.stdin is not None:
            self._child.stdin.close()
        self.process = psutil.Process(self._child.pid)
        self.death: str | None = None
        self._out_of_memory = False

    def ask_for_stack(self) -> None:
        self._stack.truncate(0)
        self._child.send_signal(STACK_SIGNAL)

    def stack(self) -> str:
        return _read_from(self._stack, 0).decode(errors="replace")

    def note_death(self, memory_was_short: bool) -> None:
        if self.death is None and (code := self._child.poll()) is not None:
            self._out_of_memory = code == -signal.SIGKILL and memory_was_short
            self.death = _death(code, self._out_of_memory)
            self._kill_group()

    def status(self) -> Status:
        output = _read_from(self._log, self._reported_bytes)
        self._reported_bytes += len(output)
        return Status(
            self.rank,
            self._word[0],
            stopped=self.death is None and _is_stopped(self.process),
            death=self.death,
            out_of_memory=self._out_of_memory,
            output=output,
            stack=self.stack(),
        )

    def _kill_group(self) -> None:
        """What a dead worker started is no descendant of ours, but is still in its group."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)


class _Keeper:
    def __init__(self, invitation: dict[str, Any]) -> None:
        self._invitation = invitation
        self._parent = psutil.Process(invitation["parent"])
        self._wards: list[_Ward] = []
        self._near = invitation["near"]
        self._line = Line(self._dial(keeper_label(invitation["site"])))
        self._line.probe()
        self._kills = kernel_kills()
        self._short_until = 0.0

    def run(self) -> None:
        address = self._invitation["address"]
        driver_host = "" if isinstance(address, str) else address[0]
        known = {} if self._near else versions()
        self._line.tell(Greeting(socket.gethostname(), usable_cores(), driver_host, known))
        while (request := self._next_request()) != STOP:
            if isinstance(request, Orders):
                for seat in request.seats:
                    self._wards.append(_Ward(seat, self._dial(seat.rank), request, self._near))
            else:
                if request == REPORT_STACKS:
                    self._collect_stacks()
                self._line.tell(self._statuses())

    def dismiss(self) -> None:
        kill_with_descendants([ward.process for ward in self._wards])
        for ward in self._wards:
            ward.note_death(memory_was_short=False)

    def _dial(self, label: int) -> socket.socket:
        return dial(self._invitation["address"], self._invitation["key"], label)

    def _next_request(self) -> Any:
        while os.getppid() == self._parent.pid:
            if is_readable(self._line.socket, _POLL_SECONDS):
                return self._line.hear()
            self._note_deaths()
        death = "the process that launched it has ended"
        self._line.tell([replace(each, death=death, orphaned=True) for each in self._statuses()])
        return STOP

    def _note_deaths(self) -> None:
        """The kernel counts its kills but names no victim, so a death is judged while it is new."""
        if (kills := kernel_kills()) != self._kills:
            self._kills, self._short_until = kills, time.monotonic() + _SHORT_SECONDS
        for ward in self._wards:
            ward.note_death(memory_was_short=time.monotonic() < self._short_until)

    def _statuses(self) -> list[Status]:
        self._note_deaths()
        statuses = [ward.status() for ward in self._wards]
        if _is_stopped(self._parent):  # to its user, a process of torchrun is the worker
            return [replace(status, stopped=True) for status in statuses]
        return statuses

    def _collect_stacks(self) -> None:
        for ward in self._wards:
            ward.ask_for_stack()
        deadline = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline:
            done = all(w.stack() or w.death or _is_stopped(w.process) for w in self._wards)
            time.sleep(0.05)  # a stack is written line by line
            if done:
                break


def keep(invitation: dict[str, Any]) -> None:
    """Serve the driver that sent `invitation`. This is a keeper's whole life."""
    try:
        keeper = _Keeper(invitation)
    except OSError as error:
        sys.exit(f"it cannot reach the driver at {invitation['address']}: {error}")
    with contextlib.ExitStack() as cleanup:
        if folder := invitation["folder"]:
            Path(folder).mkdir(mode=0o700)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        cleanup.callback(keeper.dismiss)
        with contextlib.suppress(ConnectionError, TimeoutError):
            keeper.run()


def _environment(seat: RankPlacement, orders: Orders) -> dict[str, str]:
    chosen = {**orders.environment, **os.environ}
    # A worker is not one of torchrun's processes, though its keeper's parent may be.
    chosen = {name: value for name, value in chosen.items() if not name.startswith("TORCHELASTIC_")}
    if seat.device != "cpu":
        chosen |= gpu_settings(chosen)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(seat.threads))
    return {**interface_settings(orders.address, chosen), **threads}


def _death(code: int, out_of_memory: bool) -> str:
    if out_of_memory:
        return "the kernel killed it"
    if code >= 0:
        return f"it exited with status {code}"
    return f"it got signal {-code} ({signal.strsignal(-code)})"


def _is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _nameless_file() -> IO[bytes]:
    return tempfile.TemporaryFile("a+b", buffering=0)


def _read_from(file: IO[bytes], start: int) -> bytes:
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), size - start, start) if size > start else b""
