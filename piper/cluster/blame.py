"""Find the worker whose failure caused the others', and say where it was."""

import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from piper.cluster.crew import Ending
from piper.cluster.host import CREATE, Raised
from piper.cluster.watch import Watch
from piper.errors import OutOfMemoryError, WorkerError, several
from piper.runtime.beacon import NOWHERE
from piper.runtime.placement import RankPlacement

# Names the instruction at a position of a rank.
Describe = Callable[[int, int], str]

_WAITING_ROOMS = (
    "/piper/runtime/links.py",
    "/piper/runtime/streams.py",
    "/torch/distributed/distributed_c10d.py",
    "/torch/cuda/__init__.py",
    "/torch/cuda/streams.py",
)
_LOCKS = ("/threading.py", "/queue.py", "/concurrent/futures/_base.py")
_STACK_LINES = 6
_OTHERS_NAMED = 4


@dataclass(frozen=True)
class Inquest:
    """All that is known of a call that failed.

    `outcomes` holds the replies by rank, and `hung_up` the ranks whose lines broke, in that order.
    """

    method: str
    describe: Describe | None
    seats: Sequence[RankPlacement]
    watch: Watch
    outcomes: Mapping[int, Any]
    hung_up: Sequence[int]

    def dead(self) -> list[int]:
        """Give the ranks that are gone, the likeliest cause first."""
        watch = self.watch
        found = [rank for rank, each in enumerate(watch.workers) if each.status.death]
        orphans = [rank for site in sorted(watch.gone) for rank in watch.sites[site].ranks]
        ranks = dict.fromkeys([*self.hung_up, *found, *orphans])
        return sorted(ranks, key=lambda rank: not watch.workers[rank].status.out_of_memory)

    def raised(self) -> list[int]:
        """Give the ranks that raised, the likeliest cause first."""
        raised = {r: each for r, each in self.outcomes.items() if isinstance(each, Raised)}

        def innocence(rank: int) -> tuple[bool, bool, float]:
            each = raised[rank]
            return not each.out_of_memory, is_waiting(each.files), each.time_seconds

        return sorted(raised, key=innocence)

    def death(self, rank: int, ending: Ending | None) -> WorkerError:
        worker = self.watch.workers[rank]
        cause = worker.status.death or "its keeper, the process that watches it, has ended"
        if worker.status.death is None and self.watch.site_of[rank] not in self.watch.gone:
            cause = "it closed its connection"
        if ending and ending.cause:
            cause += f" ({ending.cause})"
        short = worker.status.out_of_memory or bool(ending and ending.out_of_memory)
        verb = "ran out of its host's memory" if short else "died"
        message = f"{self._name(rank)} {verb} {self._place(rank)}: {cause}.{worker.last_words()}"
        return (OutOfMemoryError if short else WorkerError)(message, rank)

    def exception(self, rank: int) -> WorkerError:
        raised = self.outcomes[rank]
        verb = "ran out of memory" if raised.out_of_memory else "failed"
        message = f"{self._name(rank)} {verb} {self._place(rank)}: {raised.summary}"
        if not raised.out_of_memory:
            message = f"{message}\n{raised.frames}".rstrip() + self.watch.workers[rank].last_words()
        return (OutOfMemoryError if raised.out_of_memory else WorkerError)(message, rank)

    def silence(self, site: int) -> WorkerError:
        rank = self.watch.sites[site].ranks[0]
        lost = {rank for at in self.watch.silent for rank in self.watch.sites[at].ranks}
        others = [other for other in self._unfinished() if other not in lost]
        message = (
            f"{self._name(rank)} was cut off {self._place(rank)}: its host does not answer. "
            f"The host is down, or the link to it is, with {several(len(lost), 'device')}."
        )
        return WorkerError(message + self._others(others), rank)

    def hang(self, limit_seconds: float) -> WorkerError:
        workers = self.watch.workers

        def innocence(rank: int) -> tuple[bool, bool, float]:
            status = workers[rank].status
            return not status.stopped, is_waiting(_files(status.stack)), workers[rank].moved_at

        stopped = [rank for rank, worker in enumerate(workers) if worker.status.stopped]
        rank, *others = sorted({*self._unfinished(), *stopped} or {0}, key=innocence)
        status = workers[rank].status
        mend = " If the step is only slow, raise `timeout`." if self.describe else ""
        if status.stopped:
            cause = "Its process is stopped."
        elif is_waiting(_files(status.stack)):
            cause = (
                "Every device is waiting, and this one has waited longest: "
                f"a link between them may be down, or a GPU kernel stuck.{mend}"
            )
        else:
            stack = [line.strip() for line in status.stack.splitlines() if "File " in line]
            shown = "\n  ".join(["\nIts stack, innermost first:", *stack[:_STACK_LINES]])
            cause = f"It is not waiting for another device.{mend}{shown if stack else ''}"
        head = f"{self._name(rank)} hung {self._place(rank)}: no answer in {limit_seconds:g} s."
        return WorkerError(f"{head} {cause}{self._others(others)}", rank)

    def termination(self, rank: int) -> WorkerError:
        cause = "it got signal 15 (Terminated), and the driver did not stop"
        return WorkerError(
            f"{self._name(rank)} was told to end {self._place(rank)}: {cause}.", rank
        )

    def _unfinished(self) -> list[int]:
        return [seat.rank for seat in self.seats if seat.rank not in self.outcomes]

    def _name(self, rank: int) -> str:
        seat = self.seats[rank]
        where = [seat.device] if seat.device != "cpu" else []
        if self.seats[-1].node or seat.host != socket.gethostname():
            where.append(f"node {seat.node}, {seat.host}")
        return f"Device {rank} ({' on '.join(where)})" if where else f"Device {rank}"

    def _place(self, rank: int) -> str:
        if self.describe is None:
            return "while starting" if self.method == CREATE else f"in '{self.method}'"
        worker, site = self.watch.workers[rank], self.watch.site_of[rank]
        if site in self.watch.silent or (site in self.watch.gone and not worker.status.death):
            if worker.last_position == NOWHERE:
                return f"in '{self.method}'"
            return f"in '{self.method}', last seen {self._instruction(rank, worker.last_position)}"
        if worker.status.position == NOWHERE:
            return f"in '{self.method}', before its first instruction"
        return self._instruction(rank, worker.status.position)

    def _instruction(self, rank: int, position: int) -> str:
        try:
            name = f", {self.describe(rank, position)}" if self.describe else ""
        except (LookupError, AttributeError):  # it was last seen in another plan
            name = ""
        return f"at instruction {position}{name}"

    def _others(self, ranks: Sequence[int]) -> str:
        if self.describe is None:
            return ""
        lines = [f"\n  device {r} is {self._place(r)}" for r in sorted(ranks)[:_OTHERS_NAMED]]
        if (more := len(ranks) - _OTHERS_NAMED) > 0:
            lines.append(f"\n  and {more} more")
        return "\nMeanwhile:" + "".join(lines) if lines else ""


def is_waiting(files: Iterable[str]) -> bool:
    """Tell from a stack's files, the innermost first, whether it waits for another device."""
    return next((file for file in files if not file.endswith(_LOCKS)), "").endswith(_WAITING_ROOMS)


def _files(stack: str) -> list[str]:
    return re.findall(r'File "(.*)", line', stack)
