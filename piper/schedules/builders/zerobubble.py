"""ZB-H1, from "Zero Bubble Pipeline Parallelism" (Qi et al., 2024)."""

from collections.abc import Iterator

from piper.schedules.slots import Slot, backward_input, backward_weight, forward


def zerobubble(rank: int, ranks: int, microbatches: int) -> Iterator[Slot]:
    """1F1B with each BW put off by `rank` microbatches, to fill the wait at the end of a step."""
    warmup = min(ranks - 1 - rank, microbatches)
    for turn in range(warmup + microbatches + rank):
        if turn < microbatches:
            yield forward(rank, turn)
        if 0 <= (mb := turn - warmup) < microbatches:
            yield backward_input(rank, mb)
        if mb >= rank:
            yield backward_weight(rank, mb - rank)
