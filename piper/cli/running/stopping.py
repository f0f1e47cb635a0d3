"""Ctrl-C and SIGTERM, put off until the run can stop without loss."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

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


@contextlib.contextmanager
def stoppable() -> Iterator[Stop]:
    stop = Stop()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, stop._handle))
        try:
            yield stop
        except WorkerError as error:
            if stop.signal is None:
                raise
            # A run that was told to stop must not be restarted.
            raise RunError(f"The run failed as it was stopping. {error}") from None
