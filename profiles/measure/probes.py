"""Small kernels of our own, which are timed through the same code as a job's."""

import functools

import torch

from piper.codegen.functions import runnable
from piper.ir.kernels.graph import Graph, Op, Ref, Spec
from piper.ir.kernels.kernel import Kernel
from profiles.measure.clock import Call
from profiles.measure.inputs import synthetic_inputs

_MATMUL, _SUM, _VIEW = "aten.mm.default", "aten.add.Tensor", "aten.t.default"
REPEATS = 100


def _chain(targets: list[str], size: int) -> Kernel:
    """Each op takes the last result and, unless it is a view, the kernel's square input."""
    ops, bases = [], dict[int, int]()
    for last, target in enumerate(targets):
        operands = (Ref(last),) if target == _VIEW else (Ref(last), Ref(0))
        ops.append(Op(target, operands, outputs=(last + 1,)))
        if target == _VIEW:
            bases[last + 1] = bases.get(last, last)
    specs = dict.fromkeys(range(len(ops) + 1), Spec((size, size), torch.float32))
    return Kernel(Graph((0,), tuple(ops), (len(ops),), specs), bases)


# A step has both kinds of op: those called as a tensor's method, and those through `torch.ops`.
SMALL_OPS = _chain([_SUM, "aten.sub.Tensor"] * (REPEATS // 2), 4)
VIEWS = _chain([_VIEW] * REPEATS, 4)
# Arithmetic and dispatch, for about a millisecond.
YARDSTICK = _chain([_MATMUL, _SUM, _VIEW] * 30, 96)


def call_of(kernel: Kernel, device: torch.device, rows: int = 0) -> Call:
    """One run of `kernel` on made-up inputs."""
    inputs = synthetic_inputs(kernel, rows, device)
    return functools.partial(runnable(kernel, device), rows, (0,), *inputs)
