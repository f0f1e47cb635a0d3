"""How processes reach the driver. Both ends prove that they hold a key before either unpickles."""

import contextlib
import hmac
import os
import queue
import resource
import secrets
import select
import socket
import struct
import sys
import threading
from typing import Self

# A socket's name on this host, or a host and a port. A list, since it travels as JSON.
Address = str | list[str | int]

EVERY_INTERFACE = ""
LOOPBACK = "127.0.0.1"

_HANDSHAKE_SECONDS = 20.0
_NONCE_BYTES = 32
_DESCRIPTORS_PER_GUEST, _SPARE_DESCRIPTORS = 4, 512
_LABEL = struct.Struct("<q")
_CREDENTIALS = struct.Struct("3i")


class Door:
    """Listens at `host`, or with None for this user's processes on this host, until it is left."""

    def __init__(self, host: str | None, key: str, guests: int = 1) -> None:
        _make_room(guests)
        self._key = key
        self.address: Address
        if host is None and sys.platform == "linux":
            self.address = f"\0piper-{secrets.token_hex(16)}"
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(self.address)
            self._listener.listen(socket.SOMAXCONN)
        else:
            host = LOOPBACK if host is None else host
            self._listener = listen(host)
            self.address = [host, self._listener.getsockname()[1]]
        self._guests: queue.SimpleQueue[tuple[int, socket.socket]] = queue.SimpleQueue()
        self._greeters: list[threading.Thread] = []

    def admit(self, timeout_seconds: float) -> dict[int, socket.socket]:
        """Give, by their labels, those who have proved themselves since the last call."""
        self._greeters = [greeter for greeter in self._greeters if greeter.is_alive()]
        busy = self._greeters or not self._guests.empty()
        if is_readable(self._listener, 0.002 if busy else timeout_seconds):
            with contextlib.suppress(ConnectionError):
                # Each has a thread, so that a stranger who says nothing holds up no one.
                caller = self._listener.accept()[0]
                self._greeters.append(
                    threading.Thread(target=self._greet, args=(caller,), daemon=True)
                )
                self._greeters[-1].start()
        return dict(self._guests.get() for _ in range(self._guests.qsize()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.close()
        while not self._guests.empty():
            self._guests.get()[1].close()

    def _greet(self, caller: socket.socket) -> None:
        try:
            caller.settimeout(_HANDSHAKE_SECONDS)
            label = _read(caller, _LABEL.size)
            _prove(caller, self._key, label, b"driver", b"guest")
        except OSError:
            caller.close()
        else:
            self._guests.put((_LABEL.unpack(label)[0], caller))


def dial(address: Address, key: str, label: int) -> socket.socket:
    """Connect to a door. A `PermissionError` means that it has another key."""
    if isinstance(address, str):
        connection = socket.socket(socket.AF_UNIX)
    else:
        connection = socket.create_connection(
            (str(address[0]), int(address[1])), _HANDSHAKE_SECONDS
        )
    try:
        if isinstance(address, str):
            connection.connect(address)
        connection.settimeout(_HANDSHAKE_SECONDS)
        connection.sendall(_LABEL.pack(label))
        _prove(connection, key, _LABEL.pack(label), b"guest", b"driver")
    except OSError:
        connection.close()
        raise
    return connection


def listen(host: str) -> socket.socket:
    """Listen on a free port."""
    both = host == EVERY_INTERFACE and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server(
        (host, 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def is_readable(connection: socket.socket, timeout_seconds: float) -> bool:
    poll = select.poll()  # `select.select` refuses the high descriptors of a large pool
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(timeout_seconds * 1000))


def _make_room(guests: int) -> None:
    """A process may often hold only 1,024 descriptors unless it asks for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS_PER_GUEST * guests + _SPARE_DESCRIPTORS
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


def _prove(connection: socket.socket, key: str, label: bytes, we: bytes, they: bytes) -> None:
    if connection.family == socket.AF_UNIX:
        raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(raw)[1] != os.geteuid():
            raise PermissionError("the other end is another user's")
    else:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ours = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(ours)
    theirs = _read(connection, _NONCE_BYTES)
    connection.sendall(hmac.digest(key.encode(), we + label + ours + theirs, "sha256"))
    expected = hmac.digest(key.encode(), they + label + theirs + ours, "sha256")
    if not hmac.compare_digest(_read(connection, len(expected)), expected):
        raise PermissionError("the other end holds another key")


def _read(connection: socket.socket, size_bytes: int) -> bytes:
    data = b""
    while len(data) < size_bytes:
        if not (more := connection.recv(size_bytes - len(data))):
            raise ConnectionResetError("the other end hung up")
        data += more
    return data
