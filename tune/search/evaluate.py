"""Compiling and simulating the strategies of one problem."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from piper.collector import collect_young, collector_off
from piper.compiler.programs import verified
from piper.errors import InputError, PlanError
from piper.frameworks.common.rules import facts_of
from piper.frameworks.strategies import as_run
from piper.ir.plan import Program
from piper.schedules.strategy import Strategy
from profiles import Cluster
from sim import Prediction, lower_bound_seconds, simulate
from sim.memory import host_memory
from sim.planning import draft_for_cluster, memory_of
from tune.candidates import Candidate, Predicted
from tune.search.fingerprint import fingerprint
from tune.space.problem import Problem

Pricing = Callable[[Program], Cluster]
"""Gives a cluster whose profile covers a program, measuring what it must."""
Outcome = Literal["fits", "simulated", "repeat", "too large", "too slow", "refused", "faulty"]


@dataclass(frozen=True)
class Verdict:
    """What is known of a strategy. One that "fits" has been compiled, and not yet simulated.

    A "repeat" has the plans, and so the prediction, of an earlier strategy. One that is "too large"
    or "too slow" was ruled out by its plans' peak or by `least_seconds`, without a simulation. The
    compiler "refused" a strategy, or the verifier found its plans "faulty", for `reason`. `entries`
    is the length of all its plans.
    """

    outcome: Outcome
    fingerprint: str = ""
    peak_memory_bytes: int | None = None
    least_seconds: float = 0.0
    entries: int = 0
    usable_memory_bytes: int | None = None
    predicted: Predicted | None = None
    reason: str = ""

    @property
    def seconds(self) -> float:
        return self.predicted.step_seconds if self.predicted else math.inf

    @property
    def excess_bytes(self) -> int:
        """By how much its plans miss the memory that their communicators leave them."""
        return (self.peak_memory_bytes or 0) - (self.usable_memory_bytes or 0)

    @property
    def fullness(self) -> float:
        """The logarithm of the share of that memory that they fill; NaN without plans."""
        return math.log((self.peak_memory_bytes or math.nan) / (self.usable_memory_bytes or 1))


class Evaluator:
    """It keeps the latest program, so that a prediction after an inspection compiles nothing.

    `auto` runs in its quick form, except for the strategies that have `polished` plans.
    """

    def __init__(self, problem: Problem, pricing: Pricing | None = None) -> None:
        self._problem, self._pricing = problem, pricing
        self._latest: tuple[Strategy, Program] | None = None
        self._verified: Program | None = None
        self.polished: dict[Strategy, Program] = {}

    @property
    def problem(self) -> Problem:
        return self._problem

    def program(self, strategy: Strategy) -> Program:
        """Verified plans. Trials skip the verifier, which takes as long as compiling does."""
        program = self._draft(strategy)
        if self._verified is not program:
            self._verified = verified(program)
        return program

    def polish(self, candidate: Candidate) -> Candidate:
        """The candidate with the plans of `auto` in its full form, if those are faster."""
        strategy = candidate.strategy
        try:
            self.polished[strategy] = self._compiled(strategy, quick=False)
        except InputError:  # for cuts that no trial had
            return candidate
        predicted = self.predict(strategy) if self.inspect(strategy).outcome == "fits" else None
        if predicted and predicted.step_seconds < candidate.predicted.step_seconds:
            return Candidate(strategy, predicted)
        del self.polished[strategy]
        return candidate

    def _draft(self, strategy: Strategy) -> Program:
        if strategy in self.polished:
            return self.polished[strategy]
        if self._latest is None or self._latest[0] != strategy:
            self._latest = self._verified = None
            self._latest = strategy, self._compiled(strategy, quick=True)
        return self._latest[1]

    def _compiled(self, strategy: Strategy, quick: bool) -> Program:
        collect_young(older=True)
        problem, as_given = self._problem, as_run(strategy, self._problem.framework)
        cluster, states = problem.untimed_cluster, problem.optimizer_states
        with collector_off():
            return draft_for_cluster(problem.subject, as_given, cluster, states, quick=quick)

    def inspect(self, strategy: Strategy) -> Verdict:
        try:
            # A user's own directives are likelier to be at fault than a builder's.
            program = self.program(strategy) if strategy.directives else self._draft(strategy)
        except InputError as error:
            return Verdict("refused", reason=str(error))
        except PlanError as error:
            return Verdict("faulty", reason=f"{strategy.as_dict()}: {error}")
        problem = self._problem
        for fault in problem.faults(facts_of(strategy, program)):
            return Verdict("refused", reason=fault)
        if not (
            host := host_memory(
                program, problem.cluster, problem.expert_load, problem.optimizer_states
            )
        ).fits:
            return Verdict("refused", reason=f"Offloading takes {host}. Raise host_memory_gib.")
        peak, usable = self._memory_bytes(program)
        entries = sum(len(plan.entries) for plan in program.plans)
        outcome: Outcome = "fits" if peak <= usable else "too large"
        return Verdict(outcome, fingerprint(program), peak, 0.0, entries, usable)

    def least_seconds(self, strategy: Strategy) -> float:
        """A time that its simulation cannot beat; 0 if its kernels have yet to be timed."""
        program, problem = self._draft(strategy), self._problem
        if self._pricing:
            return 0.0
        return lower_bound_seconds(program, problem.cluster, **problem.conditions)

    def predict(self, strategy: Strategy) -> Predicted:
        return Predicted.of(self.prediction(strategy))

    def prediction(
        self, strategy: Strategy, *, timeline: bool = False, cluster: Cluster | None = None
    ) -> Prediction:
        program = self._draft(strategy)
        cluster = cluster or self.cluster_for(program)
        with collector_off():
            return simulate(program, cluster, timeline=timeline, **self._problem.conditions)

    def cluster_for(self, program: Program) -> Cluster:
        """To time the kernels of a plan that does not fit is useless, and may run out of memory."""
        peak, usable = self._memory_bytes(program) if self._pricing else (0, 0)
        return self._pricing(program) if self._pricing and peak <= usable else self._problem.cluster

    def _memory_bytes(self, program: Program) -> tuple[int, int]:
        return memory_of(program, self._problem.cluster, **self._problem.conditions)
