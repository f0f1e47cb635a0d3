"""What a probe lacks: the messages between a pipeline's stages, and what they cost the passes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from piper.ir.instructions import COMPUTE_STREAM
from piper.ir.mesh import Mesh, Numbers
from piper.ir.traffic import Use
from piper.schedules.auto.workload import PassCost, Stage
from piper.schedules.strategy import Strategy
from profiles import Cluster
from profiles.collectives import Spread, TransferCost, transfer_cost
from profiles.communicators import communicator_bytes
from tune.estimates.reading import LayerCosts, Probe

_ROUNDS = 3
# In these a rank waits for its messages, so they seldom meet its collectives.
_IN_TURNS = ("1f1b", "interleaved_1f1b", "zerobubble")


@functools.lru_cache(maxsize=1024)
def placement(mesh: Mesh, devices_per_node: int) -> tuple[int, bool]:
    """How many devices of a pipeline rank share a node, and whether the pipeline leaves it."""
    on_first_node = mesh.stages() < devices_per_node
    near = int(on_first_node[0].sum()) if mesh["pp"] > 1 else devices_per_node
    if far := not on_first_node[-1, 0]:
        # Where the ranks do not fill nodes evenly, some have their devices on two.
        near = near if near == devices_per_node else math.gcd(near, devices_per_node)
    return near, far


def pipeline_bytes(cluster: Cluster, strategy: Strategy) -> int:
    """The memory of the pipeline's communicators on an inner rank."""
    if strategy.pp == 1:
        return 0
    _, far = placement(strategy.mesh, cluster.reach(strategy.devices))
    messages = [Use(sends=True), Use(receives=True)] * min(strategy.pp - 1, 2)
    uses = [Use(collectives=True, light=True), *messages]  # the first is for the step's totals
    communicator = cluster.profile.network.communicator
    return round(sum(communicator_bytes(communicator, use, not far, far) for use in uses))


def stages_of(
    cluster: Cluster,
    strategy: Strategy,
    probe: Probe,
    homes: Sequence[tuple[int, ...]],
    costs: Sequence[LayerCosts],
) -> tuple[Stage, ...]:
    """The stages of these `costs`, with their messages."""
    ranks, interference = [home[0] for home in homes], cluster.profile.interference
    pairs, stream = [*itertools.pairwise(ranks)], strategy.streams.get("pp")
    hops = [_hop(cluster, strategy.mesh, *pair, probe.boundary_bytes) for pair in pairs]
    slowed = interference.communication.value
    loads = _loads(cluster, strategy, ranks, costs, [hop.inter_seconds * slowed for hop in hops])
    moving = [
        hop.seconds * slowed + hop.inter_seconds * max(loads[rank].rivals for rank in pair)
        for hop, pair in zip(hops, pairs, strict=True)
    ]
    turns = [*(min(loads[rank].turns for rank in pair) for pair in pairs), 1.0]
    # For about half of its time a message runs beside matmuls, and takes SMs unless it has its own.
    lost = 0.0 if strategy.reserved_sms else 1 - 1 / interference.matmul.value
    mirrored = _mirrored_seconds(cluster, strategy, probe) if len(homes[0]) > 1 else 0.0
    stages = []
    sides = zip([0.0, *moving], [*moving, 0.0], [*hops, TransferCost()], turns, strict=True)
    for rank, cost, (before, after, hop, turn) in zip(ranks, costs, sides, strict=True):
        crowded, both = cost.network_seconds / 2 * loads[rank].messages, before + after
        *sending, bw = cost.passes
        f, b, bi = (
            _longer(
                each,
                crowded
                + (both if stream == COMPUTE_STREAM else lost * min(both / 2, each.seconds)),
            )
            for each in sending
        )
        # On one stream, a rank's sends queue behind its receives too.
        way, link = hop.latency_seconds + after, after * (2 if stream else 1) * turn
        reduce = max(
            probe.reduce_seconds * cost.sync_seconds / (probe.sync_seconds or 1.0),
            mirrored * cost.state_bytes / probe.state_bytes,
        )
        stages.append(Stage(rank, f, b, bi, bw, way, reduce, link))
    return tuple(stages)


class _Load(NamedTuple):
    """The shares of the time for which a rank's NIC has `messages`, and has `rivals` of the rank's
    own messages: its collectives, and the messages of other ranks. Where they take `turns` instead,
    the next message follows after so many times a message's time."""

    messages: float = 0.0
    rivals: float = 0.0
    turns: float = 1.0


def _loads(
    cluster: Cluster,
    strategy: Strategy,
    ranks: Sequence[int],
    costs: Sequence[LayerCosts],
    hop_seconds: Sequence[float],
) -> list[_Load]:
    """Messages and collectives that meet on a NIC slow each other, and so meet for longer still."""
    if not any(hop_seconds):
        return [_Load()] * strategy.pp

    def by_rank(seconds: Sequence[float]) -> Any:
        return np.bincount(ranks, seconds)

    nodes = _nodes(strategy.mesh, cluster.reach(strategy.devices))[:, 0]
    own = by_rank([0.0, *hop_seconds]) + by_rank([*hop_seconds, 0.0])
    sent, network = np.bincount(nodes, own)[nodes], by_rank([c.network_seconds for c in costs])
    busy = by_rank([sum(p.seconds - p.exposed_seconds for p in c.passes[:2]) for c in costs])
    if strategy.schedule in _IN_TURNS:
        turns = (sent + network) / np.where(own, own, np.inf)
        return [_Load(turns=max(each, 1.0)) for each in turns.tolist()]
    messages = collectives = np.zeros(strategy.pp)
    for _ in range(_ROUNDS):
        period = max((sent + network).max(), (busy + network * messages).max())
        collectives, messages = (
            np.minimum(network * (1 + messages) / period, 1.0),
            np.minimum(sent * (1 + collectives) / period, 1.0),
        )
    rivals = collectives + messages * (1 - own / np.where(sent, sent, 1.0))
    return [*map(_Load, messages.tolist(), rivals.tolist())]


def _longer(cost: PassCost, seconds: float) -> PassCost:
    return cost._replace(seconds=cost.seconds + seconds) if seconds else cost


@functools.lru_cache(maxsize=256)
def _nodes(mesh: Mesh, reach: int) -> Numbers:
    return mesh.stages() // reach


def _hop(cluster: Cluster, mesh: Mesh, sender: int, receiver: int, nbytes: int) -> TransferCost:
    if sender == receiver:
        return TransferCost()
    reach = cluster.reach(mesh.devices)
    leaving = _leaving(mesh, reach, sender, receiver)
    intra = min(placement(mesh, reach)[0], cluster.intra_node().devices_per_link)
    inter, far = min(leaving or 1, cluster.inter_node.devices_per_link), leaving > 0
    return transfer_cost(cluster, "p2p", nbytes, Spread(2, 1 + far, 2 - far, intra, inter))


@functools.lru_cache(maxsize=8192)
def _leaving(mesh: Mesh, reach: int, sender: int, receiver: int) -> int:
    """The most devices of one node whose messages between these ranks leave it."""
    sources, targets = _nodes(mesh, reach)[[sender, receiver]]
    return int(np.bincount(sources[sources != targets], minlength=1).max())


def _mirrored_seconds(cluster: Cluster, strategy: Strategy, probe: Probe) -> float:
    """To add up the probe's gradients with those of a second copy, at the pipeline's other end."""
    near, far = placement(strategy.mesh, cluster.reach(strategy.devices))
    each = max(near // strategy.tp, 1)
    intra = min(near, cluster.intra_node().devices_per_link)
    inter = min(near, cluster.inter_node.devices_per_link) if far else 1
    spread = Spread(2 * each, 1 + far, (2 - far) * each, intra, inter)
    whole = transfer_cost(cluster, "all_reduce", probe.gradient_bytes, spread).total_seconds
    # ZeRO scatters the gradients, and gathers weights of half their size.
    return whole * (0.75 if strategy.zero else 1.0)
