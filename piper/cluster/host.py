"""The worker's side of a pool: hold one object and answer calls to it."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from piper.cluster.line import Line
from piper.cluster.memory import is_out_of_memory
from piper.cluster.sources import Borrower, Source
from piper.cluster.wire import decode, encode
from piper.errors import PiperError
from piper.runtime import beacon
from piper.runtime.placement import RankPlacement

# No method can have these names.
CREATE = "<create>"
CLOSE = "<close>"

# The first frame of a reply: the length of the worker's log, its last position, and whether it has
# had a SIGTERM. A message that lacks it asks for a module's source.
STAMP = struct.Struct("<Qq?")
STACK_SIGNAL = signal.SIGUSR2

_TRACEBACK_FRAMES = 8
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Raised:
    """An exception in a worker. `error` is the exception itself if it is a `PiperError`.

    `files` are those of its traceback, the innermost first.
    """

    summary: str
    frames: str
    files: tuple[str, ...]
    time_seconds: float
    out_of_memory: bool
    error: PiperError | None


class Host:
    """Runs requests, each a method's name and its arguments, on the hosted object."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._hosted: Any = None
        self._terminated = False
        self._in_call = False
        self._talking = threading.RLock()

    def answer(self) -> None:
        """Reply to the next request with its result, or with a `Raised`."""
        request = self._line.take()
        beacon.position_word()[0] = beacon.NOWHERE
        self._in_call = True
        try:
            method, args = decode(request)
            del request  # it may be as large as the weights in it
            reply = encode(self._find(method)(*args))
        except BaseException as error:  # even `sys.exit` must be reported, not obeyed
            reply = encode(_describe(error))
        sys.stdout.flush()
        sys.stderr.flush()
        with self._talking:
            self._in_call = False
            self._line.post([self._stamp(), *reply])

    def note_termination(self, *_: object) -> None:
        self._terminated = True

    def borrow(self, module: str) -> Source | None:
        with self._talking:
            if not self._in_call:  # the driver is not listening
                return None
            self._line.post([memoryview(module.encode())])
            return self._line.hear()

    def _stamp(self) -> memoryview:
        position = beacon.position_word()[0]
        return memoryview(STAMP.pack(os.fstat(2).st_size, position, self._terminated))

    def _find(self, method: str) -> Callable[..., Any]:
        if method == CREATE:
            return self._create
        if method == CLOSE:
            return getattr(self._hosted, "close", lambda: None)
        return getattr(self._hosted, method)

    def _create(self, factory: Callable[[RankPlacement], object], seat: RankPlacement) -> None:
        self._hosted = factory(seat)


def serve(brief: dict[str, Any]) -> None:
    """Answer requests until the driver hangs up. This is a worker's whole life."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != brief["keeper"]:
        return
    for descriptor in (brief["line"], brief["beacon"], brief["stack"]):
        os.set_inheritable(descriptor, False)
    beacon.share(brief["beacon"])
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(STACK_SIGNAL, brief["stack"], all_threads=False)
    host = Host(Line(socket.socket(fileno=brief["line"])))
    signal.signal(signal.SIGTERM, host.note_termination)
    signal.siginterrupt(signal.SIGTERM, False)
    os.register_at_fork(after_in_child=lambda: _become_fork(host))
    if brief["borrows"]:
        sys.meta_path.append(Borrower(host.borrow))
    with contextlib.suppress(OSError):
        while True:
            host.answer()
    os._exit(0)  # communicators that were not closed may hang or abort at a normal exit


def _become_fork(host: Host) -> None:
    host._in_call, host._talking = False, threading.RLock()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _describe(error: BaseException) -> Raised:
    # The first frame is `Host.answer`, and the innermost ones say the most.
    frames = traceback.extract_tb(error.__traceback__)[1:][-_TRACEBACK_FRAMES:]
    out_of_memory = is_out_of_memory(error)
    return Raised(
        summary="".join(traceback.format_exception_only(error)).strip(),
        frames="".join(traceback.format_list(frames)).rstrip(),
        files=tuple(frame.filename for frame in reversed(frames)),
        time_seconds=time.time(),
        out_of_memory=out_of_memory,
        error=_portable(error) if isinstance(error, PiperError) and not out_of_memory else None,
    )


def _portable(error: PiperError) -> PiperError | None:
    """Give a copy of `error`, or nothing if it would not survive the trip to the driver."""
    try:
        return decode(encode(error))
    except Exception:
        return None
