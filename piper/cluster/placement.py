"""Which real node gets which ranks."""

from collections.abc import Sequence


def place(size: int, devices_per_node: int | None, room: Sequence[int]) -> list[tuple[int, int]]:
    """Give (index into `room`, count of ranks) in the order of the ranks, or nothing if none fits.

    Each run of `devices_per_node` ranks stays on one node, and has it to itself if there are nodes
    enough. With no such count, the ranks take as few nodes as they can. Earlier nodes win ties.
    """
    if devices_per_node is None:
        return _packed(size, room)
    runs = [min(devices_per_node, size - first) for first in range(0, size, devices_per_node)]
    counts: dict[int, int] = {}
    for run in runs:
        fitting = [node for node, free in enumerate(room) if free - counts.get(node, 0) >= run]
        if not fitting:
            return []
        node = min(fitting, key=lambda node: counts.get(node, 0))
        counts[node] = counts.get(node, 0) + run
    # Only the last run may be short, and the runs of a node are consecutive.
    return sorted(counts.items(), key=lambda item: bool(item[1] % devices_per_node))


def _packed(size: int, room: Sequence[int]) -> list[tuple[int, int]]:
    placed: list[tuple[int, int]] = []
    for node in sorted(range(len(room)), key=lambda node: -min(room[node], size)):
        if count := min(room[node], size - sum(count for _, count in placed)):
            placed.append((node, count))
    return placed if sum(count for _, count in placed) == size else []
