"""Run checks in a process that can be replaced: a CUDA fault or a hang ends only its own check."""

import contextlib
import multiprocessing
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing.connection import Connection

import torch

from experiments.gpu_check.bench import Bench
from experiments.gpu_check.outcome import Check, Mismatch, Outcome, Skip

# A check that takes this many times its usual time is held to hang.
_PATIENCE = 4
_START_SECONDS = 60.0
_CLOSE_SECONDS = 8.0


def run_checks(checks: Iterable[Check], bench: Bench, budget_seconds: float) -> Iterator[Outcome]:
    """An outcome for each check, all within the budget and a few seconds for closing."""
    deadline, runner = time.monotonic() + budget_seconds, None
    try:
        for check in checks:
            start = time.monotonic()
            if start + check.usual_seconds > deadline:
                yield Outcome(check.name, "skipped", reason="it would overrun the time budget")
                continue
            runner = runner or _Runner(bench)
            outcome, sound = runner.run(check, deadline)
            if not sound:
                runner.close(0)
                runner = None
            yield replace(outcome, seconds=time.monotonic() - start)
    finally:
        if runner:
            runner.close(_CLOSE_SECONDS)


class _Runner:
    """Killing it is enough: each pool's node agent then ends the workers."""

    def __init__(self, bench: Bench) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, bench))
        self._process.start()
        theirs.close()

    def run(self, check: Check, deadline: float) -> tuple[Outcome, bool]:
        """The outcome, and whether this process can take another check."""
        try:
            self._pipe.send(check)
            # The first answer says that the check has begun, so imports do not count against it.
            for limit in (_START_SECONDS, _PATIENCE * check.usual_seconds):
                left = max(0.0, deadline - time.monotonic())
                if not self._pipe.poll(min(limit, left)):
                    if left < limit:
                        reason = f"the time budget ran out after it had run for {left:.0f} s"
                        return Outcome(check.name, "skipped", reason=reason), False
                    return Outcome(check.name, "failed", reason=f"hung for {limit:.0f} s"), False
                answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
            reason = f"its process died with status {self._process.exitcode}"
            return Outcome(check.name, "failed", reason=reason), False
        return answer

    def close(self, grace_seconds: float) -> None:
        self._pipe.close()
        self._process.join(grace_seconds)
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, bench: Bench) -> None:
    # References are tiny, and more threads would only take cores from the workers.
    torch.set_num_threads(1)
    with contextlib.closing(bench), contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            check = pipe.recv()
            pipe.send(None)
            pipe.send(_attempt(check, bench))


def _attempt(check: Check, bench: Bench) -> tuple[Outcome, bool]:
    torch.manual_seed(0)
    try:
        return Outcome(check.name, "passed", figures=check.run(bench)), True
    except Skip as skip:
        return Outcome(check.name, "skipped", reason=str(skip)), True
    except Mismatch as mismatch:
        return Outcome(check.name, "failed", reason=str(mismatch)), True
    except Exception as error:
        if package := _missing_package(error):
            return Outcome(check.name, "skipped", reason=f"needs the package {package}"), True
        traceback.print_exc()
        return Outcome(check.name, "failed", reason=f"{type(error).__name__}: {error}"), False


def _missing_package(error: Exception) -> str | None:
    """A module that an installed package lacks is a fault, not a reason to skip."""
    name = error.name if isinstance(error, ModuleNotFoundError) else None
    package = (name or "").partition(".")[0]
    return package if package and find_spec(package) is None else None
