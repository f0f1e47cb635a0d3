"""Graphs: lists of ATen and Piper ops over numbered values."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from piper.ir.kernels.traits import Traits, overload, traits_of


@dataclass(frozen=True, slots=True)
class Sym:
    """A number that is known later than its graph, as a Python expression.

    `b` is the number of samples in a microbatch, and is bound at compile time. `n` is the number
    of rows routed to a device's experts, `r` its tensor-parallel rank and `c` its context-parallel
    rank; the worker binds those.
    """

    expr: str

    def bind(self, **symbols: int) -> Any:
        return eval(_compiled(self.expr), {"math": math, "torch": torch}, symbols)


@functools.cache
def _compiled(expr: str) -> Any:
    return compile(expr, "<size>", "eval")


def _bound(leaf: Any, **symbols: int) -> Any:
    return leaf.bind(**symbols) if isinstance(leaf, Sym) else leaf


Size = int | Sym
RANK, CONTEXT_RANK = Sym("r"), Sym("c")


class Ranks(NamedTuple):
    """What a worker binds `r` and `c` to."""

    r: int = 0
    c: int = 0


@functools.lru_cache(maxsize=1 << 14)
def _numel(shape: tuple[Size, ...], rows: int) -> int:
    return math.prod(_bound(size, n=rows) for size in shape)


@dataclass(frozen=True, slots=True)
class Spec:
    """The shape and type of a tensor."""

    shape: tuple[Size, ...]
    dtype: torch.dtype

    def sizes(self, rows: int = 0) -> tuple[int, ...]:
        """The shape when `rows` rows are routed to the device's experts."""
        return tuple(size.bind(n=rows) if isinstance(size, Sym) else size for size in self.shape)

    def numel(self, rows: int = 0) -> int:
        return _numel(self.shape, rows)

    def nbytes(self, rows: int = 0) -> int:
        return self.numel(rows) * self.dtype.itemsize

    def on_meta(self, rows: int = 0) -> torch.Tensor:
        return torch.empty(self.sizes(rows), dtype=self.dtype, device="meta")

    def for_samples(self, samples: int) -> "Spec":
        return Spec(tuple(_bound(size, b=samples) for size in self.shape), self.dtype)


@dataclass(frozen=True, slots=True)
class Ref:
    """An argument that is a value of the graph."""

    value: int


@dataclass(frozen=True, slots=True)
class Here:
    """An argument that is the device on which the graph runs."""


@dataclass(frozen=True, slots=True)
class Op:
    """One call. `target` is a path under `torch.ops`, such as `aten.mm.default`.

    Lists among the arguments are held as tuples. An op that returns a sequence has `many` set, and
    None for each result that is absent. A random op has a `seed`, unique in its chunk; its draws
    differ between ranks only by the symbols in `seed_by`.

    While lowering divides a graph, an op with `across` stands for communication among
    context-parallel ranks. No kernel has one.
    """

    target: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    outputs: tuple[int | None, ...] = ()
    many: bool = False
    seed: int | None = None
    seed_by: frozenset[Sym] = frozenset()
    across: int | None = None

    @property
    def name(self) -> str:
        """The target without its overload, such as `aten.mm`."""
        return self.target.rpartition(".")[0]

    @property
    def traits(self) -> Traits:
        return traits_of(self.target)

    @property
    def reads(self) -> list[int]:
        return [leaf.value for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Ref)]

    @property
    def results(self) -> list[int]:
        return [value for value in self.outputs if value is not None]

    def argument(self, name: str) -> Any:
        """The argument that the op's schema calls `name`, or its default."""
        for position, formal in enumerate(overload(self.target)._schema.arguments):
            if formal.name == name:
                if position < len(self.args):
                    return self.args[position]
                return dict(self.kwargs).get(name, formal.default_value)
        raise KeyError(f"{self.target} has no argument {name}")

    def worked_dims(self, dims: int) -> list[int]:
        """The dimensions along which the op mixes or picks values, of an operand with `dims`."""
        if self.name == "aten.native_layer_norm":
            return list(range(dims - len(self.args[1]), dims))
        if self.name == "aten.constant_pad_nd":
            return sorted({dims - 1 - at // 2 for at, pad in enumerate(self.args[1]) if pad != 0})
        if self.name.startswith("piper."):
            return [dims - 1]
        if self.name == "aten.diagonal":
            return [self.argument(name) % dims for name in ("dim1", "dim2")]
        formals = (formal.name for formal in overload(self.target)._schema.arguments)
        named = next((self.argument(n) for n in formals if n in ("dim", "dims", "dimension")), None)
        return [dim % dims for dim in ([named] if isinstance(named, int) else named or range(dims))]

    def mapped(self, change: Callable[[Any], Any]) -> "Op":
        """This op with `change` applied to each leaf of its arguments."""
        kwargs = tuple((key, map_leaves(change, value)) for key, value in self.kwargs)
        return replace(self, args=map_leaves(change, self.args), kwargs=kwargs)

    def arguments(
        self, tensors: Mapping[int, torch.Tensor], device: str, **symbols: int
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of a real call on `tensors`."""

        def real(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return tensors[leaf.value]
            return torch.device(device) if isinstance(leaf, Here) else _bound(leaf, **symbols)

        return map_leaves(real, self.args), {key: map_leaves(real, v) for key, v in self.kwargs}


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in running order. Graphs compare by identity: equal chunks share one graph."""

    inputs: tuple[int, ...]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    specs: Mapping[int, Spec]


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


def map_leaves(change: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, tuple | list):
        return tuple(map_leaves(change, item) for item in argument)
    return change(argument)


def ancestors(ops: Iterable[Op], values: Iterable[int], given: Iterable[int] = ()) -> list[Op]:
    """The ops, in order, that compute `values` when the values `given` are at hand."""
    have = set(given)
    wanted = set(values) - have
    kept = []
    for op in reversed(list(ops)):
        if not wanted.isdisjoint(op.outputs):
            kept.append(op)
            wanted.update(value for value in op.reads if value not in have)
    return kept[::-1]


def subgraph(ops: Iterable[Op], outputs: Iterable[int], specs: Mapping[int, Spec]) -> Graph:
    """The graph of `ops`. Its inputs are the values that it needs and does not make, in order."""
    ops, outputs = tuple(ops), tuple(outputs)
    made = {value for op in ops for value in op.results}
    inputs = sorted({*(value for op in ops for value in op.reads), *outputs} - made)
    return Graph(tuple(inputs), ops, outputs, {v: specs[v] for v in (*inputs, *sorted(made))})


@functools.lru_cache(maxsize=4096)
def bind_samples(graph: Graph, samples: int) -> Graph:
    """`graph` for a microbatch of `samples` samples."""
    bind = functools.partial(_bound, b=samples)
    specs = {value: spec.for_samples(samples) for value, spec in graph.specs.items()}
    return Graph(graph.inputs, tuple(op.mapped(bind) for op in graph.ops), graph.outputs, specs)
