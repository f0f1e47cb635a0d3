"""Work in progress, which goes slower while other work needs the same links or device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import simpy

# Rounding must neither stretch a link that is exactly full nor keep a flow alive.
_SLACK = 1e-12


@dataclass(slots=True, eq=False)
class Resource:
    """A link, or the cores of a node. Flows that ask for more than all of it slow down alike."""

    plans: frozenset[int]
    demand: float = 0.0
    flows: list["Flow"] = field(default_factory=list)


# A resource, and the share of it that a flow needs to go at full speed.
Demand = tuple[Resource, float]


@dataclass(slots=True, eq=False)
class Activity:
    """The flows of one kind on a device: its kernels, or its communication.

    `waiting` counts the operations that have started but have no peer yet. They cost a rival
    `waiting_weight` times what a flow does.
    """

    waiting_weight: float = 0.0
    waiting: int = 0
    flows: list["Flow"] = field(default_factory=list)

    def retime(self, now: float) -> None:
        """Let the flows know that their rivals have changed."""
        for flow in self.flows:
            flow._retime(now)


class Flow:
    """`seconds` of work, after which `done` is called. It starts when it is made.

    It is part of each activity in `own`. While any activity in `rivals` has a flow, its time is
    longer by the share `penalty`.
    """

    __slots__ = (
        "_alarm", "_alarm_at", "_demands", "_done", "_end", "_env", "_own", "_penalty", "_rivals",
        "_stretch",
    )  # fmt: skip

    def __init__(
        self,
        env: simpy.Environment,
        seconds: float,
        demands: Sequence[Demand],
        own: Sequence[Activity],
        rivals: Sequence[Activity],
        penalty: float,
        done: Callable[[], object],
    ) -> None:
        self._env, self._done = env, done
        self._demands, self._own, self._rivals, self._penalty = demands, own, rivals, penalty
        now = env.now
        for resource, share in demands:
            resource.demand += share
            if resource.demand > 1:
                for flow in resource.flows:
                    flow._retime(now)
            resource.flows.append(self)
        for activity in own:
            activity.flows.append(self)
        for activity in rivals:
            for flow in activity.flows:
                flow._retime(now)
        self._stretch = self._current_stretch()
        self._end = now + seconds * self._stretch
        self._set_alarm(now)

    def _current_stretch(self) -> float:
        stretch = 1.0
        for resource, _ in self._demands:
            if resource.demand > stretch + _SLACK:
                stretch = resource.demand
        for activity in self._rivals:
            if activity.waiting:
                weight = activity.waiting_weight
                return stretch * (
                    1 + self._penalty * (max(weight, 1) if activity.flows else weight)
                )
            if activity.flows:
                return stretch * (1 + self._penalty)
        return stretch

    def _retime(self, now: float) -> None:
        stretch = self._current_stretch()
        if stretch != self._stretch:
            self._end = now + max(0.0, self._end - now) * stretch / self._stretch
            self._stretch = stretch
            # An alarm that rings early sets itself again, so a later end needs no new event.
            if self._end < self._alarm_at:
                self._set_alarm(now)

    def _set_alarm(self, now: float) -> None:
        self._alarm_at = self._end
        self._alarm = simpy.Timeout(self._env, self._end - now)
        self._alarm.callbacks.append(self._ring)

    def _ring(self, alarm: simpy.Event) -> None:
        if alarm is not self._alarm:
            return
        now = self._env.now
        if self._end > now * (1 + _SLACK):
            self._set_alarm(now)
            return
        for activity in self._own:
            activity.flows.remove(self)
        for resource, share in self._demands:
            crowded = resource.demand > 1
            resource.flows.remove(self)
            resource.demand = resource.demand - share if resource.flows else 0.0
            if crowded:
                for flow in resource.flows:
                    flow._retime(now)
        for activity in self._rivals:
            for flow in activity.flows:
                flow._retime(now)
        self._done()
