"""Run one device's plan alone, with stubs in place of its links.

The stubs act as if every peer held the same data, so sizes stay as in a real run and values stay
finite. Nothing that is computed means anything but its time and its memory.
"""

import gc
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from piper.ir.buffer import Channel
from piper.ir.plan import Plan
from piper.runtime.backends import adopt_backends
from piper.runtime.feeds import Share
from piper.runtime.interpreter import Interpreter, Settings, WorkerPlace
from piper.runtime.metering import peak_rise_bytes
from piper.runtime.state import State
from piper.runtime.streams import streams_for
from piper.runtime.update.updater import MakeOptimizer
from piper.runtime.worker import Worker

_WEIGHT_DEVIATION = 0.02
_NOISE_ELEMENTS = 1 << 16
_MOST_STEPS, _ENOUGH_SECONDS = 5, 5.0


class Part(NamedTuple):
    """What the first device of `plan` needs in order to run it."""

    plan: Plan
    channels: tuple[Channel, ...]
    share: Share
    literals: Mapping[str, Tensor]
    optimizer: MakeOptimizer
    settings: Settings


class Timings(NamedTuple):
    """The steps after warm-up, and the allocated peak."""

    steps_seconds: tuple[float, ...]
    peak_memory_bytes: int


class StubLink:
    """A process group of `size` with this device first. What arrives is cut from `noise`."""

    def __init__(self, size: int, noise: Tensor) -> None:
        self.size, self.position, self._noise = size, 0, noise

    def all_reduce(self, source: Tensor, target: Tensor) -> None:
        if source.data_ptr() != target.data_ptr():
            target.copy_(source)

    maximum = all_reduce

    def all_gather(self, source: Tensor, target: Tensor) -> None:
        parts = target.view(self.size, -1)
        parts[int(source.data_ptr() == target.data_ptr()) :].copy_(source.view(1, -1))

    def reduce_scatter(self, source: Tensor, target: Tensor, scratch: bool = False) -> None:
        self.all_reduce(source.view(self.size, -1)[0], target.view(-1))

    def all_to_all(self, source: Tensor, target: Tensor, *splits: list[int]) -> None:
        """As many rows arrive as leave, and the experts get even shares of them."""
        if not splits and not source.is_floating_point():
            total, count = source.sum(), target.numel()
            spare = torch.arange(count, device=target.device) < total % count
            target.view(-1).copy_(total // count + spare)
        elif source.numel() == target.numel():
            target.copy_(source.view(target.shape))
        elif target.numel():  # the pieces of Muon's matrices
            fill_repeating(target, self._noise)

    def shift(self, source: Tensor, target: Tensor, steps: int) -> None:
        target.copy_(source)

    def send(self, tensors: Sequence[Tensor]) -> None:
        pass

    def receive(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_floating_point():
                fill_repeating(tensor, self._noise)
            else:  # a true mask, or an index that is in range
                tensor.fill_(tensor.dtype == torch.bool)


def rehearse(worker: Worker, part: Part | None) -> Timings | None:
    """For `Worker.apply`. A worker that has no part does nothing."""
    worker.unload()
    try:
        return part and _timed(part, worker.device)
    finally:
        gc.collect()


def _timed(part: Part, device: torch.device) -> Timings:
    plan = part.plan
    adopt_backends(part.settings.backends)
    noise = torch.randn(_NOISE_ELEMENTS, generator=torch.Generator().manual_seed(0)).to(device)
    state = State(plan, plan.devices[0], device)
    # Zeros would route every row to one expert, and let a GPU run faster than it does on real data.
    for bucket in plan.buckets:
        for buffer in {bucket.owned_weights.buffer, bucket.master.buffer}:
            fill_repeating(state.tensor(buffer), noise[:-1] * _WEIGHT_DEVIATION)
    state.fill(part.literals)
    state.start_optimizer(part.optimizer)
    links: Any = {channel: StubLink(channel.size, noise[:-1]) for channel in part.channels}
    streams = streams_for(device)
    try:
        interpreter = Interpreter(plan, WorkerPlace(device), state, links, streams, part.settings)
        feeds = part.share.feeds(device)

        def step() -> None:
            with torch.no_grad():
                interpreter.run(0, feeds, False)
            streams.synchronize()

        step()  # makes the optimizer's state
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        seconds: list[float] = []
        while len(seconds) < _MOST_STEPS and sum(seconds) < _ENOUGH_SECONDS:
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        if device.type == "cuda":
            return Timings(tuple(seconds), torch.cuda.max_memory_allocated(device))
        fed = sum(feed.nbytes() for feed in plan.feeds) * len(plan.microbatches)
        return Timings(tuple(seconds), state.held_bytes() + fed + peak_rise_bytes(step))
    finally:
        streams.close()


def fill_repeating(tensor: Tensor, block: Tensor) -> None:
    """Fill `tensor` by repeating `block`. Give that an odd length, so that rows differ."""
    flat = tensor.view(-1)
    whole = len(flat) - len(flat) % len(block)
    flat[:whole].view(-1, len(block)).copy_(block)
    flat[whole:].copy_(block[: len(flat) - whole])
