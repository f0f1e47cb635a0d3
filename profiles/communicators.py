"""The device memory that NCCL holds for the communicators of a plan."""

import numpy as np

from piper.ir.buffer import Channel
from piper.ir.plan import Program
from piper.ir.traffic import Use
from profiles.cluster import Cluster, Room
from profiles.format import Communicator

# NCCL's memory goes with its SMs, of which a collective over NVLink takes at least 16. A light
# communicator has one. One that runs no collectives is charged as much for its own tables.
_LIGHT_SHARE = 1 / 16


def communicator_bytes(figures: Communicator, use: Use, near_peers: int, far_peers: int) -> float:
    """What one communicator holds on a device with so many peers in its node and outside it."""
    full = use.collectives and not use.light
    held = figures.collective_bytes.value * (1 if full else _LIGHT_SHARE)
    if directions := 2 if use.all_to_all else use.sends + use.receives:
        held += figures.peer_bytes.value * near_peers * directions / 2
        held += figures.remote_bytes.value * (far_peers > 0)
    return held


def room_for(program: Program, cluster: Cluster) -> Room:
    """How the memory divides on the device of `program` whose communicators hold the most."""
    return cluster.room(_most_bytes(program, cluster))


def _most_bytes(program: Program, cluster: Cluster) -> int:
    figures = cluster.profile.network.communicator
    if figures == Communicator():
        return 0
    # The channels between two plans share their members.
    peers: dict[int, set[int]] = {}

    def held(channel: Channel, use: Use) -> float:
        if not (use.all_to_all or use.sends or use.receives):
            return communicator_bytes(figures, use, 0, 0)
        if (key := id(channel.members)) not in peers:
            peers[key] = _near_peers(channel, cluster.devices_per_node)
        return max(communicator_bytes(figures, use, n, channel.size - 1 - n) for n in peers[key])

    return round(max(sum(held(*used) for used in plan.uses.items()) for plan in program.plans))


def _near_peers(channel: Channel, devices_per_node: int) -> set[int]:
    """The least and the greatest number of its group's members that share a device's node."""
    nodes = np.asarray(channel.members) // devices_per_node
    if channel.size == 2:
        near = nodes[:, 0] == nodes[:, 1]
        return {int(near.min()), int(near.max())}
    groups = np.arange(len(nodes))[:, None] * (nodes.max() + 1)
    counts = np.unique(groups + nodes, return_counts=True)[1]
    return {int(counts.min()) - 1, int(counts.max()) - 1}
