"""Processes that compile and simulate, on this host."""

import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import cloudpickle
import psutil
import torch

from tune.space.problem import Problem

_BYTES_PER_PROCESS = 2**30


def room_for_processes() -> int:
    return psutil.virtual_memory().available // _BYTES_PER_PROCESS


def packed(problem: Problem) -> bytes:
    """A compiler does not need the user's module."""
    subject = replace(problem.subject, module=torch.nn.Module(), loss_weight=None, totals=None)
    return cloudpickle.dumps(replace(problem, subject=subject))


def start_server() -> None:
    """Processes are forked from a server, which imports the slow packages once, and may do so while
    the driver captures. In a fork of the driver, autograd refuses to run on a host with GPUs."""
    forkserver.set_forkserver_preload(["torch._dynamo", "optuna"])
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        # Files in the working folder must not hide the packages.
        with mock.patch.dict(os.environ, PYTHONSAFEPATH="1"):
            forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Processes:
    def __init__(self, count: int) -> None:
        self.count, self._others = count, {*multiprocessing.active_children()}
        # The processes end when this pipe closes, as it also does if the driver is killed.
        self._their_end, self._own_end = multiprocessing.Pipe(duplex=False)
        start_server()
        context = multiprocessing.get_context("forkserver")
        self._executor = ProcessPoolExecutor(count, context, _end_with, (self._their_end,))

    def send(self, function: Callable[..., Any], *arguments: Any) -> Future[Any] | None:
        """A call may start a process, which must neither run the user's script nor hear Ctrl-C."""
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return self._executor.submit(function, *arguments)
        except BrokenExecutor:
            return None
        finally:
            sys.modules["__main__"] = main
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> None:
        self._own_end.close()
        # One that is still importing torch does not yet watch the pipe.
        for process in {*multiprocessing.active_children()} - self._others:
            process.kill()
        self._executor.shutdown()
        self._their_end.close()


def _end_with(pipe: Connection) -> None:
    torch.set_num_threads(1)

    def watch() -> None:
        pipe.poll(None)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
