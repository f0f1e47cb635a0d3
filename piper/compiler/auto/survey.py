"""Read the costs of stages from a probe: a plan in which one microbatch runs at a time."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from piper.compiler.auto.prices import Pricer
from piper.ir import instructions as ir
from piper.ir.analysis.memory import Footprints
from piper.ir.plan import Plan, Program
from piper.schedules.auto.workload import PassCost, Stage
from piper.schedules.families import Builder
from piper.schedules.slots import Slot, backward, backward_input, backward_weight, forward

_FUSED, _SPLIT = 0, 1


def probe_order(homes: Sequence[int]) -> Builder:
    """Stage `s` on rank `homes[s]`. The backward pass of a second microbatch, if any, is split."""

    def probe(rank: int, ranks: int, microbatches: int, virtual_stages: int = 1) -> Iterator[Slot]:
        held = [stage for stage, home in enumerate(homes) if home == rank]
        yield from (forward(stage, _FUSED) for stage in held)
        yield from (backward(stage, _FUSED) for stage in reversed(held))
        if microbatches > _SPLIT:
            yield from (forward(stage, _SPLIT) for stage in held)
            yield from (backward_input(stage, _SPLIT) for stage in reversed(held))
            yield from (backward_weight(stage, _SPLIT) for stage in reversed(held))

    return probe


def survey(probe: Program, homes: Sequence[int], price: Pricer) -> tuple[Stage, ...]:
    """The stages of a program that was compiled from `probe_order(homes)`."""
    reader = _ProbeReader(price)
    for number, plan in enumerate(probe.plans):
        reader.read(number, plan)
    last = probe.microbatches - 1
    passes = ((last, "F"), (_FUSED, "B"), (_SPLIT, "BI"), (_SPLIT, "BW"))
    stages = []
    for stage, rank in enumerate(homes):
        f, b, bi, bw = (reader.tallies[stage, *key].cost() for key in passes)
        hop = max(reader.hops[stage], link := reader.links[stage])
        stages.append(Stage(rank, f, b, bi, bw, hop, reader.reductions[stage], link))
    return tuple(stages)


def update_seconds(probe: Program, price: Pricer) -> float:
    """The time from the point at which all devices meet, to the end of the step."""
    longest = 0.0
    for number, plan in enumerate(probe.plans):
        instructions = (instruction for instruction, _ in plan.entries)
        update = itertools.dropwhile(lambda i: not isinstance(i, ir.Optimize), instructions)
        longest = max(longest, sum(price(number, instruction) for instruction in update))
    return longest


@dataclass
class _Tally:
    """A pass so far. `traffic` is the time of what ZeRO moves beside it."""

    busy: float = 0.0
    exposed: float = 0.0
    traffic: float = 0.0
    kept: int = 0
    peak: int = 0

    def cost(self) -> PassCost:
        seconds = max(self.busy + self.exposed, self.traffic)
        hideable = min(self.exposed, seconds - self.traffic)
        return PassCost(seconds, self.kept, self.peak, hideable)


class _ProbeReader:
    """A message counts as memory from the pass that uses it, or until the pass that makes it."""

    def __init__(self, price: Pricer) -> None:
        self.tallies: dict[tuple[int, int, str], _Tally] = defaultdict(_Tally)
        self.hops: dict[int, float] = defaultdict(float)
        self.links: dict[int, float] = defaultdict(float)
        self.reductions: dict[int, float] = defaultdict(float)
        self._price, self._footprints = price, Footprints()

    def read(self, number: int, plan: Plan) -> None:
        entries = [*itertools.takewhile(lambda e: not isinstance(e[0], ir.Norm), plan.entries)]
        times = Counter(instruction for instruction, _ in entries)
        sent = {i.buffers for i in times if isinstance(i, ir.Send)}
        tally, stage, state_bytes, served = _Tally(), 0, 0, _served(entries)
        for instruction, microbatch in entries:
            if isinstance(instruction, ir.Free) and instruction.buffers in sent:
                continue
            rise, change = self._footprints.of(instruction)
            seconds = self._price(number, instruction)
            if microbatch is None:
                state_bytes += change
                if times[instruction] == 1:
                    if isinstance(instruction, ir.Collective) and instruction.purpose == "reduce":
                        self.reductions[stage] += seconds
                elif _is_aside(instruction):
                    tally.traffic += seconds
                else:
                    tally.busy += seconds
            elif isinstance(instruction, ir.Transfer):
                self._message(instruction, microbatch, seconds)
            else:
                if origin := _origin(instruction):
                    origin = served.get(instruction, origin) if microbatch == _SPLIT else origin
                    stage, tally = dict(origin.tags)["PP"], self._tally(origin, microbatch)
                tally.peak = max(tally.peak, state_bytes + tally.kept + rise)
                tally.kept += change
                if _is_aside(instruction):
                    tally.exposed += seconds
                else:
                    tally.busy += seconds

    def _message(self, message: ir.Transfer, microbatch: int, seconds: float) -> None:
        origin, sends = message.origin, isinstance(message, ir.Send)
        self._tally(origin, microbatch).kept += -message.nbytes() if sends else message.nbytes()
        if origin.pass_ == "F":
            # Both count with the stage before the hop.
            times, stage = self.links if sends else self.hops, dict(origin.tags)["PP"] - (not sends)
            times[stage] = max(times[stage], seconds)

    def _tally(self, origin: ir.Origin, microbatch: int) -> _Tally:
        backward = "B" if microbatch == _FUSED else "BI"
        pass_ = origin.pass_ if origin.pass_ in ("F", "BW") else backward
        return self.tallies[dict(origin.tags)["PP"], microbatch, pass_]


def _served(
    entries: Sequence[tuple[ir.Instruction, int | None]],
) -> dict[ir.Instruction, ir.Origin]:
    """Either half of a split pass may begin by recomputing. That counts with what follows it."""
    served, following = {}, ir.Origin("")
    for outer in reversed([outer for outer, microbatch in entries if microbatch == _SPLIT]):
        for one in reversed(ir.unblocked(outer)):
            if isinstance(one, ir.Compute | ir.Collective):
                following = following if one.origin.pass_ == "R" else one.origin
                served[outer] = following
    return served


def _origin(instruction: ir.Instruction) -> ir.Origin | None:
    inner = ir.unblocked(instruction)
    return next((i.origin for i in inner if isinstance(i, ir.Compute | ir.Collective)), None)


def _is_aside(instruction: ir.Instruction) -> bool:
    return isinstance(instruction, ir.Collective) and instruction.stream != ir.COMPUTE_STREAM
