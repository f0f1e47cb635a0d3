"""The ops that lowering adds, on the device, against the same ops on the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor

from experiments.gpu_check.bench import Bench
from experiments.gpu_check.comparing import TOLERANCES, worst_error
from experiments.gpu_check.outcome import Figures, Skip
from piper import ops
from piper.capture.backward.narrow import narrow_mm
from piper.ops.blocks import attention_block, attention_block_backward, merge_attention
from piper.ops.narrow import has_fp8, quantize

# Both sides round their operands alike, and differ in how they sum and in the result's last bit.
_FP8_TOLERANCE = 0.01


def attention_blocks(bench: Bench, dtype: torch.dtype, seq: int = 512) -> Figures:
    """Four ranks' blocks, merged, against whole attention: causal, windowed, padded and packed."""
    positions, window = torch.arange(seq), seq // 6 + 5
    padding = (positions >= torch.tensor([[0], [41]]))[:, None, None]
    documents = (positions * 3 // seq)[None, None, None]
    rules: dict[str, tuple[Any, ...]] = {
        "causal": (None, None, 0.0, True, None, None, None, None, False),
        "window": (None, None, 0.0, True, None, window, None, None, False),
        "both ways": (None, None, 0.0, False, None, window, None, None, False),
        "padded": (padding, None, 0.0, True, None, None, None, None, False),
        "packed": (None, None, 0.0, True, None, None, documents.mT, documents, False),
    }
    given = [torch.randn(2, seq, heads, 64).transpose(1, 2).to(dtype) for heads in (4, 4, 2, 2)]
    got, expected = {}, {}
    for name, rule in rules.items():
        grad, *qkv = (x.double() for x in given)
        out, lse = ops.attention(*qkv, *rule)
        whole = (out, *ops.attention_backward(grad, *qkv, out, lse, *rule))
        moved = [x.to(bench.device) if torch.is_tensor(x) else x for x in (*given, *rule)]
        for part, ours, theirs in zip("oqkv", _in_blocks(4, *moved), whole, strict=True):
            got[f"{name} {part}"], expected[f"{name} {part}"] = ours.cpu(), theirs
    return {"error": worst_error(got, expected, TOLERANCES[dtype])}


def _in_blocks(ranks: int, *given: Any) -> list[Tensor]:
    (grad, *qkv), rule = given[:4], given[4:]
    found = [torch.zeros_like(x, dtype=torch.float32) for x in (grad, *qkv)]

    def own(x: Tensor, rank: int) -> Tensor:
        return x[:, :, rank % ranks :: ranks]

    for rank in range(ranks):
        blocks = [
            [
                own(x, at).transpose(1, 2).contiguous().transpose(1, 2)
                for x, at in zip(qkv, (rank, rank + offset, rank + offset), strict=True)
            ]
            for offset in range(ranks)
        ]
        parts = (attention_block(*block, *rule, rank, at, ranks) for at, block in enumerate(blocks))
        out, lse = functools.reduce(
            lambda a, b: merge_attention(*a, *b, torch.float32),
            ((out.transpose(1, 2), lse) for out, lse in parts),
        )
        own(found[0], rank).copy_(out := out.transpose(1, 2).to(grad.dtype))
        for offset, block in enumerate(blocks):
            grads = attention_block_backward(
                own(grad, rank), *block, out, lse, *rule, rank, offset, ranks
            )
            for at, (total, part) in enumerate(zip(found[1:], grads, strict=True)):
                own(total, rank + offset * bool(at)).add_(part)
    return found


def fp8(bench: Bench, recipe: str) -> Figures:
    """Dense and expert matmuls with their gradients, also at odd sizes and with an idle expert."""
    if not has_fp8(torch.device(bench.device)):
        raise Skip("this GPU has no FP8")
    cases = {
        "dense": (256, (192, 128), True, None),
        "odd": (37, (72, 40), False, None),
        "experts": (300, (4, 128, 96), False, [70, 0, 201, 29]),
        "turned experts": (300, (4, 96, 128), True, [16, 1, 83, 200]),
    }
    got, expected = {}, {}
    for name, (rows, shape, turned, counts) in cases.items():
        width, out = shape[-2:][:: -1 if turned else 1]
        x, weight, grad = (torch.randn(*s).bfloat16() for s in ((rows, width), shape, (rows, out)))
        run = functools.partial(
            _multiplied, recipe, turned, counts and torch.tensor(counts), x, weight, grad
        )
        for part, ours, theirs in zip("yxw", run(bench.device), run("cpu"), strict=True):
            got[f"{name} {part}"], expected[f"{name} {part}"] = ours.cpu(), theirs
    return {"error": worst_error(got, expected, _FP8_TOLERANCE)}


def _multiplied(
    recipe: str, turned: bool, counts: Any, x: Tensor, weight: Tensor, grad: Tensor, device: str
) -> tuple[Tensor, ...]:
    x, weight = (t.to(device, copy=True).requires_grad_() for t in (x, weight))
    counts = None if counts is None else counts.to(device)
    copies = quantize(x.detach(), counts, recipe, "input", True, True)
    out = narrow_mm(x, weight, counts, copies, (), turned, recipe)
    return out.detach(), *torch.autograd.grad(out, (x, weight), grad.to(device))
