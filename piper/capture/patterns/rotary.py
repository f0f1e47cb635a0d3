"""Rotary embedding, in the ways that models write it."""

from typing import Any, NamedTuple

from piper.capture.patterns.rewriting import Rewriter, result
from piper.ir.kernels.graph import Op, Ref

_MAX_DIMS = 4


class _PairHalf(NamedTuple):
    """The first (0) or second (1) member of each pair of `whole`'s last dimension."""

    whole: Ref
    adjacent: bool
    which: int


def by_tables(r: Rewriter, op: Op) -> list[Ref] | None:
    """`x * cos + swapped(x) * sin`, where each pair (a, b) is swapped to (-b, a) or (b, a)."""
    for kept, turned in r.operands(result(op), "add") if op.name == "aten.add" else ():
        for swapped, sin in r.operands(turned, "mul"):
            if not (joined := _joined(r, swapped)):
                continue
            first, second, adjacent = joined
            negated = r.maker(first, "neg.default")
            members = _member(r, negated.args[0] if negated else first), _member(r, second)
            for x, cos in r.operands(kept, "mul"):
                if members == (_PairHalf(x, adjacent, 1), _PairHalf(x, adjacent, 0)):
                    options = (adjacent, adjacent, -1 if negated else 1)
                    return _rotated(r, op, x, (cos, sin), 1, options)
    return None


def by_pairs(r: Rewriter, op: Op) -> list[Ref] | None:
    """`a * cos - b * sin` joined with `b * cos + a * sin`."""
    joined = _joined(r, result(op))
    difference = joined and r.maker(joined[0], "sub.Tensor")
    if not joined or not difference or difference.kwargs:
        return None
    for a, cos in r.operands(difference.args[0], "mul"):
        for b, sin in r.operands(difference.args[1], "mul"):
            member = _member(r, a)
            if not member or member.which or _member(r, b) != member._replace(which=1):
                continue
            for left, right in r.operands(joined[1], "add"):
                if (b, cos) in r.operands(left, "mul") and (a, sin) in r.operands(right, "mul"):
                    options = (member.adjacent, joined[2], -1)
                    return _rotated(r, op, member.whole, (cos, sin), 2, options)
    return None


def _rotated(
    r: Rewriter, op: Op, x: Ref, tables: tuple[Any, Any], shared: int, options: tuple[Any, ...]
) -> list[Ref] | None:
    """`shared` columns of `x` take each column of a table. The op gives tables no gradient."""
    spec = r.spec(x)
    if spec != r.spec(result(op)) or len(spec.shape) > _MAX_DIMS:
        return None
    if not spec.dtype.is_floating_point:
        return None
    for table in tables:
        if not isinstance(table, Ref) or table.value in r.learnt or not r.spec(table).shape:
            return None
        width = r.spec(table).shape[-1]
        if r.spec(table).dtype != spec.dtype or (width, shared) not in _widths(spec.shape[-1]):
            return None
    return [r.emit("piper.rotary.default", (x, *tables, *options), spec)]


def _widths(width: Any) -> tuple[tuple[int, int], ...]:
    return ((width, 1), (width // 2, 2))


def _joined(r: Rewriter, value: Any) -> tuple[Ref, Ref, bool] | None:
    """The two tensors that make up the last dimension of `value`, and whether they alternate."""
    flattened = r.maker(value, "view.default")
    op = r.maker(flattened.args[0], "stack.default") if flattened else r.maker(value, "cat.default")
    if not op or len(op.args[0]) != 2 or not r.is_last(op.argument("dim"), result(op)):
        return None
    if r.spec(op.args[0][0]).shape[:-1] != r.spec(value).shape[:-1]:
        return None
    return op.args[0][0], op.args[0][1], flattened is not None


def _member(r: Rewriter, value: Any) -> _PairHalf | None:
    op = r.maker(value, "slice.Tensor", "split.Tensor", "split_with_sizes.default")
    if not op or not r.is_last(op.argument("dim"), value):
        return None
    whole = r.origin(op.args[0])
    width, size = r.spec(whole).shape[-1], r.spec(value).shape[-1]
    if not isinstance(width, int) or not isinstance(size, int) or width != 2 * size:
        return None
    if op.many:
        which = op.outputs.index(r.origin(value).value)
        return _PairHalf(whole, False, which) if len(op.outputs) == 2 else None
    start, _, step = slice(*map(op.argument, ("start", "end", "step"))).indices(width)
    members = {(0, 1): (False, 0), (size, 1): (False, 1), (0, 2): (True, 0), (1, 2): (True, 1)}
    return _PairHalf(whole, *members[start, step]) if (start, step) in members else None
