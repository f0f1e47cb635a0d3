"""Build an order by playing the step through, and choosing whenever a rank falls free.

Forward passes and input gradients lie on the path of a microbatch, so other ranks wait for them.
They go by due time. Weight gradients hold up no one: they fill gaps, and make room in memory (the
idea of Qi et al., "Zero Bubble Pipeline Parallelism").
"""

import heapq
import itertools
from collections import deque
from math import inf
from operator import attrgetter
from typing import NamedTuple

from piper.schedules.auto.workload import Lane, PassCost, Workload, overlapped_seconds
from piper.schedules.slots import Slot, Task

_DUE = attrgetter("due")


class Policy(NamedTuple):
    """How a rank chooses.

    Microbatches are due one period apart, the time that the busiest rank needs for each. A pass is
    due `lead` times as long after its microbatch as it takes to reach that pass in an empty
    pipeline, so a higher `lead` keeps more microbatches under way.

    A rank waits for a more urgent pass if the wait is under `patience` times the length of what it
    could start. With `level`, a weight gradient fills a gap that is too short for it just when
    waiting would make the rank's step the longest of all.

    With `overlap`, a forward and a backward pass share a slot where that saves time. With `fuse`,
    a rank's backward passes stay whole for as long as it has forward passes left.
    """

    lead: float
    patience: float
    level: bool = False
    overlap: bool = False
    fuse: bool = False


def greedy_order(workload: Workload, policy: Policy) -> list[list[Slot]]:
    """An order that cannot deadlock. It keeps to the workload's memory if one microbatch does."""
    step = _Step(workload, policy)
    ranks = [_Rank(step, number) for number in range(workload.ranks)]
    for lane in workload.lanes:
        _lay(step, lane, ranks)
    for rank in ranks:
        rank.share_memory()
    while step.alarms:
        now, number = heapq.heappop(step.alarms)
        if now == ranks[number].alarm:
            ranks[number].choose(now)
    return [rank.slots for rank in ranks]


class _Step:
    """What the ranks share. `longest_seconds` is the most work and idle time of any so far."""

    def __init__(self, workload: Workload, policy: Policy) -> None:
        self.workload, self.policy = workload, policy
        self.alarms = [(0.0, number) for number in range(workload.ranks)]
        self.longest_seconds = 0.0


class _Queue:
    """The microbatches of a lane that have yet to make one stage's forward or backward pass.

    `arrivals` has the times of those whose pass before has begun, and then infinity. The next is
    due at `due`, and may start while its rank holds no more than `most_held`. At most `quota`
    may lie between a forward queue and its `twin`, the stage's backward queue, and `peers` are the
    lane's forward queues on the same rank.
    """

    __slots__ = (
        "arrivals", "cost", "done", "due", "follower", "forward", "hop_seconds", "link_seconds",
        "microbatches", "most_held", "peers", "quota", "rank", "stage", "twin",
    )  # fmt: skip

    def __init__(
        self, rank: "_Rank", stage: int, forward: bool, cost: PassCost, lane: Lane
    ) -> None:
        self.rank, self.stage, self.forward, self.cost = rank, stage, forward, cost
        self.microbatches = lane.microbatches
        self.arrivals = [inf] * (len(lane.microbatches) + 1)
        self.done = 0
        self.due = self.hop_seconds = self.link_seconds = self.most_held = 0.0
        self.quota, self.twin, self.peers = inf, self, [self]
        self.follower: _Queue | None = None


def _lay(step: _Step, lane: Lane, ranks: list["_Rank"]) -> None:
    """Chain queues along the path of a lane's microbatches, and set when each is first due."""
    workload, count = step.workload, len(lane.microbatches)
    placed = [(ranks[lane.homes[at]], at, stage) for at, stage in enumerate(workload.stages)]
    forwards = [_Queue(rank, at, True, stage.forward, lane) for rank, at, stage in placed]
    backwards = [_Queue(rank, at, False, stage.backward_input, lane) for rank, at, stage in placed]
    for queue, twin in zip(forwards, backwards, strict=True):
        queue.twin, queue.peers = twin, [peer for peer in forwards if peer.rank is queue.rank]
        queue.rank.forwards.append(queue)
    forwards[0].arrivals[:-1] = [0.0] * count
    period = max(map(workload.busy_seconds, range(workload.ranks))) / max(count, 1) or 1.0
    for queue, follower in itertools.pairwise([*forwards, *reversed(backwards)]):
        queue.follower = follower
        if queue.stage != follower.stage:
            hop = workload.stages[min(queue.stage, follower.stage)]
            queue.hop_seconds, queue.link_seconds = hop.hop_seconds, hop.link_seconds
        seconds = queue.cost.seconds + queue.hop_seconds
        follower.due = queue.due + step.policy.lead * seconds / period


class _Rank:
    """It next chooses at `alarm`."""

    def __init__(self, step: _Step, number: int) -> None:
        self.slots: list[Slot] = []
        self.forwards: list[_Queue] = []
        self.alarm = self._free = self._link_free = self._held = 0.0
        self._step, self._number = step, number
        self._stages, self._policy = step.workload.stages, step.policy
        self._span_seconds = step.workload.busy_seconds(number)
        self._queues: list[_Queue] = []
        self._put_off: deque[Task] = deque()

    def share_memory(self) -> None:
        """Each stage gets a share in proportion to how long it holds a microbatch."""
        workload, stages = self._step.workload, self._stages
        self._queues = [*(queue.twin for queue in self.forwards), *reversed(self.forwards)]
        own, room = [stages[q.stage] for q in self.forwards], workload.room_bytes[self._number]
        # Whatever is held, there must be room left to run a pass that frees some of it.
        way_out = max(max(s.backward.peak_bytes, s.backward_weight.peak_bytes) for s in own)
        most = min(workload.most_kept_bytes(self._number), room - way_out)
        for queue in self._queues:
            queue.most_held = min(most - queue.cost.kept_bytes, room - queue.cost.peak_bytes)
        trips = [s.forward.seconds + s.backward_input.seconds + 2 * s.hop_seconds for s in stages]
        lives = [sum(trips[queue.stage :]) for queue in self.forwards]
        need = sum(life * s.forward.kept_bytes for life, s in zip(lives, own, strict=True))
        for queue, life in zip(self.forwards, lives, strict=True):
            # A rank's last stage frees its memory soonest, and may have what the others leave.
            if need > 0 and (workload.mirrored or queue is not queue.peers[-1]):
                queue.quota = max(1.0, most * life / need)

    def choose(self, now: float) -> None:
        """Start a slot, or wait."""
        self.alarm = inf
        ready: list[_Queue] = []
        coming: list[_Queue] = []
        cramped = inf
        for queue in self._queues:
            arrival = queue.arrivals[queue.done]
            if arrival == inf or (queue.quota < inf and not _may_run_ahead(queue)):
                continue
            if self._held > queue.most_held:
                if self._put_off:
                    cramped = min(cramped, queue.due)
                    continue
                # The oldest microbatch goes on in any case, so that the step comes to an end.
                if queue.forward and queue.done > queue.peers[0].twin.done:
                    continue
            (ready if arrival <= now else coming).append(queue)
        best = min(ready, key=_DUE) if ready else None
        if cramped < (best.due if best else inf):
            return self._start_weights(now)
        if best and self._policy.overlap and (mate := _mate(best, [*ready, *coming], now)):
            pair = (best, mate) if best.forward else (mate, best)
            return self._start(max(now, mate.arrivals[mate.done]), pair)
        urgent = inf
        for queue in coming:
            if best is None or queue.due < best.due:
                urgent = min(urgent, queue.arrivals[queue.done])
        if best and urgent - now >= self._policy.patience * best.cost.seconds:
            return self._start(now, (best,))
        if self._put_off and self._fills(now, urgent):
            return self._start_weights(now)
        return self.wake(urgent)

    def wake(self, time: float) -> None:
        if self._free <= time < self.alarm:
            self.alarm = time
            heapq.heappush(self._step.alarms, (time, self._number))

    def _fills(self, now: float, until: float) -> bool:
        """Whether to start a weight gradient in a gap."""
        seconds = self._stages[self._put_off[0].stage].backward_weight.seconds
        if not self._policy.level:
            return until - now >= self._policy.patience * seconds
        longest = self._span_seconds + until - self._free > self._step.longest_seconds
        return longest or until - now >= seconds

    def _start(self, now: float, queues: tuple[_Queue, ...]) -> None:
        tasks, costs = [], []
        for queue in queues:
            pass_, cost, mb = "F", queue.cost, queue.microbatches[queue.done]
            if not queue.forward:
                steady = self._policy.fuse and any(
                    other.done < len(other.microbatches) for other in self.forwards
                )
                if steady or self._held > queue.most_held:
                    pass_, cost = "B", self._stages[queue.stage].backward
                else:
                    pass_ = "BI"
                    self._put_off.append(Task(queue.stage, mb, "BW"))
            tasks.append(Task(queue.stage, mb, pass_))  # type: ignore[arg-type]
            costs.append(cost)
            self._held += cost.kept_bytes
        self._run(tuple(tasks), now, overlapped_seconds(*costs) if costs[1:] else cost.seconds)
        for queue in queues:
            if follower := queue.follower:
                sent = self._free
                if queue.link_seconds:
                    sent = max(sent, self._link_free)
                    self._link_free = sent + queue.link_seconds
                follower.arrivals[queue.done] = arrival = sent + queue.hop_seconds
                follower.rank.wake(arrival)
            queue.done += 1
            queue.due += 1

    def _start_weights(self, now: float) -> None:
        task = self._put_off.popleft()
        cost = self._stages[task.stage].backward_weight
        self._held += cost.kept_bytes
        self._run((task,), now, cost.seconds)

    def _run(self, slot: Slot, now: float, seconds: float) -> None:
        if self.slots:
            self._span_seconds += now - self._free
        if self._span_seconds > self._step.longest_seconds:
            self._step.longest_seconds = self._span_seconds
        self.slots.append(slot)
        self._free = now + seconds
        self.wake(self._free)


def _may_run_ahead(queue: _Queue) -> bool:
    """A stage keeps to its share, and leaves room for the oldest microbatch that has later stages
    of the same rank to pass."""
    *early, last = queue.peers
    if queue is not last and queue.done == last.done:
        return True
    if queue.done - queue.twin.done + 1 > queue.quota:
        return False
    stuck = sum((peer.done - last.done or 1) * peer.cost.kept_bytes for peer in early)
    return queue is last or stuck + queue.cost.kept_bytes <= last.most_held


def _mate(queue: _Queue, others: list[_Queue], now: float) -> _Queue | None:
    """The most urgent pass in the other direction that saves more time than it is late."""
    mates = []
    for other in others:
        if other.forward != queue.forward:
            apart = queue.cost.seconds + other.cost.seconds
            saved = apart - overlapped_seconds(queue.cost, other.cost)
            if max(0.0, other.arrivals[other.done] - now) < saved - 1e-9 * apart:
                mates.append(other)
    return min(mates, key=_DUE) if mates else None
