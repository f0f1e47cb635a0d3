"""Compiling and simulating the strategies of one problem."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from piper.collector import collector_off
from piper.errors import InputError, PlanError
from piper.ir.analysis.memory import peak_bytes
from piper.ir.plan import Program
from piper.schedules.strategy import Strategy
from profiles import Cluster
from profiles.communicators import room_for
from sim import Prediction, lower_bound_seconds, simulate
from sim.planning import compile_for_cluster
from tune.candidates import Predicted
from tune.fingerprint import fingerprint
from tune.problem import Problem
from tune.trials import Outcome

Pricing = Callable[[Program], Cluster]
"""Gives a cluster whose profile covers a program, measuring what it must."""


class Sighting(NamedTuple):
    """What a strategy's plans show without a simulation."""

    fingerprint: str
    peak_memory_bytes: int
    least_seconds: float
    entries: int
    usable_memory_bytes: int

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.usable_memory_bytes


class Refusal(NamedTuple):
    outcome: Outcome
    reason: str


class Evaluates(Protocol):
    def inspect(self, strategy: Strategy) -> Sighting | Refusal: ...

    def predict(self, strategy: Strategy) -> Predicted: ...


class Evaluator:
    """It keeps the latest program, so that a prediction after an inspection compiles nothing."""

    def __init__(self, problem: Problem, pricing: Pricing | None = None) -> None:
        self._problem, self._pricing = problem, pricing
        self._latest: tuple[Strategy, Program] | None = None

    def program(self, strategy: Strategy) -> Program:
        if self._latest is None or self._latest[0] != strategy:
            problem, self._latest = self._problem, None
            cluster, states = problem.untimed_cluster, problem.optimizer_states
            with collector_off():
                program = compile_for_cluster(
                    problem.subject, strategy, cluster, states, quick=True
                )
            self._latest = strategy, program
        return self._latest[1]

    def inspect(self, strategy: Strategy) -> Sighting | Refusal:
        try:
            program = self.program(strategy)
        except InputError as error:
            return Refusal("refused", str(error))
        except PlanError as error:
            return Refusal("faulty", f"{strategy.as_dict()}: {error}")
        problem, least = self._problem, 0.0
        peak, usable = self.peak_memory_bytes(program), self.usable_memory_bytes(program)
        if peak <= usable and not self._pricing:
            states = problem.optimizer_states
            least = lower_bound_seconds(program, problem.cluster, optimizer_states=states)
        entries = sum(len(plan.entries) for plan in program.plans)
        return Sighting(fingerprint(program), peak, least, entries, usable)

    def predict(self, strategy: Strategy) -> Predicted:
        return Predicted.of(self.prediction(strategy))

    def prediction(
        self, strategy: Strategy, *, timeline: bool = False, cluster: Cluster | None = None
    ) -> Prediction:
        program, states = self.program(strategy), self._problem.optimizer_states
        cluster = cluster or self.cluster_for(program)
        with collector_off():
            return simulate(program, cluster, optimizer_states=states, timeline=timeline)

    def cluster_for(self, program: Program) -> Cluster:
        """To time the kernels of a plan that does not fit is useless, and may run out of memory."""
        if self._pricing and self.peak_memory_bytes(program) <= self.usable_memory_bytes(program):
            return self._pricing(program)
        return self._problem.cluster

    def usable_memory_bytes(self, program: Program) -> int:
        return room_for(program, self._problem.cluster).usable_bytes

    def peak_memory_bytes(self, program: Program) -> int:
        states = self._problem.optimizer_states
        return max(peak_bytes(plan, optimizer_states=states) for plan in program.plans)
