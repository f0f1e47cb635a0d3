"""Interleaved 1F1B, from Megatron-LM (Narayanan et al., 2021)."""

from collections.abc import Iterator
from itertools import pairwise

from piper.schedules.slots import Slot, backward, forward


def interleaved_1f1b(
    rank: int, ranks: int, microbatches: int, virtual_stages: int = 2
) -> Iterator[Slot]:
    """1F1B over several small stages a rank, which divides the idle time by their number."""
    stages = range(rank, ranks * virtual_stages, ranks)
    rounds = _rounds(ranks, microbatches)
    forwards = [forward(stage, mb) for mbs in rounds for stage in stages for mb in mbs]
    backwards = [backward(stage, mb) for mbs in rounds for stage in stages[::-1] for mb in mbs]

    # No backward is ready until a whole round has passed through all stages but the last.
    longest = max(len(mbs) for mbs in rounds)
    warmup = min(2 * (ranks - 1 - rank) + (virtual_stages - 1) * longest, len(forwards))
    for turn in range(len(forwards) + warmup):
        if turn < len(forwards):
            yield forwards[turn]
        if turn >= warmup:
            yield backwards[turn - warmup]


def _rounds(ranks: int, microbatches: int) -> list[range]:
    """Group the microbatches that pass through one stage before the rank turns to its next.

    A round of fewer than `ranks` ends before its first microbatch has come around again, so a
    remainder is spread over the other rounds.
    """
    count = max(microbatches // ranks, 1)
    bounds = [index * microbatches // count for index in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]
