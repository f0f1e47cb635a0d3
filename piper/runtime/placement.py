"""Where a rank runs, and how it joins the others."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any


@dataclass(frozen=True)
class RankPlacement:
    """`device` is "cpu" or "cuda:N", and `threads` is this rank's share of its host's cores.

    `backend` is "gloo", "nccl", or "staged" (through Gloo) when ranks share a GPU, which NCCL
    refuses. `store_place` is the path of a `FileStore`, or the host and port of a `TCPStore`.
    """

    rank: int
    world: int
    device: str
    backend: str
    threads: int
    node: int
    host: str
    store_place: str | tuple[str, int]
    timeout_seconds: float

    def join_group(self) -> Any:
        """Make the pool torch's default process group, on Gloo, and give the pool's store."""
        import torch.distributed as dist

        place, timeout = self.store_place, timedelta(seconds=self.timeout_seconds)
        store = dist.FileStore(place, -1) if isinstance(place, str) else dist.TCPStore(*place)
        store.set_timeout(timeout)
        own = dist.PrefixStore("pool", store)
        dist.init_process_group(
            "gloo", store=own, rank=self.rank, world_size=self.world, timeout=timeout
        )
        return store
