"""The launcher for one host: a node agent, which starts the workers with `multiprocessing`.

The agent is a fresh interpreter. Started from the driver, workers would import its script again.
"""

import contextlib
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, cast

from piper.cluster.imports import ROOT
from piper.cluster.rendezvous import Assignment, Gone, Launch
from piper.cluster.wire import Frames, decode, receive, send

_LEAST_STALL_SECONDS = 15


class Connections:
    """`Peers` over connections. One that stalls in mid-message for `stall_seconds` is gone."""

    def __init__(self, connections: Sequence[Connection], stall_seconds: float = 0) -> None:
        self._connections, self._stalled = connections, set[Connection]()
        self._open = {connection: index for index, connection in enumerate(connections)}
        for connection in connections:
            limit_stalls(connection, max(stall_seconds, _LEAST_STALL_SECONDS))

    def send(self, index: int, request: Frames) -> None:
        try:
            send(self._connections[index], request)
        except OSError:
            if not self._connections[index].poll():  # else `receive` finds its last words and end
                self._stalled.add(self._connections[index])

    def receive(self, timeout_seconds: float) -> dict[int, Any]:
        replies: dict[int, Any] = {self._open.pop(c): Gone() for c in self._stalled & {*self._open}}
        for connection in cast(list[Connection], wait(self._open, timeout_seconds)):
            try:
                frames = receive(connection)
            except (OSError, EOFError):
                replies[self._open.pop(connection)] = Gone()
            else:
                replies[self._open[connection]] = decode(frames)
        return replies


def limit_stalls(connection: Connection, seconds: float) -> None:
    with socket.socket(fileno=os.dup(connection.fileno())) as raw:
        raw.setblocking(True)  # whatever default timeout the program has set
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            raw.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), 0))


def start_agent(connections: Sequence[Connection]) -> tuple[Any, str]:
    """Give a new node agent and its folder. It gets the first connection, and workers the rest."""
    descriptors, folder = [each.fileno() for each in connections], tempfile.mkdtemp(prefix="piper-")
    agent = subprocess.Popen(
        [sys.executable, "-u", "-m", __package__, folder, *map(str, [os.getpid(), *descriptors])],
        cwd=ROOT,  # where it finds the driver's own `piper`
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C is for the driver alone
    )
    for connection in connections:
        connection.close()
    return agent, folder


@contextlib.contextmanager
def local_agent(workers: int) -> Iterator[tuple[Any, ...]]:
    """Give a file for a store, the connection to a new node agent, and those to its workers."""
    ours, theirs = zip(*(Pipe() for _ in range(1 + workers)), strict=True)
    agent, folder = start_agent(theirs)
    try:
        yield f"{folder}/store", *ours
    finally:
        agent.kill()
        agent.wait()
        shutil.rmtree(folder, ignore_errors=True)
        for connection in ours:
            connection.close()


@contextlib.contextmanager
def launch(size: int, gpus: int, timeout_seconds: float) -> Iterator[Launch]:
    """Deal the host's `gpus` to the ranks in turn; with none, every rank is on the CPU."""
    ranks = [Assignment(0, 0, f"cuda:{rank % gpus}" if gpus else "cpu") for rank in range(size)]
    with local_agent(size) as (store, agent, *workers):
        yield Launch(ranks, store, Connections(workers, timeout_seconds), Connections([agent]))
