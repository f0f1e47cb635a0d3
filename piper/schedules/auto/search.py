"""The scheduler: a pure function from the costs of stages to orders, best first."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from piper.errors import InputError
from piper.schedules.auto.greedy import Policy, greedy_order
from piper.schedules.auto.replay import Order, OrderEstimate, replay
from piper.schedules.auto.workload import Workload
from piper.schedules.families import FAMILIES, Builder, build
from piper.schedules.slots import Slot, backward

# Those that helped most on random workloads come first.
_POLICIES = (
    Policy(2.25, 0.6, level=True),
    Policy(1.5, 0.3),
    Policy(2.25, 0.6),
    Policy(3.5, 0.3),
    Policy(1.5, 0.6, level=True, fuse=True),
    Policy(1.0, 0.3),
    Policy(2.25, 0.45, level=True),
    Policy(3.5, 0.6, level=True),
    Policy(2.25, 1.0),
    Policy(1.0, 1.0),
    Policy(2.25, 1.0, fuse=True),
    Policy(3.5, 0.6),
    Policy(1.5, 1.0),
)
# A search tries policies until it has placed about this many passes, whatever the clock says.
_PASSES = 24_000
_LEAST_POLICIES = 3
# Orders whose times differ by less than this share are told apart by other merits.
TOLERANCE = 0.002
# Messages that share their link with collectives take up to so many times as long.
_DELAYS = (1.0, 1.5)
# An order may be faster than the best estimate's, if its own is at most this share behind.
_CLOSE = 0.04


class Found(NamedTuple):
    """`family` names the builder that gave the order, if one did."""

    order: Order
    estimate: OrderEstimate
    family: str | None = None

    @property
    def overlaps(self) -> bool:
        return any(len(slot) > 1 for slots in self.order for slot in slots)

    @property
    def splits(self) -> bool:
        return any(slot[0].pass_ == "BW" for slots in self.order for slot in slots)

    @property
    def builder(self) -> Builder:
        def auto(rank: int, ranks: int, microbatches: int, virtual_stages: int = 1) -> list[Slot]:
            return list(self.order[rank])

        return auto


def best_order(workload: Workload) -> Found:
    """The fastest order found that fits, or else one that runs a microbatch at a time."""
    own = own_orders(workload)
    every = [*own, *family_orders(workload)]
    return _best([found for found in every if found.estimate.fits(workload)] or own)


def own_orders(workload: Workload) -> list[Found]:
    """The best order without overlapped slots and, if there is anything to hide, the best with."""
    plain = own_order(workload, overlap=False)
    if not any(stage.forward.exposed_seconds for stage in workload.stages):
        return [plain]
    paired = own_order(workload, overlap=True)
    return [plain, paired] if paired.overlaps else [_best([plain, paired])]


def own_order(workload: Workload, overlap: bool) -> Found:
    return _search(workload, _policies(workload, overlap))


def close_orders(workload: Workload) -> list[Found]:
    """Orders that only a simulation can rank: those of all policies, also if built for late
    messages, whose estimates are close to the best. The best estimate comes first."""
    hides = any(stage.forward.exposed_seconds for stage in workload.stages)
    orders = {}
    for overlap, delay in itertools.product(sorted({False, hides}), _DELAYS):
        stages = (
            s._replace(hop_seconds=delay * s.hop_seconds, link_seconds=delay * s.link_seconds)
            for s in workload.stages
        )
        delayed = replace(workload, stages=tuple(stages))
        for policy in _policies(workload, overlap):
            order = _order(delayed, policy)
            orders[tuple(map(tuple, order))] = order
    every = (Found(order, replay(workload, order)) for order in orders.values())
    fitting = sorted((f for f in every if f.estimate.fits(workload)), key=_seconds)
    return [found for found in fitting if _seconds(found) <= (1 + _CLOSE) * _seconds(fitting[0])]


def quick_order(workload: Workload) -> Found:
    """The order of the one policy that is best most often, for when a rough answer will do."""
    overlap = any(stage.forward.exposed_seconds for stage in workload.stages)
    return _tried(workload, _POLICIES[0]._replace(overlap=overlap))


def family_orders(workload: Workload) -> Iterator[Found]:
    """The orders of the named families that put the stages where the workload has them."""
    ranks, turns = workload.ranks, max(1, len(workload.stages) // workload.ranks)
    wanted = [{*homes} for homes in zip(*(lane.homes for lane in workload.lanes), strict=True)]
    for name, builder in FAMILIES.items():
        with contextlib.suppress(InputError):
            if [{*home} for home in build(name, ranks, 2, turns).homes] == wanted:
                loops = [turns] if "virtual_stages" in inspect.signature(builder).parameters else []
                order = [[*builder(r, ranks, workload.microbatches, *loops)] for r in range(ranks)]
                yield Found(order, replay(workload, order), name)


def _policies(workload: Workload, overlap: bool) -> list[Policy]:
    passes = 3 * len(workload.stages) * workload.microbatches
    policies = _POLICIES[: max(_LEAST_POLICIES, _PASSES // passes)]
    return [policy._replace(overlap=overlap) for policy in policies]


def _search(workload: Workload, policies: Sequence[Policy]) -> Found:
    bound = workload.least_seconds() * (1 + TOLERANCE)
    tried: list[Found] = []
    for policy in policies:
        tried.append(_tried(workload, policy))
        if tried[-1].estimate.seconds <= bound:
            break
    best = _best(tried)
    if workload.in_flight < math.inf:
        return best
    # Left to itself, a rank fills whatever room there is. Take only what buys time.
    policy = policies[tried.index(best)]
    for multiple in (1, 2, 4):
        leaner = replace(workload, in_flight=multiple * workload.ranks)
        if best.estimate.keeps_in_flight(leaner):
            break
        found = _tried(leaner, policy)
        if found.estimate.seconds <= best.estimate.seconds * (1 + TOLERANCE):
            return found
    return best


def _tried(workload: Workload, policy: Policy) -> Found:
    order = _order(workload, policy)
    return Found(order, replay(workload, order))


def _order(workload: Workload, policy: Policy) -> Order:
    order = greedy_order(workload, policy)
    first = workload.stages[0]
    if first.backward.peak_bytes <= max(0, first.backward_input.peak_bytes):
        for rank in {lane.homes[0] for lane in workload.lanes}:
            order[rank] = list(_first_stage_fused(order[rank]))
    return order


def _first_stage_fused(slots: list[Slot]) -> Iterator[Slot]:
    """No rank waits for the first stage's input gradient, so halves in a row become one pass."""
    fused = False
    for slot, following in itertools.zip_longest(slots, slots[1:]):
        stage, mb, pass_ = slot[0]
        if fused:
            fused = False
        elif fused := (stage, pass_, following) == (0, "BI", ((0, mb, "BW"),)):
            yield backward(stage, mb)
        else:
            yield slot


def _best(tried: Sequence[Found]) -> Found:
    """Of the fastest, the one whose ranks idle least once they have begun: it has most slack."""
    least = min(map(_seconds, tried)) * (1 + TOLERANCE)
    fastest = [found for found in tried if found.estimate.seconds <= least]
    return min(fastest, key=lambda found: max(found.estimate.span_seconds))


def _seconds(found: Found) -> float:
    return found.estimate.seconds
