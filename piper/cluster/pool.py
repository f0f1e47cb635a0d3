"""The driver's side of a pool: call every worker at once, and notice when that fails."""

import atexit
import contextlib
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

from piper.cluster.blame import Describe, Inquest, is_waiting
from piper.cluster.boot import current_search_path
from piper.cluster.crew import Crew
from piper.cluster.host import CLOSE, CREATE, STAMP, Raised
from piper.cluster.keeper import REPORT, REPORT_STACKS, STOP, keeper_label
from piper.cluster.muster import muster
from piper.cluster.sources import find_source
from piper.cluster.switchboard import Switchboard
from piper.cluster.watch import Watch
from piper.cluster.wire import Frames, decode, encode
from piper.errors import InputError, RunError, WorkerError
from piper.runtime.placement import RankPlacement

_POLL_SECONDS = 0.2
_STEP_SECONDS = 600.0
# The least time allowed for a call that is not a step, such as loading a large model.
_LONG_CALL_SECONDS = 1800.0
# Gloo and NCCL give up this much later than the pool does, for it knows whom to blame.
_BACKEND_MARGIN_SECONDS = 60.0
# After a `PiperError`, workers that take longer than this are held to be waiting for its rank.
_REFUSAL_SECONDS = 5.0
# A death makes the peers' collectives raise, and their reports may come first.
_FAULT_SECONDS = 0.5
# A driver that got the same SIGTERM as a worker starts no step later than this.
_TERMINATION_SECONDS = 2.0
_INQUEST_SECONDS = 4.0
_CLOSE_SECONDS = 5.0
_DYING_SECONDS = 12.0


class Pool:
    """Workers that each host one object. Get one from `start_pool`, and use it from one thread.

    What workers print is passed on to the driver's standard error.
    """

    def __init__(
        self, crew: Crew, factory: Callable[[RankPlacement], object], timeout_seconds: float | None
    ) -> None:
        self.timeout_seconds = timeout_seconds or _STEP_SECONDS
        self._is_lenient, self._has_stepped = timeout_seconds is None, False
        self.seats: list[RankPlacement] = []
        self._crew = crew
        self._search_path = current_search_path()
        self._driver_pid = os.getpid()
        self._board = Switchboard()
        self._watch = Watch(self._board, [])
        self._outcomes: dict[int, Any] = {}
        self._hung_up: list[int] = []
        self._printed: set[int] = set()
        self._terminated: dict[int, float] = {}
        self._cleanup = contextlib.ExitStack()
        self._alive = True
        atexit.register(self.close)
        try:
            self._start(factory)
        except BaseException:
            self._kill()
            raise

    @property
    def size(self) -> int:
        return len(self.seats)

    @property
    def device_type(self) -> str:
        return self.seats[0].device.partition(":")[0]

    @property
    def alive(self) -> bool:
        """Whether the pool still takes calls."""
        return self._alive

    def call(
        self, method: str, args_per_rank: Sequence[tuple[Any, ...]], *, step: Describe | None = None
    ) -> list[Any]:
        """Call `method` on every hosted object at once, and give the results by rank.

        If each worker promptly returns or raises a `PiperError`, the lowest rank's error is raised
        and the pool lives on. Any other failure closes the pool and raises a `WorkerError`.

        With `step`, the call must end within the pool's timeout, and an error names the instruction
        `step(rank, position)`, where `position` is what the worker last wrote to its beacon.
        """
        if not self._alive:
            raise RunError("The workers have been stopped. Start new ones.")
        if len(args_per_rank) != self.size:
            raise InputError(
                f"Got arguments for {len(args_per_rank)} ranks, but the pool has {self.size}. "
                "Give one tuple per rank."
            )
        distinct = {id(args): args for args in args_per_rank}
        requests = {key: self._request(method, args) for key, args in distinct.items()}
        # A first step may compile its kernels, which the default allows for.
        is_short = step and (self._has_stepped or not self._is_lenient)
        limit_seconds = self.timeout_seconds if is_short else self._long_seconds
        self._has_stepped = step is not None
        try:
            if step and self._terminated:
                self._check_terminated(method, step)
            if not self._exchange([requests[id(args)] for args in args_per_rank], limit_seconds):
                raise self._failure(method, step, limit_seconds)
        except BaseException:
            self._kill()  # workers that are in the middle of a call cannot be asked to close
            raise
        results = [self._outcomes.pop(rank) for rank in range(self.size)]
        for result in results:
            if isinstance(result, Raised) and result.error is not None:
                raise result.error
        return results

    def close(self) -> None:
        """Give each hosted object's `close` a few seconds, then stop the workers."""
        if not self._alive or os.getpid() != self._driver_pid:
            return
        try:
            self._post([encode((CLOSE, ()))] * self.size)
            self._listen_until(
                lambda: len({*self._outcomes, *self._hung_up}) == self.size, _CLOSE_SECONDS
            )
            self._fetch_output()
        finally:
            self._kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _long_seconds(self) -> float:
        return max(self.timeout_seconds, _LONG_CALL_SECONDS)

    def _start(self, factory: Callable[[RankPlacement], object]) -> None:
        self._cleanup.callback(self._crew.stop)
        layout = self._crew.reserve()
        backend_seconds = self._long_seconds + _BACKEND_MARGIN_SECONDS
        self.seats = muster(self._crew, layout, backend_seconds, self._board.add, self._cleanup)
        self._watch = Watch(self._board, layout.sites)
        self.call(CREATE, [(factory, seat) for seat in self.seats])

    def _request(self, method: str, args: tuple[Any, ...]) -> Frames:
        try:
            return encode((method, args), self._search_path)
        except Exception as error:
            raise InputError(
                f"An argument cannot be sent to the workers: {error}. "
                "Make sure that it, and whatever a function in it refers to, can be pickled."
            ) from error

    def _post(self, requests: Sequence[Frames]) -> None:
        self._outcomes = {}
        for rank, request in enumerate(requests):
            self._board.send(rank, request)

    def _exchange(self, requests: Sequence[Frames], limit_seconds: float) -> bool:
        """Collect the outcomes, and tell whether all came and the pool can go on."""
        self._post(requests)
        deadline, faulty = self._board.now() + limit_seconds, False
        while len(self._outcomes) < self.size:
            raised = [each for each in self._listen() if isinstance(each, Raised)]
            now = self._board.now()
            faulty |= bool(self._hung_up) or any(each.error is None for each in raised)
            if not faulty:
                self._watch.relay()
            if self._watch.make_round(now) and self._is_ailing(now):
                return False
            if faulty or raised:
                deadline = min(deadline, now + (_FAULT_SECONDS if faulty else _REFUSAL_SECONDS))
            if now > deadline or (faulty and len(self._outcomes) + len(self._hung_up) >= self.size):
                break
        if faulty or len(self._outcomes) < self.size:
            return False
        self._fetch_output()
        return True

    def _is_ailing(self, now: float) -> bool:
        watch = self._watch
        return bool(watch.gone or watch.silent) or any(
            worker.status.death or now - (worker.stopped_at or math.inf) > self.timeout_seconds
            for worker in watch.workers
        )

    def _listen(self, timeout_seconds: float = _POLL_SECONDS) -> list[Any]:
        """Deal with the next messages, and give the outcomes among them."""
        outcomes = []
        for label, message in self._board.receive(timeout_seconds):
            if label < 0:
                self._watch.hear(keeper_label(label), message)
            elif message is None:
                self._hung_up.append(label)
            elif len(message) == 1:
                self._board.send(label, encode(find_source(bytes(message[0]).decode())))
            else:
                log_bytes, position, terminated = STAMP.unpack(message[0])
                self._watch.workers[label].see_at(position)
                if log_bytes > self._watch.workers[label].log_bytes:
                    self._printed.add(self._watch.site_of[label])
                if terminated:
                    self._terminated.setdefault(label, self._board.now())
                self._outcomes[label] = decode(message[1:])
                outcomes.append(self._outcomes[label])
        return outcomes

    def _listen_until(self, done: Callable[[], object], limit_seconds: float) -> None:
        deadline = self._board.now() + limit_seconds
        while not done() and self._board.now() < deadline:
            self._listen()

    def _fetch_output(self) -> None:
        """Relay what the workers printed before they replied."""
        if self._printed:
            sites, self._printed = self._printed, set()
            self._inquire(sites, REPORT)
        self._watch.relay()

    def _inquire(self, sites: set[int], request: str) -> None:
        for site in sites:
            self._watch.ask(site, request)
        self._listen_until(lambda: not sites.intersection(self._watch.awaited()), _INQUEST_SECONDS)

    def _inquest(self, method: str, step: Describe | None) -> Inquest:
        return Inquest(method, step, self.seats, self._watch, self._outcomes, self._hung_up)

    def _check_terminated(self, method: str, step: Describe) -> None:
        rank, since = next(iter(self._terminated.items()))
        if self._board.now() - since > _TERMINATION_SECONDS:
            self._inquire({self._watch.site_of[rank]}, REPORT)
            raise self._inquest(method, step).termination(rank)

    def _failure(self, method: str, step: Describe | None, limit_seconds: float) -> WorkerError:
        """Ask the keepers what they see, and explain the failure that caused the others."""
        watch, inquest = self._watch, self._inquest(method, step)
        sites = set(range(len(watch.sites))) - watch.silent
        self._inquire(sites, REPORT)
        raised = inquest.raised()
        if raised and self._outcomes[raised[0]].out_of_memory:
            return inquest.exception(raised[0])
        if inquest.dead():
            return self._death(inquest)
        if raised and not is_waiting(self._outcomes[raised[0]].files):
            return inquest.exception(raised[0])
        watch.silent.update(watch.awaited())
        if watch.silent:
            return inquest.silence(min(watch.silent))
        if raised:
            return inquest.exception(raised[0])
        self._inquire(sites, REPORT_STACKS)
        stopped = any(worker.status.stopped for worker in watch.workers)
        return inquest.hang(self.timeout_seconds if stopped else limit_seconds)

    def _death(self, inquest: Inquest) -> WorkerError:
        watch, rank = self._watch, inquest.dead()[0]
        site, deadline = watch.site_of[rank], self._board.now() + _DYING_SECONDS
        # Its line breaks before its exit status is there, by seconds if it held much memory.
        while not (watch.workers[rank].status.death or site in watch.gone):
            if self._board.now() > deadline:
                break
            self._listen(0.02)
            self._inquire({site}, REPORT)
        orphaned = site in watch.gone or watch.workers[rank].status.orphaned
        return inquest.death(rank, self._crew.ending(site, _INQUEST_SECONDS) if orphaned else None)

    def _kill(self) -> None:
        if not self._alive:
            return
        self._alive = False
        atexit.unregister(self.close)
        with self._cleanup, contextlib.closing(self._board):
            # A keeper hangs up once its workers are gone. One that is cut off finds out by itself.
            reachable = set(range(len(self._watch.sites))) - self._watch.silent
            for rank in range(self.size):
                self._board.drop(rank)
            for site in reachable:
                self._board.send(keeper_label(site), encode(STOP))
            self._listen_until(lambda: reachable <= self._watch.gone, _DYING_SECONDS)
