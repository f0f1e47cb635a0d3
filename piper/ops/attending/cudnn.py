"""cuDNN's attention, which on Hopper and later is much faster than FlashAttention-2."""

import torch
from torch import Tensor

from piper.ops.attending.layout import laid_out
from piper.ops.attending.options import Options

aten = torch.ops.aten

_ALIGNMENT_BYTES = 16


def forward(query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
        *map(_aligned, (query, key, value)), None, True, 0.0, options.causal, scale=options.scale
    )
    return out, lse.view(query.shape[:3])


def backward(
    grad: Tensor, qkv: tuple[Tensor, Tensor, Tensor], out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    # PyTorch keeps cuDNN's graph by the inputs' strides alone, so these two must never vary.
    grad, out = (_aligned(laid_out(x, x.shape[3])) for x in (grad, out))
    unused = grad.new_empty((), dtype=torch.int64)
    return aten._scaled_dot_product_cudnn_attention_backward.default(
        grad, *map(_aligned, qkv), out, lse.unsqueeze(3), unused, unused, None, None, None,
        qkv[0].shape[2], qkv[1].shape[2], 0.0, options.causal, scale=options.scale,
    )  # fmt: skip


def _aligned(x: Tensor) -> Tensor:
    *outer, last = x.stride()
    starts = (x.data_ptr(), *(stride * x.element_size() for stride in outer))
    if last == 1 and all(start and not start % _ALIGNMENT_BYTES for start in starts):
        return x
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)
