"""Questions about a plan's memory that go beyond its peak."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np

from piper.ir import instructions as ir
from piper.ir.analysis.effects import effects_of
from piper.ir.analysis.memory import Footprints, host_peak_bytes
from piper.ir.buffer import Buffer
from piper.ir.plan import Plan, Program
from piper.text import bytes_text
from profiles.cluster import Cluster

Kind = Literal["weights", "gradients", "optimizer", "batch", "activations", "temporaries", "other"]

_LOAD_PRECISION = 0.005
# The rest of a node's memory is left to its processes, the data and the system.
_PINNED_SHARE = 0.9


class Alive(NamedTuple):
    """Memory in use: `nbytes` over all `copies` of a buffer, which has one for each microbatch."""

    kind: Kind
    name: str
    copies: int
    nbytes: int


class Savings(NamedTuple):
    """What another framework holds less than a plan does: bytes of some `buffers`, and a share of
    the optimizer's state. It holds `extra_bytes` more."""

    buffers: Mapping[Buffer, int] = MappingProxyType({})
    state_share: float = 0.0
    extra_bytes: int = 0


class HostMemory(NamedTuple):
    """The most main memory that offloading takes on one node, and what it may take."""

    peak_bytes: int = 0
    usable_bytes: int | None = None

    @property
    def fits(self) -> bool:
        return self.usable_bytes is None or self.peak_bytes <= self.usable_bytes

    def __str__(self) -> str:
        usable = "" if self.usable_bytes is None else f" of {bytes_text(self.usable_bytes)} usable"
        return f"{bytes_text(self.peak_bytes)} a node{usable}"


def host_memory(
    program: Program, cluster: Cluster, expert_load: float, optimizer_states: int
) -> HostMemory:
    total = cluster.host_memory_bytes
    usable = total and round(total * _PINNED_SHARE)
    if not any(directive["op"] == "offload" for directive in program.directives):
        return HostMemory(0, usable)
    devices = np.concatenate([plan.devices for plan in program.plans])
    peaks = [host_peak_bytes(plan, expert_load, optimizer_states) for plan in program.plans]
    each = np.repeat(peaks, [len(plan.devices) for plan in program.plans])
    return HostMemory(int(np.bincount(devices // cluster.devices_per_node, each).max()), usable)


def alive_at_peak(
    plan: Plan,
    peaks: Sequence[int],
    expert_load: float,
    optimizer_states: int,
    savings: Savings,
) -> tuple[Alive, ...]:
    """What a device holds at the highest of its entries' `peaks`, largest first."""
    if not peaks:
        return ()
    entry = peaks.index(max(peaks))
    live = _live_before(plan, entry, expert_load)
    live.update(dict.fromkeys(plan.feeds, len(plan.microbatches)))
    kinds = _kinds(plan)
    alive = [
        Alive(
            kinds.get(buffer, "other" if buffer.shared else "activations"),
            buffer.name,
            copies,
            copies * size,
        )
        for buffer, copies in live.items()
        if copies and (size := buffer.held_bytes(expert_load) - savings.buffers.get(buffer, 0))
    ]
    trained = [
        bucket
        for bucket in plan.buckets
        if bucket.gradients and optimizer_states and not bucket.offloaded
    ]
    for bucket in trained:
        size = round(bucket.state_bytes(optimizer_states) * (1 - savings.state_share))
        alive.append(Alive("optimizer", f"{bucket.name} state", optimizer_states, size))
    if (rest := peaks[entry] - sum(item.nbytes for item in alive)) > 0:
        alive.append(Alive("temporaries", "the running instruction", 1, rest))
    return tuple(sorted(alive, key=lambda item: (-item.nbytes, item.name)))


def _live_before(plan: Plan, entry: int, expert_load: float) -> Counter[Buffer]:
    """The copies of each buffer as the instruction that peaks within `entry` begins."""
    ran = Counter(instruction for instruction, _ in plan.entries[:entry])
    last = plan.entries[entry][0]
    if isinstance(last, ir.Block):
        footprints, held = Footprints(expert_load), 0
        for inner in last.instructions:
            rise, change = footprints.of(inner)
            if held + rise == footprints.of(last)[0]:
                break
            ran[inner] += 1
            held += change
    elif not isinstance(last, ir.Compute | ir.Free):
        ran[last] += 1
    live = Counter(plan.resident)
    for instruction, times in ran.items():
        effects = effects_of(instruction)
        live.update(dict.fromkeys(effects.makes, times))
        live.subtract(dict.fromkeys(effects.frees, times))
    return live


def _kinds(plan: Plan) -> dict[Buffer, Kind]:
    kinds: dict[Buffer, Kind] = dict.fromkeys(plan.feeds, "batch")
    for bucket in plan.buckets:
        kinds[bucket.master.buffer] = "optimizer"
        kinds[bucket.weights] = kinds[bucket.owned_weights.buffer] = "weights"
        for gradients in (bucket.gradients, bucket.owned_gradients):
            if gradients:
                kinds[gradients.buffer] = "gradients"
    return kinds


def expert_load_limit(
    program: Program, usable_bytes: int, peak_at: Callable[[Plan, float], int]
) -> float | None:
    """The highest expert load at which every plan fits, to half a percent."""
    most = _most_expert_load(program)
    if most is None:
        return None

    def fits(load: float) -> bool:
        return all(peak_at(plan, load) <= usable_bytes for plan in program.plans)

    if fits(most):
        return math.inf
    low, high = 0.0, most
    if not fits(low):
        return 0.0
    while high - low > _LOAD_PRECISION * max(low, 1.0):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _most_expert_load(program: Program) -> float | None:
    """The load of a device that gets all rows of its process group, or None if none are routed."""
    sizes = [
        inner.channel.size if isinstance(inner, ir.Collective) else 1
        for outer in {instruction for plan in program.plans for instruction, _ in plan.entries}
        for inner in ir.unblocked(outer)
        if isinstance(inner, ir.Collective | ir.Compute) and inner.routing
    ]
    return float(max(sizes)) if sizes else None
