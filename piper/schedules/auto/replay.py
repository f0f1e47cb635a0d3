"""Estimate an order's time and memory from the costs of its stages."""

from collections.abc import Sequence
from dataclasses import dataclass

from piper.errors import PlanError
from piper.schedules.auto.workload import Stage, Workload, overlapped_seconds
from piper.schedules.slots import Slot

Order = Sequence[Sequence[Slot]]
"""For each rank, its slots."""


@dataclass(frozen=True)
class OrderEstimate:
    """`seconds` ends with the last reduction of gradients. The rest are by rank: the time from its
    first pass to the end of its last, the most that it holds, and the most between two slots."""

    seconds: float
    span_seconds: tuple[float, ...]
    peak_bytes: tuple[float, ...]
    kept_bytes: tuple[float, ...]

    def keeps_in_flight(self, workload: Workload) -> bool:
        return all(kept <= workload.most_kept_bytes(r) for r, kept in enumerate(self.kept_bytes))

    def fits(self, workload: Workload) -> bool:
        pairs = zip(self.peak_bytes, workload.room_bytes, strict=True)
        return self.keeps_in_flight(workload) and all(peak <= room for peak, room in pairs)


def replay(workload: Workload, order: Order) -> OrderEstimate:
    """Start each slot as soon as its rank is free and its inputs have come."""
    stages, count = workload.stages, len(workload.stages)
    costs = [stage.costs for stage in stages]
    arrivals: dict[str, list[list[float | None]]] = {
        way: [[None] * workload.microbatches for _ in range(count + 1)] for way in "FB"
    }
    values, gradients = arrivals["F"], arrivals["B"]
    # A rank's own order sees to it that these come after what they need.
    at_once: list[float | None] = [0.0] * workload.microbatches
    values[0] = gradients[count - 1] = at_once
    arrivals["BI"], arrivals["BW"] = gradients, [at_once] * count
    ranks = [_ReplayedRank(slots) for slots in order]
    waiting = ranks
    while waiting:
        moved = False
        for rank in waiting:
            slots, at, clock = rank.slots, rank.at, rank.clock
            while at < len(slots):
                slot = slots[at]
                stage, mb, pass_ = slot[0]
                ready, cost = arrivals[pass_][stage][mb], costs[stage][pass_]
                if ready is None:
                    break
                seconds, kept, peak, _ = cost
                if len(slot) > 1:
                    stage, mb, pass_ = slot[1]
                    also, mate = arrivals[pass_][stage][mb], costs[stage][pass_]
                    if also is None:
                        break
                    ready, seconds = max(ready, also), overlapped_seconds(cost, mate)
                    kept, peak = (
                        kept + mate.kept_bytes,
                        max(mate.peak_bytes, peak + mate.kept_bytes),
                    )
                if not at:
                    rank.start = ready
                clock = (max(ready, clock)) + seconds
                rank.hold(kept, peak)
                for stage, mb, pass_ in slot:
                    if pass_ == "F":
                        values[stage + 1][mb] = rank.send(stages[stage], clock)
                        continue
                    if pass_ != "BW" and stage:
                        gradients[stage - 1][mb] = rank.send(stages[stage - 1], clock)
                    if pass_ != "BI":
                        rank.last_sums[stage] = clock - seconds
                at, moved = at + 1, True
            rank.at, rank.clock = at, clock
        if not moved:
            raise PlanError("The order that is being estimated deadlocks.")
        waiting = [rank for rank in reversed(waiting) if rank.at < len(rank.slots)]
    return OrderEstimate(
        max(rank.end(workload) - rank.start * workload.staggered for rank in ranks),
        tuple(rank.clock - rank.start for rank in ranks),
        tuple(rank.peak for rank in ranks),
        tuple(rank.most_kept for rank in ranks),
    )


class _ReplayedRank:
    """`last_sums` has, for each stage, the start of its last weight gradient."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots, self.at = slots, 0
        self.start = self.clock = self.kept = self.most_kept = self.peak = 0.0
        self.last_sums: dict[int, float] = {}
        self._link_free = 0.0

    def send(self, hop: Stage, ready: float) -> float:
        """When a message arrives."""
        if hop.link_seconds:
            ready = max(ready, self._link_free)
            self._link_free = ready + hop.link_seconds
        return ready + hop.hop_seconds

    def hold(self, kept: float, peak: float) -> None:
        if self.kept + peak > self.peak:
            self.peak = self.kept + peak
        self.kept += kept
        if self.kept > self.most_kept:
            self.most_kept = self.kept

    def end(self, workload: Workload) -> float:
        """A stage's buckets are reduced one after another, from the start of that pass."""
        reduced = 0.0
        for stage, start in sorted(self.last_sums.items(), key=lambda item: item[1]):
            reduced = max(reduced, start) + workload.stages[stage].reduce_seconds
        return max(self.clock, reduced)
