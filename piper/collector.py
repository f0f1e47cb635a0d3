"""Pausing Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator

_YOUNG_OBJECTS = 1_500_000


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
    """Plans are a great many small objects, which Python's collector would walk again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def collector_seldom() -> Iterator[None]:
    """For making many plans in turn. Each is walked about once, when it has become garbage."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS, 5, 4)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def collect_young(older: bool = False) -> None:
    """For when a plan has just been dropped: it is freed several times as fast while it is still in
    the processor's cache. An `older` one may have lived through such a call."""
    gc.collect(int(older))
