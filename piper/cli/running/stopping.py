"""Signals and the loss of the log, put off until the run can stop without loss."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from piper.cluster.server import STOP_SIGNALS
from piper.errors import RunError, WorkerError


@dataclass
class Stop:
    """`signal` is the first that came. A scheduler repeats SIGTERM, so only a second Ctrl-C ends
    the run at once."""

    signal: int | None = None

    def _handle(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal is None:
            self.signal = number
            # The handler may have interrupted a write to sys.stderr, which cannot be entered twice.
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping after this step. Ctrl-C again stops at once.\n")

    def leave(self) -> None:
        """Exit, with the status that a shell would give, if a signal came."""
        if self.signal is not None:
            raise SystemExit(128 + self.signal)


class _Log:
    """Standard error, whose failure is no reason to lose a run. A closed pipe asks it to stop."""

    def __init__(self, stream: TextIO, stop: Stop) -> None:
        self._stream, self._stop = stream, stop

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guarded():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guarded():
            self._stream.flush()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                self._stop.signal = self._stop.signal or signal.SIGPIPE
            with Path(os.devnull).open("wb") as nowhere:
                for descriptor in (1, 2):
                    os.dup2(nowhere.fileno(), descriptor)


@contextlib.contextmanager
def stoppable() -> Iterator[Stop]:
    stop = Stop()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *STOP_SIGNALS):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    stack.callback(signal.signal, number, signal.signal(number, stop._handle))
        log: Any = _Log(sys.stderr, stop)
        stack.enter_context(contextlib.redirect_stderr(log))
        stack.enter_context(contextlib.redirect_stdout(log))
        try:
            yield stop
        except WorkerError as error:
            if stop.signal is None:
                raise
            # A run that was told to stop must not be restarted.
            raise RunError(f"The run failed as it was stopping. {error}") from None
