"""The profile `local`: this machine, measured on first use and cached."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path

from piper.capture.cache import cache_folder
from piper.cluster import start_workers
from piper.cluster.pool import Pool
from piper.errors import InputError, suggest
from piper.ir.plan import Program
from piper.machine import gpu_count, host_memory_bytes, local_kind, usable_cores
from profiles.files import load_profile, save_profile
from profiles.format import VERSION, Figure, Profile
from profiles.identity import cluster_identity, identity
from profiles.measure import machine

_KINDS = ("cpu", "cuda")
_MOST_KERNELS = 50_000


class LocalProfile:
    """The profile of this machine's `device` ("cpu" or "cuda"; by default its GPUs, if any).

    With `fresh`, what earlier processes cached is measured again and replaced.
    """

    def __init__(self, device: str | None = None, *, fresh: bool = False) -> None:
        if device is not None and device not in _KINDS:
            raise InputError(f"Unknown device '{device}'. {suggest(device, _KINDS)}")
        self._device, self._fresh = device, fresh
        self._known: dict[Path, Profile] = {}

    def covering(
        self,
        programs: Iterable[Program],
        pool: Pool | None = None,
        progress: machine.Progress | None = None,
    ) -> Profile:
        """The profile, once it holds what `programs` need and this machine can afford to run.

        What is missing is measured on `pool`, or on workers that are started and closed here.
        A pool on other hosts gives the profile of those. `progress` is called with a few words
        before each part of that work.
        """
        programs = list(programs)
        kind = pool.device_type if pool else self._device or local_kind()
        devices = max((program.devices for program in programs), default=0)
        ranks = pool.size if pool else _hosted_ranks(kind, devices)
        cluster = pool and cluster_identity(pool)
        threads = pool.placements[0].threads if pool else max(1, usable_cores() // ranks)
        name = f"v{VERSION}-{kind}-{threads}-threads-{cluster or identity(kind)}.json"
        path = cache_folder() / "profiles" / name
        # A cluster's nodes are as they were measured, but this host takes any number of ranks.
        sized = functools.partial(_sized, ranks=0 if cluster else max(devices, ranks))
        profile = self._known.get(path) or (None if self._fresh else _cached(path))
        profile = profile and sized(profile)
        if (
            profile is None
            or machine.lacks_network(profile, ranks)
            or machine.lacks_kernels(profile, programs)
        ):
            with contextlib.ExitStack() as stack:
                # Plain processes start sooner than Ray, and time the same.
                pool = pool or stack.enter_context(
                    start_workers(ranks, launcher="spawn", device=kind)
                )
                profile = _completed(profile, programs, pool, progress or (lambda _: None))
            with contextlib.suppress(InputError):  # a cache that cannot be written only costs time
                save_profile(profile, path)
        self._known[path] = sized(profile)
        return self._known[path]


def _completed(
    profile: Profile | None, programs: list[Program], pool: Pool, progress: machine.Progress
) -> Profile:
    profile = profile or machine.measure_base(pool, progress)
    if machine.lacks_network(profile, pool.size):
        profile = machine.measure_network(pool, profile, progress)
    return machine.measure_kernels(pool, profile, programs, progress)


def _hosted_ranks(kind: str, devices: int) -> int:
    """How many of `devices` to start, or with 0, as many as fit. One core can host a pair."""
    most = max(2, usable_cores()) if kind == "cpu" else max(1, gpu_count())
    return min(devices or (2 if kind == "cpu" else most), most)


def _sized(profile: Profile, ranks: int) -> Profile:
    """`profile` with all `ranks` on this host, where CPU ranks share the memory."""
    if not ranks:
        return profile
    if ranks > profile.network.devices_per_node:
        network = profile.network.model_copy(update={"devices_per_node": ranks})
        profile = profile.model_copy(update={"network": network})
    share_bytes = host_memory_bytes() // ranks
    if profile.device.kind == "cpu" and profile.device.memory_bytes.value != share_bytes:
        memory = {"memory_bytes": Figure.of(share_bytes, "measured")}
        profile = profile.model_copy(update={"device": profile.device.model_copy(update=memory)})
    return profile


def _cached(path: Path) -> Profile | None:
    """A cache that is missing, damaged or overgrown is measured again."""
    try:
        profile = load_profile(path)
    except InputError:
        return None
    return profile if len(profile.tables.kernels) < _MOST_KERNELS else None
