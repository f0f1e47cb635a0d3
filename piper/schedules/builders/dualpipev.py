"""DualPipeV: DualPipe (DeepSeek-AI, 2024) folded onto half the ranks (Qi et al., 2025)."""

from collections import deque
from collections.abc import Iterator
from itertools import count, repeat

from piper.schedules.slots import (
    Slot,
    backward,
    backward_input,
    backward_weight,
    forward,
    keep_first,
    overlap,
)


def dualpipev(rank: int, ranks: int, microbatches: int) -> Iterator[Slot]:
    """Send each microbatch down the ranks and back up, pairing each forward with a backward."""
    yield from keep_first(microbatches, _phases(rank, ranks, max(microbatches, 2 * ranks)))


def _phases(rank: int, ranks: int, microbatches: int) -> Iterator[Slot]:
    """The order for a full pipeline. 0 is the stage on the way down, 1 that on the way up."""
    stages = (rank, 2 * ranks - 1 - rank)
    f0, f1 = (map(forward, repeat(stage), count()) for stage in stages)
    b0, b1 = (zip(repeat(stage), count()) for stage in stages)  # each runs whole or in halves
    below = ranks - 1 - rank

    for _ in range(2 * below):  # F0
        yield next(f0)
    for _ in range(rank + 1):  # F0 F1
        yield from (next(f0), next(f1))
    for _ in range(below):  # BI1 BW1 F1
        due = next(b1)
        yield from (backward_input(*due), backward_weight(*due), next(f1))
    for turn in range(microbatches - 2 * ranks + rank + 1):  # F0&B1 F1&B0, the steady state
        pair = (next(f0), backward(*next(b1)))
        # The last rank's first gradient is still on its way, and the forward need not wait for it.
        yield from pair if turn == below == 0 else [overlap(*pair)]
        yield overlap(next(f1), backward(*next(b0)))
    for _ in range(below):  # B1 F1&B0
        yield backward(*next(b1))
        yield overlap(next(f1), backward(*next(b0)))
    yield from _drain(rank, below, b0, b1)


def _drain(
    rank: int, below: int, b0: Iterator[tuple[int, int]], b1: Iterator[tuple[int, int]]
) -> Iterator[Slot]:
    """The backwards that remain after the last forward, with BW put off to fill the waits."""
    alternating = [next(due) for _ in range(rank + 1) for due in (b1, b0)]
    whole, put_off = alternating[: rank + 1], deque(alternating[rank + 1 :])
    yield from (backward(*due) for due in whole)  # B1 B0
    yield from (backward_input(*due) for due in put_off)  # BI1 BI0
    for _ in range(below):  # BW BI0
        put_off.append(next(b0))
        yield from (backward_weight(*put_off.popleft()), backward_input(*put_off[-1]))
    yield from (backward_weight(*due) for due in put_off)  # BW
