"""GPipe (Huang et al., 2019), and its looped, breadth-first form (Lamy-Poirier, 2023)."""

from collections.abc import Iterator

from piper.schedules.slots import Slot, backward, forward


def gpipe(rank: int, ranks: int, microbatches: int, virtual_stages: int = 1) -> Iterator[Slot]:
    """Run every forward, then every backward, so that a rank holds all microbatches at once."""
    stages = range(rank, ranks * virtual_stages, ranks)
    for stage in stages:
        for mb in range(microbatches):
            yield forward(stage, mb)
    for stage in reversed(stages):
        for mb in range(microbatches):
            yield backward(stage, mb)
