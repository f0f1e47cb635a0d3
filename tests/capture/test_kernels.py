"""A graph's kernels, once tightened and written out, against autograd."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from piper import Strategy
from piper.capture.backward.kernels import kernels_of
from piper.capture.recorder import Recorder
from piper.codegen.functions import runnable
from piper.compiler.compile import compile_subject
from piper.ir import instructions as ir
from piper.ir.kernels.graph import Graph
from piper.ops import experts, matmuls
from tests.oracle import MOE, subject_of


def assert_like_autograd(function, x, compiled=False):
    recorder, stand_in = Recorder(lambda number: number), torch.empty_like(x, device="meta")
    given = recorder.add(stand_in)
    with recorder:
        made = recorder.value_of(function(stand_in))
    graph = Graph((given,), tuple(recorder.ops), (made,), recorder.specs)
    kernels = kernels_of(graph, frozenset(), (True,), (True,))
    leaf = x.clone().requires_grad_()
    out = function(leaf)
    grad = torch.randn_like(out)
    values = {kernels.inputs[0]: x, kernels.output_grads[0]: grad}
    for kernel in (replace(kernels.forward, compiled=compiled), kernels.backward):
        results = runnable(kernel, "cpu")(0, (), *(values[v] for v in kernel.graph.inputs))
        assert kernel.peak_bytes() >= results[0].nbytes
        values.update(zip(kernel.graph.outputs, results, strict=True))
    found = values[kernels.outputs[0]], values[kernels.input_grads[0]]
    torch.testing.assert_close(found, (out, *torch.autograd.grad(out, leaf, grad)))


def halves_and_whole(x):
    doubled = x * 2
    first, second = doubled.unsafe_chunk(2)
    return torch.cat([doubled + 1, first * second])


@pytest.mark.parametrize(
    "function",
    [halves_and_whole, lambda x: (x * 1j).exp().real * x, lambda x: (x * 2).sgn() * x],
    ids=["undeclared views", "complex number", "gradient of zero"],
)
def test_kernels_give_what_autograd_gives(function):
    assert_like_autograd(function, torch.randn(4, 3, dtype=torch.float64))


def test_a_compiled_kernel_sees_the_sign_of_a_view():
    x = torch.randn(4, 3, dtype=torch.complex128).conj()
    assert_like_autograd(lambda x: x.sin() + x, x.imag, compiled=True)
    assert_like_autograd(lambda x: x.sin() + x, x, compiled=True)


class Calls(TorchDispatchMode):
    """Notes each op, and the kinds of device that its tensors are on."""

    def __init__(self):
        super().__init__()
        self.names, self.devices = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        leaves = torch.utils._pytree.tree_leaves((args, kwargs, result))
        self.names.add(op.name())
        self.devices.update(x.device.type for x in leaves if isinstance(x, torch.Tensor))
        return result


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("function", "x", "taken"),
    [
        (lambda x: x.mm(x.t()), torch.ones(384, 256), 2),
        (lambda x: x[:, ::2].mm(x[::2]), torch.ones(512, 512), 0),
        (lambda x: x.mm(x.t()), torch.ones(384, 256, dtype=torch.float64), 0),
        (lambda x: x.mm(x.t()), torch.ones(64, 64), 0),
    ],
    ids=["large", "strided", "fp64", "small"],
)
def test_large_dense_fp32_matmuls_go_through_onednn(monkeypatch, function, x, taken):
    """Small whole numbers sum exactly in any order."""
    monkeypatch.setattr(matmuls, "_mkl_lags", lambda: True)
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.randint_like(like, 4))
    fast, calls = torch.ops.mkldnn._linear_pointwise.default, []
    monkeypatch.setattr(
        torch.ops.mkldnn._linear_pointwise, "default", lambda *a: calls.append(a) or fast(*a)
    )
    assert_like_autograd(function, torch.randint_like(x, 4))
    assert len(calls) == taken


def test_kernels_stay_on_their_device_and_read_nothing_back(monkeypatch):
    """The meta device stands for a GPU: it has no values, so reading one raises."""
    # Only a GPU has the grouped matmul that takes its counts unread.
    monkeypatch.setattr(experts, "_sizes", lambda n, rows: [len(rows)] + [0] * (len(n) - 1))
    program = compile_subject(subject_of(**MOE), Strategy(dp=2, ep=2, zero=3))
    flat = (i for plan in program.plans for i, _ in plan.flat())
    with Calls() as calls:
        for kernel in {i.kernel for i in flat if isinstance(i, ir.Compute)}:
            specs = [kernel.graph.specs[value] for value in kernel.graph.inputs]
            inputs = [torch.empty(s.sizes(6), dtype=s.dtype, device="meta") for s in specs]
            runnable(kernel, "meta")(6, (), *inputs)
    assert "aten::topk" in calls.names
    assert calls.devices == {"meta"}
