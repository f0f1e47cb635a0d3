"""Units: the pieces of a pass between which a plan may put other work."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from piper.ir import instructions as ir
from piper.ir.buffer import Buffer
from piper.ir.kernels.kernel import Kernel
from piper.lowering.lifetimes import FinishedBody
from piper.lowering.ordering.tasks import PassTask
from piper.lowering.state.buckets import Holding

# About the ratio of a GPU's arithmetic to its memory bandwidth. It only orders communication.
_FLOPS_PER_BYTE = 100
# A collective is launched after the opening of the kernels that hide it, so that stays short.
_OPENING_SHARE = 1 / 8
_FIRST_KERNEL_SHARE = 1 / 3


@dataclass(frozen=True, eq=False)
class WorkUnit:
    """Instructions that are dispatched together: the part `span` of a pass.

    They read the weights of the buckets in `reads`, and add to the gradients of those in `sums`. A
    unit `opens` if it ends the few small kernels that may run ahead of another task's host wait.
    """

    instructions: tuple[ir.Instruction, ...]
    layer: int | None = None
    reads: tuple[Holding, ...] = ()
    sums: tuple[Holding, ...] = ()
    opens: bool = False
    span: range = range(0)
    cost: int = 0


class Item(NamedTuple):
    unit: WorkUnit
    microbatch: int
    task: PassTask | None = None


class PassBody:
    """A pass's instructions, to be cut into units wherever communication may go between them."""

    def __init__(self, body: FinishedBody, owners: Mapping[Buffer, Holding]) -> None:
        self._body, self._owners = body, owners
        computes = [i for i in body if isinstance(i, ir.Compute)]
        # The cost of all that comes before each position.
        self._spent = [*itertools.accumulate(map(_cost_of, body), initial=0)]
        self.cost = 1 + self._spent[-1]
        self.waits = any(isinstance(instruction, ir.Wait) for instruction in body)
        self._buckets = {c: [o.buffer for o in c.inputs if o.buffer in owners] for c in computes}
        touched = dict.fromkeys(itertools.chain.from_iterable(self._buckets.values()))
        self.sums = [owners[b] for b in touched if b is owners[b].bucket.gradients]
        self.moves_state = any(owners[b].gathers or owners[b].scatters for b in touched)
        # Microbatches must share their units, and so their blocks.
        self.units = functools.cache(self._cut)
        self._unit = functools.cache(self._make_unit)

    def _cut(self, by_bucket: bool, interleaved: bool) -> list[WorkUnit]:
        cuts = {0, len(self._body), *self._positions(ir.Wait)}
        openings = set(self._openings(sorted(cuts))) if interleaved else set()
        cuts.update(openings, self._positions(ir.HostWait) if interleaved else ())
        cuts.update(self._bucket_cuts() if by_bucket else ())
        spans = itertools.pairwise(sorted(cuts))
        return [self._unit(start, stop, stop in openings) for start, stop in spans]

    def cut_near(self, unit: WorkUnit, cost: int) -> tuple[WorkUnit | None, WorkUnit | None]:
        """Split `unit` in two at the layer boundary nearest to `cost` from its start. A half that
        would be empty is None."""
        start, stop, spent, layers = unit.span.start, unit.span.stop, self._spent, self._layers
        goal = spent[start] + cost
        following = bisect.bisect_right(layers, goal, key=spent.__getitem__)
        early = max(start, layers[following - 1]) if following else start
        late = min(stop, layers[following]) if following < len(layers) else stop
        at = early if goal - spent[early] < spent[late] - goal else late
        if spent[at] == spent[start]:
            return None, unit
        if spent[at] == spent[stop]:
            return unit, None
        return self._unit(start, at, False), self._unit(at, stop, unit.opens)

    @functools.cached_property
    def _layers(self) -> list[int]:
        """Where each layer starts, and each chunk that belongs to none."""
        computes = [(at, _layer(self._body[at])) for at in self._positions(ir.Compute)]
        pairs = itertools.pairwise(computes)
        return [at for (_, before), (at, layer) in pairs if layer is None or layer != before]

    def _positions(self, kind: type) -> list[int]:
        return [at for at, instruction in enumerate(self._body) if isinstance(instruction, kind)]

    def _openings(self, ends: list[int]) -> Iterator[int]:
        host_waits = self._positions(ir.HostWait)
        for start, stop in itertools.pairwise(ends):
            computes = [
                (at, _cost_of(compute))
                for at, compute in enumerate(self._body[start:stop], start)
                if isinstance(compute, ir.Compute)
            ]
            total, spent, end = sum(cost for _, cost in computes), 0, None
            for (_, cost), (following, _) in itertools.pairwise(computes):
                spent += cost
                if spent > total * (_OPENING_SHARE if end else _FIRST_KERNEL_SHARE):
                    break
                end = following
            if end and not any(start <= at < end for at in host_waits):
                yield end

    def _bucket_cuts(self) -> set[int]:
        """Before each bucket's first use, after its last, and between layers."""
        computes = [at for at, instruction in enumerate(self._body) if instruction in self._buckets]
        firsts: dict[Buffer, int] = {}
        afters: dict[Buffer, int] = {}
        cuts, layer = set(), None
        for at in computes:
            compute = self._body[at]
            freed = at + 1 < len(self._body) and isinstance(self._body[at + 1], ir.Free)
            for buffer in self._buckets[compute]:  # type: ignore[index]
                holding = self._owners[buffer]
                if holding.gathers or holding.scatters:
                    firsts.setdefault(buffer, at)
                if holding.gathers or buffer is holding.bucket.gradients:
                    afters[buffer] = at + 1 + freed
            if self.moves_state and layer != (layer := _layer(compute)):
                cuts.add(at)
        return {*cuts, *firsts.values(), *afters.values()}

    def _make_unit(self, start: int, stop: int, opens: bool) -> WorkUnit:
        body = self._body[start:stop]
        computes = [instruction for instruction in body if isinstance(instruction, ir.Compute)]
        touched = [
            (b, self._owners[b])
            for b in dict.fromkeys(b for c in computes for b in self._buckets[c])
        ]
        instructions: list[ir.Instruction] = []
        for in_block, run in itertools.groupby(body, _fits_a_block):
            members = tuple(run)
            instructions.extend([ir.Block(members)] if in_block else members)  # type: ignore[arg-type]
        return WorkUnit(
            tuple(instructions),
            _layer(computes[0]) if computes else None,
            tuple(holding for buffer, holding in touched if buffer is holding.bucket.weights),
            tuple(holding for buffer, holding in touched if buffer is holding.bucket.gradients),
            opens,
            range(start, stop),
            self._spent[stop] - self._spent[start],
        )


def _layer(compute: ir.Instruction) -> int | None:
    return dict(compute.origin.tags).get("LAYER") if isinstance(compute, ir.Compute) else None


def _fits_a_block(instruction: ir.Instruction) -> bool:
    if isinstance(instruction, ir.Collective):
        return instruction.stream == ir.COMPUTE_STREAM and instruction.purpose == "tp"
    return isinstance(instruction, ir.Compute | ir.Free)


def _cost_of(instruction: ir.Instruction) -> int:
    if isinstance(instruction, ir.Compute):
        return _cost(instruction.kernel, instruction.rows())
    return 0


@functools.lru_cache(maxsize=4096)
def _cost(kernel: Kernel, rows: int) -> int:
    return sum(work.flops + _FLOPS_PER_BYTE * work.bytes for work in kernel.work(rows))
