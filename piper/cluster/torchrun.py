"""Under torchrun, rank 0 is the driver, and every rank starts a keeper whenever it has a pool.

The other ranks do nothing else, and end when rank 0 does, with its exit status.
"""

import atexit
import contextlib
import json
import os
import queue
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

from piper.cluster import boot
from piper.cluster.crew import Ending, Layout, Site, devices_on_node
from piper.cluster.door import EVERY_INTERFACE, Door, dial
from piper.cluster.line import Line
from piper.errors import InputError, RunError, WorkerError

TOKEN_VARIABLE = "PIPER_TOKEN"

_STORE_KEY = "piper/door"
# A script may load its model before it makes a trainer, at another pace on each host.
_JOIN_SECONDS = 900.0
_POLL_SECONDS = 0.2
_KEEPER_SECONDS = 2.0
_FAILED = 1


@dataclass(frozen=True)
class _Member:
    """One of torchrun's processes."""

    node: int
    local_rank: int
    gpus: int


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def spans_hosts() -> bool:
    return under_torchrun() and os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"]


def join_torchrun() -> None:
    """Under torchrun, return on rank 0 only. The other ranks serve it, and then exit."""
    if under_torchrun() and not _leaders:
        if int(os.environ["RANK"]):
            _follow()
        _leaders.append(_Leader())


@contextlib.contextmanager
def led_by_rank_zero() -> Iterator[None]:
    """Under torchrun, run the block on rank 0 alone, and give every rank its exit status."""
    join_torchrun()
    try:
        yield
    except SystemExit as leaving:
        for leader in _leaders:
            leader.status = (
                leaving.code if isinstance(leaving.code, int) else int(bool(leaving.code))
            )
        raise


class _Leader:
    """Rank 0's lines to the other ranks. A thread listens to each."""

    def __init__(self) -> None:
        self.status: int | None = None
        self.members = [_this_member()]
        self.lost: set[int] = set()
        self.endings: dict[int, queue.SimpleQueue[str]] = {}
        self._pid = os.getpid()
        self._lines = {rank: Line(each) for rank, each in sorted(_gather().items())}
        atexit.register(self._dismiss)
        for rank, line in self._lines.items():
            line.probe()
            try:
                self.members.append(line.hear())
            except OSError:
                raise WorkerError(f"Rank {rank} of torchrun has ended.", rank) from None
            threading.Thread(target=self._attend, args=(rank, line), daemon=True).start()

    def invite(self, rank: int, invitation: dict[str, Any]) -> None:
        self.endings[rank] = queue.SimpleQueue()
        if rank == 0:
            _start_keeper(invitation, self.endings[rank].put)
        else:
            with contextlib.suppress(OSError):  # `_attend` reports it
                self._lines[rank].tell(invitation)

    def _attend(self, rank: int, line: Line) -> None:
        with contextlib.suppress(OSError):
            while True:
                match line.hear():
                    case signal.SIGTERM:
                        os.kill(self._pid, signal.SIGTERM)
                    case complaint:
                        self.endings[rank].put(complaint)
        self.lost.add(rank)
        if rank in self.endings:
            self.endings[rank].put(f"rank {rank} of torchrun is gone")

    def _dismiss(self) -> None:
        if os.getpid() != self._pid:
            return
        if self.status is None:  # a script's is not known, but an uncaught exception is
            self.status = _FAILED if self.lost or hasattr(sys, "last_value") else 0
        for line in self._lines.values():
            with contextlib.suppress(OSError):
                line.tell(self.status)
                os.dup(line.socket.fileno())  # the line stays open until this process is gone


_leaders: list[_Leader] = []


class Ranks:
    """The `Crew` of torchrun's processes. With no `device`, it takes GPUs if rank 0 sees any."""

    def __init__(self, size: int, device: str | None, devices_per_node: int | None) -> None:
        join_torchrun()
        self._leader = _leaders[0]
        self._size, self._device, self._devices_per_node = size, device, devices_per_node
        self._running: set[int] = set()

    def reserve(self) -> Layout:
        members = self._leader.members
        if self._size > len(members):
            raise InputError(
                f"This run needs {self._size} devices, but torchrun started {len(members)} "
                "process(es). Make --nnodes times --nproc-per-node equal the devices."
            )
        if self._leader.lost:
            rank = min(self._leader.lost)
            raise RunError(f"Rank {rank} of torchrun is gone. Its --max-restarts starts it again.")
        on_gpus = self._device == "cuda" or (self._device is None and members[0].gpus > 0)
        sites = []
        for rank, member in enumerate(members[: self._size]):
            if on_gpus and member.local_rank >= member.gpus:
                raise InputError(
                    f"Rank {rank} of torchrun needs GPU {member.local_rank} of its node, where "
                    f"torch sees {member.gpus}. Lower --nproc-per-node, or use the device 'cpu'."
                )
            devices = devices_on_node(1, member.gpus * on_gpus, member.local_rank)
            sites.append(Site(range(rank, rank + 1), member.node, devices))
        self._check_nodes(sites)
        if idle := len(members) - self._size:
            print(f"note: {idle} of torchrun's {len(members)} ranks stay idle.", file=sys.stderr)
        return Layout(sites, EVERY_INTERFACE if spans_hosts() else None)

    def start(self, invitations: Sequence[dict[str, Any]]) -> None:
        for rank, invitation in enumerate(invitations):
            self._leader.invite(rank, invitation)
            self._running.add(rank)

    def ending(self, site: int, timeout_seconds: float) -> Ending | None:
        try:
            ending = Ending(self._leader.endings[site].get(timeout=timeout_seconds))
        except queue.Empty:
            return None
        self._running.discard(site)
        return ending

    def stop(self) -> None:
        # An ending that came late would be taken for that of the next pool's keeper.
        deadline = time.monotonic() + _KEEPER_SECONDS
        for site in list(self._running):
            self.ending(site, max(0.0, deadline - time.monotonic()))

    def _check_nodes(self, sites: Sequence[Site]) -> None:
        run = self._devices_per_node
        for rank, site in enumerate(sites):
            if run and site.node != sites[rank - rank % run].node:
                raise InputError(
                    f"The plan has {run} devices to a node, but torchrun put ranks {rank - 1} and "
                    f"{rank} on different nodes. Make devices_per_node and --nproc-per-node equal."
                )


def _this_member() -> _Member:
    import torch

    environment = os.environ
    return _Member(
        int(environment["GROUP_RANK"]), int(environment["LOCAL_RANK"]), torch.cuda.device_count()
    )


def _store() -> Any:
    import torch.distributed as dist

    return next(dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))[0]


def _key(nonce: str) -> str:
    """Whoever can reach torchrun's store can read the nonce, but not the user's token."""
    return nonce + os.environ.get(TOKEN_VARIABLE, "")


def _reachable(address: Any) -> Any:
    """A door on every interface is reached where torchrun says that rank 0 is."""
    everywhere = not isinstance(address, str) and address[0] == EVERY_INTERFACE
    return [os.environ["MASTER_ADDR"], address[1]] if everywhere else address


def _gather() -> dict[int, socket.socket]:
    others, nonce = set(range(1, int(os.environ["WORLD_SIZE"]))), secrets.token_hex(32)
    admitted: dict[int, socket.socket] = {}
    if not others:
        return admitted
    with Door(EVERY_INTERFACE if spans_hosts() else None, _key(nonce), len(others)) as door:
        store = _store()
        store.set(_STORE_KEY, json.dumps([door.address, nonce]))
        deadline = time.monotonic() + _JOIN_SECONDS
        while missing := others - admitted.keys():
            if time.monotonic() > deadline:
                raise RunError(
                    f"Rank {min(missing)} of torchrun did not join within {_JOIN_SECONDS:g} s. "
                    "Every rank must run the same command, and make the trainer."
                )
            admitted.update(door.admit(_POLL_SECONDS))
    return admitted


def _find_leader() -> Line:
    store, deadline = _store(), time.monotonic() + _JOIN_SECONDS
    while True:
        # After a restart, the store may still name the door of the attempt before.
        address, nonce = json.loads(store.get(_STORE_KEY))
        try:
            return Line(dial(_reachable(address), _key(nonce), int(os.environ["RANK"])))
        except PermissionError:
            raise InputError(f"{TOKEN_VARIABLE} must be the same on every node.") from None
        except OSError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def _start_keeper(invitation: dict[str, Any], report: Callable[[str], None]) -> None:
    keeper = boot.start_keeper({**invitation, "address": _reachable(invitation["address"])})
    threading.Thread(target=lambda: report(boot.await_keeper(keeper)), daemon=True).start()


def _follow() -> NoReturn:
    try:
        line = _find_leader()
    except (OSError, RuntimeError) as error:
        raise RunError(f"Rank {os.environ['RANK']} cannot reach rank 0: {error}") from None
    line.probe()
    talking = threading.RLock()

    def tell(message: object) -> None:
        with talking, contextlib.suppress(OSError):
            line.tell(message)

    def pass_on(number: int, _: object) -> None:
        # torchrun passes Ctrl-C to all ranks of its node, and a second one would mean "at once".
        if number == signal.SIGTERM or int(os.environ["GROUP_RANK"]):
            threading.Thread(target=tell, args=(signal.SIGTERM,), daemon=True).start()

    tell(_this_member())
    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, pass_on)
    status = _FAILED
    # Were this rank to fail before rank 0 is gone, torchrun would kill that in its last words.
    with contextlib.suppress(OSError):
        while True:
            match line.hear():
                case int(code):
                    status = code
                case invitation:
                    _start_keeper(invitation, tell)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # a script's `except` and `finally` blocks are for rank 0
