"""Put all tasks in one order, by running the DAG on the costs that it states, or else on
costs taken from FLOPs."""

import functools
import heapq
from collections.abc import Callable
from dataclasses import dataclass

from piper.ir.dag import Dag
from piper.lowering.ordering.tasks import PassTask
from piper.lowering.ordering.units import PassBody
from piper.lowering.regions import Region

# Among tasks that could start together: free memory first, and leave weight gradients for gaps.
_URGENCY = {"": 0, "B": 1, "BI": 1, "F": 2, "BW": 3}
_TICKS_PER_SECOND = 10**12


@dataclass(frozen=True, slots=True)
class TimedJob:
    """One task, or several that are interleaved."""

    tasks: tuple[PassTask, ...]
    start: int
    end: int


def run_in_order(
    dag: Dag, tasks: list[PassTask], pass_of: Callable[[PassTask], PassBody]
) -> tuple[list[TimedJob], set[PassTask]]:
    """The jobs in order of their ends, and the tasks that a cycle keeps from running."""
    if not any(node.times for node in dag.nodes):
        return _Clock(tasks, pass_of, lambda task: pass_of(task).cost, {}).run()

    @functools.cache
    def ticks(region: Region, pass_: str) -> int:
        stated = filter(None, (dag.nodes[at].times for at in region.nodes))
        return 1 + round(_TICKS_PER_SECOND * sum(times.seconds[pass_] for times in stated))

    hops = {
        region.index: round(_TICKS_PER_SECOND * times.hop_seconds)
        for region in {task.region for task in tasks}
        if region and (times := dag.nodes[region.nodes[-1]].times)
    }
    return _Clock(tasks, pass_of, lambda task: ticks(task.region, task.pass_), hops).run()


class _Clock:
    """List-schedules the tasks. `hops` has a message's time, by the earlier of its two regions."""

    def __init__(
        self,
        tasks: list[PassTask],
        pass_of: Callable[[PassTask], PassBody],
        cost_of: Callable[[PassTask], int],
        hops: dict[int, int],
    ) -> None:
        self._tasks, self._pass_of, self._cost_of, self._hops = tasks, pass_of, cost_of, hops
        self._blockers = {task: len(task.after) for task in tasks}
        self._followers: dict[PassTask, list[PassTask]] = {task: [] for task in tasks}
        for task in tasks:
            for earlier, _ in task.after:
                self._followers[earlier].append(task)
        self._ready = dict.fromkeys(tasks, 0)
        self._queue: list[tuple[int, tuple[int, int, int], tuple[PassTask, ...]]] = []
        self._held: dict[PassTask, None] = {}
        self._apart: set[PassTask] = set()
        self._count = 0

    def run(self) -> tuple[list[TimedJob], set[PassTask]]:
        jobs, free = [], {task.group: 0 for task in self._tasks}
        for task in self._tasks:
            if not task.after:
                self._release(task)
        while self._queue or self._separate_mates():
            ready, urgency, tasks = heapq.heappop(self._queue)
            end, group = ready, tasks[0].group
            if free[group] > ready:
                heapq.heappush(self._queue, (free[group], urgency, tasks))
                continue
            if tasks[0].region:
                end = free[group] = ready + sum(map(self._cost_of, tasks))
                jobs.append(TimedJob(tasks, ready, end))
            for task in tasks:
                self._finish(task, end)
        jobs.sort(key=lambda job: job.end)
        return jobs, {task for task, count in self._blockers.items() if count}

    def _finish(self, task: PassTask, end: int) -> None:
        for follower in self._followers[task]:
            hop = 0
            if follower.group != task.group and task.region and follower.region:
                # A hop counts for a little at least, so that ties fall as they do on a real link.
                hop = 1 + self._hops.get(min(task.region.index, follower.region.index), 0)
            self._ready[follower] = max(self._ready[follower], end + hop)
            self._blockers[follower] -= 1
            if not self._blockers[follower]:
                self._release(follower)

    def _release(self, task: PassTask) -> None:
        """Queue a ready task. It waits for the others of its slot only if they can overlap."""
        if task in self._apart or not any(self._pass_of(mate).waits for mate in task.mates):
            self._enqueue((task,))
            return
        self._held[task] = None
        if all(mate in self._held for mate in task.mates):
            for mate in task.mates:
                del self._held[mate]
            self._enqueue(task.mates)

    def _separate_mates(self) -> bool:
        """If the tasks of a slot depend on each other, give up overlapping them."""
        if not self._held:
            return False
        mates = next(iter(self._held)).mates
        self._apart.update(mates)
        for mate in mates:
            if self._held.pop(mate, True) is None:
                self._enqueue((mate,))
        return True

    def _enqueue(self, tasks: tuple[PassTask, ...]) -> None:
        first = tasks[0]
        self._count += 1
        rank = first.mates.index(first) if first.mates else _URGENCY[first.pass_]
        ready = max(self._ready[task] for task in tasks)
        heapq.heappush(self._queue, (ready, (rank, first.microbatch, self._count), tasks))
