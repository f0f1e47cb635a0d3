"""The time and memory of a pipeline from the costs of its stages, and a bound on that time."""

import dataclasses
import functools
from typing import Any

import numpy as np

from piper.schedules.auto.replay import replay
from piper.schedules.auto.search import quick_order
from piper.schedules.auto.workload import Workload
from piper.schedules.families import FAMILIES, build
from tune.space.staging import AUTO

# A pipeline with more microbatches for each rank than the last of these is replayed with these
# many. It is then in its steady state, in which each further microbatch adds the same.
_REPLAYED = (2, 4)
_WHOLE_BACKWARD = ("gpipe", "1f1b", "interleaved_1f1b")
_NO_OVERLAP = (*_WHOLE_BACKWARD, "zerobubble", "zb_v")


@functools.lru_cache(maxsize=1024)
def replayed(workload: Workload, schedule: Any, virtual_stages: int | None) -> list[float]:
    """The time up to the last reduction and up to the last pass, and each rank's peak in bytes."""

    def figures(microbatches: int) -> Any:
        shorter = dataclasses.replace(workload, microbatches=microbatches)
        if schedule == AUTO:
            found = quick_order(shorter).estimate
        else:
            found = replay(shorter, _order(schedule, workload.ranks, microbatches, virtual_stages))
        return np.array([found.seconds, max(found.span_seconds), *found.peak_bytes])

    few, more = (each * workload.ranks for each in _REPLAYED)
    if workload.microbatches <= more or schedule not in (AUTO, *FAMILIES):
        return list(figures(workload.microbatches))
    longer = figures(more)
    growth = (longer - figures(few)) * (workload.microbatches - more) / (more - few)
    if schedule == AUTO:  # which keeps within its memory
        growth[2:] = 0
    found = longer + growth
    # Where messages take long, the first microbatches fill gaps and so add less than later ones.
    found[:2] = np.maximum(found[:2], least_seconds(workload, schedule))
    return list(found)


def least_seconds(workload: Workload, schedule: Any) -> float:
    """A rank waits for its first input and does its work. Where backward passes are whole, its last
    gradient must then go back through the stages before it."""
    if schedule not in (AUTO, *FAMILIES):
        return 0.0
    if schedule not in _NO_OVERLAP:
        return dataclasses.replace(workload, mirrored=schedule == "dualpipe").least_seconds()
    is_whole, waited, totals = schedule in _WHOLE_BACKWARD, 0.0, dict[int, float]()
    for stage in workload.stages:
        f, b, bi, bw = (cost.seconds for cost in stage.costs.values())
        work = workload.microbatches * (f + (b if is_whole else min(b, bi + bw)))
        totals[stage.rank] = totals.get(stage.rank, waited) + work
        waited += f + stage.hop_seconds + is_whole * (b + stage.hop_seconds)
    return max(totals.values())


@functools.lru_cache(maxsize=256)
def _order(schedule: Any, ranks: int, microbatches: int, virtual_stages: int | None) -> Any:
    return build(schedule, ranks, microbatches, virtual_stages).slots
