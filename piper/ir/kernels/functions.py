"""A model's `torch.autograd.Function` in a graph: see `piper/ops/own_backward.py`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from piper.ir.kernels.graph import Graph, Op, Ref

ARRIVING, OWN_BACKWARD = "piper.arriving_gradient", "piper.own_backward"
_ZEROS = ("aten.zeros", "aten.zeros_like", "aten.new_zeros")
_PRODUCTS = ("aten.mul", "aten.mm", "aten.bmm", "aten.mv", "aten.dot", "piper.wide_mm")
# These are linear in their first operand, whatever the others are.
_IN_FIRST = "aten.div aten.*_backward aten.*_backward_data aten.gather aten.index aten.index_select"
# Each of these arguments is a term of the result.
_TERMS = {
    "aten.add": ("self", "other"),
    "aten.sub": ("self", "other"),
    "aten.rsub": ("self", "other"),
    "aten.where": ("self", "other"),
    "aten.masked_fill": ("self", "value"),
    "aten.constant_pad_nd": ("self", "value"),
    "aten.scatter_add": ("self", "src"),
    "aten.index_add": ("self", "source"),
    "aten.index_put": ("self", "values"),
}


class Function(NamedTuple):
    """The operands of an `own_backward` op."""

    results: list[int]
    arriving: list[int]
    inputs: list[int]
    gradients: list[int]

    @classmethod
    def of(cls, op: Op) -> "Function":
        return cls(*([ref.value for ref in refs] for refs in op.args))


def backward_ops(graph: Graph, arriving: Iterable[int] | None = None) -> list[Op]:
    """The ops that need the `arriving` gradients, or by default those of any function."""
    if arriving is None:
        arriving = (op.results[0] for op in graph.ops if op.name == ARRIVING)
    reached, ops = set(arriving), []
    for op in graph.ops if reached else ():
        if op.name != OWN_BACKWARD and not reached.isdisjoint((*op.reads, *op.results)):
            reached.update(op.results)
            ops.append(op)
    return ops


def is_linear(graph: Graph, function: Function) -> bool:
    """Whether the backward half is known to be linear in the arriving gradients.

    Then it may run on the terms of a gradient, each microbatch's or each rank's, one at a time.
    """
    ops = backward_ops(graph, function.arriving)
    reached = {value for op in ops for value in op.results}
    zeros = {op.results[0] for op in graph.ops if _makes_zeros(op)}

    def is_term(argument: object) -> bool:
        return argument.value in reached | zeros if isinstance(argument, Ref) else argument == 0

    def keeps_linear(op: Op) -> bool:
        count = sum(value in reached for value in op.reads)
        dtypes = [graph.specs[value].dtype for value in op.results]
        if not all(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
            return False
        if op.name in _TERMS:
            return all(is_term(op.argument(name)) for name in _TERMS[op.name])
        if op.name in _PRODUCTS:
            return count == 1
        if any(fnmatchcase(op.name, pattern) for pattern in _IN_FIRST.split()):
            rounds = dict(op.kwargs).get("rounding_mode")
            return count == 1 and op.reads[0] in reached and not rounds
        is_plain = op.traits.linear and op.name != "aten.nan_to_num"
        return op.name in (ARRIVING, *_ZEROS) or (
            is_plain and all(is_term(Ref(v)) for v in op.reads)
        )

    return all(map(keeps_linear, ops)) and {*function.gradients} <= reached | zeros


def _makes_zeros(op: Op) -> bool:
    return op.name in _ZEROS or (op.name == "aten.scalar_tensor" and op.args[0] == 0)
