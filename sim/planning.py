"""Compile with a cluster in mind: its costs shape the schedule, and its memory limits it."""

import functools

from piper.capture.subject import Subject
from piper.compiler.auto import planner
from piper.compiler.auto.prices import Pricer
from piper.compiler.auto.probes import Probes
from piper.compiler.programs import AnyStrategy, probe_of, verified
from piper.frameworks.catalogue import Framework
from piper.ir import instructions as ir
from piper.ir.analysis.memory import ADAM_STATES
from piper.ir.plan import Program
from piper.schedules.families import build
from piper.schedules.strategy import Strategy
from profiles.cluster import Cluster
from profiles.communicators import room_for
from sim.costs import Costs
from sim.events.tasks import CommTask, ComputeTask, Conditions, Tasks
from sim.events.topology import Topology
from sim.frameworks.memory import peak_of
from sim.frameworks.plans import as_dispatched
from sim.step import simulate


def compile_for_cluster(
    subject: Subject,
    strategy: AnyStrategy,
    cluster: Cluster,
    optimizer_states: int = ADAM_STATES,
    *,
    costs: Costs | None = None,
    quick: bool = False,
) -> Program:
    """Verified plans. Only `schedule = "auto"` depends on the cluster.

    It gives the fastest plans found that fit, or else the leanest. Its own best orders and the
    named families are simulated against each other, unless `quick`, which only checks that
    overlapped slots pay. `costs` takes the place of the profile's prices.
    """
    return verified(
        draft_for_cluster(subject, strategy, cluster, optimizer_states, costs=costs, quick=quick)
    )


def draft_for_cluster(
    subject: Subject,
    strategy: AnyStrategy,
    cluster: Cluster,
    optimizer_states: int,
    *,
    costs: Costs | None = None,
    quick: bool = False,
) -> Program:
    """The same plans before they are verified, which will do for a simulation."""
    if not isinstance(strategy, Strategy) or strategy.schedule != "auto":
        return probe_of(subject.model, subject.form.samples, strategy)
    costs = costs or Costs(cluster)

    def step_seconds(program: Program) -> float:
        step = simulate(program, cluster, optimizer_states=optimizer_states, costs=costs)
        return step.step_seconds

    return planner.plan_auto(
        subject.model,
        subject.form.samples,
        strategy,
        functools.partial(pricer, costs, optimizer_states),
        planner.Limit(lambda program: room_for(program, cluster).usable_bytes, optimizer_states),
        step_seconds,
        quick,
    )


def memory_of(
    program: Program,
    cluster: Cluster,
    expert_load: float = 1.0,
    optimizer_states: int = ADAM_STATES,
    framework: Framework | None = None,
) -> tuple[int, int]:
    """The peak that `simulate` would give, and what is usable, without running any events."""
    plans = as_dispatched(program, framework).plans
    peak = max(peak_of(plan, expert_load, optimizer_states, framework) for plan in plans)
    return peak, room_for(program, cluster).usable_bytes


def balanced_stages(
    subject: Subject, strategy: Strategy, cluster: Cluster, *, costs: Costs | None = None
) -> tuple[int, ...]:
    """The `stage_layers` that keep the pipeline's ranks about equally busy on `cluster`.

    The embedding and the head count, and either may get a stage without layers.
    """
    schedule = "gpipe" if strategy.schedule == "auto" else strategy.schedule
    homes = build(schedule, strategy.pp, strategy.microbatches, strategy.virtual_stages).ranks
    prices = functools.partial(pricer, costs or Costs(cluster), ADAM_STATES)
    return Probes(subject.model, subject.form.samples, strategy, prices).balanced_layers(homes)


def sample_program(subject: Subject, strategy: Strategy) -> Program:
    """A small program with the kernels that `auto` prices, for a profile that must measure them."""
    return planner.sample_program(subject.model, subject.form.samples, strategy)


def pricer(costs: Costs, optimizer_states: int, program: Program) -> Pricer:
    """The simulator's price for each instruction of `program`, with nothing else running."""
    conditions = Conditions(costs, Topology(program, costs.cluster), 1.0, optimizer_states)
    tasks = [Tasks(conditions, plan, 1.0) for plan in range(len(program.plans))]

    def seconds(plan: int, instruction: ir.Instruction) -> float:
        task = tasks[plan][instruction]
        if isinstance(task, CommTask):
            if isinstance(instruction, ir.Transfer):  # which runs beside kernels as a rule
                latency = task.latency_seconds * isinstance(instruction, ir.Receive)
                return latency + task.seconds * costs.communication_slowdown
            return task.latency_seconds + task.seconds
        if not isinstance(task, ComputeTask):
            return 0.0
        if costs.host_computes:
            return task.seconds + task.launch_seconds
        return max(task.seconds, task.launch_seconds)

    return seconds
