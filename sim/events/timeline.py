"""A timeline from what the devices noted as they ran."""

import functools
from collections.abc import Sequence

from piper.ir.plan import Program
from piper.ir.timeline import Span
from sim.events.device import DeviceLog, SimDevice
from sim.events.streams import Place
from sim.events.tasks import ComputeTask, Conditions
from sim.memory import Savings, alive_at_peak
from sim.prediction import Timeline


def timeline_of(
    program: Program,
    devices: Sequence[SimDevice],
    peaks: Sequence[Sequence[int]],
    savings: Sequence[Savings],
    conditions: Conditions,
) -> Timeline:
    """`peaks` has, for each plan, the most that it holds during each entry."""
    traces = [device.trace for device in devices if device.trace]
    last = max(devices, key=lambda device: device.end).last
    spans: list[Span] = []
    causes: dict[Place, tuple[Span, Place | None]] = {}
    for index, trace in enumerate(traces):
        entries, tasks = program.plans[index].entries, devices[index].tasks
        for span, cause in trace.runs:
            task = tasks[entries[span.entry][0]]
            if isinstance(task, ComputeTask) and task.communication_seconds:
                share = sum(task.communication_seconds.values()) / task.seconds
                span = span._replace(nested=share * (span.end - span.start))
            spans.append(span)
            causes[span.plan, span.entry] = span, cause
        for operation in trace.operations:
            stream, end = operation.task.instruction.stream, operation.end or 0.0
            place, start, matched = operation.place, operation.start, operation.matched
            spans.append(Span(*place, stream, start, end, waited=matched - start))
            causes[place] = Span(*place, stream, matched, end), operation.cause
    path = []
    while last:
        span, last = causes[last]
        path.append(span)
    load, states = conditions.expert_load, conditions.optimizer_states
    alive = zip(program.plans, peaks, savings, strict=True)
    return Timeline(
        spans=tuple(sorted(spans)),
        critical_path=tuple(reversed(path)),
        memory=tuple(map(_memory, traces, peaks)),
        holdings=tuple(
            functools.partial(alive_at_peak, plan, held, load, states, less)
            for plan, held, less in alive
        ),
    )


def _memory(trace: DeviceLog, peaks: Sequence[int]) -> tuple[tuple[float, int], ...]:
    points: list[tuple[float, int]] = []
    for seconds, nbytes in zip(trace.reached, peaks, strict=True):
        if not points or points[-1][1] != nbytes:
            points.append((seconds, nbytes))
    return tuple(points)
