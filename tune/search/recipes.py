"""The settings that an expert would try in a layout."""

from collections.abc import Iterator, Sequence
from typing import Any

from tune.space.points import Space
from tune.space.problem import Problem

# Microbatches of about so many tokens keep a device busy.
_TOKENS_ON_GPU, _TOKENS_ON_CPU = 4096, 512


def sample_counts(space: Space) -> Sequence[Any]:
    """The sizes that a microbatch may have, the least first."""
    samples = space.decisions.get("samples")
    return samples.choices if samples else [None]


def recipes(problem: Problem, space: Space, layout: Any) -> Iterator[Any]:
    """From the fastest as a rule to the leanest."""
    sizes, on_gpu = sample_counts(space), not problem.on_cpu
    pp, share = layout.get("pp", 1), problem.global_batch // layout.get("dp", 1)
    most = share if pp == 1 else share // (4 * pp)
    if problem.tokens_per_sample:
        tokens = _TOKENS_ON_GPU * layout.get("tp", 1) ** 0.5 if on_gpu else _TOKENS_ON_CPU
        most = min(most, tokens * layout.get("cp", 1) // problem.tokens_per_sample)
    # Another framework may lack a level, or have it only without a pipeline.
    levels = [zero for zero in (1, 3) if not problem.faults({**layout, "zero": zero})] or [0]
    wish = {
        # On GPUs ZeRO-1 costs nothing and divides the optimizer's time; Gloo's scatter is slow.
        "zero": levels[0] * on_gpu,
        "sequence_parallel": on_gpu,
        "streams.tp": "tp_stream" if on_gpu else None,
        "samples": max((size for size in sizes if size and size <= most), default=sizes[0]),
        "schedule": "interleaved_1f1b",
        "ep_per_node": problem.reach,
        "recompute": "none",
        "offload": (),
    }
    lean = {**wish, "zero": levels[0], "sequence_parallel": True, "samples": sizes[0]}
    yield from (wish, lean, {**lean, "recompute": "selective"})
    for modules in problem.limited.get("recompute_modules", ())[1:]:
        yield {**lean, "recompute_modules": modules}
    if pp == 1:
        yield from ({**lean, "zero": 3}, {**lean, "zero": 3, "recompute": "selective"})
    yield {**lean, "recompute": "full"}
    leanest = {**lean, "recompute": "full", "schedule": "1f1b", "zero": levels[-1]}
    yield leanest
    if len(away := getattr(space.decisions.get("offload"), "choices", ())) > 1:
        yield {**leanest, "offload": max(away, key=len)}
