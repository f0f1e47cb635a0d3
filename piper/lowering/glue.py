"""The small kernels that join chunks together."""

import functools

import torch

from piper.capture.recorder import VIEW
from piper.ir.kernels.graph import Graph, Op, Ref, Spec
from piper.ir.kernels.kernel import Kernel

SCALAR = Spec((), torch.float64)
_ACCUMULATE = "piper.accumulate.default"


def _kernel(
    inputs: int, ops: list[Op], outputs: tuple[int, ...], specs: list[Spec], sums: bool = False
) -> Kernel:
    """The inputs are the first values. If it `sums`, it adds to the very first."""
    bases = {op.results[0]: op.reads[0] for op in ops if op.target == VIEW}
    graph = Graph(tuple(range(inputs)), tuple(ops), outputs, dict(enumerate(specs)))
    return Kernel(graph, bases, frozenset([0] * sums))


@functools.cache
def add(spec: Spec) -> Kernel:
    return _kernel(2, [Op("aten.add.Tensor", (Ref(0), Ref(1)), outputs=(2,))], (2,), [spec] * 3)


@functools.cache
def hand_over(specs: tuple[Spec, ...]) -> Kernel:
    """A kernel with no ops, which renames tensors to the buffers that another region reads."""
    return _kernel(len(specs), [], tuple(range(len(specs))), list(specs))


@functools.cache
def accumulate(total: Spec, value: Spec) -> Kernel:
    return _kernel(2, [Op(_ACCUMULATE, (Ref(0), Ref(1)))], (), [total, value], sums=True)


@functools.cache
def add_loss(loss: Spec) -> Kernel:
    """total += loss * weight"""
    ops = [
        Op(VIEW, (Ref(1), ()), outputs=(3,)),
        Op("aten.mul.Tensor", (Ref(3), Ref(2)), outputs=(4,)),
        Op(_ACCUMULATE, (Ref(0), Ref(4))),
    ]
    return _kernel(3, ops, (), [SCALAR, loss, SCALAR, Spec((), loss.dtype), SCALAR], sums=True)


@functools.cache
def loss_gradient(loss: Spec) -> Kernel:
    """The microbatch's weight, as the gradient of its loss."""
    ops = [
        Op(VIEW, (Ref(0), loss.shape), outputs=(1,)),
        Op("aten._to_copy.default", (Ref(1),), (("dtype", loss.dtype),), outputs=(2,)),
    ]
    return _kernel(1, ops, (2,), [SCALAR, Spec(loss.shape, torch.float64), loss])


@functools.cache
def balance_bias(bias: Spec, rate: float) -> Kernel:
    op = Op("piper.balance_bias.default", (Ref(0), Ref(1), rate))
    return _kernel(2, [op], (), [bias, Spec(bias.shape, torch.float64)], sums=True)
