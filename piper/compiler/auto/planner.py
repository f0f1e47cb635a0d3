"""From a strategy with `schedule = "auto"` to plans that fit."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from piper.compiler.auto.layouts import StageLayout, default_cuts, mirrored_layouts, own_layouts
from piper.compiler.auto.prices import Prices, nominal_prices
from piper.compiler.auto.probes import Probes
from piper.compiler.auto.survey import update_seconds
from piper.compiler.programs import probe_of
from piper.ir.analysis.memory import ADAM_STATES, peak_bytes, resting_bytes
from piper.ir.model import Model
from piper.ir.plan import Program
from piper.schedules.auto.search import (
    TOLERANCE,
    Found,
    close_orders,
    family_orders,
    own_order,
    own_orders,
)
from piper.schedules.auto.workload import Workload
from piper.schedules.strategy import Strategy

Judge = Callable[[Program], float]
"""The seconds of a whole step."""

# An estimate of memory leaves out messages that wait. If a plan turns out too large, the search
# runs again in less room, this many times at most.
_RETRIES = 4
# Plans are compiled, to be sure, if their passes are estimated at up to this multiple of the room.
_DOUBT = 1.05
# A judge also times up to so many orders that are close to the best, or plans of so many entries.
_CLOSE_ORDERS, _CLOSE_ENTRIES = 12, 100_000
_DOUBTED_ENTRIES = 20_000


@dataclass(frozen=True)
class Limit:
    """The most that a device may hold, with an optimizer of so many states. That may depend on
    the program, since its communicators take memory too."""

    nbytes: float | Callable[[Program], float] = math.inf
    optimizer_states: int = ADAM_STATES

    def bytes_for(self, program: Program) -> float:
        return self.nbytes(program) if callable(self.nbytes) else self.nbytes


def plan_auto(
    model: Model,
    global_batch: int,
    strategy: Strategy,
    prices: Prices,
    limit: Limit | None = None,
    judge: Judge | None = None,
    quick: bool = False,
) -> Program:
    """The fastest plans found within `limit`, or else the leanest; not yet verified. With no limit,
    a device keeps the activations of as many microbatches as there are pipeline ranks.

    Candidates are compiled in order of their estimates. Without a `judge`, the first that fits is
    taken. With one, each is timed until the estimates, which err low, cannot beat the best. If
    the plans are short, orders with about the same estimate are timed as well. A `quick` judge
    only decides whether a short plan is faster without its overlapped slots.
    """
    probes = Probes(model, global_batch, strategy, prices)
    layouts = list(own_layouts(probes))
    if not layouts:
        return probe_of(model, global_batch, strategy.with_schedule("1f1b"))
    if limit is None and strategy.in_flight is None:
        capped = strategy.model_copy(update={"in_flight": max(layouts[0].homes) + 1})
        probes = replace(probes, strategy=capped)
    if judge and not quick:
        # Mirrors must sum their gradients, and it takes a judge to tell whether that pays.
        layouts.extend(mirrored_layouts(probes, layouts[0]))
    return _Planner(probes, limit or Limit(), judge, quick or not judge).best(layouts)


def sample_program(model: Model, global_batch: int, strategy: Strategy) -> Program:
    """A small program with every kernel that `plan_auto` needs a price for."""
    probes = Probes(model, global_batch, strategy, nominal_prices)
    for layout in own_layouts(probes):
        return probes.stages(layout.homes, stage_layers=layout.layers)[1]
    return plan_auto(model, global_batch, strategy, nominal_prices)


@dataclass(frozen=True)
class _CostedLayout:
    """A layout and its costs. `after_seconds` follow its last pass."""

    layout: StageLayout
    workload: Workload
    after_seconds: float
    retries: int = _RETRIES


@dataclass(frozen=True)
class _CandidateOrder:
    """If `plain`, its directives state no costs, like those of a named family."""

    setting: _CostedLayout
    found: Found
    plain: bool = False

    @property
    def peaks_and_rooms(self) -> Iterator[tuple[float, float]]:
        return zip(self.found.estimate.peak_bytes, self.setting.workload.room_bytes, strict=True)


class _Planner:
    """A best-first search. Each piece of work is queued at the least time that it could lead to."""

    def __init__(self, probes: Probes, limit: Limit, judge: Judge | None, quick: bool) -> None:
        self._probes, self._strategy = probes, probes.strategy
        self._limit, self._judge, self._quick = limit, judge, quick
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._candidates: list[_CandidateOrder] = []
        self._best: Program | None = None
        self._least_seconds = math.inf
        self._timed: list[tuple[float, _CandidateOrder]] = []

    def best(self, layouts: list[StageLayout]) -> Program:
        for layout in layouts:
            self._add_layout(layout, own=True)
            if not self._quick:
                for other in default_cuts(self._probes, layout):
                    self._add_layout(other, own=False)
        while self._queue and self._queue[0][0] < self._least_seconds:
            heapq.heappop(self._queue)[2]()
        if self._judge and self._best and not self._quick and self._strategy.pp > 1:
            count = min(_CLOSE_ORDERS, _CLOSE_ENTRIES // _entries(self._best))
            self._try_close_orders(self._judge, count)
        return self._best or self._compiled(min(self._candidates, key=_shortfall))

    def _later(self, seconds: float, work: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (seconds, next(self._serial), work))

    def _add_layout(self, layout: StageLayout, own: bool) -> None:
        strategy, count = self._strategy, self._strategy.microbatches
        stages, probe = self._probes.stages(layout.homes, stage_layers=layout.layers)
        fed = [sum(feed.nbytes() for feed in plan.feeds) for plan in probe.plans]
        state = [
            resting_bytes(plan, self._limit.optimizer_states) - each * probe.microbatches
            for plan, each in zip(probe.plans, fed, strict=True)
        ]
        held = [nbytes + each * count for nbytes, each in zip(state, fed, strict=True)]
        if layout.mirrored:
            held = [nbytes + each * (count // 2) for nbytes, each in zip(state, fed, strict=True)]
            held = [one + other for one, other in zip(held, held[::-1], strict=True)]
        limit = self._limit.bytes_for(probe)
        room = tuple(limit - nbytes for nbytes in held)
        workload = Workload(stages, count, room, strategy.in_flight or math.inf, layout.mirrored)
        setting = _CostedLayout(layout, workload, update_seconds(probe, self._probes.prices(probe)))
        self._later(
            workload.least_seconds() + setting.after_seconds, lambda: self._search(setting, own)
        )

    def _search(self, setting: _CostedLayout, own: bool) -> None:
        for found in own_orders(setting.workload) if own else ():
            self._add(_CandidateOrder(setting, found))
        for found in family_orders(setting.workload):
            if found.estimate.keeps_in_flight(setting.workload):
                if found.splits:
                    self._add(_CandidateOrder(setting, found))
                self._add(_CandidateOrder(setting, found, plain=True))

    def _add(self, candidate: _CandidateOrder) -> None:
        self._candidates.append(candidate)
        if all(peak <= room * _DOUBT for peak, room in candidate.peaks_and_rooms):
            seconds = candidate.found.estimate.seconds + candidate.setting.after_seconds
            self._later(seconds, lambda: self._try(candidate))

    def _try(self, candidate: _CandidateOrder) -> None:
        overlaps = candidate.found.overlaps
        if self._quick and self._best and overlaps:
            return
        program = self._compiled(candidate)
        if max(over := self._excess_bytes(candidate, program)) > 0:
            self._retry(candidate, over)
            return
        # Where the network is the limit, overlapped slots hide far less than their estimates say.
        is_doubted = overlaps and _entries(program) <= _DOUBTED_ENTRIES
        if self._judge and (not self._quick or is_doubted or self._best):
            self._time(candidate, program, self._judge(program), self._least_seconds)
        else:
            self._best = program
        if self._quick and not (self._judge and is_doubted):
            self._queue.clear()

    def _try_close_orders(self, judge: Judge, count: int) -> None:
        """Estimates do not see messages and collectives slow each other, which moves a step by a
        few percent. These orders take what memory there is, so they must clearly win."""
        seconds, best = min(self._timed, key=lambda pair: pair[0])
        timed = [each.found.order for _, each in self._timed if each.setting is best.setting]
        orders = close_orders(best.setting.workload) if count else []
        for found in [found for found in orders if found.order not in timed][:count]:
            program = self._compiled(candidate := _CandidateOrder(best.setting, found))
            if max(self._excess_bytes(candidate, program)) <= 0:
                bar = min(self._least_seconds, seconds * (1 - TOLERANCE))
                self._time(candidate, program, judge(program), bar)

    def _time(
        self, candidate: _CandidateOrder, program: Program, seconds: float, bar: float
    ) -> None:
        self._timed.append((seconds, candidate))
        if seconds < bar:
            self._best, self._least_seconds = program, seconds

    def _excess_bytes(self, candidate: _CandidateOrder, program: Program) -> list[float]:
        plans, limit = list(program.plans), self._limit.bytes_for(program)
        if candidate.setting.workload.mirrored:
            plans.sort(key=lambda plan: plan.devices)
        return [peak_bytes(plan, 1.0, self._limit.optimizer_states) - limit for plan in plans]

    def _retry(self, candidate: _CandidateOrder, over: list[float]) -> None:
        setting = candidate.setting
        if candidate.found.family or not setting.retries:
            return
        # Each try gives up more than the one before.
        factor = 1 + _RETRIES - setting.retries
        room = tuple(
            min(peak, room) - factor * excess if excess > 0 else room
            for (peak, room), excess in zip(candidate.peaks_and_rooms, over, strict=True)
        )
        workload = replace(setting.workload, room_bytes=room)
        setting = replace(setting, workload=workload, retries=setting.retries - 1)
        found = own_order(workload, candidate.found.overlaps)
        if found.order != candidate.found.order:
            seconds = found.estimate.seconds + setting.after_seconds
            self._later(seconds, lambda: self._try(_CandidateOrder(setting, found)))

    def _compiled(self, candidate: _CandidateOrder) -> Program:
        layers = candidate.setting.layout.layers
        strategy = self._strategy.with_schedule(candidate.found.builder, stage_layers=layers)
        costs = [] if candidate.plain else candidate.setting.workload.cost_directives()
        return probe_of(self._probes.model, self._probes.global_batch, strategy, costs)


def _shortfall(candidate: _CandidateOrder) -> tuple[float, float]:
    excess = max(peak - room for peak, room in candidate.peaks_and_rooms)
    return excess, candidate.found.estimate.seconds


def _entries(program: Program) -> int:
    return sum(len(plan.entries) for plan in program.plans)
