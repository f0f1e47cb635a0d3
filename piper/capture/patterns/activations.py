"""The gated activation, and GELU's approximation where it is written out."""

import math
from collections.abc import Iterator
from typing import Any

from piper.capture.patterns.rewriting import Rewriter, result
from piper.ir.kernels.graph import Op, Ref

_CUBIC = 0.044715


def gated(r: Rewriter, op: Op) -> list[Ref] | None:
    """`silu(gate) * up`, or the same with GELU."""
    spec = r.spec(result(op))
    for active, up in r.operands(result(op), "mul") if op.name == "aten.mul" else ():
        made = r.maker(active, "silu.default", "gelu.default")
        if made and isinstance(up, Ref) and spec.shape and spec == r.spec(active) == r.spec(up):
            name = made.name.removeprefix("aten.")
            if name == "gelu" and made.argument("approximate") == "tanh":
                name = "gelu_tanh"
            return [r.emit("piper.gated.default", (made.args[0], up, name), spec)]
    return None


def tanh_gelu(r: Rewriter, op: Op) -> list[Ref] | None:
    """`0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`, as GPT-2 has it."""
    for half, share in r.operands(result(op), "mul") if op.name == "aten.mul" else ():
        for x in _beside(r, half, "mul", 0.5):
            for curve in _beside(r, share, "add", 1):
                tanh = r.maker(curve, "tanh.default")
                if tanh and _is_cubic(r, tanh.args[0], x) and r.spec(x) == r.spec(result(op)):
                    return [r.emit("aten.gelu.default", (x,), r.spec(x), approximate="tanh")]
    return None


def _is_cubic(r: Rewriter, value: Any, x: Ref) -> bool:
    cubes = (
        r.maker(cube, "pow.Tensor_Scalar")
        for total in _beside(r, value, "mul", math.sqrt(2 / math.pi))
        for linear, cubic in r.operands(total, "add")
        if linear == x
        for cube in _beside(r, cubic, "mul", _CUBIC)
    )
    return any(op and (r.origin(op.args[0]), op.args[1]) == (x, 3) for op in cubes)


def _beside(r: Rewriter, value: Any, name: str, number: float) -> Iterator[Ref]:
    """Each x for which `value` is `x + number` or `x * number`, as `name` says."""
    return (tensor for tensor, other in r.operands(value, name) if other == number)
