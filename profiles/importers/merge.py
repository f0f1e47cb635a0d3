"""Laying what files hold over a base profile."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from piper.errors import InputError, several
from piper.text import seconds_text
from profiles.files import overlay
from profiles.format import CurveKind, Dtype, Operation, Origin, Profile
from profiles.importers.curves import fit_curve, fit_rate
from profiles.importers.findings import Findings, Fit, TimedKernel, TimedTransfer, gpu_model

MAX_SIZES = 4096
# Ratios of the slowest run to the fastest.
_NOTED_SPREAD, _REFUSED_SPREAD = 1.3, 3.0

_Group = tuple[str, int, int]


@dataclass
class Imported:
    """The new profile, every timed operation with its nodes, and the curves that moved. Beside
    those operations, the `untimed` ones have no table."""

    profile: Profile
    transfers: list[TimedTransfer] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    untimed: list[Operation] = field(default_factory=list)


def merge(base: Profile, files: Sequence[Findings]) -> Imported:
    """`base` with a table for each group that `files` time, and curves moved to their kernels."""
    result = Imported(base)
    groups: dict[_Group, list[tuple[TimedTransfer, str]]] = defaultdict(list)
    for file in files:
        _check_device(base, file)
        placed = [_placed(transfer, base, file) for transfer in file.transfers]
        result.transfers += placed
        for transfer in placed:
            groups[transfer.op, transfer.ranks, transfer.nodes or 1].append((transfer, file.name))
        result.notes += [f"{file.name}: {note}" for note in dict.fromkeys(file.notes)]
    _add_tables(result, groups)
    timed = {table.op for table in result.profile.tables.collectives}
    result.untimed = [op for op in get_args(Operation) if groups and op not in timed]
    for kind in get_args(CurveKind):
        sources = [file for file in files if any(p.curve(base) == kind for p in file.kernels)]
        if kernels := [p for file in sources for p in file.kernels if p.curve(base) == kind]:
            _move_curve(result, kernels, _origin([file.name for file in sources]))
    if not result.transfers and not result.fits:
        names = ", ".join(file.name for file in files)
        raise InputError(f"{names}: there are no usable rows: {result.notes[-1]}.")
    return result


def _check_device(base: Profile, file: Findings) -> None:
    if file.kernels and file.on_cpu != (base.device.kind == "cpu"):
        raise InputError(
            f"{file.name}: its kernels ran on a {'CPU' if file.on_cpu else 'GPU'}, but profile "
            f"'{base.name}' is of {base.device.name}. Give a --base of the same kind of device."
        )
    if file.device_name and gpu_model(file.device_name) != gpu_model(base.device.name):
        file.notes.append(f"this is of {file.device_name}, and the base of {base.device.name}")


def _placed(transfer: TimedTransfer, base: Profile, file: Findings) -> TimedTransfer:
    nodes, per_node = transfer.nodes, base.network.devices_per_node
    if nodes is None:
        homes = {member // per_node for member in transfer.members}
        nodes = len(homes) or -(-transfer.ranks // per_node)
        file.notes.append(
            f"took {transfer.ranks} ranks to be on {several(nodes, 'node')} of {per_node} devices; "
            "if not, give --nodes"
        )
    if nodes > transfer.ranks:
        raise InputError(
            f"{file.name}: {transfer.ranks} ranks cannot fill {nodes} nodes (--nodes)."
        )
    return transfer._replace(nodes=nodes)


def _add_tables(result: Imported, groups: dict[_Group, list[tuple[TimedTransfer, str]]]) -> None:
    tables: dict[_Group, dict[str, object]] = {}
    # A lone message comes before a ring of them, and a small ring before a large one.
    for (op, ranks, nodes), timed in sorted(groups.items()):
        if op in ("sendrecv", "p2p"):
            pair = ("p2p", 2, min(nodes, 2))
            mixed = op == "sendrecv" and nodes not in (1, ranks)
            if mixed or pair in tables:
                why = "it mixes two kinds of link" if mixed else "a smaller group was timed too"
                result.notes.append(
                    f"{op} on {ranks} ranks and {several(nodes, 'node')} is not used: {why}"
                )
                continue
            op, ranks, nodes = pair
        result.notes += _disagreement(f"{op} on {ranks} ranks", timed)
        points = _points([transfer for transfer, _ in timed])
        if len(points) > MAX_SIZES:
            raise InputError(f"{timed[0][1]}: {op} may be timed at {MAX_SIZES} sizes at most.")
        origin = _origin([name for _, name in timed])
        group = {"op": op, "ranks": ranks, "nodes": nodes}
        tables[op, ranks, nodes] = {**group, "points": points, "origin": origin}
    if tables:
        result.profile = overlay(result.profile, {"tables": {"collectives": [*tables.values()]}})


def _disagreement(group: str, timed: Sequence[tuple[TimedTransfer, str]]) -> list[str]:
    """Refuse runs under different settings, whose mean is true of neither. Small sizes are noisy,
    so the two largest that were timed more than once decide."""
    by_size: dict[int, list[float]] = defaultdict(list)
    for transfer, _ in timed:
        if not transfer.live:
            by_size[transfer.bytes].append(transfer.seconds)
    repeated = sorted((size, times) for size, times in by_size.items() if times[1:])[-2:]
    spread = min((max(times) / min(times) for _, times in repeated), default=1.0)
    if spread < _NOTED_SPREAD:
        return []
    size, times = repeated[-1]
    found = (
        f"{_origin([name for _, name in timed]).source}: runs of {group} disagree: {size:,} bytes "
        f"took from {seconds_text(min(times))} to {seconds_text(max(times))}"
    )
    middle = statistics.median(times)
    near = sum(1 / _NOTED_SPREAD < seconds / middle < _NOTED_SPREAD for seconds in times)
    if spread > _REFUSED_SPREAD and 2 * near <= len(times):
        raise InputError(f"{found}. Import only those with the settings that you train with.")
    return [f"{found}. Their median is used"]


def _points(transfers: Sequence[TimedTransfer]) -> list[tuple[int, float]]:
    """Benchmarks give their median. In a live job the quickest call waited least for the others."""
    by_size: dict[int, list[TimedTransfer]] = defaultdict(list)
    for transfer in transfers:
        by_size[transfer.bytes].append(transfer)
    points, quickest = [], float("inf")
    for nbytes, timed in sorted(by_size.items(), reverse=True):
        alone = [transfer.seconds for transfer in timed if not transfer.live]
        # A small message that took longer than a larger one was waiting too.
        quickest = statistics.median(alone) if alone else min(quickest, *(t.seconds for t in timed))
        points.append((nbytes, quickest))
    return points[::-1]


def _move_curve(result: Imported, kernels: Sequence[TimedKernel], origin: Origin) -> None:
    kind, device = kernels[0].kind, result.profile.device
    by_dtype: dict[Dtype, list[TimedKernel]] = defaultdict(list)
    for kernel in kernels:
        by_dtype[kernel.dtype].append(kernel)
    # One curve serves all types, so only the usual types of training on a GPU may move it.
    usual: list[Dtype] = [dtype for dtype in by_dtype if dtype in ("bf16", "fp16")]
    if device.kind == "cpu":
        usual = [] if kind == "matmul" else [*by_dtype]
    jobs = [(fit_curve, [p for p in kernels if p.dtype in usual])] if usual else []
    for dtype in (dtype for dtype in by_dtype if dtype not in usual):
        if kind == "matmul":
            jobs.append((fit_rate, by_dtype[dtype]))
        else:
            result.notes.append(f"{kind} in {dtype} is not used: its curve is that of bf16")
    for fit, chosen in jobs:
        if outcome := fit(result.profile, chosen, origin):
            result.profile = outcome[0]
            result.fits.append(outcome[1])
        else:
            result.notes.append(
                f"{kind} in {chosen[0].dtype} is not used: its shapes are too small to show the "
                "device's arithmetic rate"
            )


def _origin(names: Sequence[str]) -> Origin:
    source = ", ".join(dict.fromkeys(Path(name).name for name in names))
    return Origin(kind="imported", source=source.encode(errors="replace").decode()[:2000])
