"""Memory read from a plan. Buffers come and go in dispatch order, so timing plays no part."""

import functools
import itertools
from array import array
from collections.abc import Sequence
from typing import assert_never
from weakref import WeakKeyDictionary

from piper.ir import instructions as ir
from piper.ir.analysis.muon import scratch_bytes
from piper.ir.bucket import WINDOWS, Bucket
from piper.ir.plan import Plan

ADAM_STATES = 2
# A trial asks whether its plans fit, and its simulation asks again.
_PEAKS: WeakKeyDictionary[Plan, dict[tuple[float, int], Sequence[int]]] = WeakKeyDictionary()


class Footprints:
    """What instructions allocate when a device's experts get `expert_load` times their share."""

    def __init__(self, expert_load: float = 1.0) -> None:
        self._load = expert_load
        self.of = functools.cache(self._measure)

    def _measure(self, instruction: ir.Instruction) -> tuple[int, int]:
        """The bytes added at the instruction's peak, and those left added once it has run."""
        load, added = self._load, 0
        match instruction:
            case ir.Compute(kernel=kernel, outputs=outputs):
                added = sum(buffer.held_bytes(load) for buffer in outputs)
                return max(added, kernel.peak_bytes(instruction.rows(load))), added
            case ir.Free(buffers):
                return 0, -sum(buffer.held_bytes(load) for buffer in buffers)
            case ir.Block(instructions):
                peak = 0
                for rise, change in map(self.of, instructions):
                    peak, added = max(peak, added + rise), added + change
                return peak, added
            case ir.Collective(target=target):
                added = 0 if target.buffer.shared else target.buffer.held_bytes(load)
            case ir.Receive():
                added = instruction.nbytes(load)
            case ir.Allocate(buffer):
                added = buffer.nbytes()
            case ir.Copy(targets=targets):
                added = sum(buffer.held_bytes(load) for buffer in targets)
            case ir.Optimize(buckets):
                return max([scratch_bytes(buckets), *map(_staging_bytes, buckets)]), 0
            case ir.Send() | ir.Wait() | ir.HostWait() | ir.Zero() | ir.Norm():
                pass
            case ir.Peaks() | ir.Quantize():
                pass
            case _:
                assert_never(instruction)
        return added, added


def _staging_bytes(bucket: Bucket) -> int:
    """A staged update widens a piece of the gradients, and has windows for what is offloaded."""
    widened = bucket.gradients and bucket.gradients.spec.dtype != bucket.master.spec.dtype
    pieces = bool(widened) + bucket.offloaded * WINDOWS * (1 + ADAM_STATES)
    return pieces * bucket.piece * bucket.master.spec.dtype.itemsize


def resting_bytes(plan: Plan, optimizer_states: float = ADAM_STATES) -> int:
    """What a device holds throughout a step: resident buffers, optimizer state and the batch."""
    state = sum(b.state_bytes(optimizer_states) for b in plan.buckets if not b.offloaded)
    fed = sum(feed.nbytes() for feed in plan.feeds) * len(plan.microbatches)
    return sum(buffer.held_bytes() for buffer in plan.resident) + state + fed


def host_peak_bytes(
    plan: Plan, expert_load: float = 1.0, optimizer_states: int = ADAM_STATES
) -> int:
    """The most main memory that one device's offloading takes."""

    @functools.cache
    def change(instruction: ir.Instruction) -> int:
        if not isinstance(instruction, ir.Copy):
            return 0
        # PyTorch pins memory in powers of 2.
        sizes = (1 << (b.nbytes(expert_load) - 1).bit_length() for b in instruction.targets)
        return sum(sizes) if instruction.to_host else -sum(sizes)

    held = itertools.accumulate((change(each) for each, _ in plan.entries), initial=0)
    away = (bucket for bucket in plan.buckets if bucket.offloaded)
    return sum(b.master.nbytes() + b.state_bytes(optimizer_states) for b in away) + max(held)


def peaks_by_entry(
    plan: Plan, expert_load: float = 1.0, optimizer_states: int = ADAM_STATES
) -> Sequence[int]:
    """The most that a device holds during each entry of its plan."""
    known, key = _PEAKS.setdefault(plan, {}), (expert_load, optimizer_states)
    if key not in known:
        footprints, held = Footprints(expert_load), resting_bytes(plan, optimizer_states)
        known[key] = peaks = array("q")
        for instruction, _ in plan.entries:
            rise, change = footprints.of(instruction)
            peaks.append(held + rise)
            held += change
    return known[key]


def peak_bytes(plan: Plan, expert_load: float = 1.0, optimizer_states: int = ADAM_STATES) -> int:
    return max(peaks_by_entry(plan, expert_load, optimizer_states))
