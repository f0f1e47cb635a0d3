"""Where a rank runs: its host, its device, its backend and its share of the cores."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch.distributed as dist

# The path of a file, or a host and a port.
StorePlace = str | tuple[str, int]


@dataclass(frozen=True)
class RankPlacement:
    """What a hosted object needs in order to join the others.

    `device` is "cpu" or "cuda:N". `backend` is "gloo", "nccl", or "staged" when ranks share a GPU,
    which NCCL refuses, so that traffic must go through Gloo. `threads` is this rank's share of the
    CPU. `node` numbers the pool's nodes from 0, and `host` is that node's name.
    """

    rank: int
    world: int
    device: str
    backend: str
    threads: int
    node: int
    host: str
    store_place: StorePlace
    timeout_seconds: float

    def store(self) -> "dist.Store":
        """Connect to the pool's store. Give its `timeout` to every process group made from it."""
        import torch.distributed as dist

        timeout = timedelta(seconds=self.timeout_seconds)
        if not isinstance(self.store_place, str):
            return dist.TCPStore(*self.store_place, timeout=timeout)
        store = dist.FileStore(self.store_place, -1)
        store.set_timeout(timeout)
        return store

    def join_group(self) -> "dist.Store":
        """Make the pool torch's default process group, on Gloo, and give the store."""
        import torch.distributed as dist

        store = self.store()
        dist.init_process_group(
            "gloo",
            store=dist.PrefixStore("pool", store),
            rank=self.rank,
            world_size=self.world,
            timeout=timedelta(seconds=self.timeout_seconds),
        )
        return store
