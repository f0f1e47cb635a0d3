"""The Ray that actors run on: the program's, one at an address, or a private one.

Left to its defaults, a new Ray listens on every interface, finds its address by a route to a public
DNS server, and asks the cloud metadata addresses who hosts it. `ray.init` has no options against
these, so we replace a few of Ray's internals while it runs. If a release renames one, it fails.
"""

import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import ray
import ray._private.node
import ray._private.ray_constants
import ray._private.services
import ray._private.worker
import ray._raylet

from piper.cluster.janitor import Janitor
from piper.cluster.seats import usable_cores
from piper.errors import InputError, RunError

# Ray's sockets lie 65 bytes below its folder, whose name takes 15, and their paths may have 103.
_LONGEST_PARENT_BYTES = 23
# Larger messages overflow into files in Ray's folder.
_OBJECT_STORE_BYTES = 256 * 2**20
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
_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this means "loopback only"
    "RAY_USAGE_STATS_ENABLED": "0",
}
_REACH_SECONDS = 5.0
_SET_BY_RAY = ("PYTHONBREAKPOINT",)


class _Session:
    """This process's use of a Ray: a private one, or with `address` the user's."""

    def __init__(self, address: str | None, gpus: int) -> None:
        self.address = address
        self._janitor = None
        if address is None:
            parent = os.path.realpath(tempfile.gettempdir())
            fits = len(os.fsencode(parent)) <= _LONGEST_PARENT_BYTES
            self._janitor = Janitor(parent if fits else "/tmp")
        self.folder = str(self._janitor.folder) if self._janitor else None
        self._started: Future[None] = Future()
        self._stopped = threading.Event()
        # Linux kills Ray's processes when the thread that started them ends, so that thread is
        # ours. Outside the main thread, Ray also leaves the program's signal handlers alone.
        threading.Thread(target=self._run, args=(gpus,), name="piper-ray", daemon=True).start()

    def wait_until_ready(self) -> None:
        if (error := self._started.exception()) is None:
            return
        if isinstance(error, InputError):
            raise error
        if self.address is None:
            raise RunError(
                f"Ray did not start: {error}\nThe launcher 'spawn' needs no Ray."
            ) from error
        raise InputError(
            f"Cannot join the Ray cluster at '{self.address}': {error}\nCheck the address, and "
            "run this on one of the cluster's nodes (`ray start --address=...` makes it one)."
        ) from error

    def stop(self) -> None:
        """Of the user's cluster, this only takes leave."""
        try:
            self._started.exception()  # a Ray that is half started cannot be shut down
            if self._janitor:
                with _without_grace():
                    ray.shutdown(wait_for_processes=True)
            else:
                leaving = threading.Thread(target=ray.shutdown, daemon=True)
                leaving.start()
                leaving.join(_REACH_SECONDS)  # it waits for a head node that is cut off
                _leaving[:] = [leaving]
        finally:
            self._stopped.set()
            if self._janitor:
                self._janitor.sweep()
                _forget_token()

    def _run(self, gpus: int) -> None:
        try:
            if self._janitor:
                # Ray's processes inherit this, and so outlast a signal to the whole job. The
                # driver needs them until it has saved.
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
                _init(self._janitor.folder, gpus)
            else:
                _join(str(self.address))
        except BaseException as error:
            self._started.set_exception(error)
        else:
            self._started.set_result(None)
        self._stopped.wait()


_lock = threading.RLock()
_sessions: list[_Session] = []  # the one session, once for each pool that uses it
_leaving: list[threading.Thread] = []


def belongs_to_program() -> bool:
    """Tell whether the program has called `ray.init` itself."""
    with _lock:
        return ray.is_initialized() and not _sessions


@contextlib.contextmanager
def connected(address: str | None, gpus: int) -> Iterator[str | None]:
    """Stay on a Ray. If one has to be started, it is told that the host has `gpus` GPUs.

    That one's folder is given, and goes with it.
    """
    for leaving in _leaving:
        leaving.join(_REACH_SECONDS)
        if leaving.is_alive():
            raise RunError("The Ray cluster's head node does not answer.")
    if belongs_to_program():
        _check_programs_cluster(address)
        yield None
        return
    with _lock:
        session = _sessions[0] if _sessions else _Session(address, gpus)
        if session.address != address:
            raise InputError(
                "A process can be on one Ray cluster at a time, and another trainer of this one "
                f"is on {session.address or 'a private one'}. Close that first."
            )
        _sessions.append(session)
    try:
        session.wait_until_ready()
        yield session.folder
    finally:
        with _lock:
            _sessions.pop()
            if not _sessions:
                session.stop()


def _check_programs_cluster(address: str | None) -> None:
    current = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", current) and (
        ray._private.services.canonicalize_bootstrap_address(address) != current
    ):
        raise InputError(
            f"This program is on the Ray cluster at {current}, so it cannot join {address}. "
            "Leave out the address, or call `ray.shutdown()` first."
        )


def _join(address: str) -> None:
    if address == "auto":
        address = ray._private.services.get_ray_address_from_environment(address, None) or address
    _check_reach(address)
    if not ray._private.services.find_node_ids():  # Ray would wait a minute for one
        raise ConnectionError("no Ray node runs on this host.")
    with _quiet():
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)


def _check_reach(address: str) -> None:
    """Ray would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(
            f"'{address}' is not the address of a Ray head node. Give 'auto', or HOST:PORT as "
            "`ray start --head` prints it. From outside the cluster, use `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _REACH_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address}: {error}. "
            "Check the address, or start one with `ray start --head`."
        ) from None


def _init(folder: Path, gpus: int) -> None:
    with _environment(), _quiet(), _confined():
        _forget_token()
        ray.init(
            address="local",
            num_cpus=usable_cores(),
            num_gpus=gpus,
            resources={"TPU": 0},  # on finding a TPU, Ray would ask the metadata server about it
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
            _system_config=dict(_SYSTEM_CONFIG),
        )


@contextlib.contextmanager
def _environment() -> Iterator[None]:
    """Set what Ray's processes inherit, hiding the settings meant for the user's own clusters."""
    # Given a token, Ray keeps this host's other users out, and writes none into the home folder.
    ours = {**_ENVIRONMENT, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # Ray has read its authentication mode at import, and its processes must agree with that.
    names = [name for name in os.environ if name.startswith("RAY_") and name != "RAY_AUTH_MODE"]
    theirs = {name: os.environ.pop(name) for name in names}
    theirs.update({name: os.environ[name] for name in _SET_BY_RAY if name in os.environ})
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in (*ours, *_SET_BY_RAY):
            os.environ.pop(name, None)
        os.environ.update(theirs)


def _skip(*args: object, **kwargs: object) -> None:
    return None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("ray")
    level = logger.level
    with (
        # It answers SIGTERM with a stack dump.
        mock.patch.object(ray._private.ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # It prints a worker's death on standard output; the pool raises an error instead.
        mock.patch.object(ray._private.worker, "listen_error_messages", _skip),
    ):
        try:
            yield
        finally:
            logger.setLevel(level)


@contextlib.contextmanager
def _confined() -> Iterator[None]:
    with (
        # Ray reads these at import, which may have been long ago. Under `uv run`, the second
        # would have Ray copy the working folder and install its dependencies for each worker.
        mock.patch.multiple(
            ray._private.ray_constants,
            ENABLE_RAY_CLUSTER=False,
            RAY_ENABLE_UV_RUN_RUNTIME_ENV=False,
        ),
        # The API server runs even with no dashboard, and it is what asks the metadata addresses.
        # The autoscaler and the log monitor would only slow the start.
        mock.patch.multiple(
            ray._private.node.Node,
            start_api_server=_skip,
            start_monitor=_skip,
            start_log_monitor=_skip,
        ),
    ):
        yield


def _without_grace() -> contextlib.AbstractContextManager[object]:
    """Ray would wait for each of its processes to obey a SIGTERM that they block."""
    kill = ray._private.node.Node.kill_all_processes
    return mock.patch.object(
        ray._private.node.Node,
        "kill_all_processes",
        lambda node, **options: kill(node, **{**options, "allow_graceful": False}),
    )


def _forget_token() -> None:
    """Drop the token that Ray caches per process, since the next cluster will have another."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
