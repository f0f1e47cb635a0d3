"""Why a simulated step takes the time and the memory that it does."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from piper.errors import InputError
from piper.ir.timeline import Span
from piper.report.catalogue import Catalogue, Operation
from piper.report.kinds import COMPUTE_KINDS, KINDS
from piper.report.recording import Recording
from piper.report.totals import Total
from sim.memory import Alive, Kind
from sim.prediction import Breakdown, Prediction

# Seconds by the keys of `KINDS`, in their order.
Parts = dict[str, float]


@dataclass(frozen=True)
class Explanation:
    """Each of `plans`, their `mean` over devices, and the critical `path` add up to the step.

    `path_plans` and `path_operations` divide the path's spans in other ways, the latter largest
    first. `memory` has bytes by kind at each plan's peak. `holdings` are those of plan number
    `fullest`, whose peak is the highest, at `peak_seconds`.
    """

    prediction: Prediction
    catalogue: Catalogue
    recording: Recording
    plans: list[Parts]
    mean: Parts
    path: Parts
    path_plans: list[float]
    path_operations: dict[Operation, Total]
    memory: list[dict[str, int]]
    fullest: int
    peak_seconds: float
    holdings: list[Alive]

    def as_dict(self) -> dict[str, Any]:
        return {
            "seconds": self.mean,
            "critical_path": {"seconds": self.path, "plan_seconds": self.path_plans},
            "peak": {
                "plan": self.fullest,
                "at_seconds": self.peak_seconds,
                "bytes": self.memory[self.fullest],
                "largest": [
                    {"kind": kind, "name": name, "tensors": tensors, "bytes": nbytes}
                    for kind, name, tensors, nbytes in self.holdings[:10]
                ],
            },
        }


def explain(prediction: Prediction, catalogue: Catalogue | None = None) -> Explanation:
    if (timeline := prediction.timeline) is None:
        raise InputError("An explanation needs a timeline. Simulate with timeline=True.")
    catalogue = catalogue or Catalogue(prediction.program)
    recording = Recording(
        "Simulated",
        prediction.step_seconds,
        timeline.spans,
        timeline.critical_path,
        timeline.memory,
        prediction.usable_memory_bytes,
    )
    plans = _plan_parts(prediction, catalogue, recording)
    mean = {kind: sum(parts.get(kind, 0.0) for parts in plans) / len(plans) for kind in KINDS}
    peaks = [plan.peak_memory_bytes for plan in prediction.plans]
    fullest = peaks.index(max(peaks))
    return Explanation(
        prediction,
        catalogue,
        recording,
        plans,
        _ordered(mean),
        *_path(catalogue, recording),
        memory=[*map(_bytes_by_kind, timeline.alive_at_peak)],
        fullest=fullest,
        peak_seconds=max(timeline.memory[fullest], key=lambda point: point[1])[0],
        holdings=_holdings(timeline.alive_at_peak[fullest]),
    )


def _plan_parts(prediction: Prediction, catalogue: Catalogue, recording: Recording) -> list[Parts]:
    passes: list[Parts] = [defaultdict(float) for _ in prediction.plans]
    for span, operation, _ in catalogue.working(recording.spans):
        if operation.kind in COMPUTE_KINDS:
            passes[span.plan][operation.kind] += span.end - span.start - span.nested
    return [_parts(*pair) for pair in zip(prediction.plans, passes, strict=True)]


def _parts(breakdown: Breakdown, passes: Parts) -> Parts:
    # Scale the spans, so that the passes add up to the breakdown's compute time.
    scale = breakdown.compute_seconds / (sum(passes.values()) or 1.0)
    parts = {kind: seconds * scale for kind, seconds in passes.items()}
    parts.update(breakdown.exposed_seconds.items())
    return _ordered({**parts, "host": breakdown.host_seconds, "idle": breakdown.idle_seconds})


def _path(
    catalogue: Catalogue, recording: Recording
) -> tuple[Parts, list[float], dict[Operation, Total]]:
    """The critical path's time by kind, by plan and by operation. Its gaps are the host's time."""
    parts: Parts = defaultdict(float)
    plans = [0.0] * len(catalogue.groups)
    operations: dict[Operation, Total] = {}
    clock = 0.0
    for span, operation, microbatch in catalogue.working(recording.critical_path):
        seconds, nested = _after(span, clock)
        clock = max(clock, span.end)
        parts[operation.kind] += seconds - nested
        parts["tp"] += nested
        plans[span.plan] += seconds
        operations.setdefault(operation, Total(microbatch)).add(seconds)
    parts["host"] = recording.seconds - sum(plans)
    return _ordered(parts), plans, dict(sorted(operations.items(), key=lambda o: -o[1].seconds))


def _after(span: Span, clock: float) -> tuple[float, float]:
    seconds = max(span.end - max(span.start, clock), 0.0)
    return seconds, min(span.nested, seconds)


def _ordered(parts: Mapping[str, float]) -> Parts:
    return {kind: parts[kind] for kind in KINDS if parts.get(kind, 0.0) > 1e-12}


def _bytes_by_kind(alive: tuple[Alive, ...]) -> dict[str, int]:
    kinds: Counter[str] = Counter()
    for item in alive:
        kinds[item.kind] += item.nbytes
    return dict(kinds.most_common())


def _family(buffer: str) -> str:
    """A buffer is named after its bucket, the module that made it, or a value between chunks."""
    if re.match(r"d?%", buffer):
        return "messages and collectives"
    name = re.sub(r"^bucket \d+ ", "buckets: ", re.sub(r" (F|R|B|BI|BW):\d+$", "", buffer))
    return any_number(name)


def any_number(name: str) -> str:
    """`name` with a star for each layer, bucket or value, but not for a stage."""
    return re.sub(r"(?<![=\w])\d+\b", "*", name)


def _holdings(alive: tuple[Alive, ...]) -> list[Alive]:
    """`alive`, with buffers that differ only in their layer or other numbers counted as one."""
    found: dict[tuple[Kind, str], list[Alive]] = defaultdict(list)
    for item in alive:
        found[item.kind, _family(item.name)].append(item)
    holdings = [
        Alive(*key, sum(item.copies for item in items), sum(item.nbytes for item in items))
        for key, items in found.items()
    ]
    return sorted(holdings, key=lambda holding: -holding.nbytes)
