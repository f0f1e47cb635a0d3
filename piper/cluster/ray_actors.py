"""Keepers under Ray actors: one actor for each node, which holds that node's devices."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray
import ray._private.state
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from piper.cluster import boot, ray_cluster
from piper.cluster.crew import Ending, Layout, Site, devices_on_node
from piper.cluster.placement import place
from piper.errors import InputError, several

# Ray takes a moment to notice that the devices of a pool that has just closed are free.
_RELEASE_SECONDS = 3.0
_RESERVE_SECONDS = 20.0
_LEAVE_SECONDS = 5.0
_NODE_LABEL = "ray.io/node-id"
# A bundle must ask for something.
_TOKEN_RESOURCES = {"memory": 2.0**20}


class Actors:
    """The `Crew` that runs on Ray. With no `device`, it takes GPUs if the cluster has any.

    `visible_gpus` is for a private Ray, should one have to be started.
    """

    def __init__(
        self,
        size: int,
        device: str | None,
        address: str | None,
        devices_per_node: int | None,
        visible_gpus: int,
    ) -> None:
        self._size, self._device, self._address = size, device, address
        self._devices_per_node, self._visible_gpus = devices_per_node, visible_gpus
        self._job: object = None
        self._bundles: list[dict[str, float]] = []
        self._group: Any = None
        self._actors: list[Any] = []
        self._lives: list[Any] = []
        self._connection = contextlib.ExitStack()

    def reserve(self) -> Layout:
        scratch = self._connection.enter_context(
            ray_cluster.connected(self._address, self._visible_gpus)
        )
        self._job = _current_job()
        home = ray.get_runtime_context().get_node_id()
        nodes = [node for node in ray.nodes() if node["Alive"]]
        nodes.sort(key=lambda node: (node["NodeID"] != home, node["NodeManagerAddress"]))
        has_gpus = any(node["Resources"].get("GPU") for node in nodes)
        on_gpus = self._device == "cuda" or (self._device is None and has_gpus)
        alone = self._address is None and len(nodes) == 1
        if alone and not on_gpus:  # on one's own machine, ranks may outnumber cores
            shares, self._bundles = [(0, self._size)], [_TOKEN_RESOURCES]
        else:
            resource = "GPU" if on_gpus else "CPU"
            shares = self._shares(nodes, resource, None if alone else self._devices_per_node)
            self._bundles = [{resource: count} for _, count in shares]
        self._reserve([nodes[node]["NodeID"] for node, _ in shares])
        firsts = itertools.accumulate((count for _, count in shares), initial=0)
        sites = [
            Site(range(first, first + count), at, devices_on_node(count, count * on_gpus))
            for at, (first, (_, count)) in enumerate(zip(firsts, shares, strict=False))
        ]
        return Layout(sites, None if alone else ray.util.get_node_ip_address(), scratch)

    def start(self, invitations: Sequence[dict[str, Any]]) -> None:
        template = ray.remote(_actor_class())
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        for at, (bundle, invitation) in enumerate(zip(self._bundles, invitations, strict=True)):
            actor = template.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, at),
            ).remote()
            self._actors.append(actor)
            order = listed if invitation["near"] else []
            self._lives.append(actor.keep.remote(boot.__file__, invitation, order))

    def ending(self, site: int, timeout_seconds: float) -> Ending | None:
        if _current_job() != self._job:  # using an actor now would start a new Ray
            return Ending("the program shut Ray down")
        try:
            return Ending(ray.get(self._lives[site], timeout=timeout_seconds))
        except GetTimeoutError:
            return None
        except RayError as error:
            if isinstance(error, OutOfMemoryError) or "running low on memory" in str(error):
                return Ending("Ray killed it, as its node was low on memory", out_of_memory=True)
            return Ending("Ray reports: " + " ".join(str(error).strip().splitlines()[-1:]))

    def stop(self) -> None:
        with self._connection:
            if self._group is not None and _current_job() == self._job:
                # Ray waits for a head node that is cut off, and frees all when the driver leaves.
                releasing = threading.Thread(target=self._release, daemon=True)
                releasing.start()
                releasing.join(_LEAVE_SECONDS)

    def _release(self) -> None:
        with contextlib.suppress(Exception):
            for actor in self._actors:
                ray.kill(actor)
            ray.util.remove_placement_group(self._group)
        self._actors, self._lives, self._group = [], [], None

    def _shares(self, nodes: list[Any], resource: str, run: int | None) -> list[tuple[int, int]]:
        """Refuse at once what Ray would wait for without end."""
        need = f"This run needs {several(self._size, resource)}"
        if run is not None and run < self._size:
            need += f", {run} to a node"
        elif run is not None:
            need += " on one node"
        totals = [int(node["Resources"].get(resource, 0)) for node in nodes]
        if not (ideal := place(self._size, run, totals)):
            mends = "Use fewer devices" + (" or a smaller devices_per_node" if run else "")
            raise InputError(f"{need}, but Ray has {_census(totals)}. {mends}, or add nodes.")
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            available = ray._private.state.available_resources_per_node()
            free = [int(available.get(node["NodeID"], {}).get(resource, 0)) for node in nodes]
            shares = place(self._size, run, free)
            if shares == ideal or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if shares:
            return shares
        raise InputError(
            f"{need}, but of Ray's {sum(totals)} only {_census(free)} are free. "
            "Close the trainers or actors that hold the others."
        )

    def _reserve(self, node_ids: list[str]) -> None:
        selectors = [{_NODE_LABEL: node_id} for node_id in node_ids]
        self._group = ray.util.placement_group(self._bundles, bundle_label_selector=selectors)
        if not self._group.wait(_RESERVE_SECONDS):
            raise InputError(
                f"Ray did not grant the devices within {_RESERVE_SECONDS:g} s. Another job has "
                "just taken them, or a node is down: see `ray status`."
            )


def _census(counts: list[int]) -> str:
    held = [count for count in counts if count]
    if len(held) < 2:
        return str(sum(held))
    kinds = sorted(set(held), reverse=True)
    parts = (f"{several(held.count(kind), 'node')} with {kind}" for kind in kinds)
    return f"{sum(held)} ({', '.join(parts)})"


def _actor_class() -> type:
    # A local class is sent by value, so that an actor need not import `piper`.
    class PiperNode:
        def keep(self, boot_path: str, invitation: dict[str, Any], order: list[str]) -> str:
            import runpy
            import socket
            from importlib.util import find_spec
            from pathlib import Path

            if not Path(boot_path).exists():
                if (installed := find_spec("piper")) is None or installed.origin is None:
                    return f"Piper is not installed on the host {socket.gethostname()}"
                boot_path = str(Path(installed.origin).parent / "cluster/boot.py")
            if gpus := [str(gpu) for gpu in ray.get_gpu_ids()]:
                # Each worker sees them all, since NCCL copies directly only to a GPU that it sees.
                ordered = [gpu for gpu in order if gpu in gpus]
                ordered += sorted(set(gpus) - set(order), key=lambda gpu: (len(gpu), gpu))
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ordered)
            script = runpy.run_path(boot_path)
            return script["await_keeper"](script["start_keeper"](invitation))

    return PiperNode


def _current_job() -> object:
    """Give a value that changes whenever this process leaves or joins a cluster."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()
