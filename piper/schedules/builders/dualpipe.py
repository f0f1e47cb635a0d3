"""DualPipe, from the DeepSeek-V3 technical report (DeepSeek-AI, 2024)."""

from collections.abc import Iterator

from piper.errors import InputError
from piper.schedules.builders.dualpipev import dualpipev
from piper.schedules.slots import Slot, Task, keep_first


def dualpipe(rank: int, ranks: int, microbatches: int) -> Iterator[Slot]:
    """Feed half of the microbatches from each end: ranks s and `ranks - 1 - s` both hold stage s.

    Each half of the ranks runs DualPipeV's order. A microbatch that would turn back at the middle
    crosses over instead, and its twin from the other end takes its place.
    """
    if ranks % 2:
        raise InputError(
            f"Schedule 'dualpipe' pairs the ranks, so it needs an even pp, not {ranks}. "
            f"Set pp = {ranks + 1}, or use 'dualpipev', which takes any pp."
        )
    half = (microbatches + 1) // 2

    def unfold(task: Task) -> Task:
        from_first_rank = task.stage == rank
        return task if from_first_rank else task._replace(microbatch=half + task.microbatch)

    folded = dualpipev(min(rank, ranks - 1 - rank), ranks // 2, half)
    yield from keep_first(microbatches, (tuple(map(unfold, slot)) for slot in folded))
