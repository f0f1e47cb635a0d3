"""Walk a graph in order, and let rules put other ops in the place of each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from piper.capture.recorder import VIEW
from piper.ir.kernels.graph import Graph, Op, Ref, Size, Spec, ancestors

_CAST = "aten._to_copy.default"


class Rewriter:
    """The ops so far. A rule looks back through them, and adds the ops that replace one."""

    def __init__(self, graph: Graph, learnt: frozenset[int]) -> None:
        self.specs, self.learnt = dict(graph.specs), set(learnt)
        self.ops: list[Op] = []
        self._makers: dict[int, Op] = {}

    def spec(self, value: Ref) -> Spec:
        return self.specs[value.value]

    def origin(self, value: Any) -> Any:
        """`value`, looking past views that show all of a tensor as it is."""
        while isinstance(value, Ref) and (op := self._makers.get(value.value)):
            if not op.traits.keeps_order or self.spec(op.args[0]) != self.spec(value):
                break
            value = op.args[0]
        return value

    def maker(self, value: Any, *targets: str) -> Op | None:
        """The op that makes `value`, if it is one of `targets`, which leave out `aten.`."""
        value = self.origin(value)
        op = self._makers.get(value.value) if isinstance(value, Ref) else None
        return op if op and op.target.removeprefix("aten.") in targets else None

    def operands(self, value: Any, name: str) -> Iterator[tuple[Any, Any]]:
        """If `value` is a plain `add` or `mul`, its two operands, in both orders."""
        op = self.maker(value, f"{name}.Tensor", f"{name}.Scalar")
        if op and len(op.args) == 2 and not op.kwargs:
            left, right = map(self.origin, op.args)
            yield from ((left, right), (right, left))

    def uncast(self, value: Any) -> Any:
        """What `value` is a cast of, or else itself."""
        op = self.maker(value, "_to_copy.default")
        return self.origin(op.args[0] if op else value)

    def is_last(self, dim: int, value: Ref) -> bool:
        return dim in (-1, len(self.spec(value).shape) - 1)

    def add(self, op: Op) -> None:
        self.ops.append(op)
        self._makers.update(dict.fromkeys(op.results, op))
        if op.name != "aten.detach" and not self.learnt.isdisjoint(op.reads):
            dtypes = {value: self.specs[value].dtype for value in op.results}
            self.learnt.update(v for v, t in dtypes.items() if t.is_floating_point or t.is_complex)

    def emit_many(self, op: Op, *specs: Spec) -> list[Ref]:
        """Add `op`, with new values as its results."""
        values = tuple(range(first := max(self.specs) + 1, first + len(specs)))
        self.specs.update(zip(values, specs, strict=True))
        self.add(replace(op, outputs=values))
        return [*map(Ref, values)]

    def emit(self, target: str, args: tuple[Any, ...], spec: Spec, **kwargs: Any) -> Ref:
        return self.emit_many(Op(target, args, tuple(kwargs.items())), spec)[0]

    def viewed(self, value: Ref, shape: tuple[Size, ...]) -> Ref:
        return self.emit(VIEW, (value, shape), Spec(shape, self.spec(value).dtype))

    def cast(self, value: Ref, dtype: torch.dtype) -> Ref:
        spec = self.spec(value)
        if spec.dtype == dtype:
            return value
        return self.emit(_CAST, (value,), Spec(spec.shape, dtype), dtype=dtype)


# A rule gives the values that stand for an op's results, or None if it does not apply.
Rule = Callable[[Rewriter, Op], Sequence[Ref] | None]


def rewritten(graph: Graph, learnt: frozenset[int], rules: Sequence[Rule]) -> Graph:
    """Each op goes to the first rule that applies. Ops that are no longer needed are dropped."""
    rewriter = Rewriter(graph, learnt)
    renamed: dict[int, Ref] = {}
    for op in graph.ops:
        if not renamed.keys().isdisjoint(op.reads):
            op = op.mapped(lambda a: renamed.get(a.value, a) if isinstance(a, Ref) else a)
        rewriter.add(op)
        found = next(filter(None, (rule(rewriter, op) for rule in rules)), ())
        renamed.update(zip(op.results, found, strict=False))
    outputs = tuple(renamed.get(value, Ref(value)).value for value in graph.outputs)
    return Graph(graph.inputs, tuple(ancestors(rewriter.ops, outputs)), outputs, rewriter.specs)


def whole_slice(r: Rewriter, op: Op) -> list[Ref] | None:
    """Drop a slice of a whole tensor, whose backward pass would fill a tensor and copy to it."""
    if op.name != "aten.slice" or r.spec(op.args[0]) != r.spec(result(op)):
        return None
    return [r.emit("aten.alias.default", op.args[:1], r.spec(result(op)))]


def result(op: Op) -> Ref:
    return Ref(op.results[0])


def is_widened(narrow: Spec, wide: Spec) -> bool:
    return narrow.dtype in (torch.bfloat16, torch.float16) and wide.dtype == torch.float32
