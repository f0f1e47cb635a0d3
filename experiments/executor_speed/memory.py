"""Peak memory under PP 2 × DP 2 with ZeRO-3, beside pipelining with FSDP2."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from experiments.executor_speed import cases, peers
from experiments.executor_speed.speed import everywhere, stage_layers
from piper import Strategy
from piper.capture.subject import capture_subject
from piper.cluster import Pool
from piper.compiler.compile import compile_subject
from piper.training.training import Training

STRATEGY = Strategy(pp=2, dp=2, zero=3, microbatches=4)
_SHAPE = {"hidden": 256, "heads": 4, "kv_heads": 4, "ffn": 704, "seq_len": 16}
_LEAST = STRATEGY.dp * STRATEGY.microbatches
_MIB = 2**20


def compare(pool: Pool, cap_mib: float) -> Iterator[dict[str, Any]]:
    for side, measure in (("Piper", _piper), ("pipelining + FSDP2", _peer)):
        peak = functools.cache(functools.partial(measure, pool))
        largest = _largest(lambda size: peak(size) <= cap_mib * _MIB)  # noqa: B023
        yield {
            "side": side,
            f"peak_mib_at_batch_{_LEAST}": peak(1) / _MIB,
            "cap_mib": cap_mib,
            "largest_batch": largest * _LEAST,
        }


def _largest(fits: Callable[[int], bool]) -> int:
    low, high = 0, 1
    while fits(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


@functools.cache
def _compiled(size: int) -> tuple[Any, Any, Any]:
    module = cases.model_of(_SHAPE)
    batch = (cases.tokens_of(module, size * _LEAST),) * 2
    subject = capture_subject(module, batch, cache_key=repr(module.config))
    return subject, compile_subject(subject, STRATEGY), batch


def _piper(pool: Pool, size: int) -> int:
    subject, program, batch = _compiled(size)
    with Training(subject, program, pool, optimizer=cases.adamw) as training:
        training.step(batch)
        return training.step(batch, measure_memory=True).peak_memory_bytes or 0


def _peer(pool: Pool, size: int) -> int:
    sizes = (size * _LEAST, STRATEGY.microbatches, stage_layers(_compiled(1)[1]), STRATEGY.dp)
    everywhere(pool, peers.load, peers.Setup("1f1b", _SHAPE, *sizes))
    everywhere(pool, peers.run, 1)
    peak = max(everywhere(pool, peers.peak_bytes))
    everywhere(pool, peers.unload)
    return peak
