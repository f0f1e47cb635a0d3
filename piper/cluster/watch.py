"""What the driver knows of its workers through their keepers."""

import sys
from collections.abc import Sequence

from piper.cluster.crew import Site
from piper.cluster.keeper import REPORT, Status, keeper_label
from piper.cluster.switchboard import Switchboard
from piper.cluster.wire import Frames, decode, encode
from piper.runtime.beacon import NOWHERE

_REPORT_SECONDS = 1.0
# A keeper has nothing else to do, so one that is silent for this long is cut off.
SILENCE_SECONDS = 15.0
_LAST_LINES = 30


class Sighting:
    """One worker: its last status, and since when it has been as that says."""

    def __init__(self, rank: int) -> None:
        self.status = Status(rank)
        self.last_position = NOWHERE
        self.moved_at = 0.0
        self.stopped_at: float | None = None
        self.log_bytes = 0
        self._unsaid = b""

    def update(self, status: Status, now: float) -> None:
        if status.position != self.status.position:
            self.moved_at = now
        self.see_at(status.position)
        if not (status.stopped and self.status.stopped):
            self.stopped_at = now if status.stopped else None
        self.status = status
        self.log_bytes += len(status.output)
        self._unsaid += status.output

    def see_at(self, position: int) -> None:
        if position != NOWHERE:
            self.last_position = position

    def relay(self) -> None:
        if self._unsaid and self.status.death is None:
            sys.stderr.write(self._unsaid.decode(errors="replace"))
            self._unsaid = b""

    def last_words(self) -> str:
        lines = self._unsaid.decode(errors="replace").strip().splitlines()
        # A crash report starts with its cause and ends with a long list of modules.
        lines = [line for line in lines if line and not line.startswith("Extension modules:")]
        return "\n  ".join(["\nIts last output:", *lines[-_LAST_LINES:]]) if lines else ""


class Watch:
    """Asks each keeper for a report once a second, while the driver is in a call.

    `gone` holds the sites whose keepers hung up, and `silent` those that do not answer.
    """

    def __init__(self, board: Switchboard, sites: Sequence[Site]) -> None:
        self._board, self.sites = board, sites
        self.workers = [Sighting(rank) for site in sites for rank in site.ranks]
        self.site_of = [at for at, site in enumerate(sites) for _ in site.ranks]
        self.gone: set[int] = set()
        self.silent: set[int] = set()
        self.has_output = False
        self._unanswered = [0] * len(sites)
        self._quiet_since = [0.0] * len(sites)
        self._next_round = 0.0

    def ask(self, site: int, request: str = REPORT) -> None:
        if site not in self.gone:
            if not self._unanswered[site]:
                self._quiet_since[site] = self._board.now()
            self._unanswered[site] += 1
            self._board.send(keeper_label(site), encode(request))

    def awaited(self) -> list[int]:
        """Give the sites that owe a report."""
        return [at for at, count in enumerate(self._unanswered) if count and at not in self.gone]

    def hear(self, site: int, message: Frames | None) -> None:
        if message is None:
            self.gone.add(site)
            return
        now = self._quiet_since[site] = self._board.now()
        self._unanswered[site] = max(0, self._unanswered[site] - 1)
        for status in decode(message):
            self.workers[status.rank].update(status, now)
            self.has_output |= bool(status.output)

    def make_round(self, now: float) -> bool:
        """Ask for reports if it is time, and tell whether it was."""
        if now < self._next_round:
            return False
        self._next_round = now + _REPORT_SECONDS
        for site, count in enumerate(self._unanswered):
            if not count:
                self.ask(site)
            elif now - self._quiet_since[site] > SILENCE_SECONDS and site not in self.gone:
                self.silent.add(site)
        return True

    def relay(self) -> None:
        """Pass on to standard error what the workers have printed."""
        if self.has_output:
            self.has_output = False
            for worker in self.workers:
                worker.relay()
