"""ZB-V, from section 6 of "Zero Bubble Pipeline Parallelism" (Qi et al., 2024)."""

from collections.abc import Iterator
from itertools import repeat

from piper.schedules.slots import Slot, backward_input, backward_weight, forward, keep_first


def zb_v(rank: int, ranks: int, microbatches: int) -> Iterator[Slot]:
    """Send each microbatch down the ranks and back up, in the memory of 1F1B.

    No rank waits between its first and last task if F, BI and BW take equally long.
    """
    yield from keep_first(microbatches, _phases(rank, ranks, max(microbatches, 2 * ranks - 1)))


def _phases(rank: int, ranks: int, microbatches: int) -> Iterator[Slot]:
    """The order for a full pipeline. 0 is the stage on the way down, 1 that on the way up."""
    passes = (forward, backward_input, backward_weight)
    f0, i0, w0 = (map(make, repeat(rank), range(microbatches)) for make in passes)
    f1, i1, w1 = (map(make, repeat(2 * ranks - 1 - rank), range(microbatches)) for make in passes)
    below = ranks - 1 - rank
    phases = [
        (2 * below + 1, [f0]),  # until the first microbatch comes back up
        (rank, [f1, f0]),
        (below + 1, [f1, i1, w1]),  # until its gradient has come back up too
        (microbatches - 2 * ranks + 1 + rank, [f0, i0, w0, f1, i1, w1]),  # the steady state
        (below, [i0, w0, f1, i1, w1]),
        (rank, [i0, i1]),  # the ranks above wait for these, so BW is put off
        (below + 1, [i0, w0]),
        (rank, [w1]),
        (rank, [w0]),
    ]
    for repeats, pattern in phases:
        for _ in range(repeats):
            yield from map(next, pattern)
