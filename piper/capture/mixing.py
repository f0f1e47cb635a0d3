"""Find where a model lets the samples of a batch affect each other."""

import functools
from collections.abc import Mapping, Sequence
from enum import Flag, auto
from typing import NamedTuple

from piper.ir.kernels.graph import Graph, Op, Spec, Sym
from piper.ir.model import Chunk, ModelInput


class _Depends(Flag):
    LEARNT = auto()  # depends on a parameter
    DATA = auto()  # depends on the batch
    POOLED = auto()  # depends on a real number taken over the whole batch
    BALANCE = auto()  # is not linear in such numbers, as a router's balance loss is not


_STATISTIC = _Depends.LEARNT | _Depends.POOLED


class Mixing(NamedTuple):
    """`where` names the first op that keeps the batch from being split, if any does."""

    where: str | None
    has_balance_loss: bool


def find_mixing(chunks: Sequence[Chunk], sources: Mapping[str, ModelInput]) -> Mixing:
    """Find the first op through which one sample's result depends on another sample.

    Two such uses are allowed: dividing a loss by its number of targets, which the microbatch's loss
    weight corrects, and a router's balance loss, which is defined per microbatch.
    """
    first = {"parameter": _Depends.LEARNT, "buffer": _Depends(0)}
    depends = {
        name: first.get(source.kind, _Depends.DATA if _batch_dims(source.spec) else _Depends(0))
        for name, source in sources.items()
    }
    ops = (op for graph in {chunk.graph for chunk in chunks} for op in graph.ops)
    routes = any(op.traits.routes for op in ops)
    for chunk in chunks:
        found = _follow(chunk.graph, tuple(depends[name] for name in chunk.inputs), routes)
        if isinstance(found, Op):
            return Mixing(f"{found.name} in {chunk.module or 'the model itself'}", False)
        depends.update(zip(chunk.outputs, found, strict=True))
    return Mixing(None, any(_Depends.BALANCE in each for each in depends.values()))


@functools.lru_cache(maxsize=1024)
def _follow(graph: Graph, given: tuple[_Depends, ...], routes: bool) -> Op | tuple[_Depends, ...]:
    depends = dict(zip(graph.inputs, given, strict=True))
    for op in graph.ops:
        reads = [] if op.traits.reads == "shape" else op.reads
        operands = [depends[value] for value in reads]
        joined = functools.reduce(_Depends.__or__, operands, _Depends(0))
        if _is_curved(op, operands):
            if not routes:
                return op
            joined |= _Depends.BALANCE
        for value in op.results:
            spec = graph.specs[value]
            depends[value] = joined
            if _Depends.DATA not in joined or not spec.dtype.is_floating_point:
                continue
            if not _batch_dims(spec):
                depends[value] |= _Depends.POOLED
            elif _flows_back(op, operands) or _works_across(op, graph.specs[reads[0]], spec):
                return op
    return tuple(depends[value] for value in graph.outputs)


def _is_curved(op: Op, operands: list[_Depends]) -> bool:
    """Whether the mean of the op's results over microbatches differs from its result on all."""
    statistics = [_STATISTIC in each for each in operands]
    if op.name in ("aten.mul", "aten.dot", "aten.div"):
        return statistics == [True, True]
    return op.traits.nonlinear and statistics[0]


def _flows_back(op: Op, operands: list[_Depends]) -> bool:
    """Whether a batch statistic feeds back into each sample's result, as in batch norm."""
    pooled = [each for each in operands if _Depends.POOLED in each]
    shifts = op.name in ("aten.add", "aten.sub") and len(pooled) < len(operands)
    return any(shifts or _Depends.LEARNT in operands or _Depends.LEARNT in each for each in pooled)


def _works_across(op: Op, source: Spec, result: Spec) -> bool:
    if op.traits.scans:
        return any(isinstance(result.shape[dim], Sym) for dim in op.worked_dims(len(result.shape)))
    if op.traits.slices:
        dim = op.argument("dim")
        return source.shape[dim] == Sym("b") != result.shape[dim]
    if op.name == "piper.attention":
        return isinstance(result.shape[2], Sym)
    if op.name == "piper.rms_norm" and isinstance(source.shape[-1], Sym):
        return True
    if "batch_norm" in op.name:
        # Instance norm comes here too, with the samples folded into the channels.
        return isinstance(source.shape[0], Sym) and any(arg is True for arg in op.args)
    return _batch_dims(result) > 1


def _batch_dims(spec: Spec) -> int:
    return sum(isinstance(size, Sym) for size in spec.shape)
