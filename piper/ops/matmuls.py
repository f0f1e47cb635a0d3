"""Matmuls that take the place of PyTorch's own where they are faster."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from piper.ops.registry import piper_op, save_inputs

# Below these, oneDNN's longer call costs what its kernel gains.
_LEAST_MULTIPLICATIONS = 2**25
_LEAST_SIDE = 64


@piper_op("onednn_mm")
def onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in fp32. PyTorch gives it to MKL, which is about a fifth slower on an AMD
    processor with AVX-512. Layouts that oneDNN would copy go the ordinary way."""
    weight = right.t()
    if not (left.is_contiguous() and (right.is_contiguous() or weight.is_contiguous())):
        return left.mm(right)
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")


@piper_op("add_mm")
def add_mm(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, in the shape of `total` and in its memory, which is given up."""
    (m, k), n = left.shape, right.shape[1]
    rows = total.view(m, n)
    if total.is_cpu and onednn_is_faster(total.device, total.dtype, m, k, n):
        rows.add_(onednn_mm(left, right))
    else:
        rows.addmm_(left, right)
    return total


@piper_op("wide_mm")
def wide_mm(left: Tensor, right: Tensor) -> Tensor:
    """`left.float() @ right.float()` for 16-bit operands, without making fp32 copies on a GPU."""
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def onednn_is_faster(device: torch.device, dtype: torch.dtype, m: int, k: int, n: int) -> bool:
    """For a matmul [m, k] x [k, n]. Nothing is timed, so that replicas round alike."""
    large = m * k * n >= _LEAST_MULTIPLICATIONS and min(m, k, n) >= _LEAST_SIDE
    return large and device.type == "cpu" and dtype == torch.float32 and _mkl_lags()


@functools.cache
def _mkl_lags() -> bool:
    processors = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and processors.exists()
        and "AuthenticAMD" in processors.read_text()
    )


def _differentiate_wide(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Both gradients end in 16 bits, so they are multiplied in 16 bits, as any other layer's."""
    left, right = ctx.saved_tensors
    grad, wanted = grad.to(left.dtype), ctx.needs_input_grad
    return grad @ right.t() if wanted[0] else None, left.t() @ grad if wanted[1] else None


onednn_mm.register_fake(lambda left, right: left.new_empty(left.shape[0], right.shape[1]))
add_mm.register_fake(lambda total, *_: total.new_empty(total.shape))
wide_mm.register_fake(
    lambda left, right: left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32)
)
wide_mm.register_autograd(_differentiate_wide, setup_context=save_inputs)
