"""The node agent's process under spawn and torchrun. It forks its workers, and ends them."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection

from piper.cluster.agent import NodeAgent
from piper.cluster.server import STOP_SIGNALS, WorkerServer
from piper.cluster.wire import encode, receive, send

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def _work(connection: Connection, inherited: list[Connection], folder: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    ctypes.CDLL(None).prctl(_PR_SET_NAME, b"piper-worker")
    os.setsid()
    multiprocessing.set_start_method(None, force=True)  # the user's code may choose its own
    for other in {*inherited} - {connection}:
        other.close()
    server = WorkerServer(folder)
    with contextlib.suppress(OSError, EOFError):
        while True:
            send(connection, server.answer(receive(connection)))
    os._exit(0)  # communicators that were not closed may hang or abort at a normal exit


def main(folder: str, parent_pid: int, *descriptors: int) -> None:
    for number in (signal.SIGINT, *STOP_SIGNALS):  # the driver needs us in order to save
        signal.signal(number, signal.SIG_IGN)
    driver, *connections = inherited = [Connection(descriptor) for descriptor in descriptors]
    fork = multiprocessing.get_context("fork").Process
    workers = [fork(target=_work, args=(each, inherited, folder)) for each in connections]
    for worker, connection in zip(workers, connections, strict=True):
        worker.start()
        connection.close()
    agent = NodeAgent([worker.pid or 0 for worker in workers], folder)
    with contextlib.suppress(OSError, EOFError):
        while os.getppid() == parent_pid:
            if driver.poll(0.2):
                send(driver, agent.answer(receive(driver)))
        death = "the process that launched it has ended"
        send(driver, encode([status._replace(death=death) for status in agent.report()]))
    agent.stop()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
