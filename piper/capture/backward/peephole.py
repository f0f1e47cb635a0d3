"""Simplify a kernel: drop redundant views, and merge neighbouring ops into one."""

from collections import Counter
from dataclasses import replace

from piper.capture.recorder import VIEW
from piper.ir.kernels.graph import Graph, Op, Ref
from piper.ir.kernels.kernel import Kernel

_TRANSPOSE = "aten.t.default"


def tightened(kernel: Kernel) -> Kernel:
    """The same results from the same inputs, in fewer ops."""
    graph, specs, bases = kernel.graph, dict(kernel.graph.specs), dict(kernel.bases)
    ops = _live(_with_fewer_views(graph, bases), graph.outputs)
    ops = _live(_with_fewer_passes(ops, graph), graph.outputs)
    ops = _live(_with_fused_sums(ops, graph), graph.outputs)
    made = {value for op in ops for value in op.results}
    return Kernel(
        Graph(graph.inputs, tuple(ops), graph.outputs, specs),
        {value: base for value, base in bases.items() if value in made},
        kernel.accumulators,
    )


def _with_fewer_views(graph: Graph, bases: dict[int, int]) -> list[Op]:
    same: dict[int, int] = {}
    makers: dict[int, Op] = {}
    taken: dict[object, int] = {}
    ops = []

    def renamed(leaf: object) -> object:
        return Ref(same[leaf.value]) if isinstance(leaf, Ref) and leaf.value in same else leaf

    for op in graph.ops:
        if not same.keys().isdisjoint(op.reads):
            op = op.mapped(renamed)
        if not op.many and op.results and (result := op.results[0]) in bases:
            inner = makers.get(op.reads[0])
            if inner and op.target == inner.target == VIEW:
                op = replace(op, args=(inner.args[0], *op.args[1:]))
            call = (op.target, op.args, op.kwargs)
            equal = taken.get(call, _unchanged(op, inner, graph))
            if equal is not None and result not in graph.outputs:
                same[result] = equal
                continue
            makers[result], taken[call] = op, result
        ops.append(op)
    return ops


def _unchanged(view: Op, inner: Op | None, graph: Graph) -> int | None:
    """The earlier value that `view` is identical to, if any."""
    source = view.reads[0]
    if inner and view.target == inner.target == _TRANSPOSE:
        return inner.reads[0]
    if view.traits.keeps_order and graph.specs[source] == graph.specs[view.results[0]]:
        return source
    if view.name == "aten.permute" and view.args[1] == tuple(range(len(view.args[1]))):
        return source
    return None


def _with_fewer_passes(ops: list[Op], graph: Graph) -> list[Op]:
    """Fold an add into the matmul or permutation beside it, and a cat into `gated_backward`."""
    readers = Counter([*graph.outputs, *(value for op in ops for value in op.reads)])
    makers: dict[int, Op] = {}

    def sole_maker(value: int) -> Op | None:
        """The op behind a value that nothing else reads."""
        op = makers.get(value) if readers[value] == 1 else None
        return sole_maker(op.reads[0]) if op and op.target == VIEW else op

    changed = []
    for op in ops:
        if op.name in ("aten.add", "aten.cat") and len(op.reads) == 2 and not op.kwargs:
            (first, second), specs = map(sole_maker, op.reads), [graph.specs[v] for v in op.reads]
            if first and second and specs[0] == specs[1]:
                op = _in_one_pass(op, first, second, len(specs[0].shape))
        elif op.name == "piper.permute_rows" and (total := sole_maker(op.reads[0])):
            alike = [graph.specs[value] for value in total.reads] == [graph.specs[op.reads[0]]] * 2
            matrices = alike and len(graph.specs[op.reads[0]].shape) == 2
            if total.target == "aten.add.Tensor" and matrices and not total.kwargs:
                op = replace(op, target="piper.permute_sum.default", args=(*total.args, op.args[1]))
        makers.update(dict.fromkeys(op.results, op))
        changed.append(op)
    return changed


def _in_one_pass(op: Op, first: Op, second: Op, dims: int) -> Op:
    if op.name == "aten.cat":
        joins = first.name == "piper.gated_backward" and op.reads == first.results
        if joins and op.argument("dim") in (-1, dims - 1):
            return replace(op, target="piper.gated_backward_joined.default", args=first.args)
    elif first.name in ("aten.mm", "piper.add_mm") and second.name == "aten.mm":
        return replace(op, target="piper.add_mm.default", args=(op.args[0], *second.args))
    return op


def _with_fused_sums(ops: list[Op], graph: Graph) -> list[Op]:
    """x + a * b in one pass, where nothing else reads a * b."""
    readers = Counter([*graph.outputs, *(value for op in ops for value in op.reads)])
    fused = list(ops)
    for at, op in enumerate(ops[1:], 1):
        mul = ops[at - 1]
        if (op.target, mul.target) != ("aten.add.Tensor", "aten.mul.Tensor") or op.kwargs:
            continue
        values = [*op.reads, *mul.reads]
        dtypes = {graph.specs[value].dtype for value in values}
        plain = len(values) == 4 and len(dtypes) == 1 and dtypes.pop().is_floating_point
        on_device = all(graph.specs[value].shape for value in values)
        if plain and on_device and mul.results[0] in op.reads and readers[mul.results[0]] == 1:
            (other,) = (arg for arg in op.args if arg.value != mul.results[0])
            fused[at] = replace(op, target="aten.addcmul.default", args=(other, *mul.args))
    return fused


def _live(ops: list[Op], outputs: tuple[int, ...]) -> list[Op]:
    wanted, kept = set(outputs), []
    for op in reversed(ops):
        if not op.results or not wanted.isdisjoint(op.results):
            kept.append(op)
            wanted.update(op.reads)
    return kept[::-1]
