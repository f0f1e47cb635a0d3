"""Run a plan. Each instruction is bound to a function once, when the plan is loaded."""

import contextlib
import functools
import itertools
import operator
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, assert_never

import torch
from torch import Tensor

from piper.codegen.functions import runnable
from piper.ir import instructions as ir
from piper.ir.analysis.listing import label
from piper.ir.buffer import Buffer, Channel, Operand
from piper.ir.kernels.graph import Ranks
from piper.ir.plan import Plan
from piper.runtime.backends import Backends, current_backends
from piper.runtime.beacon import position_word
from piper.runtime.links import GroupLink
from piper.runtime.narrow_weights import NarrowWeights
from piper.runtime.state import State
from piper.runtime.streams import Action, Streams

# All that one microbatch has: its tensors, operations in flight and routed sizes, each at a slot.
Frame = list[Any]
Bound = Callable[[Frame], object]
_SEED, _ENTRY = 0, 1


@dataclass(frozen=True)
class Settings:
    """`max_delay_seconds` delays operations at random, to test that timing changes no result.

    `backends` are by default those of the process that makes the settings: the driver.
    """

    seed: int = 0
    clip_norm: float | None = None
    max_delay_seconds: float = 0.0
    backends: Backends = field(default_factory=current_backends)


@dataclass(frozen=True)
class WorkerPlace:
    """A worker's device, data-parallel replica, and ranks within the replica."""

    device: torch.device
    replica: int = 0
    ranks: Ranks = field(default_factory=Ranks)

    @classmethod
    def of(cls, device: torch.device, index: int, tp: int, cp: int) -> Self:
        """The place of device number `index` of a plan."""
        return cls(device, index // (tp * cp), Ranks(index % tp, index // tp % cp))


def _last_readers(block: Sequence[ir.Instruction]) -> Iterator[ir.Collective]:
    """The all-reduces that may run in place: their source is a temporary that is freed next."""
    fresh: set[Buffer] = set()
    for instruction, following in itertools.pairwise(block):
        if isinstance(instruction, ir.Compute) and instruction.kernel.graph.ops:
            fresh.update(buffer for buffer in instruction.outputs if buffer.base is None)
        elif isinstance(instruction, ir.Compute):
            fresh.clear()  # it hands tensors over under other names
        elif isinstance(instruction, ir.Collective) and instruction.kind == "all_reduce":
            freed = following.buffers if isinstance(following, ir.Free) else ()
            if instruction.source in fresh and instruction.source in freed:
                yield instruction


class Interpreter:
    def __init__(
        self,
        plan: Plan,
        place: WorkerPlace,
        state: State,
        links: Mapping[Channel, GroupLink],
        streams: Streams,
        settings: Settings,
    ) -> None:
        self._plan, self._place, self._settings = plan, place, settings
        self._state, self._links, self._streams = state, links, streams
        self._blank: Frame = [None, None]
        self._slots: dict[Hashable, int] = {}
        self._marks: list[tuple[int, str, Any, Any]] | None = None
        self._host_waits = {i.operation: i for i, _ in plan.entries if isinstance(i, ir.HostWait)}
        self._in_place: set[ir.Collective] = set()
        bind = functools.cache(self._bind)
        self._entries = [
            (bind(instruction), microbatch) for instruction, microbatch in plan.entries
        ]
        self._feeds = {feed: self._slot(feed) for feed in plan.feeds}

    def run(
        self, step: int, feeds: Mapping[int, Mapping[str, Tensor]], timeline: bool
    ) -> list[tuple[int, str, float, float]]:
        """Run one step.

        With `timeline`, return when each entry ran: (entry, stream, start, end).
        """
        frames: dict[int | None, Frame] = {None: self._blank.copy()}
        for microbatch in self._plan.microbatches:
            frame = frames[microbatch] = self._blank.copy()
            frame[_SEED] = (self._settings.seed, step, microbatch, self._place.replica)
            for feed, slot in self._feeds.items():
                frame[slot] = feeds[microbatch][feed.name].to(self._place.device, feed.spec.dtype)
        if timeline:
            return self._run_timed(frames)
        position = position_word()
        for position[0], (bound, scope) in enumerate(self._entries):
            bound(frames[scope])
        return []

    def _run_timed(self, frames: dict[int | None, Frame]) -> list[tuple[int, str, float, float]]:
        """Under PyTorch's profiler, each entry is also a range that bears its name."""
        profiled = torch.autograd._profiler_enabled()
        ranges = [
            torch.profiler.record_function(label(*entry)) if profiled else contextlib.nullcontext()
            for entry in self._plan.entries
        ]
        streams, position, origin = self._streams, position_word(), self._streams.mark()
        marks = self._marks = []
        for entry, (bound, scope) in enumerate(self._entries):
            frames[scope][_ENTRY] = position[0] = entry
            start = streams.mark()
            with ranges[entry]:
                bound(frames[scope])
            if not isinstance(self._plan.entries[entry][0], ir.Communication):
                marks.append((entry, ir.COMPUTE_STREAM, start, streams.mark()))
        streams.synchronize()
        self._marks = None
        return [
            (at, s, streams.seconds(origin, a), streams.seconds(origin, b)) for at, s, a, b in marks
        ]

    def _slot(self, key: Any) -> int:
        if key not in self._slots:
            self._slots[key] = len(self._blank)
            shared = isinstance(key, Operand) and key.buffer.shared
            self._blank.append(self._state.tensor(key) if shared else None)
        return self._slots[key]

    def _bind(self, instruction: ir.Instruction, inner: bool = False) -> Bound:
        state = self._state
        match instruction:
            case ir.Block(instructions):
                self._in_place.update(_last_readers(instructions))
                return self._block([self._bind(each, inner=True) for each in instructions])
            case ir.Compute():
                return self._compute(instruction)
            case ir.Collective():
                prepare = self._collective(instruction)
                if instruction in self._host_waits:
                    prepare = self._with_counts(self._host_waits[instruction], prepare)
                return self._launcher(instruction, prepare, inner)
            case ir.Transfer():
                return self._launcher(instruction, self._transfer(instruction), inner)
            case ir.Copy():
                return self._launcher(instruction, self._copy(instruction), inner)
            case ir.Wait(operation):
                slot = self._slot(operation)
                return lambda frame: self._streams.wait(frame[slot])
            case ir.HostWait():
                return self._host_wait(instruction)
            case ir.Free(buffers):
                return self._free(buffers)
            case ir.Allocate(buffer):
                storage, nbytes = state.tensor(buffer).untyped_storage(), buffer.nbytes()
                return lambda _: storage.resize_(nbytes)
            case ir.Zero(buffers):
                tensors = [*map(state.tensor, buffers)]
                return lambda _: torch._foreach_zero_(tensors)
            case ir.Norm(buckets, squares):
                add_squares = state.norm_step(buckets, squares)
                return lambda _: add_squares()
            case ir.Optimize(buckets, squares, channel):
                link = self._links[channel] if channel else None
                update = state.optimizer_step(
                    buckets, squares, self._settings.clip_norm, self._streams, link
                )
                return lambda _: update()
            case ir.Peaks() | ir.Quantize():
                narrow = NarrowWeights(state, instruction.buckets, instruction.scales)
                return narrow.find_peaks if isinstance(instruction, ir.Peaks) else narrow.round
            case _:
                assert_never(instruction)

    def _block(self, parts: list[Bound]) -> Bound:
        def run(frame: Frame) -> None:
            self._delay()
            for part in parts:
                part(frame)

        return run

    def _delay(self) -> None:
        if self._settings.max_delay_seconds and random.random() < 0.3:
            self._streams.stall(random.uniform(0, self._settings.max_delay_seconds))

    def _compute(self, compute: ir.Compute) -> Bound:
        function = runnable(compute.kernel, self._place.device, self._place.ranks)
        # The two leading slots make the getter return a tuple, however few the inputs.
        sent = compute.routing and compute.routing.of
        routing = self._slot(sent or compute.routing) if compute.routing else _SEED
        read = operator.itemgetter(routing, _SEED, *map(self._slot, compute.inputs))
        outputs = [self._slot(buffer) for buffer in compute.outputs]
        chunk, routed, side = compute.origin.chunk, compute.routing is not None, int(not sent)

        def run(frame: Frame) -> None:
            sizes, seed, *inputs = read(frame)
            results = function(sum(sizes[side]) if routed else 0, (seed, chunk), *inputs)
            for slot, tensor in zip(outputs, results, strict=True):
                frame[slot] = tensor

        return run

    def _free(self, buffers: Sequence[Buffer]) -> Bound:
        slots = [self._slot(buffer) for buffer in buffers if not buffer.shared]
        storages = [
            self._state.tensor(buffer).untyped_storage() for buffer in buffers if buffer.shared
        ]

        def run(frame: Frame) -> None:
            for slot in slots:
                frame[slot] = None
            for storage in storages:
                storage.resize_(0)

        return run

    def _host_wait(self, wait: ir.HostWait) -> Bound:
        launched, routing = self._slot(wait.operation), self._slot(wait.routing)
        ranks = wait.operation.channel.size

        def run(frame: Frame) -> None:
            self._streams.finish(frame[launched])
            frame[routing] = frame[routing].view(2, ranks, -1).sum(2).tolist()

        return run

    def _with_counts(
        self, wait: ir.HostWait, prepare: Callable[[Frame], Action]
    ) -> Callable[[Frame], Action]:
        """The exchange's own stream brings the counts to the host, so that the host need not wait
        for the compute stream, which may have another microbatch's work by then."""
        routing, sent, received = map(self._slot, (wait.routing, wait.sent, wait.received))
        spec, pinned = wait.sent.spec, self._place.device.type == "cuda"

        def counted(frame: Frame) -> Action:
            exchange, ends = prepare(frame), (frame[sent], frame[received])
            host = frame[routing] = torch.empty(
                (2, *spec.sizes()), dtype=spec.dtype, device="cpu", pin_memory=pinned
            )

            def action() -> None:
                exchange()
                for row, counts in zip(host, ends, strict=True):
                    row.copy_(counts, non_blocking=True)

            return action

        return counted

    def _launcher(
        self, operation: ir.Communication, prepare: Callable[[Frame], Action], inner: bool
    ) -> Bound:
        slot, streams, stream = self._slot(operation), self._streams, operation.stream

        def watched(action: Action, entry: int) -> None:
            start = streams.mark() if self._marks is not None else None
            self._delay()
            action()
            if self._marks is not None and not inner:
                self._marks.append((entry, stream, start, streams.mark()))

        def run(frame: Frame) -> None:
            frame[slot] = streams.launch(
                stream, functools.partial(watched, prepare(frame), frame[_ENTRY])
            )

        return run

    def _empty(self, buffer: Buffer) -> Callable[[int], Tensor]:
        spec, device = buffer.spec, self._place.device
        shape = spec.sizes()
        if buffer.routing:
            return lambda rows: torch.empty(spec.sizes(rows), dtype=spec.dtype, device=device)
        return lambda _: torch.empty(shape, dtype=spec.dtype, device=device)

    def _collective(self, collective: ir.Collective) -> Callable[[Frame], Action]:
        """A function that allocates the target on the compute stream, and returns the call."""
        name = "maximum" if collective.maximum else collective.kind
        method = getattr(self._links[collective.channel], name)
        if collective.kind == "reduce_scatter":
            method = functools.partial(method, scratch=collective.source.buffer.shared)
        elif collective.kind == "shift":
            method = functools.partial(method, steps=-1 if collective.returning else 1)
        source, target = self._slot(collective.source), self._slot(collective.target)
        empty = None if collective.target.buffer.shared else self._empty(collective.target.buffer)
        routing = self._slot(collective.routing) if collective.routing else None
        # NCCL reduces in place, and would first have to copy the source to a target of its own.
        reuses = collective in self._in_place and self._place.device.type == "cuda"

        def prepare(frame: Frame) -> Action:
            sizes = [] if routing is None else frame[routing][:: -1 if collective.returning else 1]
            if empty:
                frame[source] = frame[source].contiguous()
                frame[target] = frame[source] if reuses else empty(sum(sizes[1]) if sizes else 0)
            return functools.partial(method, frame[source], frame[target], *sizes)

        return prepare

    def _transfer(self, transfer: ir.Transfer) -> Callable[[Frame], Action]:
        link, sends = self._links[transfer.channel], isinstance(transfer, ir.Send)
        slots = [(self._slot(buffer), self._empty(buffer)) for buffer in transfer.buffers]

        def prepare(frame: Frame) -> Action:
            for slot, empty in slots:
                frame[slot] = frame[slot].contiguous() if sends else empty(0)
            return functools.partial(
                link.send if sends else link.receive, [frame[slot] for slot, _ in slots]
            )

        return prepare

    def _copy(self, copy: ir.Copy) -> Callable[[Frame], Action]:
        sources, targets = ([*map(self._slot, end)] for end in (copy.sources, copy.targets))
        place: dict[str, Any] = {"device": self._place.device}
        if copy.to_host:
            place = {"device": "cpu", "pin_memory": self._place.device.type == "cuda"}

        def prepare(frame: Frame) -> Action:
            pairs = [(torch.empty_like(frame[slot], **place), frame[slot]) for slot in sources]
            for slot, (target, _) in zip(targets, pairs, strict=True):
                frame[slot] = target
            return lambda: [target.copy_(source, non_blocking=True) for target, source in pairs]

        return prepare
