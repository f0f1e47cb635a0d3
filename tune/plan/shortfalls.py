"""Why a job does not fit, and what would help."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from piper.errors import InputError, several
from piper.text import bytes_text, count_text
from sim.explain.explanation import explain
from tune.plan.clusters import Clusters
from tune.plan.leanest import Leanest, leanest_of
from tune.plan.options import Unfit
from tune.search.advice import freeing
from tune.search.evaluate import Evaluator
from tune.search.steady import short_counts, shortened
from tune.space.problem import Problem


def too_few(clusters: Clusters, devices: int) -> Unfit:
    """A no that follows from the number of parameters."""
    state, usable = clusters.state, clusters.cluster.usable_memory_bytes
    parts = {"weights": state.weights, "gradients": state.gradients, "optimizer": state.optimizer}
    reason = (
        f"Its {count_text(state.parameters)} parameters alone need "
        f"{bytes_text(sum(parts.values()))}, and {several(devices, 'GPU')} can hold "
        f"{bytes_text(devices * usable)}."
    )
    fixes = [f"more GPUs: the parameters alone need {clusters.least_devices}"]
    if (least := clusters.offloading("optimizer").least_devices) < clusters.least_devices:
        fixes.append(
            f"--offload optimizer: the rest needs {several(least, 'GPU')} at least, and "
            f"{bytes_text(state.weights - state.frozen + state.optimizer)} go to main memory"
        )
    return Unfit(clusters.name, devices, reason, parts, (*fixes, *_lora(clusters)))


def too_large(clusters: Clusters, nearest: Leanest) -> Unfit:
    problem, strategy = nearest.problem, nearest.strategy
    counts = short_counts(problem, strategy)
    part, short = shortened(problem, strategy, counts[0]) if counts else (problem, strategy)
    explanation = explain(step := Evaluator(part).prediction(short, timeline=True))
    parts: dict[str, int] = {**explanation.memory[explanation.fullest]}  # type: ignore[dict-item]
    if not step.host_memory.fits:
        reason = f"Main memory is short: offloading takes {step.host_memory}."
        return Unfit(clusters.name, problem.devices, reason, parts, ("a larger --host-memory-gib",))
    reason = (
        f"The leanest strategy found needs {bytes_text(step.peak_memory_bytes)} on a GPU, which "
        f"can hold {bytes_text(step.usable_memory_bytes)}. It is {strategy}."
    )
    excess = step.peak_memory_bytes - step.usable_memory_bytes
    return Unfit(
        clusters.name, problem.devices, reason, parts, (*_fixes(clusters, problem, parts, excess),)
    )


def _fixes(
    clusters: Clusters, problem: Problem, parts: dict[str, int], excess: int
) -> Iterator[str]:
    """A fix that names a flag has been compiled, and fits."""
    for what in (
        ()
        if clusters.job.strategy.get("offload")
        else (["optimizer"], ["optimizer", "activations"])
    ):
        with contextlib.suppress(InputError):
            leanest = leanest_of(replace(problem, fixed={**problem.fixed, "offload": what}))
            if Evaluator(leanest.problem).inspect(leanest.strategy).outcome == "fits":
                yield f"--offload {','.join(what)}: then it fits"
                break
    # Unless the user gave it, `offload` is held only by the plan.
    yield from freeing(problem, but=() if clusters.job.strategy.get("offload") else ("offload",))
    growing = parts.get("activations", 0) + parts.get("temporaries", 0)
    if problem.tokens_per_sample and growing > excess:
        tokens = int(problem.tokens_per_sample * (1 - excess / growing))
        if tokens > 1:
            yield f"shorter sequences: about {1 << tokens.bit_length() - 1:,} tokens should fit"
    if parts.get("gradients", 0) + parts.get("optimizer", 0) > excess:
        yield from _lora(clusters)
    yield "more GPUs, or GPUs with more memory"


def _lora(clusters: Clusters) -> Iterator[str]:
    frozen = 2 * clusters.state.parameters
    least = -(-frozen // max(clusters.cluster.usable_memory_bytes, 1))
    if not clusters.job.model.lora:
        yield (
            f"LoRA, to fine-tune (--lora-rank 16): the frozen weights take {bytes_text(frozen)}, "
            f"and need {several(least, 'GPU')} at least"
        )
