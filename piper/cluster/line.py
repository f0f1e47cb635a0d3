"""Messages over a socket, each a list of frames."""

import contextlib
import os
import socket
import struct
import weakref
from collections import deque
from itertools import islice
from typing import Any

from piper.cluster.wire import Frames, decode, encode

_PREFIX = struct.Struct("<QQ")  # the count of frames, and the bytes that follow
_MOST_BUFFERS = 512  # in one system call
_PROBES = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 20_000}

_open: weakref.WeakSet["Line"] = weakref.WeakSet()


class Line:
    """One end of a connection. Any `OSError` means that the other end is gone.

    Unless `blocking`, no method waits: `flush` and `take` go on where they left off.
    """

    def __init__(self, connection: socket.socket, *, blocking: bool = True) -> None:
        self.socket = connection
        connection.setblocking(blocking)  # whatever default timeout the program has set
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unsent: deque[memoryview] = deque()
        self._prefix = self._unfilled = memoryview(bytearray(_PREFIX.size))
        self._body: memoryview | None = None
        _open.add(self)

    def probe(self) -> None:
        """Have the kernel break the line within half a minute if the other host is unreachable.

        Its kernel answers for a process that is only busy or stopped, which heartbeats would not.
        """
        if self.socket.family != socket.AF_UNIX:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _PROBES.items():
                if hasattr(socket, name):
                    self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def post(self, frames: Frames) -> bool:
        """Send a message, and tell whether all of it has left."""
        sizes = [frame.nbytes for frame in frames]
        count = len(sizes)
        head = struct.pack(f"<{count + 2}Q", count, 8 * count + sum(sizes), *sizes)
        self._unsent.append(memoryview(head))
        self._unsent.extend(frames)
        return self.flush()

    def flush(self) -> bool:
        unsent = self._unsent
        while unsent:
            try:
                sent = self.socket.sendmsg(islice(unsent, _MOST_BUFFERS), (), _NO_SIGPIPE)
            except BlockingIOError:
                return False
            while unsent and sent >= unsent[0].nbytes:
                sent -= unsent.popleft().nbytes
            if sent:
                unsent[0] = unsent[0][sent:]
        return True

    def take(self) -> Frames:
        """Give the next message, or no frames if it has not all come yet."""
        if self._body is None:
            if not self._fill():
                return []
            self._body = self._unfilled = memoryview(bytearray(_PREFIX.unpack(self._prefix)[1]))
        if not self._fill():
            return []
        body, count = self._body, _PREFIX.unpack(self._prefix)[0]
        self._body, self._unfilled = None, self._prefix
        frames, start = [], 8 * count
        for size in struct.unpack_from(f"<{count}Q", body):
            frames.append(body[start : start + size])
            start += size
        return frames

    def tell(self, value: object) -> None:
        self.post(encode(value))

    def hear(self) -> Any:
        return decode(self.take())

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.close()

    def _fill(self) -> bool:
        while self._unfilled:
            try:
                received = self.socket.recv_into(self._unfilled)
            except BlockingIOError:
                return False
            if not received:
                raise ConnectionResetError("the other end hung up")
            self._unfilled = self._unfilled[received:]
        return True


def _close_in_fork() -> None:
    """A fork, such as a data loader's, must not keep a line open once its owner is dead."""
    for line in list(_open):
        line.close()


_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
os.register_at_fork(after_in_child=_close_in_fork)
