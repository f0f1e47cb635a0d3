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
from piper.lowering.lifetimes import Body
from piper.lowering.ordering.tasks import Task
from piper.lowering.state.buckets import Holding

# About the ratio of a GPU's arithmetic to its memory bandwidth. It only orders communication.
_FLOPS_PER_BYTE = 100
# A collective is launched after the opening of the kernels that hide it, so that stays short.
_OPENING_SHARE = 1 / 8
_FIRST_KERNEL_SHARE = 1 / 3


@dataclass(frozen=True, eq=False)
class Unit:
    """It uses the weights of the buckets in `reads`, and adds to the gradients of `sums`.

    It `opens` if it ends the first few small kernels after a wait. `span` is its part of its pass.
    """

    instructions: tuple[ir.Instruction, ...]
    layer: int | None = None
    reads: tuple[Holding, ...] = ()
    sums: tuple[Holding, ...] = ()
    opens: bool = False
    span: range = range(0)
    cost: int = 0


class Item(NamedTuple):
    unit: Unit
    microbatch: int
    task: Task | None = None


class Pass:
    """A pass of a template, cut into few units or, where buckets need it, into many."""

    def __init__(self, body: Body, owners: Mapping[Buffer, Holding]) -> None:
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
        self._units: dict[tuple[bool, bool], list[Unit]] = {}
        self._pieces: dict[tuple[int, int, bool], Unit] = {}

    def units(self, by_bucket: bool, interleaved: bool) -> list[Unit]:
        if (by_bucket, interleaved) not in self._units:
            cuts = {0, len(self._body), *self._positions(ir.Wait)}
            openings = set(self._openings(sorted(cuts))) if interleaved else set()
            cuts.update(openings, self._positions(ir.HostWait) if interleaved else ())
            cuts.update(self._bucket_cuts() if by_bucket else ())
            self._units[by_bucket, interleaved] = [
                self._unit(start, stop, stop in openings)
                for start, stop in itertools.pairwise(sorted(cuts))
            ]
        return self._units[by_bucket, interleaved]

    def cut_near(self, unit: Unit, cost: int) -> tuple[Unit | None, Unit | None]:
        """What of `unit` lies before and after the boundary between layers that is nearest to
        `cost` into it. The unit's own ends are boundaries too."""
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

    def _unit(self, start: int, stop: int, opens: bool) -> Unit:
        if (start, stop, opens) not in self._pieces:
            self._pieces[start, stop, opens] = self._make_unit(range(start, stop), opens)
        return self._pieces[start, stop, opens]

    def _make_unit(self, span: range, opens: bool) -> Unit:
        body = self._body[span.start : span.stop]
        computes = [instruction for instruction in body if isinstance(instruction, ir.Compute)]
        touched = [
            (b, self._owners[b])
            for b in dict.fromkeys(b for c in computes for b in self._buckets[c])
        ]
        instructions: list[ir.Instruction] = []
        for in_block, run in itertools.groupby(body, _fits_a_block):
            members = tuple(run)
            instructions.extend([ir.Block(members)] if in_block else members)  # type: ignore[arg-type]
        return Unit(
            tuple(instructions),
            _layer(computes[0]) if computes else None,
            tuple(holding for buffer, holding in touched if buffer is holding.bucket.weights),
            tuple(holding for buffer, holding in touched if buffer is holding.bucket.gradients),
            opens,
            span,
            self._spent[span.stop] - self._spent[span.start],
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
