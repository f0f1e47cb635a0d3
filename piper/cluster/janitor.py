"""A private Ray's folder, and a process that removes it and that Ray however the driver ends.

No handler runs in a driver that is killed, so cleaning up is another process's job. That process
runs this file by its path, and must not import `piper`.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

_POLL_SECONDS = 0.5
_DYING_SECONDS = 10.0


class Janitor:
    """Owns a new folder under `parent`, and the Ray that comes to live in it."""

    def __init__(self, parent: str | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="piper-", dir=parent)).resolve()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(self.folder), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def sweep(self) -> None:
        """Kill the processes, remove the folder and wait until both are gone."""
        if self._process.returncode is None:
            self._process.communicate(b"sweep\n")


def _await_sweep(driver_pid: int) -> None:
    # A fork of the driver keeps the pipe open, so its end is not the only sign.
    while os.getppid() == driver_pid and not select.select([0], [], [], _POLL_SECONDS)[0]:
        pass


def _serves(process: psutil.Process, folder: str) -> bool:
    """Tell whether `process` is part of the private Ray that lives in `folder`."""
    try:
        words = process.cmdline()
        if words and words[0].startswith("ray::"):  # renamed, but it still writes its log there
            return any(file.path.startswith(f"{folder}/") for file in process.open_files())
    except psutil.Error:
        return False
    return any(word.startswith("--") and f"={folder}/" in f"{word}/" for word in words)


def _is_running(process: psutil.Process) -> bool:
    try:
        # The first thread of a dying process is a zombie while the others still hold its memory.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def kill_with_descendants(processes: list[psutil.Process]) -> None:
    """Kill, and wait until they have let go of their memory."""
    doomed = set(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            doomed.update(process.children(recursive=True))
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _DYING_SECONDS
    while any(map(_is_running, doomed)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _main(folder: str, driver_pid: int) -> None:
    # A job scheduler signals every process at once; this one has to outlast the others.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _await_sweep(driver_pid)
    kill_with_descendants([each for each in psutil.process_iter() if _serves(each, folder)])
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
