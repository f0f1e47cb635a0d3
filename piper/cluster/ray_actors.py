"""The Ray launcher: a placement group, with an actor for each worker and each node's agent."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util import placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from piper.cluster import imports, ray_cluster
from piper.cluster.agent import NodeAgent
from piper.cluster.rendezvous import Assignment, Gone, Launch, tcp_store
from piper.cluster.server import WorkerServer
from piper.cluster.wire import Frames, decode
from piper.errors import InputError, RunError, several

# Ray takes a moment to free the devices of a pool that has just closed.
_RELEASE_SECONDS, _RESERVE_SECONDS, _START_SECONDS = 3.0, 20.0, 600.0


class Actors:
    """`Peers` that are Ray actors."""

    def __init__(self, actors: list[Any]) -> None:
        self._actors, self._pending = actors, dict[Any, int]()

    def send(self, index: int, request: Frames) -> None:
        if ray.is_initialized():  # or else using an actor would start a new Ray
            self._pending[self._actors[index].answer.remote(request)] = index

    def receive(self, timeout_seconds: float) -> dict[int, Any]:
        if not ray.is_initialized():
            return dict.fromkeys(range(len(self._actors)), Gone("the program shut Ray down"))
        calls = list(self._pending)
        ready, _ = ray.wait(calls, num_returns=len(calls), timeout=timeout_seconds)
        return {self._pending.pop(call): _reply(call) for call in ready}


def _reply(call: Any) -> Any:
    try:
        return decode(ray.get(call))
    except RayError as error:
        if "running low on memory" in str(error):
            return Gone("Ray killed it, as its node was low on memory", out_of_memory=True)
        return Gone("Ray reports: " + str(error).strip().splitlines()[-1].partition(". ")[0])


@contextlib.contextmanager
def launch(
    size: int, device: str | None, per_node: int | None, address: str | None, local_gpus: int
) -> Iterator[Launch]:
    """With no `device`, take GPUs if the cluster has any. `local_gpus` is for a private Ray."""
    with ray_cluster.connected(address, local_gpus), contextlib.ExitStack() as cleanup:
        home = ray.get_runtime_context().get_node_id()
        hosts = {n["NodeID"]: n["NodeManagerAddress"] for n in ray.nodes() if n["Alive"]}
        on_gpus = device == "cuda" or (device is None and "GPU" in ray.cluster_resources())
        alone = address is None and len(hosts) == 1
        # On one's own machine ranks may outnumber cores, so there each reserves a byte of memory.
        resource = "GPU" if on_gpus else "memory" if alone else "CPU"
        group = _reserve(size, resource, None if alone else per_node, cleanup)
        workers: dict[str, list[Any]] = {}
        agents: dict[str, Any] = {}
        for index, node in sorted(placement_group_table(group)["bundles_to_node_id"].items()):
            within = {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index)}
            share = {"num_cpus": int(resource == "CPU"), "num_gpus": int(on_gpus)}
            count = int(group.bundle_specs[index][resource])
            workers.setdefault(node, []).extend(_actor(**within, **share) for _ in range(count))
            agents[node] = agents.get(node) or _actor(**within)
        # Only the last run of `per_node` ranks may be short.
        nodes = sorted(workers, key=lambda n: (len(workers[n]) % (per_node or 1), n != home))
        ranks, name, is_remote = [], f"piper-{group.id.hex()}", nodes != [home]
        file = f"{_folder(name)}/store"
        store = cleanup.enter_context(tcp_store(hosts[home])) if is_remote else file
        started = [_start_node(agents[n], workers[n], name, n != home and store) for n in nodes]
        for at, node in enumerate(nodes):
            _await_node(started[at], hosts[node])
            devices = (f"cuda:{gpu}" if on_gpus else "cpu" for gpu in range(len(workers[node])))
            ranks += [Assignment(at, at, d, hosts[node] if is_remote else None) for d in devices]
        everyone = Actors([worker for node in nodes for worker in workers[node]])
        yield Launch(ranks, store, everyone, Actors([agents[node] for node in nodes]))


def _reserve(size: int, resource: str, per_node: int | None, cleanup: contextlib.ExitStack) -> Any:
    """Make a bundle of each run of `per_node` ranks, and refuse what Ray could never grant."""
    run, need = min(per_node or 1, size), f"This run needs {several(size, resource)}"
    need += "" if run == 1 else " on one node" if run == size else f", {run} to a node"
    totals = [int(n["Resources"].get(resource, 0)) for n in ray.nodes() if n["Alive"]]
    if sum(totals) < size or sum(total // run for total in totals) < size // run:
        raise InputError(
            f"{need}, but Ray has {sum(totals)}, at most {max(totals)} on a node. "
            "Use fewer devices or a smaller devices_per_node, or add nodes."
        )
    bundles = [{resource: min(run, size - first)} for first in range(0, size, run)]
    group = ray.util.placement_group(bundles, "SPREAD" if per_node else "PACK")
    cleanup.callback(_release, group)
    if not group.wait(_RELEASE_SECONDS):
        free = int(ray.available_resources().get(resource, 0))
        if free < size or not group.wait(_RESERVE_SECONDS):
            raise InputError(
                f"{need}, but of Ray's {sum(totals)} only {free} are free. Close the trainers or "
                "actors that hold the others: see `ray status`."
            )
    return group


def _release(group: Any) -> None:
    if ray.is_initialized():  # removing the group ends its actors
        removing = threading.Thread(target=remove_placement_group, args=(group,), daemon=True)
        removing.start()
        removing.join(ray_cluster.REACH_SECONDS)


def _start_node(agent: Any, workers: list[Any], name: str, driver: Any) -> Any:
    order = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")

    def serve(actor: Any, *held: list[Any]) -> int:
        # Each worker sees all of the node's, since NCCL copies directly only to a GPU that it sees.
        if gpus := sorted((str(gpu) for own in held for gpu in own), key=lambda g: (len(g), g)):
            gpus = [gpu for gpu in order if gpu in gpus] if {*gpus} <= {*order} else gpus
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        Path(_folder(name)).mkdir(0o700, exist_ok=True)
        actor.server = WorkerServer(_folder(name))
        return os.getpid()

    def watch(actor: Any, *pids: int) -> None:
        actor.server = NodeAgent(pids, _folder(name), lambda: [*map(ray.kill, workers)])
        if driver:
            threading.Thread(target=actor.server.end_if_cut_off, args=[driver], daemon=True).start()

    held = [worker.apply.remote(lambda _: ray.get_gpu_ids()) for worker in workers]
    return agent.apply.remote(watch, *(worker.apply.remote(serve, *held) for worker in workers))


def _await_node(started: Any, host: str) -> None:
    try:
        ray.get(started, timeout=_START_SECONDS)
    except RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise RunError(
            f"The workers on {host} did not start: {cause}\nIs Piper installed there?"
        ) from None


def _folder(name: str) -> str:
    return f"{ray.get_runtime_context().get_temp_dir()}/{name}"


def _actor(**options: Any) -> Any:
    return _actor_class().options(**options).remote(str(imports.ROOT))


@functools.cache
def _actor_class() -> Any:
    @ray.remote(num_cpus=0)
    class PiperActor:  # a local class travels by value, so it can say where `piper` is first
        server: Any

        def __init__(self, root: str) -> None:
            sys.path.insert(0, root)

        def apply(self, function: Callable[..., Any], *args: Any) -> Any:
            return function(self, *args)

        def answer(self, request: Frames) -> Frames:
            return self.server.answer(request)

    return PiperActor
