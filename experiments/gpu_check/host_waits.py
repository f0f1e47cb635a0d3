"""The host must run ahead of the GPU through a whole step."""

from typing import Any
from unittest import mock

import torch

from experiments.gpu_check.bench import Bench, subject_of, tokens
from experiments.gpu_check.outcome import Figures, Mismatch, Skip
from piper.compiler.compile import compile_subject
from piper.errors import RunError
from piper.runtime.interpreter import Interpreter
from piper.schedules.strategy import Strategy
from piper.training.training import Training

# On others, PyTorch's grouped matmul reads its counts on the host.
_GROUPED_GENERATIONS = (9, 10)


def dense(bench: Bench) -> Figures:
    _need_a_gpu(bench)
    return _without_waits(bench, {"layers": 2}, {"dp": 2, "zero": 3})


def experts(bench: Bench) -> Figures:
    """The one wait that is allowed, for the counts, is on an event. PyTorch lets that pass."""
    _need_a_gpu(bench)
    if torch.cuda.get_device_capability()[0] not in _GROUPED_GENERATIONS:
        raise Skip("needs compute capability 9 or 10: elsewhere each expert matmul waits")
    shape = {"layers": 2, "experts": 4, "expert_ffn": 32}
    return _without_waits(bench, shape, {"dp": 2, "ep": 2, "schedule": "dualpipev"})


def _need_a_gpu(bench: Bench) -> None:
    if not bench.gpus:
        raise Skip("needs a GPU: on a CPU the host is the device")


def _without_waits(bench: Bench, shape: dict[str, Any], fields: dict[str, Any]) -> Figures:
    """The first steps may wait. So does staged traffic, which leaves one device to check."""
    subject = subject_of(torch.bfloat16, **shape)
    strategy = Strategy(microbatches=4, **(fields if bench.backend == "nccl" else {}))
    program = compile_subject(subject, strategy)
    pool, batch = bench.pool(), tokens(subject.module, 0)
    with Training(subject, program, pool, optimizer=torch.optim.AdamW, clip_norm=1.0) as training:
        for _ in range(2):
            training.step(batch)
        pool.call("apply", [(_forbid_waits,)] * pool.size)
        try:
            training.step(batch)
        except RunError as error:
            if "synchronizing" not in str(error):
                raise
            raise Mismatch(f"the host waits for the device inside a step\n{error}") from None
        pool.call("apply", [(_allow_waits,)] * pool.size)
    return {"devices": program.devices}


def _forbid_waits(_: object) -> None:
    """Warnings would not do: those of a call through `torch.ops` never reach Python."""
    run = Interpreter.run

    def guarded(*args: Any) -> Any:
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    mock.patch.object(Interpreter, "run", guarded).start()


def _allow_waits(_: object) -> None:
    mock.patch.stopall()
