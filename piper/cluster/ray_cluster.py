"""Connect to Ray: the program's, the one at an address, or a private one on this host.

Left to its defaults, a new Ray listens on every interface, finds its address by a route to a public
DNS server, and asks the cloud metadata addresses who hosts it. `ray.init` has no options against
these, so this module, and no other, uses Ray's internals. pyproject.toml bounds Ray's version.
"""

import contextlib
import logging
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import node, ray_constants, services, worker
from ray._private.services import canonicalize_bootstrap_address as _canonical
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from piper.cluster.agent import kill_with_descendants
from piper.cluster.server import STOP_SIGNALS
from piper.errors import InputError, RunError
from piper.machine import usable_cores

# Ray waits for minutes for a head node that it cannot reach.
REACH_SECONDS = 5.0
# Ray's sockets lie 65 bytes below its folder, whose name takes 15, and their paths may have 103.
_LONGEST_PARENT_BYTES = 23
# No handler runs in a driver that is killed. So a shell waits for its end, kills those of Ray's
# processes that still write to the folder, and removes that.
_CLEAN_UP = """trap "" TERM HUP USR1 USR2; exec >/dev/null 2>&1
read line || kill -9 $(find /proc/[0-9]*/fd -lname "$0/*" -perm -u+w | cut -d/ -f3)
rm -rf "$0" """
_SYSTEM_CONFIG = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "worker_niceness": 0,  # workers are timed, so they must not yield to everything else
    "memory_monitor_refresh_ms": 0,  # nor be killed while memory remains
    "automatic_object_spilling_enabled": False,
    "oom_grace_period_s": 0,
    "local_fs_capacity_threshold": 1.0,
}

_lock = threading.RLock()
_addresses: list[str | None] = []  # the one that we are on, once for each pool that uses it
_connection = contextlib.ExitStack()


def belongs_to_program() -> bool:
    """Tell whether the program has called `ray.init` itself."""
    with _lock:
        return ray.is_initialized() and not _addresses


@contextlib.contextmanager
def connected(address: str | None, gpus: int) -> Iterator[None]:
    """Stay on a Ray. If a private one has to be started, it is told that the host has `gpus`."""
    if belongs_to_program():
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "auto") and _canonical(address) != current:
            raise InputError(f"This program is on the Ray at {current}. Leave out the address.")
        yield
        return
    try:
        with _lock:
            _addresses.append(address)
            if len(_addresses) == 1:
                _connect(address, gpus)
            elif (other := _addresses[0]) != address:
                raise InputError(f"Close the trainer that is on {other or 'a private Ray'} first.")
        yield
    finally:
        with _lock:
            _addresses.remove(address)
            if not _addresses:
                _connection.close()


def _connect(address: str | None, gpus: int) -> None:
    # Linux kills Ray's processes when the thread that started them ends, so that thread is ours.
    # Outside the main thread, Ray also leaves the program's signal handlers alone.
    thread = _connection.enter_context(ThreadPool(1))
    try:
        if address is None:
            folder = _new_folder()
            _connection.callback(thread.apply, _stop_private)
            thread.apply(_start_private, (folder, gpus))
        else:
            _connection.callback(lambda: thread.apply_async(ray.shutdown).wait(REACH_SECONDS))
            thread.apply(_join, (address,))
    except Exception as error:
        if address is None:
            raise RunError(
                f"Ray did not start: {error}\nThe launcher 'spawn' needs no Ray."
            ) from error
        raise InputError(
            f"No Ray cluster answers at '{address}': {error}\nGive 'auto', or HOST:PORT as `ray "
            "start --head` prints it, on one of its nodes. From outside, use `ray job submit`."
        ) from error


def _join(address: str) -> None:
    host, _, port = ((address == "auto" and _canonical(address)) or address).rpartition(":")
    if "://" in host or not (host and port.isdecimal()):
        raise ValueError("that is not the address of a head node.")
    socket.create_connection((host.strip("[]"), int(port)), REACH_SECONDS).close()
    if not services.find_node_ids():  # Ray would wait a minute for one
        raise ConnectionError("no Ray node runs on this host.")
    _init(address=f"{host}:{port}")


def _init(**options: Any) -> None:
    _connection.callback(logging.getLogger("ray").setLevel, logging.getLogger("ray").level)
    with (
        # It answers SIGTERM with a stack dump.
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # It prints a worker's death on standard output; the pool raises an error instead.
        mock.patch.object(worker, "listen_error_messages"),
    ):
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


def _new_folder() -> str:
    parent = os.path.realpath(tempfile.gettempdir())
    fits = len(os.fsencode(parent)) <= _LONGEST_PARENT_BYTES
    folder = tempfile.mkdtemp(prefix="piper-", dir=parent if fits else "/tmp")
    shell = subprocess.Popen(
        ["sh", "-c", _CLEAN_UP, folder], stdin=subprocess.PIPE, process_group=0
    )
    _connection.callback(shell.communicate, b"done\n")
    return folder


def _start_private(folder: str, gpus: int) -> None:
    # Ray's processes inherit this, to outlast a signal to the whole job while the driver saves.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    with (
        mock.patch.dict(os.environ),
        # Under `uv run`, Ray would install the working folder's dependencies for each worker.
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The API server runs even with no dashboard, and it is what asks the metadata addresses.
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),  # these two would only slow the start
        mock.patch.object(node.Node, "start_log_monitor"),
    ):
        for name in [n for n in os.environ if n.startswith("RAY_") and n != "RAY_AUTH_MODE"]:
            del os.environ[name]  # meant for the user's clusters; Ray has already read the mode
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too: "loopback only"
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # keeps the host's other users out
        AuthenticationTokenLoader.instance().reset_cache()
        _init(
            address="local",
            num_cpus=usable_cores(),
            num_gpus=gpus,
            resources={"TPU": 0},  # on finding a TPU, Ray would ask the metadata server about it
            object_store_memory=256 * 2**20,  # larger messages overflow into files in `folder`
            include_dashboard=False,
            _temp_dir=folder,
            _system_config=dict(_SYSTEM_CONFIG),
        )


def _stop_private() -> None:
    def kill(own: Any, **_: object) -> None:  # Ray would wait on a SIGTERM that they block
        kill_with_descendants([psutil.Process(each.pid) for _, each in own.live_processes()])

    with mock.patch.object(node.Node, "kill_all_processes", kill):
        ray.shutdown()
    AuthenticationTokenLoader.instance().reset_cache()  # the next cluster has another token
