"""Which sample each row of a tensor belongs to.

The batch size is the only symbol, so a tensor's *batch dimension* is the one whose size is
symbolic.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from piper.ir.kernels.graph import Graph, Op, Size, Spec, Sym

# A size must be proportional to the batch at each of these numbers of samples.
_TRIED = (1, 2, 3, 1009)
_MEAN, _SUM = 1, 2  # ATen's codes for a loss's reduction


class MixesError(Exception):
    """The op lets one sample affect another, or no rule says that it does not."""


class RowOrder(NamedTuple):
    """The batch dimension is `outer` blocks, in each of which every sample has `inner` rows.

    With a `shuffle`, the rows of a block lie in an order that only the op so named knows.
    """

    outer: int = 1
    inner: int = 1
    shuffle: Hashable = None


@dataclass(frozen=True)
class Rows:
    """`order` is None if the rows are all alike, as zeros are, and so suit any order. If they are
    `uniform`, so are all their elements.

    The values may be numbers of rows, each of a row of its own sample in a tensor whose order is
    `points_to`. They are "own" if each is its own position, a "permutation" if each occurs once,
    and a "base" if an offset within the sample may yet be added.
    """

    order: RowOrder | None = None
    points_to: RowOrder | None = None
    numbers: Literal["own", "permutation", "base", "any"] = "any"
    uniform: bool = False


def rows_per_unit(size: Size, grain: int) -> int | None:
    """The rows for each `grain` samples, if `size` is proportional to the batch."""
    if not isinstance(size, Sym):
        return None
    try:
        each = size.bind(b=grain)
    except ZeroDivisionError:  # as in `reshape(-1, b // 2)` with one sample
        return None
    return each if each > 0 and all(size.bind(b=grain * n) == each * n for n in _TRIED) else None


def batch_dims(spec: Spec) -> list[int]:
    return [dim for dim, size in enumerate(spec.shape) if isinstance(size, Sym)]


class Call:
    """An op of `graph`, and the `rows` of those of its operands that have a batch dimension."""

    def __init__(self, graph: Graph, op: Op, rows: Mapping[int, Rows], grain: int) -> None:
        self.graph, self.op, self.rows, self.grain = graph, op, rows, grain

    def pooling(self, zeros: Iterable[int]) -> Literal["sum", "mean"] | None:
        """How a result with no batch dimension is linear in the samples' own results, if it is.

        `zeros` are the operands that hold nothing else.
        """
        op, rule = self.op, self.op.traits.samples
        try:
            self.aligned(self.rows)
        except MixesError:
            return None
        if rule == "dispatch" or op.name in ("aten.sum", "aten.count_nonzero", "aten.nansum"):
            return "sum"
        if rule == "matmul" and len(op.reads) == 2 and {*op.reads} == {*self.rows}:
            return "sum"
        if op.name == "aten.histc" and op.argument("min") != op.argument("max"):
            return "sum"
        accumulates = op.name == "aten.index_put" and op.argument("accumulate")
        if op.name in ("aten.scatter_add", "aten.index_add") or accumulates:
            return "sum" if op.reads[0] in zeros else None
        if rule == "loss" and "nll" not in op.name:  # whose mean is over its own count of targets
            return {_MEAN: "mean", _SUM: "sum"}.get(op.argument("reduction"))  # type: ignore[return-value]
        return "mean" if op.name == "aten.mean" else None

    def shape(self, value: int) -> tuple[Size, ...]:
        return self.graph.specs[value].shape

    def dim(self, value: int) -> int | None:
        return next(iter(batch_dims(self.graph.specs[value])), None)

    def count(self, value: int) -> int:
        """A value's rows for each sample, or 0."""
        dim = self.dim(value)
        return 0 if dim is None else rows_per_unit(self.shape(value)[dim], self.grain) or 0

    def order(self, value: int) -> RowOrder:
        return self.rows[value].order or RowOrder(1, self.count(value))

    def aligned(self, values: Iterable[int]) -> Rows:
        """The rows of a result that pairs those of `values`, none of which may number rows."""
        rows = [self.rows[value] for value in values if value in self.rows]
        orders = {each.order for each in rows} - {None}
        require(len(orders) <= 1 and not any(each.points_to for each in rows))
        return Rows(next(iter(orders), None))

    def pointed(self, index: int, table: int) -> RowOrder | None:
        """The order of `index`, each of whose values must number a row of its sample in `table`."""
        pointer, order = self.rows.get(index, Rows()), self.rows[table].order
        if pointer.numbers == "own" and self.count(index) == self.count(table):
            return order
        require(pointer.points_to and order in (None, pointer.points_to))
        return pointer.order


def require(condition: object) -> None:
    if not condition:
        raise MixesError
