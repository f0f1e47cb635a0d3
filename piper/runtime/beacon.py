"""A word of shared memory that says where a worker is, even once it is hung or dead."""

import mmap

NOWHERE = -1
SIZE_BYTES = 8

_word = memoryview(bytearray(SIZE_BYTES)).cast("q")


def position_word() -> memoryview:
    """Give the word. Write to its element 0 the index of the instruction that is about to run."""
    return _word


def mapped(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, SIZE_BYTES)).cast("q")


def share(descriptor: int) -> None:
    """Keep this process's word in a file that its keeper has mapped too."""
    global _word  # noqa: PLW0603
    _word = mapped(descriptor)
