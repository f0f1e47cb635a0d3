"""The device kernels that a framework launches for one of Piper's kernels."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from experiments.accuracy.frameworks import Framework
from piper.ir.kernels.graph import Op
from piper.ir.kernels.kernel import Kernel
from piper.ir.kernels.work import Work
from profiles.launches import fused

Step = tuple[Op, Work]

# Bytes moved for each logit. The eager loss casts, takes the maximum, subtracts, exponentiates,
# sums and divides; its backward pass scales and casts back.
_EAGER_LOSS = {"piper.token_scores": (6, 4, 8, 8, 4, 8), "piper.token_scores_backward": (8, 6)}
_FUSED_LOSS = {"piper.token_scores": (2,), "piper.token_scores_backward": (4,)}
_SOFTMAXES = ("aten._softmax", "aten._softmax_backward_data")
_ON_SCORES = ("aten.bmm", "aten.native_dropout", "aten.native_dropout_backward")
# Megatron's softmax kernel takes matrices of scores four at a time. For any other number it
# casts to fp32, scales, masks, takes the softmax and casts back: these bytes for each score.
_SOFTMAX_BATCH = 4
_PLAIN_SOFTMAX = (6, 8, 8, 8, 6)
# What Megatron's layout and its softmax kernel make needless in unfused attention.
_SPARED = {"aten.where", "aten.scalar_tensor", "aten.mul", "aten.clone"}


@functools.lru_cache(maxsize=4096)
def launches(
    framework: Framework, kernel: Kernel, rows: int, sums: torch.dtype
) -> tuple[tuple[str, Work], ...]:
    """Each launch, after the part of the step that it belongs to. Gradients add up in `sums`."""
    steps = list(zip(kernel.graph.ops, kernel.work(rows), strict=True))
    names = {work.op for _, work in steps}
    if not names.isdisjoint(_EAGER_LOSS):
        steps = [step for step in steps if step[1].op != "aten._to_copy"]
    unfused = "aten.bmm" in names
    if unfused:
        steps = [step for step in steps if step[1].op not in _SPARED]
    # Tensor parallelism scales the biases that all ranks add, which others add after the sum.
    if "aten.addmm" in names or "piper.accumulate_mm" in names:
        steps = [step for step in steps if step[1].op != "aten.div"]
    found = []
    for step, before in _after_each(fused(kernel, rows, steps)):
        for work in _as_launched(framework, kernel, step, before, sums):
            found.append((_part(work, unfused), work))
    return tuple(found)


def _after_each(steps: list[Step]) -> Iterator[tuple[Step, str]]:
    return zip(steps, ["", *(work.op for _, work in steps)], strict=False)


def _as_launched(
    framework: Framework, kernel: Kernel, step: Step, before: str, sums: torch.dtype
) -> Iterator[Work]:
    op, work = step
    specs = kernel.graph.specs
    if work.op in _EAGER_LOSS:
        logits = specs[op.argument("logits").value].numel()
        passes = (_EAGER_LOSS if framework.eager_loss else _FUSED_LOSS)[work.op]
        yield from (replace(work, bytes=size * logits) for size in passes)
    elif work.op in _SOFTMAXES and len(shape := specs[op.results[0]].sizes()) == 4:
        if shape[0] * shape[1] % _SOFTMAX_BATCH:
            scores = specs[op.results[0]].numel()
            yield from (replace(work, bytes=size * scores) for size in _PLAIN_SOFTMAX)
        else:
            yield work
    elif work.op == "piper.accumulate_mm":
        matmul, adding = _matmul_then_sum(work, sums)
        if framework.fuses_accumulation:
            written = work.dims[1] * work.dims[2] * work.dtype.itemsize
            yield replace(matmul, bytes=matmul.bytes + adding.bytes - 2 * written)
        else:
            yield from (matmul, adding)
    elif work.op == "piper.accumulate" and before == "piper.grouped_mm_weight":
        numel = specs[op.reads[0]].numel()
        moved = 2 * sums.itemsize + (-2 if framework.fuses_accumulation else 2)
        yield replace(work, bytes=numel * moved)
    else:
        yield work


def _matmul_then_sum(work: Work, total: torch.dtype) -> tuple[Work, Work]:
    """A weight gradient that is written out, and then added to a sum of type `total`."""
    _, m, n, k = work.dims
    size = work.dtype.itemsize
    adding = Work("piper.accumulate", "memory", total, 0, m * n * (size + 2 * total.itemsize))
    return replace(work, bytes=size * (m * k + k * n + m * n)), adding


def _part(work: Work, unfused: bool) -> str:
    if unfused and work.op in (*_SOFTMAXES, *_ON_SCORES):
        return "scores"
    return work.kind.removesuffix("_backward")
