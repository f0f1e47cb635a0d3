"""Casts to fp32 that a kernel makes in its registers, so that no wide copy is written or saved."""

from dataclasses import replace

from piper.capture.patterns.rewriting import Rewriter, is_widened, result
from piper.ir.kernels.graph import Op, Ref, Spec

# Ops that change no value, so that a cast may as well follow them.
_MOVES = (
    "alias.default", "clone.default", "permute.default", "slice.Tensor", "t.default",
    "transpose.int", "view.default",
)  # fmt: skip


def narrow_logits(r: Rewriter, op: Op) -> list[Ref] | None:
    """Give the loss its logits in 16 bits."""
    if op.name != "piper.token_scores" or not (logits := _narrow(r, op.args[0])):
        return None
    specs = (r.specs[value] for value in op.results)
    return r.emit_many(replace(op, args=(logits, *op.args[1:])), *specs)


def wide_matmul(r: Rewriter, op: Op) -> list[Ref] | None:
    """`x.float() @ weight.float()`, as routers compute their scores."""
    if op.target != "aten.mm.default":
        return None
    left, right = (_narrow(r, factor) for factor in op.args)
    if not left or not right or r.spec(left).dtype != r.spec(right).dtype:
        return None
    return [r.emit("piper.wide_mm.default", (left, right), r.spec(result(op)))]


def _narrow(r: Rewriter, value: Ref) -> Ref | None:
    """The same numbers in 16 bits, if they were cast from there."""
    if move := r.maker(value, *_MOVES):
        source = _narrow(r, move.args[0])
        if source is None:
            return None
        spec = Spec(r.spec(value).shape, r.spec(source).dtype)
        return r.emit_many(replace(move, args=(source, *move.args[1:])), spec)[0]
    source = r.uncast(value)
    return source if is_widened(r.spec(source), r.spec(value)) else None
