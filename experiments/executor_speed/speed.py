"""Step times of Piper, its peer and its kernels alone, in interleaved rounds."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from experiments.executor_speed import cases, limit, peers
from piper.capture.subject import Subject, capture_subject
from piper.cluster import Pool
from piper.compiler.compile import compile_subject
from piper.errors import RunError
from piper.ir.plan import Program
from piper.training.training import Training

_WARMUP_STEPS = 2
_TURN_SECONDS = 0.3
_LOSS_TOLERANCE = 1e-3


def everywhere(pool: Pool, function: Callable[..., Any], *args: Any) -> list[Any]:
    return pool.call("apply", [(function, *args)] * pool.size)


def stage_layers(program: Program) -> list[int]:
    found: Any = next(d["layers"] for d in program.directives if d["op"] == "stages")
    return found


def compare(
    pool: Pool, model: str, names: Sequence[str], rounds: int, compiled: bool
) -> Iterator[dict[str, Any]]:
    module = cases.model_of(cases.SHAPES[model])
    tokens = cases.tokens_of(module, cases.SAMPLES)
    subject = capture_subject(module, (tokens, tokens))
    for name in names:
        if not (compiled and name in peers.REFUSE_COMPILE):
            yield {"model": model, "case": name} | _case(
                pool, subject, model, name, rounds, compiled
            )


def _case(
    pool: Pool, subject: Subject, model: str, name: str, rounds: int, compiled: bool
) -> dict[str, float]:
    strategy = cases.STRATEGIES[name].model_copy(update={"compile": compiled})
    program = compile_subject(subject, strategy)
    tokens = cases.tokens_of(subject.module, cases.SAMPLES)  # type: ignore[arg-type]
    sizes = (cases.SAMPLES, strategy.microbatches, stage_layers(program))
    setup = peers.Setup(name, cases.SHAPES[model], *sizes, compiled=compiled)
    with Training(subject, program, pool, optimizer=cases.adamw) as training:
        everywhere(pool, peers.load, setup)
        everywhere(pool, limit.load, program)
        everywhere(pool, limit.run, 1)
        losses = [x for _, known in everywhere(pool, peers.run, _WARMUP_STEPS) for x in known]
        last = [training.step((tokens, tokens)) for _ in range(_WARMUP_STEPS)][-1]
        if abs(last.loss / statistics.mean(losses) - 1) > _LOSS_TOLERANCE:
            raise RunError(f"{name}: Piper's loss is {last.loss}, but its peer's are {losses}.")
        steps = max(1, round(_TURN_SECONDS / last.seconds))
        sides = [
            functools.partial(_piper, training, (tokens, tokens), steps),
            functools.partial(_peer, pool, steps),
            functools.partial(_limit, pool, program, steps),
        ]
        turns = [
            {
                key: value
                for side in sides[at % 3 :] + sides[: at % 3]
                for key, value in side().items()
            }
            for at in range(rounds)
        ]
        everywhere(pool, peers.unload)
        everywhere(pool, limit.unload)
    for turn in turns:
        turn["speed_ratio"] = turn["peer_seconds"] / turn["piper_seconds"]
        turn["over_limit"] = turn["piper_seconds"] / turn["limit_seconds"] - 1
    ratios = [turn["speed_ratio"] for turn in turns]
    medians = {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}
    return medians | {"least_ratio": min(ratios), "greatest_ratio": max(ratios)}


def _piper(training: Training, batch: Any, steps: int) -> dict[str, float]:
    """Timed from the driver, so Piper pays for its calls to the workers, and its peer does not."""
    before = everywhere(training.pool, _other_threads_seconds)
    start = time.perf_counter()
    for _ in range(steps):
        training.step(batch)
    seconds = time.perf_counter() - start
    after = everywhere(training.pool, _other_threads_seconds)
    traffic = statistics.mean(after) - statistics.mean(before)
    return {"piper_seconds": seconds / steps, "traffic_seconds": traffic / steps}


def _other_threads_seconds(_: object) -> float:
    """The CPU time of a worker's streams and of Gloo. Without spare cores, kernels lose it."""
    return time.process_time() - time.thread_time()


def _peer(pool: Pool, steps: int) -> dict[str, float]:
    return {"peer_seconds": max(seconds for seconds, _ in everywhere(pool, peers.run, steps))}


def _limit(pool: Pool, program: Program, steps: int) -> dict[str, float]:
    seconds = everywhere(pool, limit.run, steps)
    return {
        "kernel_seconds": max(sum(entries.values()) for entries in seconds),
        "limit_seconds": limit.with_bubble_seconds(program, seconds),
    }
