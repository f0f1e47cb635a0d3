"""The devices at hand, and one pool of workers on them for measuring, validating and rehearsing."""

from typing import NamedTuple, Self

import psutil
import torch

from piper.cluster import start_workers
from piper.cluster.pool import Pool
from piper.errors import InputError
from piper.machine import host_memory_bytes, most_ranks
from piper.runtime.worker import Worker
from profiles import Profile

# The rest of a host's free memory is left to the worker's own libraries and to other programs.
_SHARE_OF_FREE = 0.8


class Hardware(NamedTuple):
    """How many ranks can run here, and what their GPUs are called, if they have any."""

    ranks: int
    gpu: str | None = None
    place: str = "this host"


class Workers:
    """A pool that starts when it is first needed, and again after a failure has closed it.

    With an `address` it is on that Ray cluster, and a `device` of None takes what that has.
    """

    def __init__(
        self,
        size: int,
        device: str | None,
        launcher: str | None = None,
        address: str | None = None,
        devices_per_node: int | None = None,
    ) -> None:
        self.size, self.address = size, address
        self._options = {"launcher": launcher, "device": device, "address": address}
        self._per_node = devices_per_node if address else None
        self._pool: Pool | None = None

    def pool(self) -> Pool:
        if self._pool is None or not self._pool.alive:
            per_node = self._per_node and min(self._per_node, self.size)
            self._pool = start_workers(self.size, devices_per_node=per_node, **self._options)
        return self._pool

    def resize(self, size: int) -> None:
        if size != self.size:
            self.close()
            self.size = size

    def hardware(self, kind: str) -> Hardware:
        """What there is of `kind`. Of a cluster too small for the job, one device is counted."""
        if self.address is None:
            ranks = most_ranks(kind)
            name = torch.cuda.get_device_name(0) if kind == "cuda" and ranks else None
            return Hardware(ranks, name)
        try:
            pool = self.pool()
        except InputError:
            self.resize(1)
            pool = self.pool()
        name, *_ = pool.call("apply", [(_gpu_name,)] * pool.size)
        return Hardware(pool.size if name or kind == "cpu" else 0, name, "the cluster")

    def free_bytes(self) -> int:
        """What one rank may take when it runs alone."""
        pool = self.pool()
        return min(pool.call("apply", [(_free_bytes,)] * pool.size))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def mismatch(profile: Profile, hardware: Hardware) -> str | None:
    """Why running on this hardware would say nothing about the profile's devices."""
    wanted, name = profile.device.name, hardware.gpu
    if profile.device.kind == "cpu":
        return None
    if name is None:
        return f"the profile is for {wanted}, and {hardware.place} has no GPU"
    models = {*wanted.upper().replace("-", " ").split(), profile.name.upper()}
    models = {word for word in models if word[:1].isalpha() and any(map(str.isdigit, word))}
    models = {word for word in models if not word.startswith(("SXM", "HBM"))}
    if name != wanted and models.isdisjoint(name.upper().replace("-", " ").split()):
        return f"the profile is for {wanted}, and {hardware.place} has {name}"
    return None


def _gpu_name(worker: Worker) -> str | None:
    return torch.cuda.get_device_name(worker.device) if worker.device.type == "cuda" else None


def _free_bytes(worker: Worker) -> int:
    if worker.device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(worker.device)[0]
    return int(_SHARE_OF_FREE * min(psutil.virtual_memory().available, host_memory_bytes()))
