"""What the simulator needs to know of each instruction, worked out once for all its runs."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import assert_never, final

from piper.ir import instructions as ir
from profiles.collectives import Spread
from profiles.kernels import KernelCost
from sim.costs import Costs
from sim.events.flows import Demand, Resource
from sim.events.topology import Topology

_Local = ir.Compute | ir.Upkeep | ir.Allocate | ir.Free


@final
@dataclass(slots=True, eq=False)
class ComputeTask:
    """Work that holds the compute stream for `seconds` and waits for no other plan.

    It cannot end sooner than `cold_seconds` after the host turns to it. It is `private` if only
    its own plan's communication can slow it, by `penalty` seconds a second.
    """

    seconds: float = 0.0
    launch_seconds: float = 0.0
    cold_seconds: float = 0.0
    compute_seconds: float = 0.0
    communication_seconds: dict[ir.Purpose, float] = field(default_factory=dict)
    extrapolated_seconds: float = 0.0
    penalty: float = 0.0
    demands: tuple[Demand, ...] = ()
    private: bool = True
    # Filled in as the plan runs.
    count: int = 0
    delay_seconds: float = 0.0


@final
@dataclass(slots=True, eq=False)
class CommTask:
    """One plan's part in a communication. A collective's latency is within its `seconds`."""

    instruction: ir.Communication
    launch_seconds: float
    latency_seconds: float
    seconds: float
    demands: tuple[Demand, ...]
    extrapolated: bool
    count: int = 0


@final
@dataclass(slots=True, eq=False)
class WaitTask:
    """A wait for `operation`, which may also stop the host."""

    operation: ir.Communication
    launch_seconds: float
    stops_host: bool


Task = ComputeTask | CommTask | WaitTask


@dataclass(frozen=True)
class Conditions:
    """What a simulation assumes, apart from the plans."""

    costs: Costs
    topology: Topology
    expert_load: float
    optimizer_states: int


class Tasks(dict[ir.Instruction, Task]):
    """The tasks of plan number `plan`, whose kernels take `slowdown` times their usual time."""

    def __init__(self, conditions: Conditions, plan: int, slowdown: float) -> None:
        self._conditions, self._costs = conditions, conditions.costs
        self._plan, self._slowdown = plan, slowdown
        self._core_demands: list[Demand] = []
        if cores := self._costs.cores:
            resources, ranks = conditions.topology.cores(plan)
            share = ranks * cores.per_compute.value / cores.count.value
            self._core_demands = [(resource, share) for resource in resources]

    def __missing__(self, instruction: ir.Instruction) -> Task:
        task: Task
        if isinstance(instruction, ir.Wait | ir.HostWait):
            stops_host = isinstance(instruction, ir.HostWait)
            task = WaitTask(instruction.operation, self._costs.instruction_seconds, stops_host)
        elif isinstance(instruction, ir.Communication):
            task = self._exchange(instruction)
        elif isinstance(instruction, ir.Block):
            task = self._run(instruction.instructions)
        else:
            task = self._run((instruction,))
        self[instruction] = task
        return task

    def _exchange(self, instruction: ir.Communication) -> CommTask:
        costs, channel, sender = self._costs, instruction.channel, None
        if isinstance(instruction, ir.Copy):
            cost = costs.communication(instruction, Spread(1, 1, 1), self._conditions.expert_load)
            launch = costs.instruction_seconds + 2 * len(instruction.targets) * costs.op_seconds
            return CommTask(instruction, launch, 0.0, cost.total_seconds, (), False)
        if isinstance(instruction, ir.Transfer):
            peer = next((plan for plan in channel.plans if plan != self._plan), self._plan)
            sender = self._plan if isinstance(instruction, ir.Send) else peer
        route = self._conditions.topology.route(channel, sender)
        cost = costs.communication(instruction, route.spread, self._conditions.expert_load)
        latency, seconds = cost.latency_seconds, cost.seconds
        if sender is None:
            latency, seconds = 0.0, cost.total_seconds
        demands: list[Demand] = []
        for links, busy in ((route.intra, cost.intra_seconds), (route.inter, cost.inter_seconds)):
            if busy and seconds:
                demands += [(link, min(1.0, busy / seconds)) for link in links]
        if costs.cores:
            # Its time was taken with all members at work, so alone it is never short of cores.
            busy = route.ranks_per_node * costs.cores.per_communication.value
            demands += [(cores, min(1.0, busy / costs.cores.count.value)) for cores in route.cores]
        launch = costs.instruction_seconds + costs.communication_launch_seconds
        return CommTask(instruction, launch, latency, seconds, tuple(demands), cost.extrapolated)

    def _run(self, instructions: tuple[_Local | ir.Collective, ...]) -> ComputeTask:
        run = ComputeTask()
        busy: dict[Resource, float] = defaultdict(float)
        interference = 0.0
        for instruction in instructions:
            if isinstance(instruction, ir.Collective):
                exchange = self._exchange(instruction)
                seconds, purpose = exchange.seconds, instruction.purpose
                self._append(run, seconds, exchange.launch_seconds, KernelCost())
                spent = run.communication_seconds
                spent[purpose] = spent.get(purpose, 0.0) + seconds
                run.extrapolated_seconds += seconds * exchange.extrapolated
                for resource, share in exchange.demands:
                    busy[resource] += share * seconds
                continue
            if isinstance(instruction, ir.Optimize) and instruction.channel:
                spread = self._conditions.topology.route(instruction.channel, None).spread
                seconds = self._costs.muon_seconds(instruction, spread)
                self._append(run, seconds, 0.0, KernelCost())
                run.communication_seconds["gather"] = seconds
            cost = self._kernel_cost(instruction)
            seconds = cost.seconds * self._slowdown
            self._append(run, seconds, self._costs.instruction_seconds, cost)
            run.compute_seconds += seconds
            run.extrapolated_seconds += cost.extrapolated_seconds * self._slowdown
            interference += cost.interference_seconds * self._slowdown
        for resource, share in self._core_demands:
            busy[resource] += share * run.compute_seconds
        if self._costs.host_computes:
            run.cold_seconds = run.seconds + run.launch_seconds
        if run.seconds:
            run.penalty = interference / run.seconds
            run.demands = tuple((resource, used / run.seconds) for resource, used in busy.items())
            run.private = all(len(r.plans) == 1 and share <= 1 for r, share in run.demands)
        return run

    @staticmethod
    def _append(
        run: ComputeTask, seconds: float, overhead_seconds: float, cost: KernelCost
    ) -> None:
        """Add work that the host turns to after `overhead_seconds` more."""
        run.launch_seconds += overhead_seconds
        cold = max(seconds, cost.cold_seconds, cost.launch_seconds)
        run.cold_seconds = max(run.cold_seconds + seconds, run.launch_seconds + cold)
        run.launch_seconds += cost.launch_seconds
        run.seconds += seconds

    def _kernel_cost(self, instruction: _Local) -> KernelCost:
        if isinstance(instruction, ir.Compute):
            return self._costs.compute(instruction, self._conditions.expert_load)
        if isinstance(instruction, ir.Upkeep):
            return self._costs.upkeep(instruction, self._conditions.optimizer_states)
        if isinstance(instruction, ir.Allocate | ir.Free):
            return KernelCost()
        assert_never(instruction)
