"""Gather parameters and reduce gradients around the units that use them, and end the step."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from piper.errors import PlanError
from piper.ir import instructions as ir
from piper.ir.buffer import Buffer, Operand
from piper.ir.mesh import Axis
from piper.ir.plan import Entry
from piper.lowering import glue
from piper.lowering.groups import Groups
from piper.lowering.ordering.units import Item
from piper.lowering.state.buckets import Holding
from piper.lowering.state.stores import Store

_STEP = ir.Origin("STEP")


def _entries(*instructions: ir.Instruction) -> list[Entry]:
    """Entries that belong to the whole step, and to no microbatch."""
    return [(instruction, None) for instruction in instructions]


class StateTraffic:
    def __init__(self, items: list[Item], group: int, store: Store, groups: Groups) -> None:
        self._items, self._group, self._store, self._groups = items, group, store, groups
        # What goes into the gap before each item, in three waves: ends of earlier work come first.
        self._gaps: dict[int, tuple[list[Entry], ...]] = defaultdict(lambda: ([], [], []))
        self._last: list[Entry] = []
        self._reads: dict[Holding, list[int]] = defaultdict(list)
        self._sums: dict[Holding, list[int]] = defaultdict(list)
        layers: dict[Hashable, int] = {}
        for at, (unit, _, task) in enumerate(items):
            if unit.reads or unit.sums:
                layers.setdefault(
                    (task, unit.layer if unit.layer is not None else (unit.reads or unit.sums)[0]),
                    at,
                )
            for holding in unit.reads:
                self._reads[holding].append(at)
            for holding in unit.sums:
                self._sums[holding].append(at)
        self._layer_starts = list(layers.values())

    def entries(self, trains: bool) -> tuple[Entry, ...]:
        sums = []
        for holding in self._store.holdings:
            if holding.gathers:
                self._gather(holding)
            if trains and holding.bucket.owned_gradients:
                sums.append(holding.bucket.owned_gradients.buffer)
                if holding.scatters:
                    self._scatter(holding)
                elif holding.bucket.replicas:
                    self._reduce(holding)
        entries = _entries(ir.Zero((self._store.totals, *sums)), *self._make_narrow_weights())
        for at, (unit, microbatch, _) in enumerate(self._items):
            for wave in self._gaps.get(at, ()):
                entries.extend(wave)
            entries.extend([(instruction, microbatch) for instruction in unit.instructions])
        for wave in self._gaps.get(len(self._items), ()):
            entries.extend(wave)
        ending = self._update() if trains else self._sum_totals()
        return (*entries, *self._last, *_entries(*ending))

    def _make_narrow_weights(self) -> list[ir.Instruction]:
        """A weight's scale follows from all its shards and parts. Those that ZeRO-1 and 2 gather
        once a step are gathered here, in their narrow type."""
        narrow = [holding for holding in self._store.holdings if holding.bucket.is_narrow]
        buckets, scales = tuple(holding.bucket for holding in narrow), self._store.scales
        if scales is None:
            return []
        steps: list[ir.Instruction] = [ir.Peaks(buckets, scales)]
        if any(bucket.sharded or bucket.members[0].cut for bucket in buckets):
            stream = ir.COMPUTE_STREAM
            everyone = self._groups.within(self._group, Axis(self._groups.size), stream)
            ends = (scales, scales)
            steps.append(
                ir.Collective(_STEP, "gather", everyone, stream, "all_reduce", *ends, maximum=True)
            )
        steps.append(ir.Quantize(buckets, scales))
        for holding in (h for h in narrow if h.bucket.sharded and not h.gathers):
            bucket, stream = holding.bucket, holding.rules.reduce_stream
            gather = self._collective(holding, "all_gather", bucket.owned_weights, bucket.weights)
            steps.append(gather := replace(gather, stream=stream))
            self._gaps[min(self._reads[holding], default=0)][2].append((ir.Wait(gather), None))
        return steps

    def _spans(self, uses: list[int], key: Callable[[Item], Hashable]) -> list[list[int]]:
        """The first and last item of each stretch in which a buffer must exist."""
        ranges: dict[Hashable, list[int]] = {}
        for at in uses:
            ranges.setdefault(key(self._items[at]), [at, at])[1] = at
        merged: list[list[int]] = []
        for first, last in ranges.values():
            if merged and first <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], last)
            else:
                merged.append([first, last])
        return merged

    def _layer_start(self, at: int, ahead: int) -> int:
        """Where the layer starts that comes `ahead` layers after that of item `at`."""
        layer = bisect.bisect_right(self._layer_starts, at) - 1 + ahead
        return (
            self._layer_starts[max(layer, 0)]
            if layer < len(self._layer_starts)
            else len(self._items)
        )

    def _collective(
        self,
        holding: Holding,
        kind: ir.CollectiveKind,
        source: Operand | None,
        target: Operand | None,
    ) -> ir.Collective:
        gathers = kind == "all_gather"
        stream = holding.rules.gather_stream if gathers else holding.rules.reduce_stream
        # Below ZeRO-3, weights are gathered after the last reduction, and can use its channel.
        owner = stream if holding.gathers else holding.rules.reduce_stream
        channel = self._groups.sharing(self._group, holding.axis, holding.sets, owner)
        if not (channel and source and target):
            raise PlanError(f"{holding.bucket.name} has nothing to {kind}")
        return ir.Collective(
            _STEP, "gather" if gathers else "reduce", channel, stream, kind, source, target
        )

    def _gather(self, holding: Holding) -> None:
        bucket, rules = holding.bucket, holding.rules
        gather = self._collective(holding, "all_gather", bucket.owned_weights, bucket.weights)
        start, finish = _entries(ir.Allocate(bucket.weights), gather), _entries(ir.Wait(gather))
        keys: dict[str, Callable[[Item], Hashable]] = {
            "pass": lambda item: item.task,
            "microbatch": lambda item: item.microbatch,
            "step": lambda item: None,
        }
        free: Entry = (ir.Free((bucket.weights,)), None)
        held_until = None
        for first, last in self._spans(self._reads[holding], keys[rules.keep_params]):
            launch = self._layer_start(first, -rules.prefetch) if rules.prefetch else first
            # A later stage gathers its first weights while it waits for its first input.
            launch = 0 if launch == self._layer_starts[0] else launch
            # What would be gathered again before it is freed just stays.
            if held_until is None or launch > held_until:
                if held_until is not None:
                    self._gaps[held_until + 1][0].append(free)
                self._gaps[launch][1 if launch == first else 2].extend(start)
                self._gaps[first][2].extend(finish)
            held_until = last
        if held_until is not None:
            self._gaps[held_until + 1][0].append(free)

    def _scatter(self, holding: Holding) -> None:
        """ZeRO-2 and 3: reduce-scatter full gradients after each pass, beside the next layer."""
        full, total = holding.bucket.gradients, holding.bucket.owned_gradients
        if full is None or total is None:
            return
        part = Buffer(f"{holding.bucket.name} reduced", total.spec, shared=True)
        add = ir.Compute(_STEP, glue.accumulate(total.spec, part.spec), (total, part))
        scatter = self._collective(holding, "reduce_scatter", full, part)
        start = _entries(ir.Allocate(part), scatter)
        finish = _entries(ir.Wait(scatter), ir.Block((add, ir.Free((full, part)))))
        fresh = _entries(ir.Allocate(full), ir.Zero((full,)))
        spans, done = self._spans(self._sums[holding], lambda item: item.task), 0
        for (first, last), (again, _) in zip(
            spans, [*spans[1:], (len(self._items), 0)], strict=True
        ):
            self._gaps[first][2].extend(fresh)
            self._gaps[last + 1][0].extend(start)
            done = last + 1 if scatter.stream == ir.COMPUTE_STREAM else self._layer_start(last, 2)
            self._gaps[done := max(last + 1, min(done, again))][0].extend(finish)
        self._reduce_copies(holding, done)

    def _reduce(self, holding: Holding) -> None:
        bucket = holding.bucket
        kind: ir.CollectiveKind = "reduce_scatter" if bucket.sharded else "all_reduce"
        reduce = self._collective(holding, kind, bucket.gradients, bucket.owned_gradients)
        self._gaps[gap := max(self._sums[holding], default=-1) + 1][0].append((reduce, None))
        self._last.append((ir.Wait(reduce), None))
        self._reduce_copies(holding, gap)

    def _reduce_copies(self, holding: Holding, gap: int) -> None:
        """Under hybrid sharding, the sets add up their shards of the gradient once a step."""
        copies, total = holding.bucket.copies, holding.bucket.owned_gradients
        if copies and total:
            stream = holding.rules.reduce_stream
            reduce = ir.Collective(_STEP, "reduce", copies, stream, "all_reduce", total, total)
            self._gaps[gap][0].append((reduce, None))
            self._last.append((ir.Wait(reduce), None))

    def _update(self) -> list[ir.Instruction]:
        store = self._store
        trained = [holding for holding in store.holdings if holding.bucket.gradients]
        buckets = tuple(holding.bucket for holding in trained)
        steps: list[ir.Instruction] = [
            self._across(h.holders, h.bucket.owned_gradients)
            for h in trained
            if len(h.holders) > 1 and h.bucket.owned_gradients
        ]
        steps += [ir.Norm(buckets, store.squares), *self._sum_totals()]
        channel = None
        if any(bucket.divides(m) for bucket in buckets for m in bucket.members if m.muon):
            channel = self._groups.within(self._group, Axis(self._groups.size), ir.COMPUTE_STREAM)
        steps.append(ir.Optimize(buckets, store.squares, channel))
        for update, counts in store.counts.items():
            if bias := store.constants.get(update.buffer):
                steps.append(
                    ir.Compute(_STEP, glue.balance_bias(bias.spec, update.rate), (bias, counts))
                )
        stale = [h for h in trained if h.bucket.sharded and not (h.gathers or h.bucket.is_narrow)]
        gathers = [
            self._collective(h, "all_gather", h.bucket.owned_weights, h.bucket.weights)
            for h in stale
        ]
        # Gathers that share a channel must share a stream too.
        streams = {gather.channel: gather.stream for gather in gathers}
        gathers = [replace(gather, stream=streams[gather.channel]) for gather in gathers]
        return [*steps, *gathers, *map(ir.Wait, gathers)]

    def _sum_totals(self) -> list[ir.Instruction]:
        world, totals = self._groups.world(ir.COMPUTE_STREAM), self._store.totals
        summed = ir.Collective(
            _STEP, "step", world, ir.COMPUTE_STREAM, "all_reduce", totals, totals
        )
        return [summed] if world.size > 1 else []

    def _across(self, holders: tuple[int, ...], summed: Operand) -> ir.Collective:
        """A parameter in several placements has its gradient summed over them."""
        channel = self._groups.across(tuple((group, ir.COMPUTE_STREAM) for group in holders))
        return ir.Collective(
            _STEP, "reduce", channel, ir.COMPUTE_STREAM, "all_reduce", summed, summed
        )
