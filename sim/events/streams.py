"""Streams that run communication in order, and channels on which its members meet."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import simpy

from piper.ir import instructions as ir
from sim.events.flows import Activity, Flow
from sim.events.tasks import CommTask

# A plan's number and the number of one of its entries.
Place = tuple[int, int]


@dataclass(slots=True, eq=False)
class Dispatch:
    """One dispatch of a communication.

    Its stream reaches it at `start`, and its last member has come by `matched`. `cause` is the
    entry that it waited for last.
    """

    task: CommTask
    stream: "SimStream"
    rendezvous: "SimChannel"
    place: Place
    cause: Place | None
    start: float = 0.0
    matched: float = 0.0
    end: float | None = None
    waiter: simpy.Event | None = None


class SimStream:
    """A queue of operations, of which the first is running or waiting for its members."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self.queue: deque[Dispatch] = deque()
        self.moving = False
        self._busy_seconds = 0.0

    def dispatch(self, operation: Dispatch) -> None:
        self.queue.append(operation)
        if len(self.queue) == 1:
            operation.start = self._env.now
            operation.rendezvous.join(operation)

    def finish(self, _: object = None) -> None:
        """End the first operation and go on to the next."""
        ended = self.queue.popleft()
        ended.end = now = self._env.now
        self._busy_seconds += now - ended.matched
        self.moving = False
        if ended.waiter:
            ended.waiter.succeed()
        if self.queue:
            following = self.queue[0]
            following.start, following.cause = now, ended.place
            following.rendezvous.join(following)

    def busy_seconds(self) -> float:
        """How long data has been on its way so far, which leaves out the wait for members."""
        return self._busy_seconds + (self._env.now - self.queue[0].matched if self.moving else 0.0)


class SimChannel:
    """Matches the operations of a channel's plans in order, and runs each match as one flow."""

    def __init__(
        self,
        env: simpy.Environment,
        plans: Sequence[int],
        communicating: Sequence[Activity],
        computing: Sequence[Activity],
        penalty: float,
    ) -> None:
        self._env, self._penalty = env, penalty
        self._own = [communicating[plan] for plan in plans]
        self._rivals = [computing[plan] for plan in plans]
        self._communicating, self._computing = communicating, computing
        self._spins = any(activity.waiting_weight for activity in self._own)
        self._arrived: dict[int, deque[Dispatch]] = {plan: deque() for plan in plans}

    def join(self, last: Dispatch) -> None:
        members = [last]
        if len(self._arrived) > 1:
            self._arrived[last.place[0]].append(last)
            if not all(self._arrived.values()):
                if self._spins:
                    self._count_waiting(last, 1)
                return
            members = [queue.popleft() for queue in self._arrived.values()]
            for member in members if self._spins else ():
                if member is not last:
                    self._count_waiting(member, -1)
        now, task = self._env.now, last.task
        for member in members:
            member.matched, member.cause, member.stream.moving = now, last.cause, True
        delay = self._wire_delay(members) if task.latency_seconds else 0.0

        def deliver(_: object = None) -> None:
            for member in members:
                if delay and isinstance(member.task.instruction, ir.Receive):
                    self._env.timeout(delay).callbacks.append(member.stream.finish)
                else:
                    member.stream.finish()

        if task.seconds:
            Flow(
                self._env,
                task.seconds,
                task.demands,
                self._own,
                self._rivals,
                self._penalty,
                deliver,
            )
        else:
            # Through the event queue, or a long run of free operations would recurse.
            self._env.timeout(0).callbacks.append(deliver)

    def _count_waiting(self, operation: Dispatch, change: int) -> None:
        """NCCL's kernel holds its SMs from its start, whether or not its peer has come."""
        plan = operation.place[0]
        self._communicating[plan].waiting += change
        self._computing[plan].retime(self._env.now)

    def _wire_delay(self, members: list[Dispatch]) -> float:
        """What is left of a message's latency, which counts from the start of its send."""
        send = next(m for m in members if isinstance(m.task.instruction, ir.Send))
        return max(0.0, send.start + send.task.latency_seconds - self._env.now)
