"""What runs in a worker's process under every launcher: it holds one object and calls it."""

import contextlib
import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from piper.cluster.rendezvous import Rendezvous
from piper.cluster.wire import Frames, decode, encode
from piper.errors import PiperError
from piper.runtime import beacon

STACK_SIGNAL = signal.SIGUSR2
# What a job scheduler or a closed terminal sends, often to every process at once.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

_TRACEBACK_FRAMES = 8
# Torch has a class for its CUDA allocator only; elsewhere there is just the message.
_OUT_OF_MEMORY = ("out of memory", "t allocate memory", "std::bad_alloc", "_status_alloc_failed")


class Raised(NamedTuple):
    """An exception in a worker. `error` is the exception itself if it is a `PiperError`."""

    summary: str
    frames: list[str]
    time_seconds: float
    out_of_memory: bool
    error: PiperError | None


class WorkerServer:
    """Keeps this process's output and position in files in `folder`, for its node agent."""

    def __init__(self, folder: str) -> None:
        self.hosted: Any = None
        self._terminated, self._log_bytes, self._files = False, 0, f"{folder}/{os.getpid()}"
        log = os.open(f"{self._files}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        beacon.share(f"{self._files}.position")
        faulthandler.enable(2, all_threads=False)
        for number in (signal.SIGINT, *STOP_SIGNALS):  # the driver needs us in order to save
            signal.signal(number, signal.SIG_IGN)
        faulthandler.register(STACK_SIGNAL, 2, all_threads=False)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        signal.siginterrupt(signal.SIGTERM, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def answer(self, request: Frames) -> Frames:
        """Run a method of the hosted object, by its name, or a function of this server."""
        beacon.position_word()[0] = beacon.NOWHERE
        try:
            method, args = decode(request)
            request.clear()  # it may be as large as the weights in it
            if callable(method):
                return self._reply(method(self, *args))
            return self._reply(getattr(self.hosted, method)(*args))
        except BaseException as error:  # even `sys.exit` must be reported, not obeyed
            return self._reply(_describe(error))

    def join(self, rendezvous: Rendezvous, rank: int) -> object:
        return rendezvous.join(rank, Path(self._files))

    def create(self, factory: Callable[..., object], *args: object) -> None:
        self.hosted = factory(*args)

    def close(self) -> None:
        getattr(self.hosted, "close", lambda: None)()

    def _reply(self, result: object) -> Frames:
        """Also tell whether the worker has printed anything, and whether it has had a SIGTERM."""
        sys.stdout.flush()
        before, self._log_bytes = self._log_bytes, os.fstat(2).st_size
        return encode((result, self._log_bytes > before, self._terminated))


def is_out_of_memory(error: BaseException | None) -> bool:
    text = str(error).lower() if isinstance(error, RuntimeError | OSError) else ""
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or any(sign in text for sign in _OUT_OF_MEMORY)


def _describe(error: BaseException) -> Raised:
    # The first frame is `answer`, and the innermost ones say the most.
    frames = traceback.format_tb(error.__traceback__)[1:][-_TRACEBACK_FRAMES:]
    out_of_memory, portable = is_out_of_memory(error) or is_out_of_memory(error.__cause__), None
    if isinstance(error, PiperError) and not out_of_memory:
        with contextlib.suppress(Exception):  # it may not survive the trip to the driver
            portable = decode(encode(error))
    summary = "".join(traceback.format_exception_only(error)).strip()
    return Raised(summary, frames, time.time(), out_of_memory, portable)
