"""Steps in Chrome's Trace Event format, which Perfetto opens."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from piper.ir.analysis.listing import label
from piper.ir.instructions import COMPUTE_STREAM
from piper.ir.timeline import Span
from piper.report.catalogue import Catalogue, Operation
from piper.report.kernels import Slice
from piper.report.provenance import citations_text
from piper.report.recording import Recording

VERSION = 1

Event = dict[str, Any]


def trace(
    catalogue: Catalogue, recordings: Sequence[Recording], profiled: Sequence[list[Slice]] = ()
) -> Iterator[str]:
    """The file, line by line. `profiled` has the profiler's slices for each plan."""
    pids = itertools.count(1)
    parts = [_recorded(catalogue, recording, pids) for recording in recordings]
    parts += [
        _profiled(f"profiled: {catalogue.group_title(plan)}", slices, next(pids))
        for plan, slices in enumerate(profiled)
    ]
    yield f'{{"otherData": {{"version": {VERSION}}}, "displayTimeUnit": "ms", "traceEvents": ['
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    for at, event in enumerate(itertools.chain(*parts)):
        yield f"{',' if at else ''}\n{encode(event)}"
    yield "\n]}\n"


def _recorded(catalogue: Catalogue, recording: Recording, pids: Iterator[int]) -> Iterator[Event]:
    title = recording.title.lower()
    facts = functools.cache(functools.partial(_facts, catalogue))

    def events(
        spans: Iterable[Span], tracks: list["_TraceProcess"], track: str = ""
    ) -> Iterator[Event]:
        for span, operation, microbatch in catalogue.working([*spans]):
            args = {
                **facts(operation),
                "directives": citations_text(catalogue.program, operation.cited(microbatch)),
                **({"waited_us": round(span.waited * 1e6, 3)} if span.waited else {}),
            }
            name = label(operation.instruction, microbatch)
            piece = Slice(track or span.stream, name, operation.kind, span.start, span.end, args)
            yield from tracks[span.plan].slice(piece)

    plans = range(len(catalogue.groups))
    processes = [_TraceProcess(next(pids), f"{title}: {catalogue.group_title(p)}") for p in plans]
    for process in processes:
        yield from process.opening()
    yield from events(recording.spans, processes)
    yield from events(recording.critical_path, processes, "critical path")
    for process, points in zip(processes, recording.memory, strict=False):
        for seconds, nbytes in points:
            counter = {"ph": "C", "name": "memory", "args": {"bytes": nbytes}}
            yield {**counter, "pid": process.pid, "ts": round(seconds * 1e6, 3)}


def _facts(catalogue: Catalogue, operation: Operation) -> dict[str, str]:
    facts = {"modules": operation.modules_text, "work": catalogue.work_text(operation)}
    return {key: text for key, text in facts.items() if text}


def _profiled(title: str, slices: list[Slice], pid: int) -> Iterator[Event]:
    process = _TraceProcess(pid, title)
    yield from process.opening()
    for piece in slices:
        yield from process.slice(piece)


class _TraceProcess:
    """A group of devices, with a thread for each stream."""

    def __init__(self, pid: int, name: str) -> None:
        self.pid, self._name = pid, name
        self._tids: dict[str, int] = {}

    def opening(self) -> Iterator[Event]:
        yield {"ph": "M", "name": "process_name", "pid": self.pid, "args": {"name": self._name}}
        index = {"sort_index": self.pid}
        yield {"ph": "M", "name": "process_sort_index", "pid": self.pid, "args": index}

    def slice(self, piece: Slice) -> Iterator[Event]:
        if piece.track not in self._tids:
            # Viewers sort by the thread's number, which must not recur in another process.
            place = 0 if piece.track == COMPUTE_STREAM else len(self._tids) + 1
            tid = self._tids[piece.track] = self.pid * 10_000 + place
            named = {"name": piece.track}
            yield {"ph": "M", "name": "thread_name", "pid": self.pid, "tid": tid, "args": named}
        start, end = round(piece.start * 1e9), round(piece.end * 1e9)
        yield {
            "ph": "X",
            "name": piece.name,
            "cat": piece.category,
            "pid": self.pid,
            "tid": self._tids[piece.track],
            "ts": start / 1e3,
            # Perfetto drops a slice that overlaps the one before, even by a rounding error.
            "dur": max(end - start - 2, 0) / 1e3,
            "args": piece.args,
        }
