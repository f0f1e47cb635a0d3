"""Choose a launcher and devices, and start a pool on them."""

import functools
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from piper.cluster import torchrun
from piper.cluster.crew import Crew
from piper.cluster.pool import Pool
from piper.cluster.spawn import Subprocesses
from piper.errors import InputError, several, suggest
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
    """Start `size` workers, and call `factory(seat)` in all of them at once.

    `launcher` is "torchrun", "ray" or "spawn" (plain subprocesses); by default the first that is
    there. Ray is the cluster at `address`, or else the program's, or else a private one. On a
    cluster, each run of `devices_per_node` ranks is on one node. `device` is "cpu" or "cuda"; by
    default CUDA, if there is a GPU. Each rank needs a GPU of its own unless `share_gpus` is set,
    which only "spawn" supports and so makes it the default. A step may take `timeout` seconds.
    """
    if size < 1:
        raise InputError(f"A pool needs at least one worker, not {size}.")
    if device is not None and device not in DEVICES:
        raise InputError(f"Unknown device '{device}'. {suggest(device, DEVICES)}")
    if devices_per_node is not None and not _is_positive(devices_per_node, int):
        raise InputError(f"devices_per_node must be a positive integer, not {devices_per_node!r}.")
    if timeout is not None and not _is_positive(timeout, int, float):
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if address is not None and not isinstance(address, str):
        raise InputError(f"address must be 'auto' or 'HOST:PORT', not {address!r}.")
    launcher = _choose_launcher(launcher, share_gpus, address)
    crew: Crew
    if launcher == "torchrun":
        crew = torchrun.Ranks(size, device, devices_per_node)
    elif launcher == "ray":
        crew = _on_ray(size, device, address, devices_per_node)
    else:
        visible = 0 if device == "cpu" else _visible_gpus()
        if device == "cuda" or visible:
            _require_gpus(1 if share_gpus else size, visible)
        crew = Subprocesses(size, visible)
    return Pool(crew, factory, timeout and min(timeout, _LONGEST_TIMEOUT_SECONDS))


def is_local(address: str | None = None) -> bool:
    """Tell whether a pool is sure to run on this host, so that its size limits the run."""
    ray = sys.modules.get("ray")
    if address is not None or torchrun.spans_hosts():
        return False
    return ray is None or not ray.is_initialized() or sum(n["Alive"] for n in ray.nodes()) == 1


def _on_ray(size: int, device: str | None, address: str | None, per_node: int | None) -> Crew:
    from piper.cluster import ray_actors, ray_cluster

    visible = 0
    if address is None and not ray_cluster.belongs_to_program():  # else Ray knows the GPUs
        # The private Ray may serve a later pool too, so it learns of GPUs that this has no use for.
        visible = _visible_gpus()
        if device == "cuda" or (device is None and visible):
            _require_gpus(size, visible)
    return ray_actors.Actors(size, device, address, per_node, visible)


def _choose_launcher(launcher: str | None, share_gpus: bool, address: str | None) -> str:
    has_ray = sys.modules.get("ray") is not None or find_spec("ray") is not None
    if launcher is None and address is not None:
        launcher = "ray"
    elif launcher is None and not share_gpus and torchrun.under_torchrun():
        return "torchrun"
    elif launcher is None:
        return "ray" if has_ray and not share_gpus else "spawn"
    if launcher not in LAUNCHERS:
        raise InputError(f"Unknown launcher '{launcher}'. {suggest(launcher, LAUNCHERS)}")
    if launcher != "ray" and address is not None:
        raise InputError(
            f"An address is that of a Ray cluster, which the launcher '{launcher}' does not use. "
            "Leave out one of the two."
        )
    if launcher != "spawn" and share_gpus:
        raise InputError(
            f"The launcher '{launcher}' gives each rank a GPU of its own. "
            "To share, use the launcher 'spawn'."
        )
    if launcher == "ray" and not has_ray:
        raise InputError("Ray is not installed. Install it, or use the launcher 'spawn'.")
    if launcher == "torchrun" and not torchrun.under_torchrun():
        raise InputError(
            "This process was not started by torchrun. Start it so, or use another launcher."
        )
    return launcher


def _is_positive(value: object, *kinds: type) -> bool:
    return isinstance(value, kinds) and not isinstance(value, bool) and value > 0  # type: ignore[operator]


def _visible_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _require_gpus(needed: int, visible: int) -> None:
    if needed > visible:
        mend = "Use fewer devices, or" if visible else "Check the driver and torch's build, or"
        raise InputError(
            f"This run needs {several(needed, 'GPU')}, but torch sees {visible}. "
            f"{mend} use the device 'cpu'."
        )


def start_workers(size: int, **options: Any) -> Pool:
    """`options` are those of `start_pool`."""
    from piper.runtime.backends import current_backends
    from piper.runtime.worker import Worker

    return start_pool(functools.partial(Worker, backends=current_backends()), size, **options)
