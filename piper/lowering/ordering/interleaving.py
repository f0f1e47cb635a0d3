"""Interleave the tasks of one slot, so that each computes while another communicates."""

import itertools
from collections import deque
from collections.abc import Iterator

from piper.ir import instructions as ir
from piper.lowering.ordering.units import Item


def interleaved(runs: list[list[Item]]) -> Iterator[Item]:
    """Run each task until it would wait for a collective, then turn to the next.

    Before the host waits for a task's expert counts, it dispatches the opening of the next task's
    turn, which keeps the device busy meanwhile. A forward pass goes first: then the turn after its
    counts is another's attention, which opens with small kernels.
    """
    turns = deque(_stretches(run) for run in sorted(runs, key=lambda run: not _counts(run)))
    while turns:
        stretches = turns.popleft()
        for item in stretches.popleft():
            if turns and isinstance(item.unit.instructions[0], ir.HostWait):
                yield from _take_opening(turns[0][0])
            yield item
        if stretches:
            turns.append(stretches)


def _counts(run: list[Item]) -> bool:
    return any(isinstance(item.unit.instructions[0], ir.HostWait) for item in run)


def _stretches(run: list[Item]) -> deque[list[Item]]:
    waits = [
        at for at, i in enumerate(run) if i.task and isinstance(i.unit.instructions[0], ir.Wait)
    ]
    return deque(run[start:stop] for start, stop in itertools.pairwise([0, *waits, len(run)]))


def _take_opening(stretch: list[Item]) -> list[Item]:
    end = max((at + 1 for at, item in enumerate(stretch) if item.unit.opens), default=0)
    opening = stretch[:end]
    del stretch[:end]
    return opening
