"""A worker's side of the checks: watch one step, and say which op made each call of the driver."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

from experiments.dry_run import log
from experiments.dry_run.log import Call
from experiments.dry_run.supplied import LOAD_VARIABLE
from piper.codegen import functions as codegen
from piper.ir import instructions as ir
from piper.ir.kernels.graph import Op
from piper.runtime.feeds import Share
from piper.runtime.interpreter import Bound, Frame, Interpreter
from piper.runtime.worker import StepRequest, Worker

# What a step does before its first instruction and after its last.
START, END = "(start of the step)", "(end of the step)"
INDUCTOR = "(compiled by Inductor)"

# Each op or instruction of the step so far, and where in the log its calls begin.
_marks: list[tuple[str, int]] = []


def prepare(worker: Worker, memory_bytes: int, expert_load: float) -> None:
    """Call this before a plan is loaded."""
    _install_marks()
    os.environ["STAND_IN_MEMORY_BYTES"] = str(memory_bytes)
    os.environ[LOAD_VARIABLE] = str(expert_load)


def logged_step(worker: Worker, order: StepRequest, share: Share) -> list[tuple[str, Call]]:
    _marks.clear()
    _mark(START)
    worker.step(order, share)
    return list(_attributed())


def sanitized_step(worker: Worker, order: StepRequest, share: Share) -> list[str]:
    """The races of one step. Some ops take other paths meanwhile, so its launches do not count."""
    from experiments.dry_run.races import sanitized

    with sanitized() as faults:
        worker.step(order, share)
    return faults


def take_memory_use(worker: Worker) -> tuple[int, int]:
    """Since the last call: the most bytes that the card held, and the allocator's retries."""
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    torch.cuda.reset_accumulated_memory_stats()
    return log.driver().stand_in_take_peak(), retries


def _mark(name: str) -> None:
    _marks.append((name, log.position()))


def _attributed() -> Iterator[tuple[str, Call]]:
    stops = [*(start for _, start in _marks[1:]), log.position()]
    for (name, start), stop in zip(_marks, stops, strict=True):
        yield from ((name, call) for call in log.since(start, stop))


@functools.cache
def _install_marks() -> None:
    bind, run, write_call = Interpreter._bind, Interpreter.run, codegen._call

    def marking_bind(self: Interpreter, instruction: Any, *args: Any, **kwargs: Any) -> Bound:
        bound, name = bind(self, instruction, *args, **kwargs), type(instruction).__name__
        if isinstance(instruction, ir.Compute) and instruction.kernel.compiled:
            name = INDUCTOR

        def marked(frame: Frame) -> None:
            _mark(name)
            bound(frame)

        return marked

    def marking_run(*args: Any, **kwargs: Any) -> Any:
        marks = run(*args, **kwargs)
        _mark(END)
        return marks

    def marking_call(op: Op, names: dict[str, Any], *args: Any, **kwargs: Any) -> str:
        names["mark"] = _mark
        return f"mark({op.name!r}) or {write_call(op, names, *args, **kwargs)}"

    Interpreter._bind = marking_bind  # type: ignore[method-assign, assignment]
    Interpreter.run = marking_run  # type: ignore[method-assign]
    codegen._call = marking_call  # type: ignore[assignment]
