"""Choose a launcher and devices, and start a pool on them."""

import functools
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from piper.cluster import spawn, torchrun
from piper.cluster.pool import STEP_SECONDS, Pool
from piper.errors import InputError, several, suggest
from piper.machine import gpu_count
from piper.runtime.placement import RankPlacement

LAUNCHERS = ("ray", "spawn", "torchrun")
DEVICES = ("cpu", "cuda")
# Gloo and NCCL count milliseconds in 32 bits here and there.
_LONGEST_TIMEOUT_SECONDS = 14 * 24 * 3600.0


def start_pool(
    factory: Callable[[RankPlacement], object],
    size: int,
    *,
    launcher: str | None = None,
    device: str | None = None,
    share_gpus: bool = False,
    address: str | None = None,
    devices_per_node: int | None = None,
    timeout: float | None = None,
) -> Pool:
    """Start `size` workers that each host `factory(placement)`. See docs/reference/clusters.md.

    Each rank needs a GPU of its own unless `share_gpus` is set, which only "spawn" supports.
    """
    if size < 1:
        raise InputError(f"A pool needs at least one worker, not {size}.")
    if device is not None and device not in DEVICES:
        raise InputError(f"Unknown device '{device}'. {suggest(device, DEVICES)}")
    if not _is_positive_or_none(devices_per_node, int):
        raise InputError(f"devices_per_node must be a positive integer, not {devices_per_node!r}.")
    if not _is_positive_or_none(timeout, int | float):
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not isinstance(address, str | None):
        raise InputError(f"address must be 'auto' or 'HOST:PORT', not {address!r}.")
    timeout = timeout and min(timeout, _LONGEST_TIMEOUT_SECONDS)
    launcher = _choose_launcher(launcher, share_gpus, address)
    if launcher == "torchrun":
        launch = torchrun.launch(size, device, devices_per_node, timeout or STEP_SECONDS)
    elif launcher == "spawn":
        gpus = 0 if device == "cpu" else _local_gpus(1 if share_gpus else size, device)
        launch = spawn.launch(size, gpus, timeout or STEP_SECONDS)
    else:
        from piper.cluster import ray_actors, ray_cluster

        is_private = address is None and not ray_cluster.belongs_to_program()
        gpus = _local_gpus(size, device) if is_private else 0
        launch = ray_actors.launch(size, device, devices_per_node, address, gpus)
    return Pool(launch, factory, timeout)


def start_workers(size: int, **options: Any) -> Pool:
    """Start workers that run plans. `options` are those of `start_pool`."""
    from piper.runtime.backends import current_backends
    from piper.runtime.worker import Worker

    return start_pool(functools.partial(Worker, backends=current_backends()), size, **options)


def is_local(address: str | None = None) -> bool:
    """Tell whether a pool is sure to run on this host, so that its size limits the run."""
    ray = sys.modules.get("ray")
    if address is not None or torchrun.spans_hosts():
        return False
    return ray is None or not ray.is_initialized() or sum(n["Alive"] for n in ray.nodes()) == 1


def _choose_launcher(launcher: str | None, share_gpus: bool, address: str | None) -> str:
    has_ray = sys.modules.get("ray") is not None or find_spec("ray") is not None
    if launcher is None and address is None:
        usual = "torchrun" if torchrun.under_torchrun() else "ray" if has_ray else "spawn"
        return "spawn" if share_gpus else usual
    launcher = "ray" if launcher is None else launcher
    if launcher not in LAUNCHERS:
        raise InputError(f"Unknown launcher '{launcher}'. {suggest(launcher, LAUNCHERS)}")
    if launcher != "ray" and address is not None:
        raise InputError(f"An address is Ray's, not for '{launcher}'. Leave out one of the two.")
    if launcher != "spawn" and share_gpus:
        raise InputError(f"'{launcher}' gives each rank a GPU. To share, use the launcher 'spawn'.")
    if launcher == "ray" and not has_ray:
        raise InputError("Ray is not installed. Install it, or use the launcher 'spawn'.")
    if launcher == "torchrun" and not torchrun.under_torchrun():
        raise InputError("This process was not started by torchrun. Use that, or another launcher.")
    return launcher


def _is_positive_or_none(value: Any, kind: Any) -> bool:
    return value is None or (isinstance(value, kind) and value is not True and value > 0)


def _local_gpus(needed: int, device: str | None) -> int:
    """Count this host's GPUs, of which a run that will use them needs `needed`."""
    visible = gpu_count()
    if needed > visible and (device == "cuda" or (device is None and visible)):
        fix = "Use fewer devices, or" if visible else "Check the driver and torch's build, or"
        raise InputError(
            f"This run needs {several(needed, 'GPU')}, but torch sees {visible}. "
            f"{fix} use the device 'cpu'."
        )
    return visible
