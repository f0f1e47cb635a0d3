"""Objects for pools to host, and ways to watch a driver from outside."""

import contextlib
import os
import shutil
import subprocess
import time
from functools import cache
from pathlib import Path

import psutil

from piper.cluster import pool as pool_module

CHECKOUT = Path(__file__).parents[2]
LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class Runner:
    """Runs what it is sent. It imports no torch, and so starts quickly."""

    def __init__(self, placement):
        self.placement = placement
        self.on_close = None

    def run(self, function, *args):
        return function(self, *args)

    def echo(self, value):
        return value

    def close(self):
        if self.on_close:
            self.on_close()


class Member(Runner):
    """Joins a Gloo group, which works only if all ranks are created at once."""

    def __init__(self, placement):
        import torch.distributed as dist

        super().__init__(placement)
        self.store = placement.join_group()
        self.on_close = dist.destroy_process_group


def everywhere(pool, function, *args):
    return pool.call("run", [(function, *args)] * pool.size)


def be_patient(set_attribute=setattr):
    """Lengthen the waits that end as soon as all have answered, which a loaded machine outlasts."""
    for name in ("_REFUSAL_SECONDS", "_CLOSE_SECONDS"):
        set_attribute(pool_module, name, 120.0)


def start_the_clock_when(pool, condition):
    """The next call's time limit starts only once `condition` holds, however slow the machine."""

    def send(rank, request):
        type(pool._workers).send(pool._workers, rank, request)
        if rank == pool.size - 1:
            del pool._workers.send
            while not condition():
                time.sleep(0.02)

    pool._workers.send = send


def clean_environment(home, temp):
    for folder in (home, temp):
        folder.mkdir(parents=True, exist_ok=True)
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "TMPDIR": str(temp),
        "PYTHONPATH": str(CHECKOUT),
    }


@cache
def can_isolate(*command):
    """Tell whether `command` works in a network namespace of its own."""
    return bool(shutil.which("unshare")) and (
        subprocess.run([*LOOPBACK_ONLY, *command], capture_output=True).returncode == 0
    )


def survivors(processes, seconds=0):
    """Give those of `processes` that still run after at most `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        running = []
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    running.append(process)
        if not running or time.monotonic() >= deadline:
            return running
        time.sleep(0.05)
