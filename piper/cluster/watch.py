"""Follow the workers through their node agents, and explain the failure that caused the others."""

import re
import socket
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from piper.cluster.agent import DYING_SECONDS, WorkerStatus
from piper.cluster.rendezvous import Assignment, Gone, Launch
from piper.cluster.server import Raised
from piper.cluster.wire import encode
from piper.errors import OutOfMemoryError, WorkerError, several
from piper.runtime.beacon import NOWHERE

# Names the instruction at a position of a rank.
Describe = Callable[[int, int], str]

POLL_SECONDS = 0.2
# An agent has nothing else to do, so one that is silent for this long is cut off.
_SILENCE_SECONDS, _SILENT = 15.0, Gone("its host does not answer")
_STACK_SECONDS, _LONGEST_TICK_SECONDS = 1.0, 2.0
_LAST_LINES, _STACK_LINES, _OTHERS_NAMED = 30, 6, 4
_WAITS = re.compile(r"/piper/runtime/(links|streams)|/torch/cuda/(__init__|streams)|_c10d\.py")
_LOCKS = re.compile(r"/(threading|queue|concurrent/futures/_base)\.py")


@dataclass
class WorkerRecord:
    """What the driver knows of one worker. `output` is what it has not yet passed on."""

    assignment: Assignment
    host: str = socket.gethostname()
    status: WorkerStatus = field(default_factory=WorkerStatus)
    moved_at: float = 0.0
    ran_at: float = 0.0
    output: bytes = b""


class Watch:
    """Collects the agents' reports. `lost` has the agents that are gone or silent."""

    def __init__(self, launch: Launch) -> None:
        self.records = [WorkerRecord(assignment) for assignment in launch.ranks]
        self.lost: dict[int, Gone] = {}
        self._agents, self._awake_seconds, self._tick = launch.agents, 0.0, time.monotonic()

    def now(self) -> float:
        """Count only the time awake, so that a suspended run does not take its workers for hung."""
        last, self._tick = self._tick, time.monotonic()
        self._awake_seconds += min(self._tick - last, _LONGEST_TICK_SECONDS)
        return self._awake_seconds

    def ask(self, method: str) -> dict[int, Any]:
        asked = {record.assignment.agent for record in self.records} - self.lost.keys()
        for agent in asked:
            self._agents.send(agent, encode(method))
        replies, deadline = dict.fromkeys(asked, _SILENT), self.now() + _SILENCE_SECONDS
        while _SILENT in replies.values() and self.now() < deadline:
            replies |= self._agents.receive(POLL_SECONDS)
        self.lost |= {agent: each for agent, each in replies.items() if isinstance(each, Gone)}
        return replies

    def update(self) -> None:
        reports, now = self.ask("report"), self.now()
        for record in (each for each in self.records if each.assignment.agent not in self.lost):
            status = reports[record.assignment.agent].pop(0)
            if status.position != record.status.position:
                record.moved_at = now
            if not (status.stopped and record.status.stopped):
                record.ran_at = now
            record.status, record.output = status, record.output + status.output

    def is_ailing(self, seconds: float) -> bool:
        """Tell whether an agent is lost, or a worker is dead or has been stopped for `seconds`."""
        stopped = [each for each in self.records if each.status.stopped]
        is_stuck = any(self.now() - each.ran_at >= seconds for each in stopped)
        return is_stuck or bool(self.lost) or any(each.status.death for each in self.records)

    def relay(self) -> None:
        for record in (each for each in self.records if each.output):
            sys.stderr.write(record.output.decode(errors="replace"))
            record.output = b""


class _Finding(NamedTuple):
    """Of all workers' findings, the one with the least `innocence` is blamed."""

    innocence: tuple[float, ...]
    verb: str
    cause: str


@dataclass(frozen=True)
class Diagnosis:
    """Explains a call that failed. `outcomes` has the replies by rank, in the order of arrival."""

    watch: Watch
    during: str
    describe: Describe | None
    outcomes: dict[int, Any]

    def error(self, limit_seconds: float, stopped_seconds: float) -> WorkerError:
        watch, ranks = self.watch, range(len(self.watch.records))
        watch.update()
        # A connection breaks before the exit status is there, by seconds if much memory was held.
        gone = any(isinstance(outcome, Gone) for outcome in self.outcomes.values())
        deadline = watch.now() + DYING_SECONDS
        while gone and not watch.is_ailing(0) and watch.now() < deadline:
            time.sleep(0.02)
            watch.update()
        if min(map(self._finding, ranks)).verb == "hung":
            watch.relay()
            watch.ask("dump_stacks")
            time.sleep(_STACK_SECONDS)
            watch.update()
        rank = min(ranks, key=lambda rank: self._finding(rank).innocence)
        _, verb, cause = self._finding(rank)
        if verb == "hung":
            seconds = stopped_seconds if watch.records[rank].status.stopped else limit_seconds
            cause = f"no answer in {seconds:g} s. {cause}"
        others = [other for other in ranks if other != rank and other not in self.outcomes]
        if verb in ("hung", "was cut off") and others and self.describe:
            named = [f"device {other} is {self._place(other)}" for other in others[:_OTHERS_NAMED]]
            more = [f"and {len(others) - len(named)} more"] if others[len(named) :] else []
            cause += _section("Meanwhile", named + more)
        return self.blame(rank, verb, cause)

    def blame(self, rank: int, verb: str, cause: str) -> WorkerError:
        record = self.watch.records[rank]
        node, _, device, address = record.assignment
        where = [device] * (device != "cpu") + [f"node {node}, {record.host}"] * bool(address)
        name = f"Device {rank} ({' on '.join(where)})" if where else f"Device {rank}"
        kind = OutOfMemoryError if verb.endswith("memory") else WorkerError
        return kind(f"{name} {verb} {self._place(rank)}: {cause}", rank)

    def _finding(self, rank: int) -> _Finding:
        record, outcome = self.watch.records[rank], self.outcomes.get(rank)
        status, agent = record.status, self.watch.lost.get(record.assignment.agent)
        # A crash report starts with its cause and ends with a long list of modules.
        lines = re.findall(r"(?m)^(?!Extension modules:).+", record.output.decode(errors="replace"))
        last_output = _section("Its last output", lines[-_LAST_LINES:])
        if isinstance(outcome, Raised) and outcome.out_of_memory:
            return _Finding((0, outcome.time_seconds), "ran out of memory", outcome.summary)
        if agent is _SILENT:
            count = sum(
                self.watch.lost.get(r.assignment.agent) is agent for r in self.watch.records
            )
            cause = f"The host is down, or the link to it is, with {several(count, 'device')}."
            return _Finding((4,), "was cut off", f"{agent.cause}. {cause}")
        if status.stopped and not agent:
            return _Finding((6,), "hung", "Its process is stopped.")
        if (gone := outcome if isinstance(outcome, Gone) else agent) or status.death:
            gone, order = gone or Gone(), [*self.outcomes, rank].index(rank)
            death = status.death or ("its node agent has ended" if agent else gone.cause)
            if status.out_of_memory or gone.out_of_memory:
                return _Finding(
                    (1, order), "ran out of its host's memory", f"{death}.{last_output}"
                )
            return _Finding((2, order), "died", f"{death}.{last_output}")
        if isinstance(outcome, Raised):
            innocence = 5 if is_waiting(reversed(outcome.frames)) else 3, outcome.time_seconds
            cause = f"{outcome.summary}\n{''.join(outcome.frames)}".rstrip()
            return _Finding(innocence, "failed", cause + last_output)
        stack = [line.strip() for line in lines if re.match(r'  File ".*", line \d+ in ', line)]
        fix = " If the step is only slow, raise `timeout`." if self.describe else ""
        if is_waiting(stack):
            cause = "Every device is waiting, and this one has waited longest: a link between them"
            cause += f" may be down, or a GPU kernel stuck.{fix}"
        else:
            cause = f"It is not waiting for another device.{fix}"
            cause += _section("Its stack, innermost first", stack[:_STACK_LINES])
        return _Finding(
            (7, rank in self.outcomes, is_waiting(stack), record.moved_at), "hung", cause
        )

    def _place(self, rank: int) -> str:
        record = self.watch.records[rank]
        is_stale = record.assignment.agent in self.watch.lost and not record.status.death
        if self.describe is None or (is_stale and record.status.position == NOWHERE):
            return self.during
        if (position := record.status.position) == NOWHERE:
            return f"{self.during}, before its first instruction"
        try:
            place = f"at instruction {position}, {self.describe(rank, position)}"
        except (LookupError, AttributeError):  # it was last seen in another plan
            place = f"at instruction {position}"
        return f"{self.during}, last seen {place}" if is_stale else place


def is_waiting(frames: Iterable[str]) -> bool:
    """Tell from a stack, the innermost frame first, whether it waits for another device."""
    return bool(_WAITS.search(next((each for each in frames if not _LOCKS.search(each)), "")))


def _section(title: str, lines: list[str]) -> str:
    return "\n  ".join([f"\n{title}:", *lines]) if lines else ""
