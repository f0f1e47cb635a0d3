"""The driver's side of a pool: call every worker at once, and notice when that fails."""

import atexit
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

from piper.cluster.environment import warn_of_overrides
from piper.cluster.imports import current_search_path
from piper.cluster.rendezvous import Gone, Launch, Rendezvous
from piper.cluster.server import Raised, WorkerServer
from piper.cluster.watch import POLL_SECONDS, Describe, Diagnosis, Watch
from piper.cluster.wire import Frames, encode
from piper.errors import InputError, RunError
from piper.runtime.placement import RankPlacement

STEP_SECONDS = 600.0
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
_START_SECONDS, _REPORT_SECONDS, _CLOSE_SECONDS = 180.0, 1.0, 5.0


class Pool:
    """Workers that each host one object. Get one from `start_pool`, and use it from one thread."""

    def __init__(
        self,
        launcher: contextlib.AbstractContextManager[Launch],
        factory: Callable[[RankPlacement], object],
        timeout_seconds: float | None,
    ) -> None:
        self.alive, self.timeout_seconds = True, timeout_seconds or STEP_SECONDS
        self._long_seconds = max(self.timeout_seconds, _LONG_CALL_SECONDS)
        self._is_lenient, self._has_stepped = timeout_seconds is None, False
        self._search_path, self._driver_pid = current_search_path(), os.getpid()
        self._terminated: dict[int, float] = {}
        self._report_at = _START_SECONDS  # an agent that is still starting is not cut off
        self._cleanup = contextlib.ExitStack()
        try:
            launch = self._cleanup.enter_context(launcher)
            atexit.register(self.close)
            self._workers, self._watch = launch.workers, Watch(launch)
            self._cleanup.callback(self._watch.ask, "stop")
            self.size = len(launch.ranks)
            self.device_type = launch.ranks[0].device.partition(":")[0]
            if self.device_type == "cuda":
                warn_of_overrides()
            rendezvous = Rendezvous(launch, self._long_seconds + _BACKEND_MARGIN_SECONDS)
            joining = [(rendezvous, rank) for rank in range(self.size)]
            self.placements: list[RankPlacement] = self.call(WorkerServer.join, joining)
            for record, placement in zip(self._watch.records, self.placements, strict=True):
                record.host = placement.host
            self._report_at = 0.0
            self.call(WorkerServer.create, [(factory, each) for each in self.placements])
        except BaseException:
            self._kill()
            raise

    def call(
        self, method: Any, args_per_rank: Sequence[tuple[Any, ...]], *, step: Describe | None = None
    ) -> list[Any]:
        """Call `method` on every hosted object at once, and give the results by rank.

        If each worker promptly returns or raises a `PiperError`, the lowest rank's error is raised
        and the pool lives on. Any other failure closes the pool and raises a `WorkerError`.

        With `step`, the call must end within the pool's timeout, and an error names the instruction
        `step(rank, position)`, where `position` is what the worker last wrote to its beacon.
        """
        if not self.alive:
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
        outcomes: dict[int, Any] = {}
        during = "while starting" if callable(method) else f"in '{method}'"
        diagnosis = Diagnosis(self._watch, during, step, outcomes)
        try:
            for rank, since in self._terminated.items() if step else ():
                if self._watch.now() - since > _TERMINATION_SECONDS:
                    cause = "it got signal 15 (Terminated), and the driver did not stop."
                    raise diagnosis.blame(rank, "was told to end", cause)
            if not self._exchange(
                [requests[id(a)] for a in args_per_rank], outcomes, limit_seconds
            ):
                raise diagnosis.error(limit_seconds, self.timeout_seconds)
        except BaseException:
            self._kill()  # workers that are in the middle of a call cannot be asked to close
            raise
        results = [outcomes[rank] for rank in range(self.size)]
        for result in results:
            if isinstance(result, Raised) and result.error is not None:
                raise result.error
        return results

    def close(self) -> None:
        """Give each hosted object's `close` a few seconds, then stop the workers."""
        if self.alive and os.getpid() == self._driver_pid:
            try:
                self._exchange([encode((WorkerServer.close, ()))] * self.size, {}, _CLOSE_SECONDS)
            finally:
                self._kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, method: object, args: tuple[Any, ...]) -> Frames:
        try:
            return encode((method, args), self._search_path)
        except Exception as error:
            raise InputError(
                f"An argument cannot be sent to the workers: {error}. "
                "Make sure that it, and whatever a function in it refers to, can be pickled."
            ) from error

    def _exchange(self, requests: list[Frames], outcomes: dict[int, Any], seconds: float) -> bool:
        """Collect the outcomes, and tell whether all came and the pool can go on."""
        watch = self._watch
        for rank, request in enumerate(requests):
            self._workers.send(rank, request)
        deadline, faulty, printed = watch.now() + seconds, False, False
        while len(outcomes) < self.size and watch.now() < deadline:
            for rank, reply in self._workers.receive(POLL_SECONDS).items():
                if not isinstance(reply, Gone):
                    reply, has_printed, terminated = reply
                    printed |= has_printed
                    if terminated:
                        self._terminated.setdefault(rank, watch.now())
                outcomes[rank] = reply
                if isinstance(reply, Gone | Raised):
                    faulty |= isinstance(reply, Gone) or reply.error is None
                    grace_seconds = _FAULT_SECONDS if faulty else _REFUSAL_SECONDS
                    deadline = min(deadline, watch.now() + grace_seconds)
            is_due = watch.now() > self._report_at or (printed and len(outcomes) == self.size)
            if is_due and not faulty:
                watch.update()
                self._report_at = watch.now() + _REPORT_SECONDS
                if watch.is_ailing(self.timeout_seconds):
                    return False
                watch.relay()
        return not faulty and len(outcomes) == self.size

    def _kill(self) -> None:
        self.alive = False
        atexit.unregister(self.close)
        self._cleanup.close()
