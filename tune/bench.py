"""Where trials run: in the driver while they are quick, and else on all cores."""

import contextlib
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, Self

import psutil

from piper.schedules.strategy import Strategy
from tune.candidates import Predicted
from tune.evaluate import Evaluates, Refusal
from tune.problem import Problem
from tune.processes import EvaluatorProcess, ProcessLostError, packed
from tune.space import Point
from tune.trials import Bar, Trial

# A process takes seconds to import torch, so less work than this is done sooner without any.
_WORTH_PROCESSES_SECONDS = 12.0
_GUESSED_SECONDS_PER_CHUNK = 0.002
_BYTES_PER_PROCESS = 2**30


class _Order(NamedTuple):
    point: Point
    strategy: Strategy
    bar: Bar


class Bench:
    """Trials come back in the order in which they were handed in, wherever they ran.

    A trial's outcome depends on its order alone. Equal plans are simulated once.
    """

    def __init__(
        self, problem: Problem, evaluator: Evaluates, cores: int, past: Sequence[Trial]
    ) -> None:
        self._problem, self._evaluator, self._cores = problem, evaluator, cores
        self._predictions = {t.fingerprint: t.predicted for t in past if t.predicted}
        self._reported = set(self._predictions)
        self._claims: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._pending: deque[tuple[_Order, Future[Trial]]] = deque()
        self._seconds = [_GUESSED_SECONDS_PER_CHUNK * len(problem.model.chunks)]
        self._processes: list[EvaluatorProcess] = []
        self._idle: queue.SimpleQueue[EvaluatorProcess] = queue.SimpleQueue()
        self._ready = threading.Event()
        self._lost = False
        self._threads = ThreadPoolExecutor(cores)

    @property
    def pending(self) -> list[Point]:
        return [order.point for order, _ in self._pending]

    @property
    def parallel(self) -> bool:
        return self._ready.is_set() and not self._lost

    def expect(self, trials: int, seconds: float) -> None:
        """Start processes, if so many more trials or seconds of them are worth it."""
        work = min(trials * sum(self._seconds) / len(self._seconds), seconds)
        if self._processes or self._cores < 2 or work < _WORTH_PROCESSES_SECONDS:
            return
        room = psutil.virtual_memory().available // _BYTES_PER_PROCESS
        problem = packed(self._problem)
        for _ in range(min(self._cores, trials, room)):
            self._processes.append(EvaluatorProcess())
            self._threads.submit(self._load, self._processes[-1], problem)

    def submit(self, point: Point, strategy: Strategy, bar: Bar) -> None:
        order = _Order(point, strategy, bar)
        if self.parallel:
            future = self._threads.submit(self._run_elsewhere, order)
        else:
            future, start = Future(), time.monotonic()
            future.set_result(self._run(order, self._evaluator))
            self._seconds.append(time.monotonic() - start)
        self._pending.append((order, future))

    def collect(self, seconds: float | None) -> Trial | None:
        """The oldest pending trial, or None if it does not end within `seconds`."""
        order, future = self._pending[0]
        try:
            trial = future.result(seconds)
        except TimeoutError:
            return None
        except ProcessLostError:  # if the fault is the plan's, the driver will show it
            trial = self._run(order, self._evaluator)
        self._pending.popleft()
        if trial.predicted:
            if trial.fingerprint in self._reported:
                return replace(trial, outcome="repeat")
            self._reported.add(trial.fingerprint)
        return trial

    def _load(self, process: EvaluatorProcess, problem: bytes) -> None:
        with contextlib.suppress(ProcessLostError):
            process.load(problem)
            self._idle.put(process)
            self._ready.set()

    def _run_elsewhere(self, order: _Order) -> Trial:
        process = self._idle.get()
        try:
            return self._run(order, process)
        except ProcessLostError:
            self._lost = True
            raise
        finally:
            self._idle.put(process)

    def _run(self, order: _Order, evaluator: Evaluates) -> Trial:
        point, strategy, bar = order
        seen = evaluator.inspect(strategy)
        if isinstance(seen, Refusal):
            return Trial(point, strategy, seen.outcome, reason=seen.reason)
        if not seen.fits:
            return Trial(point, strategy, "too large", *seen)
        if outcome := bar.rules_out(seen.least_seconds, seen.peak_memory_bytes):
            return Trial(point, strategy, outcome, *seen)
        predicted = self._predicted(seen.fingerprint, strategy, evaluator)
        return Trial(point, strategy, "simulated", *seen, predicted)

    def _predicted(self, plans: str, strategy: Strategy, evaluator: Evaluates) -> Predicted:
        with self._claims[plans]:
            if plans not in self._predictions:
                self._predictions[plans] = evaluator.predict(strategy)
            return self._predictions[plans]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.close()
