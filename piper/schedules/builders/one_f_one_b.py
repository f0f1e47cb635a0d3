"""1F1B, or PipeDream-Flush (Narayanan et al., 2021)."""

from collections.abc import Iterator

from piper.schedules.slots import Slot, backward, forward


def one_f_one_b(rank: int, ranks: int, microbatches: int) -> Iterator[Slot]:
    """Fill the pipeline, then alternate: a rank holds at most `ranks - rank` microbatches."""
    warmup = min(ranks - 1 - rank, microbatches)
    for mb in range(microbatches + warmup):
        if mb < microbatches:
            yield forward(rank, mb)
        if mb >= warmup:
            yield backward(rank, mb - warmup)
