"""The driver's lines, all served at once, so that one stuck worker holds up nothing."""

import selectors
import socket
import time

from piper.cluster.line import Line
from piper.cluster.wire import Frames

_LONGEST_TICK_SECONDS = 2.0


class Switchboard:
    """`now` counts only the time that this process was awake to listen.

    So a run that is suspended and then continued does not take its workers for hung.
    """

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._lines: dict[int, Line] = {}
        self._awake_seconds = 0.0
        self._last_tick = time.monotonic()

    def now(self) -> float:
        tick = time.monotonic()
        self._awake_seconds += min(tick - self._last_tick, _LONGEST_TICK_SECONDS)
        self._last_tick = tick
        return self._awake_seconds

    def add(self, label: int, connection: socket.socket) -> None:
        self._lines[label] = Line(connection, blocking=False)
        self._selector.register(connection, selectors.EVENT_READ, label)

    def send(self, label: int, message: Frames) -> None:
        """If the line is broken, `receive` says so, or has."""
        if (line := self._lines.get(label)) is None:
            return
        try:
            if not line.post(message):
                both = selectors.EVENT_READ | selectors.EVENT_WRITE
                self._selector.modify(line.socket, both, label)
        except OSError:
            pass  # the break shows when the line is read, after any last message

    def receive(self, timeout_seconds: float) -> list[tuple[int, Frames | None]]:
        """Give the messages that have come, and None, once, for each line that has broken."""
        messages: list[tuple[int, Frames | None]] = []
        for key, events in self._selector.select(timeout_seconds):
            label, line = key.data, self._lines[key.data]
            try:
                if events & selectors.EVENT_READ:
                    if message := line.take():
                        messages.append((label, message))
                elif line.flush():
                    self._selector.modify(line.socket, selectors.EVENT_READ, label)
            except OSError:
                self.drop(label)
                messages.append((label, None))
        return messages

    def drop(self, label: int) -> None:
        if line := self._lines.pop(label, None):
            self._selector.unregister(line.socket)
            line.close()

    def close(self) -> None:
        while self._lines:
            self._lines.popitem()[1].close()
        self._selector.close()
