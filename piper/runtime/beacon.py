"""A word of shared memory that says which instruction a worker is at, even if it hangs or dies."""

import mmap
from pathlib import Path

NOWHERE = -1
_word = memoryview(bytearray(8)).cast("q")


def position_word() -> memoryview:
    """Give the word. Write to its element 0 the index of the instruction that is about to run."""
    return _word


def share(path: str) -> memoryview:
    """Keep this process's word in a file, which both a worker and its node agent map."""
    global _word  # noqa: PLW0603
    with Path(path).open("a+b") as file:
        file.truncate(_word.nbytes)
        _word = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    return _word
