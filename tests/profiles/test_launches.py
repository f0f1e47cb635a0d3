"""What a GPU launches for fused and composite ops."""

import pytest
import torch

from experiments.trace_prices import read_trace, totals
from piper.ir.kernels.graph import Graph, Op, Ref, Spec
from piper.ir.kernels.kernel import Kernel
from profiles import load_profile
from profiles.kernels import kernel_cost
from profiles.launches import gpu_launches

SQUARE = Spec((64, 64), torch.bfloat16)
H100 = load_profile("h100")


def gated(outputs, compiled):
    """(silu(x) * y) @ y"""
    ops = (
        Op("aten.silu.default", (Ref(0),), outputs=(2,)),
        Op("aten.mul.Tensor", (Ref(2), Ref(1)), outputs=(3,)),
        Op("aten.mm.default", (Ref(3), Ref(1)), outputs=(4,)),
    )
    graph = Graph((0, 1), ops, outputs, dict.fromkeys(range(5), SQUARE))
    launches = gpu_launches(Kernel(graph, {}, compiled=compiled), 0)
    return [(work.kind, work.bytes // SQUARE.nbytes()) for work in launches]


def test_fused_ops_write_only_what_is_needed_after_them():
    assert gated((4,), compiled=False) == [("memory", 2), ("memory", 3), ("matmul", 3)]
    assert gated((4,), compiled=True) == [("memory", 3), ("matmul", 3)]
    assert gated((2, 4), compiled=True) == [("memory", 4), ("matmul", 3)]


def single(target, args, inputs, results, bases=None, before=()):
    """A kernel whose last op is `target`."""
    specs = dict(enumerate([*inputs, *results]))
    made = tuple(range(len(inputs) + len(before), len(specs)))
    op = Op(target, args, outputs=made, many=len(made) > 1)
    return Kernel(Graph(tuple(range(len(inputs))), (*before, op), made, specs), bases or {})


def test_an_op_on_a_transposed_or_broadcast_operand_costs_more():
    big, column = Spec((4096, 4096), torch.bfloat16), Spec((4096, 1), torch.bfloat16)
    flip = Op("aten.t.default", (Ref(1),), outputs=(2,))
    dense, spread, flipped = (
        kernel_cost(H100, kernel).seconds
        for kernel in (
            single("aten.mul.Tensor", (Ref(0), Ref(1)), [big, big], [big]),
            single("aten.mul.Tensor", (Ref(0), Ref(1)), [big, column], [big]),
            single("aten.mul.Tensor", (Ref(0), Ref(2)), [big, big], [big, big], {2: 1}, [flip]),
        )
    )
    assert spread == flipped > 1.3 * dense


def test_dispatch_reads_a_token_once_for_each_of_its_experts():
    tokens, rows = Spec((4096, 2048), torch.bfloat16), Spec((32768, 2048), torch.bfloat16)
    choice, counts, order = (Spec(shape, torch.int64) for shape in [(4096, 8), (128,), (32768,)])
    args = (Ref(0), Ref(1), 128)
    kernel = single("piper.dispatch.default", args, [tokens, choice], [rows, counts, order])
    (work,) = gpu_launches(kernel, 0)
    assert (work.launches, work.bytes) == (2, pytest.approx(2 * rows.nbytes(), rel=0.01))


def attention_rate(profile, mask=None, window=None):
    """The TFLOP/s of causal attention at 8,192 tokens, and its FLOPs."""
    heads, padding = Spec((1, 64, 8192, 128), torch.bfloat16), Spec((1, 1, 1, 8192), torch.bool)
    args = (Ref(0), Ref(0), Ref(0), mask, None, 0.0, True, None, window)
    results = [heads, Spec(heads.shape[:3], torch.float32)]
    kernel = single("piper.attention.default", args, [heads, padding], results)
    seconds = kernel_cost(profile, kernel).seconds * profile.device.sustained_share.value
    return kernel.flops() / seconds / 1e12, kernel.flops()


def test_attention_is_priced_as_the_kernel_that_runs():
    """Published: cuDNN reaches 540 to 644 TFLOP/s on Hopper, and FlashAttention-2 about 350."""
    best, flops = attention_rate(H100)
    assert 540 <= best <= 660
    assert attention_rate(H100, mask=Ref(1)) == (pytest.approx(350, rel=0.1), flops)
    seen = sum(min(query + 1, 1024) for query in range(8192)) / (8192 * 8193 / 2)
    assert attention_rate(H100, window=1024)[1] == pytest.approx(seen * flops, rel=0.01)
    a100 = load_profile("a100")
    assert attention_rate(a100, mask=Ref(1))[0] == pytest.approx(attention_rate(a100)[0])


def test_the_h100_profile_prices_a_published_trace(shared_data):
    timed, _ = read_trace(shared_data / "traces" / "h100-qwen-forward-shapes.json.gz")
    count, measured, priced = totals(H100, timed)["all"]
    assert count > 1000
    assert priced == pytest.approx(measured, rel=0.1)
