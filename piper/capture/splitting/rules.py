"""How each kind of op changes which sample a row belongs to.

An op's traits name its rule here. An op with no rule is taken to mix samples.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from piper.capture.splitting.rows import (
    Call,
    MixesError,
    RowOrder,
    Rows,
    batch_dims,
    require,
    rows_per_unit,
)
from piper.ir.kernels.graph import Ref, Sym, leaves
from piper.ir.kernels.traits import SampleRule

_WITH_WEIGHTS = ("aten.convolution", "aten.native_group_norm")
_MOVES = ("aten.clone", "aten.alias", "aten.detach", "aten.expand", "aten.permute", "aten.t",
          "aten.transpose")  # fmt: skip


def rows_of(call: Call, result: int) -> Rows:
    require(len(batch_dims(call.graph.specs[result])) == 1 and call.count(result))
    return _RULES[call.op.traits.samples](call, result)


def _unknown(call: Call, result: int) -> Rows:
    raise MixesError


def _each(call: Call, result: int) -> Rows:
    op = call.op
    if op.traits.reads == "shape":
        return Rows(uniform=True)
    if not any(rows.points_to for rows in call.rows.values()):
        return call.aligned(op.reads)
    is_cast = op.name == "aten._to_copy" and not call.graph.specs[result].dtype.is_floating_point
    return call.rows[op.reads[0]] if is_cast or op.name in _MOVES else _arithmetic(call)


def _arithmetic(call: Call) -> Rows:
    """On numbers of rows: `order // top_k` numbers tokens, and `arange(b) * seq + at` positions."""
    op = call.op
    numbering = next(value for value in op.reads if call.rows.get(value, Rows()).points_to)
    rows, factor = call.rows[numbering], op.args[-1]
    outer, inner, shuffle = rows.points_to or RowOrder()
    if op.name == "aten.add" and rows.numbers == "base":
        offsets = call.aligned(value for value in op.reads if value != numbering)
        require(offsets.order in (None, rows.order))
        return replace(rows, numbers="any")
    require(type(factor) is int and factor > 0 and not shuffle and op.args[0] == Ref(numbering))
    if op.name == "aten.mul":
        return Rows(rows.order, RowOrder(outer, inner * factor), "base" if factor > 1 else "any")
    require(inner % factor == 0)
    if op.name == "aten.floor_divide" or dict(op.kwargs).get("rounding_mode"):
        return Rows(rows.order, RowOrder(outer, inner // factor))
    require(op.name in ("aten.remainder", "aten.fmod"))
    return Rows(rows.order)


def _arange(call: Call, result: int) -> Rows:
    start, _, step = (*(0,) * (len(call.op.args) == 1), *call.op.args, 1)[:3]
    require(start == 0 and type(step) is int and step > 0)
    count = call.count(result)
    return Rows(RowOrder(1, count), RowOrder(1, count * step), "own" if step == 1 else "base")


def _along(call: Call, result: int) -> Rows:
    """The op works along the dimensions that it names, and the batch dimension is none of them."""
    op = call.op
    require(call.rows)
    for value in call.rows:
        require(call.dim(value) not in op.worked_dims(len(call.shape(value))))
    return _some(call) if op.name in ("aten.select", "aten.unbind") else call.aligned(op.reads)


def _some(call: Call) -> Rows:
    return replace(call.rows[call.op.reads[0]], numbers="any")


def _leading(call: Call, result: int) -> Rows:
    """The op treats what lies along dimension 0 of its inputs apart, as a convolution does."""
    inputs = call.op.reads[: 1 if call.op.name in _WITH_WEIGHTS else None]
    require(call.rows and all(v in inputs and call.dim(v) == 0 for v in call.rows))
    require(call.dim(result) == 0 and len(call.shape(call.op.reads[0])) > 1)
    return call.aligned(inputs)


def _matrices(call: Call, result: int) -> Rows:
    """The op works on the last two dimensions."""
    require(call.rows and all((call.dim(v) or 0) < len(call.shape(v)) - 2 for v in call.rows))
    return call.aligned(call.op.reads)


def _lookup(call: Call, result: int) -> Rows:
    """The op looks each element up in a list, which lies along the last dimension of a table."""
    table = call.op.reads[0 if call.op.name == "aten.searchsorted" else -1]
    if table in call.rows and len(call.op.reads) > 1:
        require(
            call.op.name == "aten.searchsorted" and call.dim(table) != len(call.shape(table)) - 1
        )
    require(call.op.target != "aten.isin.Scalar_Tensor")
    return call.aligned(call.op.reads)


def _distances(call: Call, result: int) -> Rows:
    """Between the rows of two matrices. Two batch dimensions in the result were refused before."""
    require(all(call.dim(value) != len(call.shape(value)) - 1 for value in call.rows))
    return call.aligned(call.op.reads)


def _batch_norm(call: Call, result: int) -> Rows:
    """Instance norm comes here too, with the samples folded into the channels."""
    trains = any(argument is True for argument in call.op.args)
    require(call.dim(call.op.reads[0]) == 1 or not trains)
    return call.aligned(call.op.reads)


def _loss(call: Call, result: int) -> Rows:
    """Without a reduction. The losses over classes have those in dimension 1."""
    by_class = "nll" in call.op.name or "multi" in call.op.name
    require(not by_class or all(call.dim(value) == 0 for value in call.rows))
    return call.aligned(call.op.reads)


def _matmul(call: Call, result: int) -> Rows:
    require(call.dim(left := call.op.reads[-2]) != len(call.shape(left)) - 1)
    return call.aligned(call.op.reads)


def _attention(call: Call, result: int) -> Rows:
    require(all((call.dim(value) or 0) < 2 for value in call.rows))
    return call.aligned(call.op.reads)


def _view(call: Call, result: int) -> Rows:
    source = call.op.reads[0]
    if call.op.target == "aten.view.dtype":
        return call.aligned([source])
    rows, (outer, inner, shuffle) = call.rows[source], call.order(source)
    (before, after), (new_before, new_after) = (_around(call, value) for value in (source, result))
    if rows.uniform or (before, after) == (new_before, new_after):
        return rows
    require(before * outer % new_before == 0 and after * inner % new_after == 0)
    order = RowOrder(before * outer // new_before, after * inner // new_after, shuffle)
    return Rows(order, rows.points_to, "base" if rows.numbers == "base" else "any")


def _around(call: Call, value: int) -> tuple[int, int]:
    shape, dim = call.shape(value), call.dim(value) or 0
    return math.prod(shape[:dim]), math.prod(shape[dim + 1 :])  # type: ignore[arg-type, return-value]


def _strided(call: Call, result: int) -> Rows:
    """Each sample's part of the result must lie within its own part of the source."""
    source, (_, sizes, strides, *offset) = call.op.reads[0], call.op.args
    require(call.dim(source) == call.dim(result) == 0 and sizes[0] == call.shape(source)[0])
    inside = (*sizes[1:], *strides, *offset)
    require(not any(isinstance(number, Sym) for number in inside))
    reach = sum((size - 1) * stride for size, stride in zip(sizes[1:], strides[1:], strict=True))
    require(sum(filter(None, offset)) + reach < strides[0] == _around(call, source)[1])
    return call.aligned([source])


def _repeat(call: Call, result: int) -> Rows:
    if (source := call.op.reads[0]) not in call.rows:
        each = call.op.args[1][call.dim(result)]
        require(rows_per_unit(each, call.grain))
        return Rows(RowOrder(1, call.count(result)))
    order, times = call.order(source), call.count(result) // call.count(source)
    return Rows(order._replace(outer=order.outer * times), call.rows[source].points_to)


def _cat(call: Call, result: int) -> Rows:
    if call.op.argument("dim") % len(call.shape(result)) != call.dim(result):
        return call.aligned(call.op.reads)
    require(all(value in call.rows and not call.rows[value].points_to for value in call.op.reads))
    orders = [call.order(value) for value in call.op.reads]
    if len({order[1:] for order in orders}) == 1:
        return Rows(orders[0]._replace(outer=sum(order.outer for order in orders)))
    return Rows(RowOrder(shuffle=tuple(orders)))


def _slice(call: Call, result: int) -> Rows:
    """A range of the batch dimension must hold the same rows of every sample."""
    op, source = call.op, call.op.reads[0]
    require(source in call.rows)
    if op.argument("dim") % len(call.shape(source)) != call.dim(source):
        return _some(call)
    if call.count(result) == call.count(source):
        return call.rows[source]
    outer, inner, shuffle = call.order(source)
    require(not shuffle and not call.rows[source].points_to)
    found = set()
    for units in (3, 5):
        owners = torch.arange(outer * units * inner) // inner % units
        taken = owners[_range(call, result, units)]
        each = int(taken.ne(0).int().argmax())
        require(each and len(taken) == units * call.count(result) and not call.count(result) % each)
        require(taken.equal(torch.arange(len(taken)) // each % units))
        found.add(RowOrder(call.count(result) // each, each))
    require(len(found) == 1)
    return Rows(found.pop())


def _range(call: Call, result: int, units: int) -> slice:
    op = call.op
    if op.name == "aten.slice":
        ends = (op.argument(name) for name in ("start", "end", "step"))
        return slice(*(e.bind(b=units * call.grain) if isinstance(e, Sym) else e for e in ends))
    earlier = op.results[: op.results.index(result)]
    require(all(map(call.count, earlier)))
    start = units * sum(map(call.count, earlier))
    return slice(start, start + units * call.count(result))


def _sort(call: Call, result: int) -> Rows:
    """A router may sort all rows by their experts, and put them back afterwards."""
    source = call.op.reads[0]
    if call.op.argument("dim") % len(call.shape(source)) != call.dim(source):
        return call.aligned([source])
    require(_around(call, source) == (1, 1))
    rows, is_indices = call.rows[source], result == call.op.outputs[1]
    if rows.numbers == "permutation" and is_indices:
        return Rows(rows.points_to, rows.order, "permutation")
    require(not rows.points_to)
    order = RowOrder(shuffle=(call.graph, source))
    return Rows(order, call.order(source), "permutation") if is_indices else Rows(order)


def _indices(call: Call) -> tuple[int | None, list[int]]:
    """The index that picks along the batch dimension of the first operand, and all others."""
    op, table = call.op, call.op.reads[0]
    given: Mapping[int, Any]
    if op.name in ("aten.index", "aten._unsafe_index", "aten.index_put"):
        given = {dim: index for dim, index in enumerate(op.args[1]) if index}
    elif op.name == "aten.embedding":
        given = {0: op.args[1]}
    else:
        given = {op.argument("dim") % max(len(call.shape(table)), 1): op.argument("index")}
    if op.name == "aten.gather" or op.name.startswith("aten.scatter"):  # a short index skips rows
        require(call.dim(table) in (None, call.dim(op.reads[1])))
    picking = given.get(-1 if (dim := call.dim(table)) is None else dim)
    return picking and picking.value, [i.value for i in given.values() if i is not picking]


def _pick(call: Call, result: int) -> Rows:
    table, (picking, others) = call.op.reads[0], _indices(call)
    if picking is None:
        return call.aligned(call.op.reads)
    order = call.pointed(picking, table)
    require(call.aligned(others).order in (None, order))
    return Rows(order, call.rows[table].points_to)


def _put(call: Call, result: int) -> Rows:
    table, (picking, others) = call.op.reads[0], _indices(call)
    require(table in call.rows)
    if picking is None:
        return call.aligned(call.op.reads)
    order, pointer = call.pointed(picking, table), call.rows[picking]
    indices = {leaf.value for leaf in leaves(call.op.args[1:]) if isinstance(leaf, Ref)}
    values = indices - {picking, *others}
    target = call.rows[table].order or pointer.points_to
    if pointer.numbers == "permutation" and any(
        call.rows.get(value, Rows()).numbers == "own" for value in values
    ):
        return Rows(target, pointer.order, "permutation")
    require(call.aligned([*values, *others]).order in (None, order or pointer.order))
    return Rows(target)


def _write_slice(call: Call, result: int) -> Rows:
    require(call.op.reads[0] in call.rows)
    dim = call.op.argument("dim") % len(call.shape(result))
    is_whole = call.count(call.op.reads[1]) == call.count(result)
    require(dim != call.dim(result) or is_whole)
    return call.aligned(call.op.reads)


def _bags(call: Call, result: int) -> Rows:
    _, indices, offsets, *weights = call.op.reads
    require(result == call.op.outputs[0] and {indices, offsets} <= call.rows.keys())
    call.aligned([indices, *weights])
    return Rows(call.pointed(offsets, indices))


def _dispatch(call: Call, result: int) -> Rows:
    call.aligned(call.op.reads)
    return Rows(RowOrder(shuffle="by expert"))


def _by_expert(call: Call, result: int) -> Rows:
    """The counts of a grouped matmul, or of the rows that repeat each expert's bias, only say
    where each expert's rows lie."""
    rows = call.aligned(call.op.reads)
    require(rows.order is None or rows.order.shuffle)
    return rows


def _combine(call: Call, result: int) -> Rows:
    rows, order, gates = call.op.reads
    call.aligned([rows, order])
    return call.aligned([gates])


_RULES: dict[SampleRule, Callable[[Call, int], Rows]] = {
    "unknown": _unknown,
    "each": _each,
    "fill": lambda call, result: Rows(uniform=True),
    "arange": _arange,
    "along": _along,
    "leading": _leading,
    "matrices": _matrices,
    "lookup": _lookup,
    "distances": _distances,
    "batch_norm": _batch_norm,
    "loss": _loss,
    "matmul": _matmul,
    "attention": _attention,
    "view": _view,
    "strided": _strided,
    "repeat": _repeat,
    "cat": _cat,
    "slice": _slice,
    "sort": _sort,
    "pick": _pick,
    "put": _put,
    "write_slice": _write_slice,
    "bags": _bags,
    "dispatch": _dispatch,
    "by_expert": _by_expert,
    "combine": _combine,
}
