"""Assignment through a boolean mask, for which a GPU's host would wait to count the true places."""

import torch

from piper.capture.patterns.rewriting import Rewriter, result
from piper.ir.kernels.graph import Op, Ref


def through_mask(r: Rewriter, op: Op) -> list[Ref] | None:
    """`x[mask] = value` is a `where`, if every place that is picked gets the same value."""
    if op.target != "aten.index_put.default":
        return None
    x, indices, value = op.args[:3]
    used = [(at, index) for at, index in enumerate(indices) if index is not None]
    if len(used) != 1 or r.spec(used[0][1]).dtype != torch.bool:
        return None
    (before, mask), spec = used[0], r.spec(result(op))
    picked, given = r.spec(mask).shape, r.spec(value).shape
    after = len(spec.shape) - before - len(picked)
    spread = len(given) - after
    if spread > 0 and any(size != 1 for size in given[:spread]):
        return None
    mask = r.viewed(mask, (*picked, *[1] * after))
    value = r.cast(r.viewed(value, given[max(spread, 0) :]), spec.dtype)
    if op.argument("accumulate"):
        value = r.emit("aten.add.Tensor", (x, value), spec)
    return [r.emit("aten.where.self", (mask, value, x), spec)]
