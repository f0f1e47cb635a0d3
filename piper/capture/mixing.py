"""Find where a model lets the samples of a batch affect each other."""

import functools
from collections.abc import Mapping, Sequence
from enum import Flag, auto
from typing import NamedTuple

from piper.ir.kernels.graph import Graph, Op, Spec, Sym
from piper.ir.model import Chunk, Source

# Ops that keep their input's shape but mix along a dimension, and the argument that names it.
_ACROSS = {
    **dict.fromkeys(("aten._softmax", "aten._log_softmax", "aten.cumsum", "aten.cumprod"), "dim"),
    **dict.fromkeys(("aten.roll", "aten.flip"), "dims"),
}
_PICKING = ("aten.slice", "aten.split", "aten.split_with_sizes")
_CURVED = ("aten.sqrt", "aten.rsqrt", "aten.log", "aten.exp", "aten.pow", "aten.reciprocal")


class _Trait(Flag):
    LEARNT = auto()  # depends on a parameter
    DATA = auto()  # depends on the batch
    POOLED = auto()  # depends on a real number taken over the whole batch
    BALANCE = auto()  # is not linear in such numbers, as a router's balance loss is not


_STATISTIC = _Trait.LEARNT | _Trait.POOLED


class Mixing(NamedTuple):
    """`where` names the first op that keeps the batch from being split, if any does."""

    where: str | None
    has_balance_loss: bool


def find_mixing(chunks: Sequence[Chunk], sources: Mapping[str, Source]) -> Mixing:
    """Dividing a loss by its number of targets does not count: the microbatch's weight undoes it.
    Nor does a router's balance loss, which is meant to be taken over a microbatch."""
    first = {"parameter": _Trait.LEARNT, "buffer": _Trait(0)}
    traits = {
        name: first.get(source.kind, _Trait.DATA if _batch_dims(source.spec) else _Trait(0))
        for name, source in sources.items()
    }
    ops = (op for graph in {chunk.graph for chunk in chunks} for op in graph.ops)
    routes = any(
        op.name in ("aten.topk", "aten.argmax", "aten.max", "piper.grouped_mm") for op in ops
    )
    for chunk in chunks:
        found = _follow(chunk.graph, tuple(traits[name] for name in chunk.inputs), routes)
        if isinstance(found, Op):
            return Mixing(f"{found.name} in {chunk.module or 'the model itself'}", False)
        traits.update(zip(chunk.outputs, found, strict=True))
    return Mixing(None, any(_Trait.BALANCE in trait for trait in traits.values()))


@functools.lru_cache(maxsize=1024)
def _follow(graph: Graph, given: tuple[_Trait, ...], routes: bool) -> Op | tuple[_Trait, ...]:
    traits = dict(zip(graph.inputs, given, strict=True))
    for op in graph.ops:
        reads = [] if "new_" in op.name or op.name.endswith("_like") else op.reads
        operands = [traits[value] for value in reads]
        joined = functools.reduce(_Trait.__or__, operands, _Trait(0))
        if _is_curved(op, operands):
            if not routes:
                return op
            joined |= _Trait.BALANCE
        for value in op.results:
            spec = graph.specs[value]
            traits[value] = joined
            if _Trait.DATA not in joined or not spec.dtype.is_floating_point:
                continue
            if not _batch_dims(spec):
                traits[value] |= _Trait.POOLED
            elif _flows_back(op, operands) or _works_across(op, graph.specs[reads[0]], spec):
                return op
    return tuple(traits[value] for value in graph.outputs)


def _is_curved(op: Op, operands: list[_Trait]) -> bool:
    """Whether the mean of the op's results over microbatches differs from its result on all."""
    statistics = [_STATISTIC in trait for trait in operands]
    if op.name in ("aten.mul", "aten.dot", "aten.div"):
        return statistics == [True, True]
    return op.name in _CURVED and statistics[0]


def _flows_back(op: Op, operands: list[_Trait]) -> bool:
    """Whether a statistic of the batch enters each sample's result, other than as a loss's
    scale."""
    pooled = [trait for trait in operands if _Trait.POOLED in trait]
    shifts = op.name in ("aten.add", "aten.sub") and len(pooled) < len(operands)
    return any(shifts or _Trait.LEARNT in operands or _Trait.LEARNT in trait for trait in pooled)


def _works_across(op: Op, source: Spec, result: Spec) -> bool:
    if op.name in _ACROSS:
        dims = op.argument(_ACROSS[op.name])
        listed = [dims] if isinstance(dims, int) else dims or range(len(result.shape))
        return any(isinstance(result.shape[dim], Sym) for dim in listed)
    if op.name in _PICKING:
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
