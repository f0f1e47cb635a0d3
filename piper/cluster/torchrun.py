"""Under torchrun, rank 0 is the driver, and each rank starts a node agent and a worker for a pool.

The other ranks do nothing else, and end when rank 0 does, with its exit status.
"""

import atexit
import contextlib
import functools
import json
import os
import resource
import secrets
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NoReturn

from piper.cluster.rendezvous import Assignment, Launch, tcp_store
from piper.cluster.server import STOP_SIGNALS
from piper.cluster.spawn import Connections, limit_stalls, local_agent, start_agent
from piper.cluster.wire import connection_of
from piper.errors import InputError, RunError
from piper.machine import gpu_count

# A script may load its model before it makes a trainer, at another pace on each host.
_JOIN_SECONDS, _HANDSHAKE_SECONDS = 900.0, 20.0
_STORE_KEY = "piper/driver"


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def spans_hosts() -> bool:
    return under_torchrun() and os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"]


@functools.cache
def join_torchrun() -> "_RankZero | None":
    """Under torchrun, return on rank 0 only. The other ranks serve it, and then exit."""
    if not under_torchrun():
        return None
    return _follow() if int(os.environ["RANK"]) else _RankZero()


@contextlib.contextmanager
def led_by_rank_zero() -> Iterator[None]:
    """Under torchrun, run the block on rank 0 alone, and give every rank its exit status."""
    driver = join_torchrun()
    try:
        yield
    except SystemExit as leaving:
        if driver:
            driver.status = leaving.code if isinstance(leaving.code, int) else bool(leaving.code)
        raise


@contextlib.contextmanager
def launch(size: int, device: str | None, per_node: int | None, timeout: float) -> Iterator[Launch]:
    """With no `device`, take GPUs if rank 0 sees any. A step may take `timeout` seconds."""
    driver: Any = join_torchrun()
    members, ranks = driver.members, list[Assignment]()
    if size > len(members):
        raise InputError(
            f"This run needs {size} devices, but torchrun started {len(members)} process(es). "
            "Make --nnodes times --nproc-per-node equal the devices."
        )
    on_gpus = device == "cuda" or (device is None and members[0]["gpus"] > 0)
    # Rank 0's node is reached where the other nodes have reached it.
    home = next((member["peer"] for member in members[:size] if member["GROUP_RANK"]), None)
    for rank, member in enumerate(members[:size]):
        node, gpu = member["GROUP_RANK"], member["LOCAL_RANK"]
        if on_gpus and gpu >= member["gpus"]:
            raise InputError(
                f"Rank {rank} of torchrun needs GPU {gpu} of its node, where torch sees "
                f"{member['gpus']}. Lower --nproc-per-node, or use the device 'cpu'."
            )
        if per_node and node != members[rank - rank % per_node]["GROUP_RANK"]:
            raise InputError(
                f"The plan has {per_node} devices to a node, but torchrun put ranks {rank - 1} and "
                f"{rank} on different nodes. Make devices_per_node and --nproc-per-node equal."
            )
        address = member["address"] if node else home
        ranks.append(Assignment(node, rank, f"cuda:{gpu}" if on_gpus else "cpu", address))
    if idle := len(members) - size:
        print(f"note: {idle} of torchrun's {len(members)} ranks stay idle.", file=sys.stderr)
    with contextlib.ExitStack() as cleanup:
        store, *own = cleanup.enter_context(local_agent(1))
        every = own + [cleanup.enter_context(each) for each in driver.start_agents(size - 1)]
        store = cleanup.enter_context(tcp_store(home)) if home else store
        yield Launch(ranks, store, Connections(every[1::2], timeout), Connections(every[::2]))


class _RankZero:
    """Listens for the other ranks, at an address that it publishes in torchrun's store."""

    def __init__(self) -> None:
        self.status: int | None = None
        self._pid, self._nonce = os.getpid(), secrets.token_hex(32)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each rank takes three
        if spans_hosts():
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            self._listener = socket.create_server(("", 0), family=family, dualstack_ipv6=both)
        else:  # an abstract socket leaves no file behind
            self._listener = socket.create_server(f"\0{secrets.token_hex()}", family=socket.AF_UNIX)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.settimeout(_JOIN_SECONDS)
        self._store = _store()
        self._store.set(
            _STORE_KEY, json.dumps([self._listener.getsockname(), self._nonce], default=os.fsdecode)
        )
        others = self._accept(int(os.environ["WORLD_SIZE"]) - 1)
        self.members = [_this_member(), *(member for member, _ in others)]
        self._controls = [control for _, control in others]
        atexit.register(self._dismiss)
        for control in self._controls:
            threading.Thread(target=self._attend, args=(control,), daemon=True).start()

    def start_agents(self, count: int) -> list[Connection]:
        """Give the connections to the new agent and worker of rank 1, then of rank 2, and so on."""
        for rank, control in enumerate(self._controls[:count], start=1):
            if control.closed:
                raise RunError(f"Rank {rank} of torchrun is gone. --max-restarts starts it again.")
            control.send("start")
        return [connection for _, connection in self._accept(2 * count)]

    def _accept(self, count: int) -> list[tuple[Any, Connection]]:
        arrivals: list[tuple[Any, Connection]] = []
        while len(arrivals) < count:
            try:
                connection = connection_of(self._listener.accept()[0])
            except TimeoutError:
                raise RunError(
                    "A rank of torchrun did not join: all must make the trainer."
                ) from None
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                if not spans_hosts() and _user_of(connection) != os.getuid():
                    continue
                limit_stalls(connection, _HANDSHAKE_SECONDS)  # a stranger may say nothing
                deliver_challenge(connection, _key(self._nonce, "rank"))
                answer_challenge(connection, _key(self._nonce, "driver"))
                limit_stalls(connection, 0)
                arrivals.append((connection.recv(), connection))
        return sorted(arrivals, key=lambda arrival: arrival[0]["RANK"])

    def _attend(self, control: Connection) -> None:
        with control, contextlib.suppress(OSError, EOFError):
            while control.recv():
                os.kill(self._pid, signal.SIGTERM)

    def _dismiss(self) -> None:
        if self.status is None:  # a script's is not known, but an uncaught exception is
            self.status = hasattr(sys, "last_value") or any(c.closed for c in self._controls)
        for control in self._controls if os.getpid() == self._pid else ():
            with contextlib.suppress(OSError):
                control.send(int(self.status))
                os.dup(control.fileno())  # it stays open until this process is gone


def _follow() -> NoReturn:
    store, deadline = _store(), time.monotonic() + _JOIN_SECONDS
    while True:
        address, nonce = json.loads(store.get(_STORE_KEY))
        try:
            control = _dial(address, nonce)
            break
        except AuthenticationError:
            raise InputError("PIPER_TOKEN must be the same on every node.") from None
        except (OSError, EOFError) as error:  # after a restart, the address may be the old one
            if time.monotonic() > deadline:
                raise RunError(f"Rank {os.environ['RANK']} cannot reach rank 0: {error}") from None
            time.sleep(0.2)
    status = 1

    def pass_on(number: int, _: object) -> None:
        # torchrun passes Ctrl-C to all ranks of its node, and a second one would mean "at once".
        if number != signal.SIGINT or int(os.environ["GROUP_RANK"]):
            with contextlib.suppress(OSError):
                control.send("stop")

    for number in (signal.SIGINT, *STOP_SIGNALS):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, pass_on)
    # Were this rank to fail before rank 0 is gone, torchrun would kill that in its last words.
    with contextlib.suppress(OSError, EOFError):
        while True:
            if (message := control.recv()) == "start":
                start_agent([_dial(address, nonce), _dial(address, nonce)])
            else:
                status = message
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # a script's `except` and `finally` blocks are for rank 0


def _dial(address: Any, nonce: str) -> Connection:
    member = _this_member()
    if spans_hosts():
        raw = socket.create_connection((os.environ["MASTER_ADDR"], address[1]), _HANDSHAKE_SECONDS)
        member |= {"address": raw.getsockname()[0], "peer": raw.getpeername()[0]}
    else:
        (raw := socket.socket(socket.AF_UNIX)).connect(address)
    connection = connection_of(raw)
    answer_challenge(connection, _key(nonce, "rank"))
    deliver_challenge(connection, _key(nonce, "driver"))
    connection.send(member)
    return connection


def _user_of(connection: Connection) -> int:
    with socket.socket(fileno=os.dup(connection.fileno())) as raw:
        return struct.unpack("3i", raw.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]


def _key(nonce: str, prover: str) -> bytes:
    """Whoever can reach torchrun's store can read the nonce, but not the user's token."""
    return f"{prover} {nonce} {os.environ.get('PIPER_TOKEN', '')}".encode()


def _this_member() -> dict[str, Any]:
    ranks = {name: int(os.environ[name]) for name in ("RANK", "GROUP_RANK", "LOCAL_RANK")}
    return {**ranks, "gpus": gpu_count()}


def _store() -> Any:
    import torch.distributed as dist

    return next(dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))[0]
