"""How a pool's ranks lie on its nodes, and which groups of them are timed."""

from collections import Counter
from typing import Any, NamedTuple, Self

from piper.cluster.pool import Pool
from piper.errors import InputError
from piper.machine import usable_cores

Group = tuple[int, ...]


class Layout(NamedTuple):
    """Each of `nodes` has `per_node` consecutive ranks, with `threads` of its `cores` each."""

    nodes: int
    per_node: int
    cores: int
    threads: int
    on_cpu: bool

    @classmethod
    def of(cls, pool: Pool) -> Self:
        counts = list(Counter(placement.node for placement in pool.placements).values())
        if len(set(counts)) > 1:
            raise InputError(
                f"The nodes hold {', '.join(map(str, counts))} of the {pool.size} ranks, but a "
                "profile's nodes are all alike. Give --ranks and --nodes that divide evenly."
            )
        cores = min(pool.call("apply", [(_cores,)] * pool.size))
        return cls(
            len(counts), counts[0], cores, pool.placements[0].threads, pool.device_type == "cpu"
        )

    @property
    def busy(self) -> int:
        """The ranks that compute at once. The simulator adds the cost of sharing a core."""
        crowded = self.on_cpu and self.per_node > self.cores
        return self.cores if crowded else self.nodes * self.per_node

    def groups(self) -> list[Group]:
        """Within the first node; then one rank a node, and whole nodes, on two nodes and on all."""
        sizes = sorted({2, *(() if self.on_cpu else (4, 8)), self.per_node})
        groups = [tuple(range(size)) for size in sizes if size <= self.per_node]
        for nodes in sorted({min(2, self.nodes), self.nodes}):
            ranks = range(nodes * self.per_node)
            groups += [tuple(ranks[:: self.per_node]), tuple(ranks)]
        return [group for group in dict.fromkeys(groups) if len(group) > 1]

    def crossing_pairs(self) -> tuple[Group, ...]:
        """Each rank of the first node with its counterpart on the second."""
        return tuple((rank, rank + self.per_node) for rank in range(self.per_node))

    def span(self, group: Group) -> int:
        return len({rank // self.per_node for rank in group})


def _cores(worker: Any) -> int:
    return usable_cores()
