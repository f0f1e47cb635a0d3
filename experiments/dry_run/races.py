"""Find races between streams, with the stream clocks of `torch.cuda._sanitizer`.

Those follow events and waits. The sanitizer's own mode sees only ops that pass the dispatcher,
tells tensors apart by their first address, and forgets one when it is freed. This one also sees
Triton's kernels and NCCL's operations, compares ranges of bytes, counts a free as a write, and
checks the host's reads of pinned memory.
"""

import contextlib
import ctypes
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.cuda import _gpu_trace, _sanitizer
from torch.utils._python_dispatch import TorchDispatchMode
from triton import JITFunction  # type: ignore[import-not-found]

from experiments.dry_run import log
from experiments.dry_run.triton_stores import written_arguments

_NcclWatcher = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_size_t] * 5)
_FACTORY = re.compile(r"::new_|_like$")


class _Access(NamedTuple):
    number: int
    start: int
    stop: int
    writes: bool
    name: str


class _Sanitizer(TorchDispatchMode):
    """PyTorch cannot take its callbacks back, so a process has one of these for good."""

    def __init__(self) -> None:
        super().__init__()
        self.syncs = syncs = _sanitizer.StreamSynchronizations()
        self.faults: list[str] | None = None
        self._accesses: dict[int, list[_Access]] = defaultdict(list)
        self._owners: dict[int, int] = {}
        self._number = self._seen_up_to = self._depth = 0
        torch._C._activate_gpu_trace()
        _gpu_trace.register_callback_for_event_creation(syncs.create_event)
        _gpu_trace.register_callback_for_event_deletion(syncs.delete_event)
        _gpu_trace.register_callback_for_event_record(syncs.record_state)
        _gpu_trace.register_callback_for_event_wait(lambda e, s: syncs.stream_wait_for_event(s, e))
        _gpu_trace.register_callback_for_stream_creation(syncs.create_stream)
        _gpu_trace.register_callback_for_device_synchronization(syncs.sync_all_streams)
        _gpu_trace.register_callback_for_stream_synchronization(syncs.all_streams_wait_for_stream)
        _gpu_trace.register_callback_for_event_synchronization(syncs.all_streams_wait_for_event)
        _gpu_trace.register_callback_for_memory_allocation(self._allocated)
        _gpu_trace.register_callback_for_memory_deallocation(self._freed)
        self._nccl_watcher = _NcclWatcher(self._communicated)
        log.driver().stand_in_watch_nccl(self._nccl_watcher)

    def start(self, faults: list[str]) -> None:
        self._accesses.clear()
        self._owners.clear()
        self.faults, self._seen_up_to = faults, log.position()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = func._schema, kwargs or {}
        # These read no more of their arguments than the shape.
        shapes_only = func is torch.ops.aten.record_stream.default or _FACTORY.search(schema.name)
        arguments = () if shapes_only else _sanitizer.zip_arguments(schema, args, kwargs)
        with self.launching(schema.name, _used(arguments, fresh=False)):
            results = func(*args, **kwargs)
        returned = zip(
            schema.returns, results if len(schema.returns) > 1 else [results], strict=False
        )
        self.use(schema.name, [pair for pair in _used(returned, fresh=True) if pair[0].is_cuda])
        return results

    @contextlib.contextmanager
    def launching(self, name: str, used: list[tuple[Tensor, bool]]) -> Iterator[None]:
        if not self._depth:
            self.report_unseen()
        self.use(name, used)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._seen_up_to = log.position()

    def report_unseen(self) -> None:
        """A launch that we did not see could race unnoticed."""
        for call in log.since(self._seen_up_to):
            # `torch.tensor` hides its copy from dispatch modes, but waits for it.
            harmless = log.SLEEP_KERNEL in call.name or call.name == "memcpy pageable to device"
            if call.is_launch and not harmless:
                self._report(f"the sanitizer does not see {call.name[:100]}")

    def use(self, name: str, used: list[tuple[Tensor, bool]]) -> None:
        shared = [(t, writes) for t, writes in used if t.is_cuda or t.is_pinned()]
        ranges = [(*_span(tensor), writes) for tensor, writes in shared]
        if any(tensor.is_cuda for tensor, _ in shared):
            self._access(name, torch.cuda.current_stream().cuda_stream, ranges)
            return
        for span in ranges:
            self._check(_Access(0, *span, name), "the host", self.syncs.host_sync_state)

    def _communicated(
        self, name: bytes, stream: int, source: int, read: int, target: int, written: int
    ) -> None:
        ranges = [(source, source + read, False), (target, target + written, True)]
        self._access(name.decode(), stream, ranges)

    def _allocated(self, address: int) -> None:
        if self.faults is not None:
            self._owners[address] = torch.cuda.current_stream().cuda_stream

    def _freed(self, address: int) -> None:
        """The allocator may hand the memory to its stream's next kernel."""
        if address in self._owners:
            self._access("a free", self._owners.pop(address), [(address, address + 1, True)])

    def _access(self, name: str, stream: int, ranges: Iterable[tuple[int, int, bool]]) -> None:
        if self.faults is None:
            return
        self._number += 1
        self.syncs.update_seq_num(stream, self._number)
        for span in ranges:
            access = _Access(self._number, *span, name)
            self._check(access, f"stream {stream}", self.syncs.current_sync_states[stream])
            self._accesses[stream].append(access)

    def _check(self, access: _Access, where: str, awaited: dict[int, int]) -> None:
        """`awaited` has, for each stream, the last of its accesses that is sure to have ended."""
        for stream, accesses in list(self._accesses.items()):
            for other in reversed(accesses):
                if other.number <= awaited.get(stream, -1):
                    break
                overlaps = max(access.start, other.start) < min(access.stop, other.stop)
                if overlaps and (access.writes or other.writes):
                    self._report(
                        f"{access.name} on {where} races with {other.name} on stream {stream}"
                    )

    def _report(self, fault: str) -> None:
        if self.faults is not None and fault not in self.faults:
            self.faults.append(fault)


def _used(values: Iterable[tuple[torch.Argument, Any]], fresh: bool) -> list[tuple[Tensor, bool]]:
    """Each tensor that is not merely viewed, and whether it is written. `fresh` ones all are."""
    return [
        (tensor, fresh or declared.alias_info is not None)
        for declared, value in values
        if declared.alias_info is None or declared.alias_info.is_write
        for tensor in _tensors(value)
    ]


def _tensors(value: object) -> list[Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return start, start + (last + 1) * tensor.element_size() * bool(tensor.numel())


_the_sanitizer = functools.cache(_Sanitizer)


@contextlib.contextmanager
def sanitized() -> Iterator[list[str]]:
    """Give a list that collects the block's races, and any launch that could not be checked."""
    sanitizer, faults = _the_sanitizer(), list[str]()
    sanitizer.start(faults)
    try:
        with _watching_triton(sanitizer), _watching_inductor(sanitizer), sanitizer:
            yield faults
        sanitizer.report_unseen()
    finally:
        sanitizer.faults = None


def _watching_triton(sanitizer: _Sanitizer) -> Any:
    run = JITFunction.run

    def watched(kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
        with sanitizer.launching(kernel.__name__, []):
            compiled = run(kernel, *args, **kwargs)
        written = written_arguments(compiled.asm["ttir"])
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        sanitizer.use(
            kernel.__name__, [(t, k in written) for k in named for t in _tensors(named[k])]
        )
        return compiled

    return mock.patch.object(JITFunction, "run", watched)


def _watching_inductor(sanitizer: _Sanitizer) -> Any:
    run = CachingAutotuner.run

    def watched(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        named = zip(kernel.fn.arg_names, args, strict=False)
        used = [(v, not k.startswith("in_ptr")) for k, v in named if isinstance(v, Tensor)]
        with sanitizer.launching(kernel.inductor_meta["kernel_name"], used):
            return run(kernel, *args, **kwargs)

    return mock.patch.object(CachingAutotuner, "run", watched)
