"""The order in which a probe runs its passes, and what is read from its simulation."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from piper.ir import instructions as ir
from piper.ir.analysis.effects import effects_of
from piper.ir.analysis.memory import Footprints, resting_bytes
from piper.ir.bucket import Bucket
from piper.ir.buffer import Buffer
from piper.ir.plan import Plan
from piper.schedules import slots
from piper.schedules.auto.workload import PassCost
from sim import Costs, Prediction
from sim.events.topology import Topology
from sim.frameworks.memory import savings_of, spared_by
from sim.memory import Savings
from sim.planning import pricer
from tune.estimates.shortening import Short

_FIRST, _SPLIT, _PAIRED, _LAST = MICROBATCHES = range(4)
# Where each of F, B, BI and BW runs alone, as it would in the middle of a step.
_STEADY = ((_SPLIT, "F"), (_FIRST, "B"), (_SPLIT, "BI"), (_SPLIT, "BW"))


def probe_order(rank: int, ranks: int, microbatches: int) -> Iterator[slots.Slot]:
    """The first pass may wait for weights, and gradients are reduced beside the last."""
    yield from (slots.forward(0, _FIRST), slots.backward(0, _FIRST), slots.forward(0, _SPLIT))
    yield from (slots.backward_input(0, _SPLIT), slots.backward_weight(0, _SPLIT))
    yield slots.forward(0, _PAIRED)
    yield slots.overlap(slots.forward(0, _LAST), slots.backward(0, _PAIRED))
    yield slots.backward(0, _LAST)


class LayerCosts(NamedTuple):
    """What a layer, or what precedes or follows the layers, costs one device.

    `passes` are F, B, BI and BW, and `entries` is the length of a microbatch's part of the plan.
    A microbatch's collectives fill the NICs for `network_seconds`. To reduce the gradients and
    gather the weights once takes `sync_seconds`.
    """

    passes: tuple[PassCost, ...]
    state_bytes: float
    entries: int
    network_seconds: float
    sync_seconds: float


@dataclass(frozen=True, eq=False)
class Probe:
    """`layers` has the whole model's layers, between what precedes and what follows them. All of
    them together keep `resident_bytes` from one step to the next.

    Once a step, the `gradient_bytes` of the probe's `state_bytes` take `reduce_seconds` to reduce,
    of which the last `drain_seconds` follow the last pass. All else takes `update_seconds`. A
    microbatch has `feed_bytes` of input, and takes `boundary_bytes` from one layer to the next. For
    `host_share` of the time, a GPU waits for its host to launch kernels. A microbatch's kernels,
    for the whole model and with nothing beside them, take `kernel_seconds`. `sync_seconds` is the
    sum over the probe's own layers.
    """

    layers: tuple[LayerCosts, ...]
    resident_bytes: float
    state_bytes: float
    reduce_seconds: float
    drain_seconds: float
    update_seconds: float
    feed_bytes: int
    boundary_bytes: int
    communicator_bytes: int
    host_share: float
    kernel_seconds: float
    gradient_bytes: int
    sync_seconds: float


@dataclass
class _PassTotals:
    """`waited` is the part of `seconds` spent on the pass's own communication. `beside` is the
    time of the state's communication that it started on other streams."""

    seconds: float = 0.0
    waited: float = 0.0
    beside: float = 0.0
    kernels: float = 0.0
    network: float = 0.0
    kept: int = 0
    peak: int = 0
    entries: int = 0


def read_probe(step: Prediction, costs: Costs, form: Short) -> Probe:
    (plan,) = step.program.plans
    staying = _staying(plan)
    savings = savings_of(plan, step.framework, step.expert_load)
    passes, drain_seconds = _totals(step, costs, form, staying, savings)
    states = step.optimizer_states * (1 - savings.state_share)
    state = _state_bytes(plan, form, staying, states)
    resident = _state_bytes(plan, form, set(), states)
    syncs = _by_piece(plan, form, _sync_seconds(step, costs))
    numbers = sorted({*form.stand_ins})

    def total(figure: str, *keys: tuple[int, str]) -> float:
        return sum(getattr(passes[n, *key], figure) for n in numbers for key in keys)

    # The share of their waits that a forward and a backward pass save by running together.
    apart = total("seconds", *_STEADY[:2])
    saved = apart - total("seconds", (_LAST, "F"), (_PAIRED, "B"))
    hidden = min(saved / (total("waited", *_STEADY[:2]) or 1.0), 1.0)
    layers = {}
    for number in numbers:
        f, b, *_ = steady = [passes[number, *key] for key in _STEADY]
        each = tuple(PassCost(p.seconds, p.kept, p.peak, hidden * p.waited) for p in steady)
        extra = savings.extra_bytes * (number == numbers[-1])
        layers[number] = LayerCosts(
            each, state[number] + extra, f.entries + b.entries, f.network + b.network, syncs[number]
        )
    ends = max(total("seconds", (_FIRST, "F"), (_LAST, "B")) - apart, 0.0)
    outside = step.step_seconds - costs.step_seconds - sum(p.seconds for p in passes.values())
    stalled = step.plans[0].host_seconds - costs.step_seconds
    return Probe(
        tuple(layers[number] for number in form.stand_ins),
        sum(resident[number] for number in form.stand_ins),
        max(sum(state.values()), 1.0),
        max(total("beside", (_LAST, "B")) - total("beside", (_FIRST, "B")), 0.0),
        drain_seconds,
        ends + outside - drain_seconds,
        sum(feed.nbytes() for feed in plan.feeds),
        _boundary_bytes(plan, form, numbers[len(numbers) // 2]),
        step.room.communicator_bytes,
        0.0 if costs.host_computes else stalled / step.step_seconds,
        sum(passes[n, *key].kernels for n in form.stand_ins for key in _STEADY[:2]),
        sum(bucket.gradients.nbytes() for bucket in plan.buckets if bucket.gradients),
        sum(syncs.values()),
    )


def _totals(
    step: Prediction, costs: Costs, form: Short, staying: set[Buffer], savings: Savings
) -> tuple[dict[tuple[int, int, str], _PassTotals], float]:
    """The totals by layer, microbatch and pass; and the seconds from the last pass to the update.

    Work that belongs to no microbatch, such as ZeRO's, counts with the pass that it follows. A
    wait for weights that are gathered once a step counts with none.
    """
    (plan,), footprints = step.program.plans, Footprints(step.expert_load)
    price = pricer(costs, step.optimizer_states, step.program)
    topology = Topology(step.program, costs.cluster)
    spans = {span.entry: span for span in step.timeline.spans} if step.timeline else {}
    passes: dict[tuple[int, int, str], _PassTotals] = defaultdict(_PassTotals)
    totals, clock, moving_bytes, waiting = _PassTotals(), 0.0, 0, False
    counts, is_once = Counter(each for each, _ in plan.entries), False
    for entry, (outer, microbatch) in enumerate(plan.entries):
        if isinstance(outer, ir.Norm):
            break
        if isinstance(outer, ir.Wait) and outer.operation.purpose == "gather":
            is_once |= microbatch is None and counts[outer.operation] == 1
        inside = outer.instructions if isinstance(outer, ir.Block) else (outer,)
        owners = []
        for one in inside:
            rise, change = footprints.of(one)
            if microbatch is not None:
                spared = spared_by(savings, one)
                rise, change = rise - max(spared, 0), change - spared
                if isinstance(one, ir.Compute | ir.Collective):
                    name = one.origin.pass_
                    name = name if name in ("F", "BW") else "BI" if microbatch == _SPLIT else "B"
                    totals = passes[form.piece_of_chunk[one.origin.chunk], microbatch, name]
                if isinstance(one, ir.Compute) and (microbatch, name) in _STEADY[:2]:
                    totals.kernels += costs.compute(one, step.expert_load).seconds
                totals.peak = max(totals.peak, moving_bytes + totals.kept + rise)
                totals.kept += change
                waiting |= isinstance(one, ir.Wait | ir.HostWait)
            elif staying.isdisjoint(effects_of(one).makes | effects_of(one).frees):
                moving_bytes += change
            if isinstance(one, ir.Collective) and counts[one] != 1:
                spread = topology.route(one.channel, None).spread
                totals.network += costs.communication(one, spread, step.expert_load).inter_seconds
            owners.append(totals)
        totals.entries += 1
        if (span := spans.get(entry)) and span.stream == ir.COMPUTE_STREAM:
            clock, is_once = span.start if is_once else clock, False
            waited = (span.start - clock) * waiting
            owners[0].seconds += waited
            owners[0].waited += waited
            # A block may run through several layers, which share its time by their prices.
            prices = [price(0, one) for one in inside] if owners[0] is not totals else [1.0]
            rate = (span.end - clock - waited) / (sum(prices) or 1.0)
            for owner, seconds in zip(owners, prices, strict=False):
                owner.seconds += rate * seconds
            clock, waiting = span.end, False
        elif span and microbatch is None:
            totals.beside += span.end - span.start
    return passes, spans[entry].start - clock


def _staying(plan: Plan) -> set[Buffer]:
    """The weights that are gathered and then kept beyond the forward pass."""
    gone = set(plan.resident)
    for instruction in _first_forward(plan):
        gone.update(instruction.buffers if isinstance(instruction, ir.Free) else ())
    return {bucket.weights for bucket in plan.buckets} - gone


def _state_bytes(plan: Plan, form: Short, staying: set[Buffer], states: float) -> dict[int, float]:
    """What a device holds for each layer's parameters while other layers run."""
    held = []
    for b in plan.buckets:
        own = _buffers(b) & {*plan.resident, *staying}
        held.append(resting_bytes(replace(plan, buckets=(b,), resident=(*own,), feeds=()), states))
    return _by_piece(plan, form, held)


def _sync_seconds(step: Prediction, costs: Costs) -> list[float]:
    """For each bucket. Experts have fewer replicas than the rest, so this is not as their size."""
    (plan,), price = step.program.plans, pricer(costs, step.optimizer_states, step.program)
    seconds: dict[Buffer, float] = defaultdict(float)
    for one in dict.fromkeys(one for one, microbatch in plan.entries if microbatch is None):
        if isinstance(one, ir.Collective):
            seconds[one.source.buffer] += price(0, one)
    return [sum(seconds[buffer] for buffer in _buffers(bucket)) for bucket in plan.buckets]


def _buffers(b: Bucket) -> set[Buffer]:
    parts = (b.weights, b.owned_weights, b.master, b.gradients, b.owned_gradients)
    return {part.buffer for part in parts if part}


def _by_piece(plan: Plan, form: Short, amounts: Sequence[float]) -> dict[int, float]:
    """Share an amount for each bucket among the pieces that first read its parameters."""
    chunks = [*zip(form.model.chunks, form.piece_of_chunk, strict=True)]
    first_readers = {name: number for chunk, number in chunks[::-1] for name in chunk.inputs}
    shares: dict[int, float] = defaultdict(float)
    for bucket, amount in zip(plan.buckets, amounts, strict=True):
        numel = sum(member.numel for member in bucket.members) or 1
        for member in bucket.members:
            shares[first_readers[member.name]] += amount * member.numel / numel
    return shares


def _boundary_bytes(plan: Plan, form: Short, layer: int) -> int:
    """The size of what the forward pass hands on to `layer` from the piece before it. Tables that
    all layers read, such as the rotary ones, are not sent."""
    made: set[Buffer] = set()
    read: set[Buffer] = set()
    before = max((piece for piece in form.piece_of_chunk if piece < layer), default=0)
    for one in _first_forward(plan):
        if isinstance(one, ir.Compute | ir.Collective) and one.origin.pass_ == "F":
            if (piece := form.piece_of_chunk[one.origin.chunk]) == before:
                made |= effects_of(one).makes
            elif piece >= layer:
                read |= effects_of(one).uses
    return sum(buffer.nbytes() for buffer in made & read)


def _first_forward(plan: Plan) -> Iterator[ir.Instruction]:
    return itertools.takewhile(
        lambda one: not isinstance(one, ir.Compute) or one.origin.pass_ == "F",
        (instruction for instruction, _ in plan.flat()),
    )
