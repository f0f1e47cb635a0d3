"""How ops act on tensors that are divided among ranks.

An op's traits name its rule. The rule writes one rank's op and returns True, or returns False if
the op cannot run on those layouts without communication.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from piper.capture.recorder import VIEW
from piper.errors import InputError
from piper.ir.bucket import Cut
from piper.ir.kernels.functions import Function, is_linear
from piper.ir.kernels.graph import RANK, Graph, Op, Ref, Spec
from piper.ir.kernels.traits import ShardingRule
from piper.lowering.sharding.divider import Divider, Held, StuckError, moved_dim, swapped

_EXPAND = "aten.expand.default"
_ALSO_ON_WHOLE = ("matmul", "embedding", "own_backward")


def propagate(d: Divider) -> Graph:
    """Follow the divider's graph op by op. An op with no rule is never guessed at."""
    for op in d.graph.ops:
        rule = op.traits.sharding
        divided = [value for value in op.reads if d.layouts[value] is not Held.WHOLE]
        starts = rule in _ALSO_ON_WHOLE or (rule == "attention" and d.cuts_heads)
        if rule == "new" or not (divided or starts):
            d.emit(op, Held.WHOLE)
        elif rule == "none" or not RULES[rule](d, op):
            raise StuckError(op, divided)
    return d.local_graph()


def _pointwise(d: Divider, op: Op) -> bool:
    cuts = [(v, cut) for v in op.reads if isinstance(cut := d.layouts[v], Cut)]
    if not cuts:
        return _linear(d, op)
    dims = len(d.shape(op.results[0]))
    cut = Cut(cuts[0][1].dim + dims - len(d.shape(cuts[0][0])), cuts[0][1].outer)
    local = d.aligned(op, op.reads, cut, dims)
    return local is not None and d.emit(local, cut)


def _linear(d: Divider, op: Op) -> bool:
    """An op that is linear in a partial sum gives a partial sum, and needs no all-reduce yet."""
    layouts = [d.layouts[value] for value in op.reads]
    if (
        not {*layouts} <= {Held.SUM, Held.WHOLE}
        or not d.specs[op.results[0]].dtype.is_floating_point
    ):
        return False
    if op.name == "aten.native_dropout":
        return d.emit(op, Held.SUM, Held.WHOLE)
    if op.name == "aten.add" and len(layouts) == 2:
        # A bias may join the sum. A residual may only inside a divided region, which ends in an
        # all-reduce. Elsewhere the sum would never be taken.
        whole = [v for v in op.reads if d.layouts[v] is Held.WHOLE]
        small = [v for v in whole if d.cuts_heads or len(d.shape(v)) <= 1]
        local = swapped(op, {value: d.as_sum(value) for value in small})
        return (
            local is not None
            and len(small) == layouts.count(Held.WHOLE)
            and d.emit(local, Held.SUM)
        )
    scales = op.name == "aten.mul" or (
        op.target in ("aten.div.Tensor", "aten.div.Scalar")
        and op.args[0] == Ref(op.reads[0])
        and layouts[0] is Held.SUM
    )
    copies = op.name in ("aten.clone", "aten.alias", "aten.detach", "aten._to_copy", "aten.neg")
    return (scales or copies) and layouts.count(Held.SUM) == 1 and d.emit(op, Held.SUM)


def _select(d: Divider, op: Op) -> bool:
    table, index = op.reads
    cut = d.layouts[table]
    if not isinstance(cut, Cut) or d.layouts[index] is not Held.WHOLE:
        return False
    return cut.dim not in op.worked_dims(len(d.shape(table))) and d.emit(op, cut)


def _rearranged(d: Divider, op: Op) -> bool:
    cut, before, after = d.layouts[op.reads[0]], d.shape(op.reads[0]), d.shape(op.results[0])
    if not isinstance(cut, Cut):
        return cut is Held.SUM and op.target != "aten.view.dtype" and d.emit(op, cut)
    if op.name == "aten.expand":
        return d.emit(op, Cut(cut.dim + len(after) - len(before), cut.outer))
    if op.name != "aten.view":
        return d.emit(op, Cut(moved_dim(op, cut.dim, len(before)), cut.outer))
    blocks = math.prod(before[: cut.dim]) * cut.outer
    for dim in range(len(after)):
        outer, rest = divmod(blocks, math.prod(after[:dim]))
        if outer and not rest and after[dim] % (outer * d.ranks) == 0:
            return op.target == VIEW and d.emit(op, Cut(dim, outer))
    return False


def _along(d: Divider, op: Op) -> bool:
    """An op that works along some dimensions may have any other dimension cut."""
    cut = next((c for v in op.reads if isinstance(c := d.layouts[v], Cut)), None)
    dims = len(d.shape(op.reads[0]))
    if cut is None:
        return False
    worked = op.worked_dims(dims)
    if cut.dim in worked:
        return d.emit(op, Held.SUM) if op.name == "aten.sum" else _split_blocks(d, op, cut)
    local = d.aligned(op, op.reads, cut, dims)
    lost = len(d.shape(op.results[0])) < dims
    return local is not None and d.emit(
        local, Cut(cut.dim - lost * sum(w < cut.dim for w in worked), cut.outer)
    )


def _split_blocks(d: Divider, op: Op, cut: Cut) -> bool:
    """Split a fused projection, such as QKV, into its parts, each of which stays cut."""
    block = d.shape(op.reads[0])[cut.dim] // cut.outer
    sizes = [d.shape(value)[cut.dim] for value in op.results] if "split" in op.name else []
    if sizes and not any(size % block for size in sizes):
        args = (op.args[0], tuple(size // d.ranks for size in sizes), cut.dim)
        local = replace(op, target="aten.split_with_sizes.default", args=args, kwargs=())
        return d.emit(local, *(Cut(cut.dim, size // block) for size in sizes))
    if op.name == "aten.slice" and op.argument("step") == 1:
        start, stop, _ = slice(op.argument("start"), op.argument("end")).indices(block * cut.outer)
        if start < stop and not start % block and not stop % block:
            args = (op.args[0], cut.dim, start // d.ranks, stop // d.ranks)  # type: ignore[assignment]
            return d.emit(replace(op, args=args, kwargs=()), Cut(cut.dim, (stop - start) // block))
    elif op.name == "aten.slice":
        # Interleaved parts, such as gpt-oss's gate and up, are taken from each rank's own columns.
        step, size = op.argument("step"), block * cut.outer
        start, stop, _ = slice(op.argument("start"), op.argument("end")).indices(size)
        if start < step and stop == size and not block // d.ranks % step:
            local = replace(op, args=(op.args[0], cut.dim, start, size // d.ranks, step), kwargs=())
            return d.emit(local, cut)
    return False


def _stack(d: Divider, op: Op) -> bool:
    cut, dims = d.layouts[op.reads[0]], len(d.shape(op.reads[0]))
    if not isinstance(cut, Cut) or any(d.layouts[value] != cut for value in op.reads):
        return False
    return d.emit(op, Cut(cut.dim + (op.argument("dim") % (dims + 1) <= cut.dim), cut.outer))


def _matmul(d: Divider, op: Op) -> bool:
    """Cutting the weight's columns divides the result. Cutting the inner dimension leaves a sum."""
    if op.traits.flops == "grouped_matmul":
        bias, (left, right, counts) = [], op.reads
        if d.layouts[counts] is not Held.WHOLE:
            return False
    else:
        *bias, left, right = op.reads
    last, inner = len(d.shape(left)) - 1, len(d.shape(right)) - 2
    first, second = d.layouts[left], d.layouts[right]
    local: Op | None = op
    if isinstance(first, Cut) and first.dim == last:
        local = swapped(op, {right: d.as_cut(right, Cut(inner, first.outer))})
        if local is None or any(d.layouts[value] is not Held.WHOLE for value in bias):
            return False
        local = swapped(local, {value: d.as_sum(value) for value in bias})
        return local is not None and d.emit(local, Held.SUM)
    if op.traits.batched and (cut := first if isinstance(first, Cut) else second) != Held.WHOLE:
        if not isinstance(cut, Cut) or cut.dim:
            return False
        local = d.aligned(op, op.reads, cut, 3)
    elif first is Held.WHOLE and isinstance(second, Cut) and second.dim == inner + 1:
        local = d.aligned(op, bias, cut := Cut(last, second.outer), last + 1)
    elif isinstance(first, Cut) and second is Held.WHOLE:
        local = d.aligned(op, bias, cut := first, last + 1)
    elif first is Held.SUM and second is Held.WHOLE and not bias:
        cut = Held.SUM
    elif all(d.layouts[value] is Held.WHOLE for value in op.reads):
        d.open(right, inner + 1)
        cut = Held.WHOLE
    else:
        return False
    return local is not None and d.emit(local, cut)


def _attention(d: Divider, op: Op) -> bool:
    (query, key, value), mask = op.reads[:3], op.args[3]
    heads, kv_heads = Cut(1), d.shape(key)[1]
    if kv_heads % d.ranks and d.ranks % kv_heads:
        if d.shape(query)[1] % d.ranks or {d.layouts[key], d.layouts[value]} != {Held.WHOLE}:
            return False
        times = math.lcm(kv_heads, d.ranks) // kv_heads
        key, value = (_repeated_heads(d, v, times) for v in (key, value))
        op = replace(op, args=(op.args[0], Ref(key), Ref(value), *op.args[3:]))
    shared = (
        d.shape(key)[1] if d.shape(key)[1] < d.ranks and d.ranks % d.shape(key)[1] == 0 else None
    )
    swaps = {query: d.as_cut(query, heads), **{v: d.as_cut(v, heads, shared) for v in (key, value)}}
    local = swapped(op, swaps)
    local = local and d.aligned(local, [] if mask is None else [mask.value], heads, 4)
    if op.args[4] is not None:
        d.seed_by_rank(op.args[4].value)
    return local is not None and d.emit(local, heads)


def _repeated_heads(d: Divider, value: int, times: int) -> int:
    """Repeat each key or value head, so that their number divides among the ranks."""
    (batch, heads, *rest), dtype = d.shape(value), d.specs[value].dtype
    for target, middle in ((VIEW, (heads, 1)), (_EXPAND, (heads, times)), (VIEW, (heads * times,))):
        shape = (batch, *middle, *rest)
        value = d.new(Op(target, (Ref(value), shape)), Spec(shape, dtype))
    return value


def _embedding(d: Divider, op: Op) -> bool:
    table, ids = op.reads
    if d.layouts[ids] is not Held.WHOLE:
        return False
    if d.layouts[table] is Held.WHOLE:
        d.open(table, 0)
        return d.emit(op, Held.WHOLE)
    if d.layouts[table] != Cut(0) or op.argument("scale_grad_by_freq"):
        return False
    args = (*op.args[:2], RANK, op.argument("padding_idx"))
    return d.emit(
        replace(op, target="piper.embedding_part.default", args=args, kwargs=()), Held.SUM
    )


def _token_scores(d: Divider, op: Op) -> bool:
    logits, targets = op.reads
    cut = d.layouts[logits]
    if cut == Cut(1) and d.layouts[targets] is Held.WHOLE:
        return d.emit(replace(op, args=(*op.args[:2], RANK)), Held.LOG_SUM, Held.SUM)
    if not isinstance(cut, Cut) or cut.dim:
        return False
    local = d.aligned(op, [targets], cut, 1)
    return local is not None and d.emit(local, cut)


def _dispatch(d: Divider, op: Op) -> bool:
    tokens, choice = (d.layouts[value] for value in op.reads)
    by_token = isinstance(tokens, Cut) and tokens.dim == 0 and tokens == choice
    return d.routes_locally and by_token and d.emit(op, Held.ROWS, Held.SUM, Held.ROWS)


def _combine(d: Divider, op: Op) -> bool:
    rows, order, gates = (d.layouts[value] for value in op.reads)
    if rows is order is Held.ROWS and isinstance(gates, Cut) and gates.dim == 0:
        return d.emit(op, gates)
    return (rows, order, gates) == (Held.SUM, Held.WHOLE, Held.WHOLE) and d.emit(op, Held.SUM)


def _arriving_gradient(d: Divider, op: Op) -> bool:
    """A part gets its own gradient, and each term of a sum gets the sum's."""
    held = d.layouts[op.reads[0]]
    return (
        d.emit(op, held) if isinstance(held, Cut) else held is Held.SUM and d.emit(op, Held.WHOLE)
    )


def _own_backward(d: Divider, op: Op) -> bool:
    """Each input must get its gradient as the ranks hold it: that of a whole input as a sum."""
    function = Function.of(op)
    layouts = [d.layouts[value] for value in function.results]
    if Held.WHOLE in layouts:
        if any(d.layouts[value] is not Held.WHOLE for value in op.reads):
            return False
        if not is_linear(d.graph, function):
            raise InputError(
                "The backward of the model's torch.autograd.Function is not linear in its "
                "gradient, of which each device would have only a term. Set tp = 1 and cp = 1, "
                "or apply the function where the tensor is divided, as inside an MLP."
            )
        return d.emit(op, Held.WHOLE)
    gradients: list[int | None] = []
    for given, gradient in zip(function.inputs, function.gradients, strict=True):
        held, found = d.layouts[given], d.layouts[gradient]
        if isinstance(held, Cut):
            gradients.append(d.as_cut(gradient, held))
        elif held is found is Held.WHOLE:
            gradients.append(d.as_sum(gradient))
        else:
            gradients.append(gradient if {held, found} == {Held.WHOLE, Held.SUM} else None)
    refs = tuple(Ref(value) for value in gradients if value is not None)
    return None not in gradients and d.emit(replace(op, args=(*op.args[:3], refs)), *layouts)


RULES: dict[ShardingRule, Callable[[Divider, Op], bool]] = {
    "pointwise": _pointwise,
    "rearrange": _rearranged,
    "along": _along,
    "stack": _stack,
    "matmul": _matmul,
    "embedding": _embedding,
    "attention": _attention,
    "token_scores": _token_scores,
    "dispatch": _dispatch,
    "combine": _combine,
    "select": _select,
    "arriving_gradient": _arriving_gradient,
    "own_backward": _own_backward,
}
