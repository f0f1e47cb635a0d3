"""All that the scheduler knows of a model and its hardware."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple


class PassCost(NamedTuple):
    """One pass of one microbatch through one stage.

    `exposed_seconds` is the part of `seconds` in which it waits for communication that another
    pass could hide. Memory rises by `peak_bytes` while it runs, and has changed by `kept_bytes`
    when it ends.
    """

    seconds: float
    kept_bytes: float = 0
    peak_bytes: float = 0
    exposed_seconds: float = 0.0


class Stage(NamedTuple):
    """`hop_seconds` is the time of a message to or from the next stage. For `link_seconds` of that
    it fills its sender's link, and the rank's later messages queue behind it.

    `reduce_seconds` is the time that the stage's gradients take to reduce, once they are complete.
    """

    rank: int
    forward: PassCost
    backward: PassCost
    backward_input: PassCost
    backward_weight: PassCost
    hop_seconds: float = 0.0
    reduce_seconds: float = 0.0
    link_seconds: float = 0.0

    @property
    def costs(self) -> dict[str, PassCost]:
        return {
            "F": self.forward,
            "B": self.backward,
            "BI": self.backward_input,
            "BW": self.backward_weight,
        }


class Lane(NamedTuple):
    """Microbatches that take the same way, on which stage `s` lies on rank `homes[s]`."""

    microbatches: range
    homes: tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    """A chain of stages. Passes may take `room_bytes[rank]` at their peak.

    Between passes, a rank may keep the activations of `in_flight` microbatches through all of its
    stages. If `mirrored`, half of the microbatches pass the ranks in reverse, as in DualPipe.

    If `staggered`, no rank waits for the others between steps, as in Qi et al.'s "Zero Bubble
    Pipeline Parallelism". A step then takes as long as the longest span of a rank's own passes.
    """

    stages: tuple[Stage, ...]
    microbatches: int
    room_bytes: tuple[float, ...]
    in_flight: float = math.inf
    mirrored: bool = False
    staggered: bool = False

    @property
    def ranks(self) -> int:
        return len(self.room_bytes)

    @property
    def lanes(self) -> list[Lane]:
        homes = tuple(stage.rank for stage in self.stages)
        if not self.mirrored:
            return [Lane(range(self.microbatches), homes)]
        half = (self.microbatches + 1) // 2
        reverse = tuple(self.ranks - 1 - rank for rank in homes)
        return [Lane(range(half), homes), Lane(range(half, self.microbatches), reverse)]

    def busy_seconds(self, rank: int) -> float:
        """A rank's work in a step, with whole backward passes and no overlap."""
        return sum(
            len(lane.microbatches) * (stage.forward.seconds + stage.backward.seconds)
            for lane in self.lanes
            for stage, home in zip(self.stages, lane.homes, strict=True)
            if home == rank
        )

    def least_seconds(self) -> float:
        """No rank is done before its first input has come and it has done all its computing."""
        starts, works = [math.inf] * self.ranks, [0.0] * self.ranks
        for lane in self.lanes:
            reached = 0.0
            for stage, rank in zip(self.stages, lane.homes, strict=True):
                f, b, bi, bw = (c.seconds - c.exposed_seconds for c in stage.costs.values())
                works[rank] += len(lane.microbatches) * (f + min(b, bi + bw))
                starts[rank] = min(starts[rank], reached)
                reached += stage.forward.seconds + stage.hop_seconds
        if self.staggered:
            return max(works)
        return max(start + work for start, work in zip(starts, works, strict=True))

    def cost_directives(self) -> list[dict[str, Any]]:
        """An order without slack keeps its pace only if lowering places messages by its times."""
        return [
            {
                "op": "cost",
                "filter": {"PP": at},
                "seconds": {name: _rounded(cost.seconds) for name, cost in stage.costs.items()},
                "hop_seconds": _rounded(stage.hop_seconds),
            }
            for at, stage in enumerate(self.stages)
        ]

    def most_kept_bytes(self, rank: int) -> float:
        one = sum(stage.forward.kept_bytes for stage in self.stages if stage.rank == rank)
        # Sums taken in another order round otherwise.
        return self.in_flight * one * (1 + 1e-9) if one else math.inf


def overlapped_seconds(first: PassCost, second: PassCost) -> float:
    """The time of a slot of two, in which each computes while the other communicates."""
    exposed = first.exposed_seconds + second.exposed_seconds
    return max(first.seconds, second.seconds, exposed, first.seconds + second.seconds - exposed)


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.6g}")
