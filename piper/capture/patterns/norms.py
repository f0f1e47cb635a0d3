"""RMS norm, written as `weight * (x * rsqrt(mean(x ** 2) + eps))` with any casts between."""

from typing import Any

from piper.capture.patterns.rewriting import Rewriter, is_widened, result
from piper.ir.kernels.graph import Op, Ref, Spec
from piper.ops.registry import statistics_dtype

_NORM = "piper.rms_norm.default"


def rms_norm(r: Rewriter, op: Op) -> list[Ref] | None:
    """The norm without its weight, in the type in which the model computes it."""
    for x, factor in r.operands(result(op), "mul"):
        root = r.maker(factor, "rsqrt.default") or _power(r, factor, -0.5)
        for mean, eps in r.operands(root and root.args[0], "add"):
            if isinstance(eps, float) and _is_mean_square(r, mean, x):
                spec = r.spec(result(op))
                if spec == r.spec(x) and spec.dtype.is_floating_point:
                    return [_normed(r, x, None, eps)]
    return None


def norm_weight(r: Rewriter, op: Op) -> list[Ref] | None:
    """Take into a norm the weight that follows it, and a pair of casts around it."""
    out = result(op)
    if op.target == "aten._to_copy.default" and (norm := r.maker(op.args[0], _NORM)):
        x, weight, eps = norm.args
        narrow = r.uncast(x)
        is_result = r.origin(op.args[0]) == result(norm)
        if is_result and r.spec(narrow) == r.spec(out) and is_widened(r.spec(out), r.spec(x)):
            return [_normed(r, narrow, weight, eps)]
    for normed, weight in r.operands(out, "mul") if op.name == "aten.mul" else ():
        norm = r.maker(normed, _NORM)
        if norm and normed == result(norm) and norm.args[1] is None and isinstance(weight, Ref):
            spec = r.spec(normed)
            if spec == r.spec(out) and r.spec(weight).shape == spec.shape[-1:]:
                return [_normed(r, norm.args[0], weight, norm.args[2])]
    return None


def _is_mean_square(r: Rewriter, value: Any, x: Any) -> bool:
    mean = r.maker(value, "mean.dim")
    if not mean or not isinstance(x, Ref) or mean.kwargs or not mean.argument("keepdim"):
        return False
    squares, dims = mean.args[0], [*(mean.args[1] or ())]
    power = _power(r, squares, 2)
    squared = r.origin(power.args[0]) == x if power else (x, x) in r.operands(squares, "mul")
    return squared and len(dims) == 1 and r.is_last(dims[0], x)


def _power(r: Rewriter, value: Any, exponent: float) -> Op | None:
    op = r.maker(value, "pow.Tensor_Scalar")
    return op if op and op.args[1] == exponent else None


def _normed(r: Rewriter, x: Ref, weight: Ref | None, eps: float) -> Ref:
    spec = r.spec(x)
    statistics = Spec((*spec.shape[:-1], 1), statistics_dtype(spec.dtype))
    return r.emit_many(Op(_NORM, (x, weight, eps), many=True), spec, statistics)[0]
