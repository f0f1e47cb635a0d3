"""Reading the Chrome traces that the PyTorch profiler exports."""

import bisect
from collections import Counter, defaultdict
from typing import Any

from piper.errors import InputError
from profiles.importers.findings import MAX_RANKS, MAX_SECONDS, MIN_SECONDS, Findings, Hints
from profiles.importers.trace_ops import (
    Event,
    is_kernel,
    is_transfer,
    kernel_of,
    transfer_of,
)

_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_HOST_OPS = ("cpu_op", "user_annotation", "operator")


def read(name: str, document: dict[str, Any], hints: Hints) -> Findings:
    listed = document.get("traceEvents")
    if not isinstance(listed, list):
        raise InputError(
            f"{name}: this JSON has no traceEvents and no results, so it is neither a PyTorch "
            "profiler trace nor nccl-tests' output. To start from a profile, use --base."
        )
    events = [event for event in map(_event, listed) if event]
    findings = Findings(name, device_name=_device_name(document))
    findings.on_cpu = not any(map(_shows_a_gpu, events))
    if findings.on_cpu:
        timed = [(op, op.seconds) for op in events if op.category in _HOST_OPS]
    else:
        timed = _device_times(events)
    ranks = hints.ranks or _world_size(document)
    unread: Counter[str] = Counter()
    for op, seconds in timed:
        if not MIN_SECONDS <= seconds <= MAX_SECONDS:
            continue
        if is_kernel(op):
            if kernel := kernel_of(op, seconds):
                findings.kernels.append(kernel)
            else:
                unread["kernels without shapes or of other types"] += 1
        elif is_transfer(op):
            if transfer := transfer_of(op, seconds, ranks):
                findings.transfers.append(transfer._replace(nodes=hints.nodes))
            else:
                unread["collectives without a size or ranks, or that plans do not use"] += 1
    findings.notes += [f"left out {count} {what}" for what, count in unread.items()]
    if not hints.ranks and any(is_transfer(op) and "Group size" not in op.args for op, _ in timed):
        findings.notes.append("collectives that name no group are taken to span the whole job")
    if not findings.kernels and not findings.transfers:
        reason = "; ".join(findings.notes[:2]) or "it times no matmul, attention or collective"
        raise InputError(
            f"{name}: there are no usable events: {reason}. Profile with record_shapes=True and, "
            "on a GPU, with both CPU and CUDA activities. --ranks gives a missing group size."
        )
    return findings


def _event(entry: Any) -> Event | None:
    """A span with a start and a length; anything else is of no use here."""
    if not isinstance(entry, dict) or entry.get("ph") != "X":
        return None
    try:
        start, length = float(entry["ts"]) / 1e6, float(entry["dur"]) / 1e6
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    args = entry["args"] if isinstance(entry.get("args"), dict) else {}
    thread = f"{entry.get('pid')} {entry.get('tid')}"
    return Event(str(entry.get("name")), str(entry.get("cat")).lower(), thread, start, length, args)


def _shows_a_gpu(event: Event) -> bool:
    return event.category in ("kernel", *_LAUNCHES) or event.name.startswith("nccl:")


def _device_times(events: list[Event]) -> list[tuple[Event, float]]:
    """Each op with the time of the kernels that it launched.

    A kernel shares its `correlation` with a launch, which lies within the op on the op's thread.
    """
    launches = {str(e.args.get("correlation")): e for e in events if e.category in _LAUNCHES}
    threads: dict[str, list[Event]] = defaultdict(list)
    for op in sorted(events, key=lambda event: (event.start, -event.seconds)):
        if op.category in _HOST_OPS and (is_kernel(op) or is_transfer(op)):
            ops = threads[op.thread]
            # Of nested ops the outer one knows most.
            if not ops or op.start >= ops[-1].start + ops[-1].seconds:
                ops.append(op)
    timed: dict[int, tuple[Event, float]] = {}
    for kernel in (event for event in events if event.category == "kernel"):
        launch = launches.get(str(kernel.args.get("correlation")))
        owner = (
            kernel if is_transfer(kernel) else launch and _around(launch, threads[launch.thread])
        )
        if owner and is_transfer(owner) == ("nccl" in kernel.name.lower()):
            timed[id(owner)] = (owner, timed.get(id(owner), (owner, 0.0))[1] + kernel.seconds)
    return list(timed.values())


def _around(launch: Event, ops: list[Event]) -> Event | None:
    at = bisect.bisect_right(ops, launch.start, key=lambda op: op.start) - 1
    return ops[at] if at >= 0 and launch.start <= ops[at].start + ops[at].seconds else None


def _device_name(document: dict[str, Any]) -> str:
    match document.get("deviceProperties"):
        case [{"name": str(name)}, *_]:
            return name[:200]
    return ""


def _world_size(document: dict[str, Any]) -> int | None:
    """The job's ranks, unless it has smaller groups, which a collective might have run on."""
    match document.get("distributedInfo"):
        case {"world_size": int(size), "pg_config": list(groups)} if any(
            isinstance(group, dict) and group.get("pg_size") != size for group in groups
        ):
            return None
        case {"world_size": int(size)} if 2 <= size <= MAX_RANKS:
            return size
    return None
