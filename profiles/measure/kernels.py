"""Timing whole kernels, and choosing those that a machine can afford to run."""

import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from piper.cluster.pool import Pool
from piper.ir import instructions as ir
from piper.ir.kernels.kernel import Kernel
from piper.ir.plan import Program
from profiles.cluster import Cluster
from profiles.format import Figure, Profile
from profiles.kernels import kernel_cost, kernel_key
from profiles.measure import pace
from profiles.measure.clock import Call, in_rounds, longest, warm_up
from profiles.measure.probes import call_of

SLOWEST_KERNEL_SECONDS = 5.0
# Of the estimated time to run each kernel once, in one go of measuring.
BUDGET_SECONDS = 30.0
_MEMORY_SHARE = 0.5
_BATCH_BYTES = 256 * 2**20
_BATCH_SECONDS = 1.0
_BATCH_KERNELS = 64
# Inductor takes seconds for each, and one call to the workers may not take for ever.
_BATCH_COMPILED = 8
_REPEATING_SECONDS = 0.75


class Case(NamedTuple):
    """A kernel, and the rows that are routed to it."""

    kernel: Kernel
    rows: int

    @property
    def input_bytes(self) -> int:
        graph = self.kernel.graph
        return sum(graph.specs[value].nbytes(self.rows) for value in graph.inputs)

    def estimate_seconds(self, profile: Profile) -> float:
        return kernel_cost(profile, self.kernel, self.rows).seconds


def cases_of(programs: Iterable[Program]) -> dict[str, Case]:
    """The programs' distinct kernels at an even expert load, by `kernel_key`."""
    cases: dict[Case, None] = {}
    for plan in (plan for program in programs for plan in program.plans):
        for entry in dict.fromkeys(instruction for instruction, _ in plan.entries):
            for inner in entry.instructions if isinstance(entry, ir.Block) else (entry,):
                if isinstance(inner, ir.Compute):
                    cases[Case(inner.kernel, inner.rows())] = None
    return {kernel_key(*case): case for case in cases}


def affordable(cases: Mapping[str, Case], profile: Profile) -> dict[str, Case]:
    """Those of `cases` that `profile` lacks, and that fit in memory and time by its estimates."""
    room_bytes = Cluster(profile).usable_memory_bytes * _MEMORY_SHARE
    seconds = {
        key: case.estimate_seconds(profile)
        for key, case in cases.items()
        if key not in profile.tables.kernels
        and case.input_bytes + case.kernel.peak_bytes(case.rows) <= room_bytes
    }
    chosen, spent = set(), 0.0
    for key in sorted(seconds, key=seconds.__getitem__):
        spent += seconds[key]
        if seconds[key] > SLOWEST_KERNEL_SECONDS or spent > BUDGET_SECONDS:
            break
        chosen.add(key)
    return {key: case for key, case in cases.items() if key in chosen}


def batches(cases: Mapping[str, Case], profile: Profile) -> Iterator[dict[str, Case]]:
    """Runs of kernels whose inputs are held together, so that they can take turns."""
    batch: dict[str, Case] = {}
    nbytes, seconds = 0, 0.0
    for key, case in cases.items():
        nbytes, seconds = nbytes + case.input_bytes, seconds + case.estimate_seconds(profile)
        most = _BATCH_COMPILED if case.kernel.compiled else _BATCH_KERNELS
        full = nbytes > _BATCH_BYTES or seconds > _BATCH_SECONDS or len(batch) >= most
        if batch and full:
            yield batch
            batch, nbytes, seconds = {}, case.input_bytes, case.estimate_seconds(profile)
        batch[key] = case
    if batch:
        yield batch


def in_seconds(
    pool: Pool, busy: int, times: dict[str, Figure], profile: Profile
) -> dict[str, Figure]:
    """The times of `time_batch` in seconds, with that of the yardstick where there is one."""
    if not pace.applies(pool.placements[0]):
        return times
    usual = profile.tables.kernels.get(pace.KEY)
    usual = usual or Figure.of(pace.usual_seconds(pool, busy), "measured", "yardstick")
    return {
        pace.KEY: usual,
        **{
            key: Figure.of(time.value * usual.value, "measured") if time.origin.observed else time
            for key, time in times.items()
        },
    }


def time_batch(
    pool: Pool, busy: int, batch: Mapping[str, Case], profile: Profile
) -> dict[str, Figure]:
    """Time `batch` on the first `busy` ranks. A kernel that fails keeps `profile`'s estimate.

    Where `pace` applies, the times are in yardsticks.
    """
    # A copy leaves behind whatever has been cached on the kernel.
    cases = [Case(dataclasses.replace(kernel), rows) for kernel, rows in batch.values()]
    calls = [(_time_kernels, cases if rank < busy else []) for rank in range(pool.size)]
    by_kernel = zip(*pool.call("apply", calls)[:busy], strict=True)
    figures = {}
    for (key, case), outcomes in zip(batch.items(), by_kernel, strict=True):
        if fault := next((outcome for outcome in outcomes if isinstance(outcome, str)), None):
            figures[key] = Figure.of(case.estimate_seconds(profile), "assumed", fault)
        else:
            figures[key] = Figure.of(statistics.fmean(outcomes), "measured")
    return figures


@torch.no_grad()
def _time_kernels(worker: Any, cases: Sequence[Case]) -> list[float | str]:
    """Each kernel's time, or why it could not run."""
    device = worker.device
    outcomes: dict[int, float | str] = {}
    calls: dict[int, Call] = {}
    first_seconds = []
    for index, (kernel, rows) in enumerate(cases):
        try:
            call = call_of(kernel, device, rows)
            if kernel.compiled:
                call()  # compiles it
            first_seconds.append(warm_up(call, device))
            calls[index] = call
        except Exception as error:  # a user's op may refuse made-up numbers in any way
            outcomes[index] = f"it did not run on made-up inputs: {error}"[:300]
    longest(0.0)  # ranks slow each other, so they start together
    unit = pace.note if pace.applies(worker.placement) else lambda: 1.0
    times = in_rounds(list(calls.values()), first_seconds, device, _REPEATING_SECONDS, unit)
    outcomes.update(zip(calls, times, strict=True))
    return [outcomes[index] for index in range(len(cases))]
