"""Where trials run: in the driver while they are quick, and else in a pool of processes."""

import functools
import gc
import itertools
import math
import pickle
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

import cloudpickle

from piper.collector import collector_seldom
from piper.progress import note
from piper.schedules.strategy import Strategy
from tune.candidates import Predicted
from tune.estimates.estimator import Estimator
from tune.search.evaluate import Evaluator, Verdict
from tune.search.processes import Processes, packed, room_for_processes
from tune.search.starts import Starts, Task
from tune.search.trials import Bar, run_trial
from tune.space.diagnosis import valid_space
from tune.space.neighbours import Neighbours
from tune.space.problem import Problem

if TYPE_CHECKING:
    from piper.cluster.ray_tasks import RayProcesses

# A process takes seconds to import torch, so less work than this is done sooner without any.
_WORTH_PROCESSES_SECONDS = 12.0
_GUESSED_SECONDS_PER_CHUNK = 0.002


class TrialPool:
    """Gives verdicts in the order of their strategies. Where a trial ran changes nothing.

    `simulated` has the predictions so far by their plans' fingerprints, and may grow. With an
    `address`, the processes are on that Ray cluster.
    """

    def __init__(
        self,
        problem: Problem,
        evaluator: Evaluator,
        cores: int,
        simulated: Mapping[str, Predicted],
        address: str | None = None,
    ) -> None:
        self._problem, self._evaluator, self._cores = problem, evaluator, cores
        self._simulated, self._address = simulated, address
        self._seconds = [_GUESSED_SECONDS_PER_CHUNK * len(problem.model.chunks)]
        self._pending: deque[tuple[Strategy, Bar, Future[Verdict] | None]] = deque()
        self._processes: Processes | RayProcesses | None = None
        self._packed = b""

    def expect(self, trials: float, seconds: float) -> None:
        """Start processes, if so many more trials or seconds of them are worth it."""
        work = min(trials * sum(self._seconds) / len(self._seconds), seconds)
        count = int(min(self._cores, trials, math.inf if self._address else room_for_processes()))
        is_worth = count > 1 and work >= _WORTH_PROCESSES_SECONDS
        if self._processes or trials < 1 or not (is_worth or self._address):
            return
        if self._address:
            from piper.cluster.ray_tasks import RayProcesses

            self._processes = RayProcesses(self._address, count)
        else:
            self._processes = Processes(count)
        self._packed = packed(self._problem)
        for _ in range(self._processes.count):
            self._processes.send(_load, self._packed)

    def prepare(self, estimator: Estimator, tasks: list[Task]) -> None:
        """Have the processes work out the estimates that these tasks will ask for."""
        # A user's builder would come back as another object.
        is_own = any(map(callable, self._problem.given.get("schedule", ())))
        if not self._processes or len(tasks) < 2 or is_own:
            return
        sent = [self._processes.send(_estimated, self._packed, task) for task in tasks]
        for future in filter(None, sent):
            if not future.exception():
                for known, new in zip(estimator.findings, future.result(), strict=True):
                    known.update(new)

    def submit(self, strategy: Strategy, bar: Bar) -> None:
        future = None
        if self._processes:
            arguments = cloudpickle.dumps((strategy, bar, self._simulated))
            future = self._processes.send(_run, self._packed, arguments)
        self._pending.append((strategy, bar, future))

    def collect(self, seconds: float | None) -> Verdict | None:
        """That of the oldest strategy, or None if a process does not have it in `seconds`."""
        strategy, bar, future = self._pending.popleft()
        if future and not wait([future], seconds).done:
            return None
        # A process may lack what the driver has, such as a user's own op. If the fault is the
        # strategy's, the driver shows it.
        if future and not future.exception():
            return future.result()
        if future and self._address:
            cause = str(future.exception()).strip().rpartition("\n")[2]
            note(f"Trials that fail on the Ray cluster are run here. The cause: {cause}")
        start = time.monotonic()
        verdict = run_trial(self._evaluator, strategy, bar, self._simulated)
        self._seconds.append(time.monotonic() - start)
        return verdict

    def close(self) -> None:
        if self._processes:
            self._processes.close()


@functools.cache
def _evaluator_of(problem: bytes) -> Evaluator:
    evaluator = Evaluator(pickle.loads(problem))
    gc.freeze()
    return evaluator


@functools.cache
def _starts_of(packed: bytes) -> tuple[Starts, Estimator]:
    problem = _evaluator_of(packed).problem
    estimator = Estimator(problem)
    return Starts(problem, Neighbours(valid_space(problem), problem.given), estimator), estimator


def _load(problem: bytes) -> None:
    _evaluator_of(problem)


@collector_seldom()
def _estimated(problem: bytes, task: Task) -> list[dict[Any, Any]]:
    """What the task adds to this process's findings."""
    (starts, estimator), (name, *arguments) = _starts_of(problem), task
    before = [*map(len, estimator.findings)]
    getattr(starts, name)(*arguments)
    pairs = zip(estimator.findings, before, strict=True)
    return [dict(itertools.islice(known.items(), count, None)) for known, count in pairs]


@collector_seldom()
def _run(problem: bytes, arguments: bytes) -> Verdict:
    return run_trial(_evaluator_of(problem), *pickle.loads(arguments))
