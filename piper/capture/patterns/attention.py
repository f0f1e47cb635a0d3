"""Remove the copies that models make of queries, keys and values before attention."""

from dataclasses import replace
from typing import Any

import torch

from piper.capture.patterns.rewriting import Rewriter, result
from piper.ir.kernels.graph import Op, Ref, Spec

_SPLITS = ("split.Tensor", "split_with_sizes.default")


def filled_in_parts(r: Rewriter, op: Op) -> list[Ref] | None:
    """A tensor whose last dimension is assigned in two slices is a `cat`."""
    inner = (
        r.maker(op.args[0], "slice_scatter.default") if op.name == "aten.slice_scatter" else None
    )
    spec = r.spec(result(op))
    if not inner or not isinstance(width := spec.shape[-1], int):
        return None
    spans = []
    for part in (inner, op):
        bounds = [*map(part.argument, ("start", "end", "step"))]
        if not r.is_last(part.argument("dim"), result(op)):
            return None
        spans.append(range(width)[slice(*bounds)])
    if [*spans[0], *spans[1]] != [*range(width)]:
        return None
    parts = [(part.args[1], r.uncast(part.args[1])) for part in (inner, op)]
    sources = tuple(before if r.spec(before) == r.spec(copy) else copy for copy, before in parts)
    return [r.emit("aten.cat.default", (sources, -1), spec)]


def transposed_last(r: Rewriter, op: Op) -> list[Ref] | None:
    """Swap heads and positions after an op along the last dimension, not before it.

    Its result and its gradient then lie as [batch, seq, heads, size], which is how the projections
    and the attention kernels take them without a copy.
    """
    ranges = op.traits.slices or op.name == "aten.cat"
    if not (ranges or op.name in ("piper.rms_norm", "piper.rotary")):
        return None
    if not _is_transposed(r, Ref(op.reads[0])) or op.worked_dims(4) != [3]:
        return None
    if any(len(r.specs[value].shape) not in (1, 4) for value in op.reads):
        return None
    inner = op.mapped(lambda a: _transposed(r, a) if isinstance(a, Ref) else a)
    made = r.emit_many(inner, *(_swapped(r.specs[value]) for value in op.results))
    return [_transposed(r, value) for value in made]


def grouped_heads(r: Rewriter, op: Op) -> list[Ref] | None:
    """Keys and values that are repeated for their queries. The kernels share them unrepeated."""
    if op.name != "piper.attention":
        return None
    key, value = (_unrepeated(r, x) for x in op.args[1:3])
    if not key or not value or r.spec(key).shape[1] != r.spec(value).shape[1]:
        return None
    return _attending(r, op, key, value)


def own_values(r: Rewriter, op: Op) -> list[Ref] | None:
    """Copy values out of a fused projection, or saving them would keep all of it alive."""
    if op.name != "piper.attention":
        return None
    key, value = (r.maker(x, "transpose.int") for x in op.args[1:3])
    split = value and _is_transposed(r, op.args[2]) and r.maker(value.args[0], *_SPLITS)
    if not value or not split or (key and r.maker(key.args[0], *_SPLITS) is split):
        return None
    part, dense = value.args[0], torch.contiguous_format
    copy = r.emit("aten.clone.default", (part,), r.spec(part), memory_format=dense)
    return _attending(r, op, op.args[1], _transposed(r, copy))


def _attending(r: Rewriter, op: Op, key: Ref, value: Ref) -> list[Ref]:
    changed = replace(op, args=(op.args[0], key, value, *op.args[3:]))
    return r.emit_many(changed, *(r.specs[made] for made in op.results))


def _unrepeated(r: Rewriter, x: Any) -> Ref | None:
    """What `repeat_interleave` over heads, or its spelling with `expand`, was given."""
    merged = r.maker(x, "view.default")
    copy = merged and r.maker(merged.args[0], "clone.default")
    spread = merged and r.maker(copy.args[0] if copy else merged.args[0], "expand.default")
    opened = spread and r.maker(spread.args[0], "view.default")
    if not spread or not opened:
        return None
    source = opened.args[0]
    shape, wide = r.spec(source).shape, r.spec(result(spread)).shape
    if len(shape) != 4 or r.spec(result(opened)).shape != (*shape[:2], 1, *shape[2:]):
        return None
    batch, _, *rest = r.spec(x).shape
    return source if (*wide[:2], *wide[3:]) == shape == (batch, shape[1], *rest) else None


def _is_transposed(r: Rewriter, value: Ref) -> bool:
    op = r.maker(value, "transpose.int")
    return bool(op and len(r.spec(value).shape) == 4 and {d % 4 for d in op.args[1:]} == {1, 2})


def _transposed(r: Rewriter, value: Ref) -> Ref:
    if len(r.spec(value).shape) == 1:
        return value
    if _is_transposed(r, value) and (op := r.maker(value, "transpose.int")):
        return op.args[0]
    return r.emit("aten.transpose.int", (value, 1, 2), _swapped(r.spec(value)))


def _swapped(spec: Spec) -> Spec:
    batch, heads, seq, size = spec.shape
    return Spec((batch, seq, heads, size), spec.dtype)
