"""Workers as plain subprocesses on the driver's host.

`multiprocessing` would import the user's main module again in every worker.
"""

import contextlib
import subprocess
from collections.abc import Sequence
from typing import Any

from piper.cluster import boot
from piper.cluster.crew import Ending, Layout, Site, devices_on_node

_EXIT_SECONDS = 2.0


class Subprocesses:
    """The `Crew` that needs nothing but Python."""

    def __init__(self, size: int, gpus: int) -> None:
        self._site = Site(range(size), 0, devices_on_node(size, gpus))
        self._keeper: subprocess.Popen[bytes] | None = None

    def reserve(self) -> Layout:
        return Layout([self._site])

    def start(self, invitations: Sequence[dict[str, Any]]) -> None:
        self._keeper = boot.start_keeper(invitations[0])

    def ending(self, site: int, timeout_seconds: float) -> Ending | None:
        if self._keeper is None or not self._has_ended(self._keeper, timeout_seconds):
            return None
        keeper, self._keeper = self._keeper, None
        return Ending(boot.await_keeper(keeper))

    def stop(self) -> None:
        if self._keeper is not None:
            if not self._has_ended(self._keeper, _EXIT_SECONDS):
                self._keeper.kill()
            boot.await_keeper(self._keeper)
            self._keeper = None

    @staticmethod
    def _has_ended(keeper: subprocess.Popen[bytes], timeout_seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            keeper.wait(timeout_seconds)
        return keeper.returncode is not None
