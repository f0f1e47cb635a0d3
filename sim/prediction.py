"""What a simulation says about a step."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from piper.frameworks.catalogue import Framework
from piper.ir.instructions import Compute, Purpose, unblocked
from piper.ir.kernels.work import is_uncounted
from piper.ir.plan import Program
from piper.ir.timeline import Span
from profiles.cluster import Room
from sim.confidence import Confidence
from sim.frameworks.memory import peak_of
from sim.memory import Alive, HostMemory, expert_load_limit


@dataclass(frozen=True)
class Breakdown:
    """Where one plan's compute stream spends the step. The four parts add up to the step.

    `interference_seconds` is the part of them that came from sharing links, cores or the device.
    """

    compute_seconds: float
    exposed_seconds: Mapping[Purpose, float]
    host_seconds: float
    idle_seconds: float
    interference_seconds: float
    peak_memory_bytes: int


@dataclass(frozen=True)
class Timeline:
    """A step in detail.

    `spans` has each entry that computes or communicates; a communication's span includes its wait
    for other members. In `critical_path`, each span was the last thing that the next waited for.
    For each plan, `memory` has (seconds, bytes) wherever the bytes change, and `alive_at_peak` has
    what they consist of at their highest, largest first.
    """

    spans: tuple[Span, ...]
    critical_path: tuple[Span, ...]
    memory: tuple[tuple[tuple[float, int], ...], ...]
    holdings: tuple[Callable[[], tuple[Alive, ...]], ...] = field(repr=False, compare=False)

    @functools.cached_property
    def alive_at_peak(self) -> tuple[tuple[Alive, ...], ...]:
        return tuple(holding() for holding in self.holdings)


@dataclass(frozen=True)
class Prediction:
    """One simulated step. `plans` has a breakdown for each of the program's plans.

    `extrapolated` is the share of all kernel and communication time that lies outside what the
    profile measured. The plan `fits` if its peak is at most `usable_memory_bytes`, which depends on
    its communicators. `room` says where the rest of a device's memory goes. What it
    offloads must also fit in `host_memory`.
    """

    step_seconds: float
    samples_per_second: float
    mfu: float
    bubble: float
    peak_memory_bytes: int
    usable_memory_bytes: int
    fits: bool
    extrapolated: float
    expert_load: float
    optimizer_states: int
    plans: tuple[Breakdown, ...]
    timeline: Timeline | None = field(repr=False)
    program: Program = field(repr=False, compare=False)
    room: Room = field(repr=False)
    host_memory: HostMemory = field(default_factory=HostMemory, repr=False)
    framework: Framework | None = field(default=None, repr=False)
    confidence: Confidence = field(default=Confidence(1.0, 1.0, ""), repr=False)

    @property
    def range_seconds(self) -> tuple[float, float]:
        """Where the step lay in 80% of like runs."""
        return self.confidence.range_seconds(self.step_seconds)

    @property
    def idle(self) -> float:
        """The share of the step in which devices wait for each other: the field's bubble."""
        idle = sum(plan.idle_seconds for plan in self.plans) / len(self.plans)
        return idle / self.step_seconds if self.step_seconds else 0.0

    @functools.cached_property
    def expert_load_limit(self) -> float | None:
        """The expert load past which the plan does not fit; None if it routes nothing.

        It is 0 if the plan fits at no load, and infinite if it fits whatever the router does.
        """
        peak_at = functools.partial(peak_of, states=self.optimizer_states, framework=self.framework)
        return expert_load_limit(self.program, self.usable_memory_bytes, peak_at)

    @functools.cached_property
    def uncounted_ops(self) -> list[str]:
        """The ops whose FLOPs are unknown. They are priced by their memory traffic alone."""
        distinct = {instruction for plan in self.program.plans for instruction, _ in plan.entries}
        kernels = {i.kernel for each in distinct for i in unblocked(each) if isinstance(i, Compute)}
        return sorted({op.name for k in kernels for op in k.graph.ops if is_uncounted(op)})
