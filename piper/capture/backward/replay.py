"""Run a graph's ops under autograd, with the backward halves of the model's own functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from piper.errors import InputError
from piper.ir.kernels.functions import ARRIVING, OWN_BACKWARD, Function, backward_ops
from piper.ir.kernels.graph import Graph, Op

Values = dict[int, Tensor]
Call = Callable[[Op, Values], Any]

DIVIDED_BACKWARD = (
    "The backward of the model's torch.autograd.Function would need the tokens of other devices. "
    "Set cp = 1, or write the function with PyTorch's ops."
)


def replay(graph: Graph, inputs: Sequence[Tensor], call: Call) -> list[Tensor]:
    """The graph's outputs. `call` gives an op's result from the values so far."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    later = {value for op in backward_ops(graph) for value in op.results}
    if not later.isdisjoint(graph.outputs):
        raise InputError(DIVIDED_BACKWARD)
    for op in graph.ops:
        if op.name == OWN_BACKWARD:
            inputs = [values[value] for value in Function.of(op).inputs]
            made = _OwnBackward.apply(graph, Function.of(op), values, call, *inputs)
            values.update(zip(op.results, made, strict=True))
        elif later.isdisjoint(op.results):
            _run(op, values, call)
    return [values[value] for value in graph.outputs]


def _run(op: Op, values: Values, call: Call) -> None:
    made = call(op, values)
    values.update(zip(op.outputs, made if op.many else [made], strict=True))  # type: ignore[arg-type]


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graph: Graph, function: Function, values: Values, call: Call, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.saved = (graph, function, dict(values), call)
        return tuple(values[value].detach() for value in function.results)

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor) -> tuple[Tensor | None, ...]:
        graph, function, values, call = ctx.saved
        values = values | dict(zip(function.arriving, arriving, strict=True))
        for op in backward_ops(graph, function.arriving):
            if op.name != ARRIVING:
                _run(op, values, call)
        return None, None, None, None, *(values[value] for value in function.gradients)
