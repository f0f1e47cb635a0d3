"""The fused ops on the device, against plain PyTorch in fp64 on the CPU."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.gpu_check.bench import Bench
from experiments.gpu_check.comparing import TOLERANCES, worst_error
from experiments.gpu_check.outcome import Figures, Mismatch
from piper import ops
from piper.ops.attending import general
from piper.ops.attending.choice import kernel_for
from piper.ops.attending.options import Options

Function = Callable[..., Tensor]
Shapes = Sequence[tuple[int, ...]]


def attention(bench: Bench, dtype: torch.dtype) -> Figures:
    """Grouped heads, a head size that flash must pad, narrower values, and a padding mask."""
    seq = 70
    padding = (torch.arange(seq) < torch.tensor([[seq], [41]]))[:, None, None, :]
    cases = [(4, 64, 64, True, None), (2, 128, 128, True, None), (1, 20, 20, False, None)]
    cases += [(4, 48, 32, True, None)]
    errors = [_attention_error(bench, dtype, seq, *case) for case in cases]
    errors.append(_attention_error(bench, dtype, seq, 2, 64, 64, True, padding))
    query = torch.randn(1, 4, seq, 64).to(bench.device, dtype)
    causal = Options(None, None, 0.0, True, 1.0, None, None, None, False)
    kernel = kernel_for(query, query, query, causal)
    if kernel is general and torch.cuda.get_device_capability() >= (8, 0):
        raise Mismatch("no fused attention ran, though this GPU has it")
    return {"error": max(errors), "kernel": kernel.__name__.removeprefix("piper.ops.")}


def _attention_error(
    bench: Bench,
    dtype: torch.dtype,
    seq: int,
    kv_heads: int,
    key_size: int,
    value_size: int,
    causal: bool,
    mask: Tensor | None,
) -> float:
    def fused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        moved = None if mask is None else mask.to(query.device)
        return ops.attention(query, key, value, moved, None, 0.0, causal, None)[0]

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (x.repeat_interleave(4 // kv_heads, 1) for x in (key, value))
        visible = torch.ones(seq, seq, dtype=torch.bool).tril(0 if causal else seq)
        hidden = ~(visible if mask is None else visible & mask)
        return (query @ key.mT * key_size**-0.5).masked_fill(hidden, -math.inf).softmax(-1) @ value

    sizes = ((4, key_size), (kv_heads, key_size), (kv_heads, value_size))
    return _error(bench, dtype, fused, plain, [(2, heads, seq, size) for heads, size in sizes])


def attention_rules(bench: Bench, dtype: torch.dtype) -> Figures:
    """A sliding window alone, which a library computes, and with packed documents."""
    seq, window = 300, 90
    apart = torch.arange(seq)[:, None] - torch.arange(seq)
    documents = (torch.arange(seq) // 170)[None, None, None]

    def error(*ids: Tensor) -> float:
        def fused(*qkv: Tensor) -> Tensor:
            moved = (x.to(qkv[0].device) for x in ids)
            return ops.attention(*qkv, None, None, 0.0, True, None, window, *moved)[0]

        def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            hidden = (apart < 0) | (apart >= window) | (ids[0] != ids[1] if ids else False)
            return (query @ key.mT / 8).masked_fill(hidden, -math.inf).softmax(-1) @ value

        return _error(bench, dtype, fused, plain, [(2, 2, seq, 64)] * 3)

    return {"error": max(error(), error(documents.mT, documents))}


def rotary_and_gated(bench: Bench, dtype: torch.dtype) -> Figures:
    angles = torch.randn(33, 1, 32).repeat(1, 1, 2)
    cos, sin = (table.to(dtype) for table in (angles.cos(), angles.sin()))

    def fused(x: Tensor, up: Tensor) -> Tensor:
        return ops.gated(ops.rotary(x, cos.to(x), sin.to(x), False, False, -1), up, "silu")

    def plain(x: Tensor, up: Tensor) -> Tensor:
        turned = x * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin
        return turned * turned.sigmoid() * up

    return {"error": _error(bench, dtype, fused, plain, [(2, 33, 3, 64)] * 2)}


def attention_dropout(bench: Bench, dtype: torch.dtype) -> Figures:
    """With the identity as values the result is the dropped scores, which the gradient must use."""
    size = 64
    query, key, grad = (torch.randn(2, 4, size, size).to(bench.device, dtype) for _ in range(3))
    value = torch.eye(size).repeat(2, 4, 1, 1).to(bench.device, dtype).requires_grad_()
    scores, _ = ops.attention(query, key, value, None, ops.draw_seed(), 0.5, False, None)
    scores.backward(grad)
    dropped = float((scores == 0).float().mean())
    if not 0.45 < dropped < 0.55:
        raise Mismatch(f"a dropout of 0.5 dropped {dropped:.2f} of the scores")
    expected = {"the gradient of the values": scores.double().mT @ grad.double()}
    got = dict.fromkeys(expected, torch.as_tensor(value.grad))
    return {"error": worst_error(got, expected, TOLERANCES[dtype])}


def grouped_mm(bench: Bench, dtype: torch.dtype) -> Figures:
    """Odd counts, experts without rows, no rows at all, and a width that is not aligned."""
    cases = [([37, 0, 130, 1, 0, 88], 64), ([0, 0, 5, 0], 64), ([0, 0], 64), ([3, 0, 9], 20)]
    return {"error": max(_grouped_error(bench, dtype, *case) for case in cases)}


def _grouped_error(bench: Bench, dtype: torch.dtype, counts: list[int], width: int) -> float:
    def fused(rows: Tensor, weight: Tensor) -> Tensor:
        return ops.grouped_mm(rows, weight, torch.tensor(counts, device=rows.device))

    def plain(rows: Tensor, weight: Tensor) -> Tensor:
        return torch.cat([run @ w for run, w in zip(rows.split(counts), weight, strict=True)])

    return _error(bench, dtype, fused, plain, [(sum(counts), width), (len(counts), width, 96)])


def routing(bench: Bench, dtype: torch.dtype) -> Figures:
    """Expert `e` multiplies its rows by `e + 1`. The last expert is never chosen."""
    choice = torch.rand(50, 5).argsort(1)[:, :2].contiguous()

    def fused(x: Tensor, gates: Tensor) -> Tensor:
        rows, counts, order = ops.dispatch(x, choice.to(x.device), 6)
        factors = torch.arange(1, 7, device=x.device).repeat_interleave(counts)
        return ops.combine(rows * factors[:, None], order, gates)

    def plain(x: Tensor, gates: Tensor) -> Tensor:
        return x * (gates * (choice + 1)).sum(1, keepdim=True)

    return {"error": _error(bench, dtype, fused, plain, [(50, 32), (50, 2)])}


def rms_norm(bench: Bench, dtype: torch.dtype) -> Figures:
    def fused(x: Tensor, weight: Tensor | None = None) -> Tensor:
        return ops.rms_norm(x, weight, 1e-5)[0]

    def plain(x: Tensor, weight: Tensor | float = 1.0) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight

    cases: list[Shapes] = [[(3, 100, 512), (512,)], [(7, 30), (30,)], [(5, 64)], [(0, 8), (8,)]]
    return {"error": max(_error(bench, dtype, fused, plain, shapes) for shapes in cases)}


def loss(bench: Bench, dtype: torch.dtype) -> Figures:
    """Large enough to be taken in pieces."""
    target = torch.randint(1001, (300,))

    def fused(logits: Tensor) -> Tensor:
        total, picked = ops.token_scores(logits, target.to(logits.device), 0)
        return total - picked

    def plain(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, target, reduction="none")

    return {"error": _error(bench, dtype, fused, plain, [(300, 1001)])}


def accumulation(bench: Bench, dtype: torch.dtype) -> Figures:
    """A matmul is added to an fp32 sum that lies inside a flat buffer."""
    flat, left, right = (
        torch.randn(4096),
        torch.randn(70, 48).to(dtype),
        torch.randn(70, 64).to(dtype),
    )
    expected = flat.double()
    expected[64:3136] += (left.double().T @ right.double()).flatten()
    flat, left, right = (x.to(bench.device) for x in (flat, left, right))
    ops.accumulate.accumulate_mm(flat[64:3136].view(48, 64), left.T, right)
    return {"error": worst_error({"the sum": flat}, {"the sum": expected}, TOLERANCES[dtype])}


def _error(
    bench: Bench, dtype: torch.dtype, fused: Function, plain: Function, shapes: Shapes
) -> float:
    """The worst error of the result and the gradients, on the same rounded inputs."""
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    if bench.gpus:
        # Fresh GPU memory reads as zero, which would hide a result that is never written.
        dirt = [torch.full((2**n,), math.nan, device=bench.device) for n in range(8, 22)]
        del dirt
    got = _differentiated(fused, [x.to(bench.device, copy=True) for x in inputs])
    expected = _differentiated(plain, [x.double() for x in inputs])
    try:
        return worst_error(got, expected, TOLERANCES[dtype])
    except Mismatch as mismatch:
        raise Mismatch(f"for inputs {shapes}, {mismatch}") from None


def _differentiated(function: Function, inputs: list[Tensor]) -> dict[str, Tensor]:
    result = function(*[x.requires_grad_() for x in inputs])
    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(result, inputs, grad.to(result))
    return {"the result": result} | {f"gradient {at}": g for at, g in enumerate(gradients)}
