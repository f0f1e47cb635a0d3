"""What each layer costs under one way of sharding it, read from a plan of the shortened model."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from piper.compiler.programs import program_of
from piper.errors import InputError, PlanError
from piper.ir import instructions as ir
from piper.ir.analysis.memory import Footprints
from piper.ir.plan import Plan
from piper.schedules.slots import Slot, backward, backward_input, backward_weight, forward
from piper.schedules.strategy import Strategy
from sim import Costs
from tune.problem import Problem
from tune.shortening import Short, shortened, whole

_SPLIT = 1  # the microbatch of a probe whose backward pass runs in halves


class Cut(NamedTuple):
    """The decisions that shape a layer's kernels."""

    tp: int
    ep: int
    sequence_parallel: bool
    samples: int
    recompute: str
    compile: bool

    @classmethod
    def at(cls, point: Any, recompute: str) -> "Cut":
        fields = (point[name] for name in cls._fields[:4])
        return cls(*fields, recompute, bool(point.get("compile")))  # type: ignore[call-arg]


@dataclass
class Pass:
    """One microbatch's pass through a piece. `traffic` counts (purpose, kind, bytes)."""

    seconds: float = 0.0
    launch_seconds: float = 0.0
    kept_bytes: int = 0
    rise_bytes: int = 0
    traffic: Counter[tuple[str, ir.CollectiveKind, int]] = field(default_factory=Counter)


@dataclass
class Piece:
    """A layer, or what precedes or follows the layers, on one device.

    `passes` has F, B, BI and BW. The bytes of parameters are pairs: dense, and expert.
    """

    passes: defaultdict[str, Pass] = field(default_factory=lambda: defaultdict(Pass))
    weight_bytes: list[int] = field(default_factory=lambda: [0, 0])
    gradient_bytes: list[int] = field(default_factory=lambda: [0, 0])
    master_bytes: list[int] = field(default_factory=lambda: [0, 0])


class Probes:
    """Each cut is compiled once. `refusals` has the compiler's reason for those without pieces."""

    def __init__(self, problem: Problem) -> None:
        self.refusals: dict[Cut, str] = {}
        self.costs = Costs(problem.untimed_cluster)
        self._problem = problem
        self._upheld: dict[tuple[int, int, bool, str], str] = {}
        self._forms = (shortened(problem.model), whole(problem.model))
        self._known: dict[Cut, tuple[Piece, ...] | None] = {}

    def pieces(self, cut: Cut) -> tuple[Piece, ...] | None:
        """One for each layer and each end. Layers that do the same share theirs."""
        if cut not in self._known:
            self._known[cut] = self._probe(cut)
        return self._known[cut]

    def _probe(self, cut: Cut) -> tuple[Piece, ...] | None:
        dp = cut.ep // math.gcd(cut.ep, cut.tp)
        fields: dict[str, Any] = cut._asdict()
        samples = fields.pop("samples") * dp * 2
        strategy = Strategy(**fields, dp=dp, microbatches=2, schedule=_fused_then_split)

        def read(form: Short) -> tuple[Piece, ...]:
            (plan,) = program_of(form.model, samples, strategy).plans
            found = self._read(plan, form)
            return tuple(found[number] for number in form.stand_ins)

        short, entire = self._forms
        # Joining layers may give what no model does, so only the whole one can show a refusal.
        try:
            return read(short)
        except Exception as error:
            objection = (cut.tp, cut.ep, cut.sequence_parallel, str(error))
        if objection not in self._upheld:
            try:
                return read(entire)
            except (InputError, PlanError) as error:
                self._upheld[objection] = str(error)
        self.refusals[cut] = self._upheld[objection]
        return None

    def _read(self, plan: Plan, form: Short) -> dict[int, Piece]:
        pieces: dict[int, Piece] = defaultdict(Piece)
        footprints, costs, at = Footprints(), self.costs, Pass()
        for instruction, microbatch in plan.flat():
            if microbatch is None:
                continue
            if isinstance(instruction, ir.Compute | ir.Collective):
                name = _pass_name(instruction.origin.pass_, microbatch)
                at = pieces[form.piece_of_chunk[instruction.origin.chunk]].passes[name]
            rise, change = footprints.of(instruction)
            at.rise_bytes = max(at.rise_bytes, at.kept_bytes + rise)
            at.kept_bytes += change
            at.launch_seconds += costs.instruction_seconds
            if isinstance(instruction, ir.Compute):
                cost = costs.compute(instruction)
                at.seconds += cost.seconds
                at.launch_seconds += cost.launch_seconds
            elif isinstance(instruction, ir.Collective):
                at.traffic[instruction.purpose, instruction.kind, instruction.nbytes()] += 1
                at.launch_seconds += costs.communication_launch_seconds
        self._weigh(plan, form, pieces)
        return pieces

    def _weigh(self, plan: Plan, form: Short, pieces: dict[int, Piece]) -> None:
        readers: dict[str, int] = {}
        for chunk, number in zip(form.model.chunks, form.piece_of_chunk, strict=True):
            for name in chunk.inputs:
                readers.setdefault(name, number)
        for bucket in plan.buckets:
            narrow = bucket.weights.spec.dtype.itemsize
            wide = bucket.gradients.spec.dtype.itemsize if bucket.gradients else 0
            for member in bucket.members:
                piece = pieces[readers[member.name]]
                kind = int(member.name in self._problem.expert_parameters)
                piece.weight_bytes[kind] += member.numel * narrow
                piece.gradient_bytes[kind] += member.numel * wide
                piece.master_bytes[kind] += member.numel * wide * (wide != narrow)


def _fused_then_split(rank: int, ranks: int, microbatches: int) -> Iterator[Slot]:
    yield from (forward(0, 0), backward(0, 0))
    yield from (forward(0, _SPLIT), backward_input(0, _SPLIT), backward_weight(0, _SPLIT))


def _pass_name(pass_: str, microbatch: int) -> str:
    """A forward pass that is run again belongs to the backward pass that needs it."""
    if pass_ == "R":
        return "BI" if microbatch == _SPLIT else "B"
    return "again" if (pass_, microbatch) == ("F", _SPLIT) else pass_
