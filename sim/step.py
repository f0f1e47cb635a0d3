"""Simulating one step of a program."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real

import simpy

from piper.collector import collector_off
from piper.errors import InputError, RunError
from piper.frameworks.catalogue import Framework, framework_of, load_under
from piper.ir import instructions as ir
from piper.ir.analysis.memory import ADAM_STATES
from piper.ir.plan import Program
from profiles.cluster import Cluster
from profiles.communicators import room_for
from profiles.kernels import peak_flops
from sim.confidence import confidence
from sim.costs import Costs, slowest_of
from sim.events.device import DeviceLog, SimDevice
from sim.events.flows import Activity
from sim.events.streams import SimChannel
from sim.events.tasks import CommTask, ComputeTask, Conditions, Tasks
from sim.events.timeline import timeline_of
from sim.events.topology import Topology
from sim.frameworks.costs import costs_for
from sim.frameworks.memory import peaks_with, savings_of
from sim.frameworks.plans import as_dispatched
from sim.memory import host_memory
from sim.prediction import Breakdown, Prediction

_MAX_FACTOR = 1e6


@collector_off()
def simulate(
    program: Program,
    cluster: Cluster,
    *,
    expert_load: float = 1.0,
    optimizer_states: int = ADAM_STATES,
    slow_devices: Mapping[int, float] | None = None,
    timeline: bool = False,
    costs: Costs | None = None,
    framework: Framework | str | None = None,
) -> Prediction:
    """Predict one step of `program` on `cluster`.

    The busiest device's experts get `expert_load` times their even share of rows. The optimizer
    keeps `optimizer_states` tensors for each weight. `slow_devices` maps devices to factors on
    their kernel times. `costs` takes the place of the profile's prices. With a `framework`, the
    step is priced as that would run it.
    """
    framework = framework_of(framework) if isinstance(framework, str) else framework
    conditions = _conditions(program, cluster, costs, expert_load, optimizer_states, framework)
    program, expert_load = as_dispatched(program, framework), conditions.expert_load
    devices = _run(program, conditions, _tasks(program, conditions, slow_devices), timeline)
    seconds = max(device.end for device in devices) + conditions.costs.step_seconds
    savings = [savings_of(plan, framework, expert_load) for plan in program.plans]
    peaks = [
        peaks_with(*each, expert_load, optimizer_states)
        for each in zip(savings, program.plans, strict=True)
    ]
    plans = tuple(
        _breakdown(device, seconds, conditions, max(held))
        for device, held in zip(devices, peaks, strict=True)
    )
    sizes = [len(plan.devices) for plan in program.plans]
    computing = sum(size * plan.compute_seconds for size, plan in zip(sizes, plans, strict=True))
    rate = 1 / seconds if seconds else math.inf
    peak = max(plan.peak_memory_bytes for plan in plans)
    room = room_for(program, cluster)
    host = host_memory(program, cluster, expert_load, optimizer_states)
    routed, exchanges_tokens = _routing(program)
    return Prediction(
        step_seconds=seconds,
        samples_per_second=program.global_batch * rate,
        mfu=program.model_flops * rate / (program.devices * _peak_flops(program, cluster)),
        bubble=max(0.0, 1 - computing * rate / program.devices) if seconds else 0.0,
        peak_memory_bytes=peak,
        usable_memory_bytes=room.usable_bytes,
        fits=peak <= room.usable_bytes and host.fits,
        extrapolated=_extrapolated_share(devices, sizes),
        expert_load=expert_load,
        optimizer_states=optimizer_states,
        plans=plans,
        timeline=timeline_of(program, devices, peaks, savings, conditions) if timeline else None,
        program=program,
        room=room,
        host_memory=host,
        framework=framework,
        confidence=confidence(
            cluster,
            framework,
            program.devices,
            routed,
            expert_load,
            exchanges_tokens,
            program.fallbacks,
        ),
    )


def lower_bound_seconds(
    program: Program,
    cluster: Cluster,
    *,
    expert_load: float = 1.0,
    optimizer_states: int = ADAM_STATES,
    costs: Costs | None = None,
    framework: Framework | None = None,
) -> float:
    """A time that `simulate` never goes below: that of the busiest stream or host, alone."""
    conditions = _conditions(program, cluster, costs, expert_load, optimizer_states, framework)
    bound = 0.0
    for plan, tasks in zip(program.plans, _tasks(program, conditions, None), strict=True):
        busy: dict[str | None, float] = dict.fromkeys((ir.COMPUTE_STREAM, None), 0.0)
        host = ir.COMPUTE_STREAM if conditions.costs.host_computes else None
        for instruction, times in Counter(instruction for instruction, _ in plan.entries).items():
            task = tasks[instruction]
            busy[host] += times * task.launch_seconds
            if isinstance(task, ComputeTask | CommTask):
                stream = (
                    ir.COMPUTE_STREAM if isinstance(task, ComputeTask) else task.instruction.stream
                )
                busy[stream] = busy.get(stream, 0.0) + times * task.seconds
        bound = max(bound, *busy.values())
    # Sums taken in another order round otherwise.
    return (bound + conditions.costs.step_seconds) * (1 - 1e-9)


def _conditions(
    program: Program,
    cluster: Cluster,
    costs: Costs | None,
    load: float,
    states: int,
    framework: Framework | None,
) -> Conditions:
    if not isinstance(cluster, Cluster):
        raise InputError("The simulator takes a Cluster, such as Cluster(load_profile('h100')).")
    _check_factor("expert_load", load)
    if not isinstance(states, int) or states < 0:
        raise InputError(f"optimizer_states must be a whole number from 0 up, not {states!r}.")
    if framework and cluster.profile.device.kind != "cuda":
        raise InputError(
            f"The framework {framework.name} is modelled on GPUs, but profile "
            f"'{cluster.profile.name}' is of CPUs. Use a GPU's profile, such as h100."
        )
    costs = costs or costs_for(cluster, framework, program)
    return Conditions(costs, Topology(program, cluster), load_under(framework, load), states)


def _check_factor(name: str, value: float) -> None:
    if not isinstance(value, Real) or not 1 <= value <= _MAX_FACTOR:
        raise InputError(f"{name} must be a factor from 1 to {_MAX_FACTOR:g}, not {value!r}.")


def _tasks(
    program: Program, conditions: Conditions, slow_devices: Mapping[int, float] | None
) -> list[Tasks]:
    """Each plan's tasks. All devices wait for each other, so they go at the pace of the slowest."""
    slowdowns = [1.0] * len(program.plans)
    for device, factor in (slow_devices or {}).items():
        _check_factor(f"the slowdown of device {device}", factor)
        index = next((i for i, plan in enumerate(program.plans) if device in plan.devices), None)
        if index is None:
            raise InputError(
                f"slow_devices names device {device!r}, which is not one of the program's "
                f"{program.devices}. They are numbered from 0."
            )
        slowdowns[index] = max(slowdowns[index], factor)
    pace = 1 + conditions.costs.speed_spread * slowest_of(program.devices)
    return [Tasks(conditions, index, pace * slowdown) for index, slowdown in enumerate(slowdowns)]


def _run(
    program: Program, conditions: Conditions, tasks: Sequence[Tasks], timeline: bool
) -> list[SimDevice]:
    env, costs = simpy.Environment(), conditions.costs
    computing = [Activity() for _ in program.plans]
    communicating = [Activity(_waiting_weight(costs)) for _ in program.plans]
    penalty = costs.communication_slowdown - 1
    channels = {
        channel: SimChannel(env, channel.plans, communicating, computing, penalty)
        for channel in program.channels
    }
    devices = [
        SimDevice(
            env, index, plan, tasks[index], channels, computing[index], communicating[index],
            costs.host_computes or costs.synchronous, DeviceLog() if timeline else None,
        )
        for index, plan in enumerate(program.plans)
    ]  # fmt: skip
    for device in devices:
        env.process(device.run())
    env.run()
    # SimPy stops without a word when every process waits.
    if stuck := [f"  {reason}" for device in devices if (reason := device.stuck_at())]:
        raise RunError("\n".join(["The simulated plans deadlock:", *stuck]))
    return devices


def _waiting_weight(costs: Costs) -> float:
    """How much a collective slows kernels while it waits for a peer, relative to while it runs."""
    moving = costs.cluster.profile.interference.matmul.value - 1
    return (costs.waiting_slowdown - 1) / moving if moving else 0.0


def _breakdown(device: SimDevice, seconds: float, conditions: Conditions, peak: int) -> Breakdown:
    compute = interference = 0.0
    exposed = dict(device.exposed_seconds)
    for task in device.tasks.values():
        if isinstance(task, ComputeTask) and task.count:
            times = task.count + task.delay_seconds / task.seconds
            compute += times * task.compute_seconds
            interference += task.delay_seconds
            for purpose, spent in task.communication_seconds.items():
                exposed[purpose] = exposed.get(purpose, 0.0) + times * spent
    host = device.host_bound_seconds + conditions.costs.step_seconds
    idle = max(0.0, seconds - compute - sum(exposed.values()) - host)
    exposed = {purpose: spent for purpose, spent in exposed.items() if spent > 0}
    return Breakdown(compute, exposed, host, idle, max(0.0, interference), peak)


def _extrapolated_share(devices: Sequence[SimDevice], sizes: Sequence[int]) -> float:
    total = unseen = 0.0
    for device, size in zip(devices, sizes, strict=True):
        for task in device.tasks.values():
            if isinstance(task, ComputeTask):
                total += size * task.count * task.seconds
                unseen += size * task.count * task.extrapolated_seconds
            elif isinstance(task, CommTask):
                total += size * task.count * task.seconds
                unseen += size * task.count * task.seconds * task.extrapolated
    return min(1.0, unseen / total) if total else 0.0


def _routing(program: Program) -> tuple[bool, bool]:
    """Whether tokens are routed to experts, and whether to those of other devices."""
    distinct = {instruction for plan in program.plans for instruction, _ in plan.entries}
    inner = [each for outer in distinct for each in ir.unblocked(outer)]
    return (
        any(isinstance(i, ir.Compute) and "EP" in dict(i.origin.tags) for i in inner),
        any(isinstance(i, ir.Collective) and i.purpose == "ep" for i in inner),
    )


def _peak_flops(program: Program, cluster: Cluster) -> float:
    """The device's peak in the type that most of the weights have."""
    return peak_flops(cluster.profile.device, program.weight_dtype)
