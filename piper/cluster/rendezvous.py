"""What a launcher hands to a pool, and how each worker then learns its place among the others."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from piper.cluster import environment, imports
from piper.cluster.wire import Frames
from piper.errors import InputError
from piper.machine import usable_cores
from piper.runtime.placement import RankPlacement


class Gone(NamedTuple):
    """Comes in place of a reply from a process that can no longer be reached."""

    cause: str = "its connection closed"
    out_of_memory: bool = False


class Peers(Protocol):
    """The workers or the node agents of a pool, by their index."""

    def send(self, index: int, request: Frames) -> None: ...
    def receive(self, timeout_seconds: float) -> dict[int, Any]: ...


class Assignment(NamedTuple):
    """A rank's node, agent and device. Other hosts, if any, reach it at `address`."""

    node: int
    agent: int
    device: str
    address: str | None = None


class Launch(NamedTuple):
    """Running workers, who meet in `store`: a file, or across hosts a `TCPStore`."""

    ranks: list[Assignment]
    store: str | tuple[str, int]
    workers: Peers
    agents: Peers


class Rendezvous:
    """Made on the driver and sent to each worker. `timeout_seconds` is for the communicators."""

    def __init__(self, launch: Launch, timeout_seconds: float) -> None:
        self.ranks, self.store, self.timeout_seconds = launch.ranks, launch.store, timeout_seconds
        self.search_path, self.folder = imports.current_search_path(), Path.cwd()
        # Our commands keep a user's `sim.py` or `tune.py` from hiding our packages.
        self.finders = [each for each in sys.meta_path if each.__module__.startswith("piper.")]
        self.forwarded, is_remote = environment.forwarded_environment(), launch.ranks[0].address
        self.versions = imports.versions() if is_remote else {}
        self.sources = imports.user_sources() if is_remote else {}

    def join(self, rank: int, scratch: Path) -> RankPlacement:
        """Give this process the driver's surroundings, and work out where it stands."""
        host, (node, _, device, address) = socket.gethostname(), self.ranks[rank]
        for name, own in imports.versions().items() if self.versions else ():
            if own != self.versions[name]:
                raise InputError(
                    f"The host {host} has {name} {own}, but the driver has {name} "
                    f"{self.versions[name]}. Install the same on every host."
                )
        threads = max(1, usable_cores() // sum(each.node == node for each in self.ranks))
        environment.set_up_worker(self.forwarded, device, threads, address)
        with contextlib.suppress(OSError):  # another host may have no such folder
            os.chdir(self.folder)
        for path, text in self.sources.items():
            (scratch / path).parent.mkdir(parents=True, exist_ok=True)
            (scratch / path).write_bytes(text)
        sys.path[:] = dict.fromkeys([*self.search_path, *sys.path, str(scratch)])
        sys.meta_path[:0] = self.finders
        shares_gpus = len(set(self.ranks)) < len(self.ranks)
        backend = "gloo" if device == "cpu" else "staged" if shares_gpus else "nccl"
        meeting = self.store, self.timeout_seconds
        return RankPlacement(rank, len(self.ranks), device, backend, threads, node, host, *meeting)


@contextlib.contextmanager
def tcp_store(host: str) -> Iterator[tuple[str, int]]:
    import torch.distributed as dist

    # Left to make its own socket, the store would listen on every interface.
    own = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = own.getsockname()[1]
    store = dist.TCPStore(
        host, port, None, True, wait_for_workers=False, master_listen_fd=own.detach()
    )
    yield host, store.port
