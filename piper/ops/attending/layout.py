"""How attention's tensors lie in memory.

They are indexed [batch, heads, seq, size]. Results lie as [batch, seq, heads, size], so that
merging the heads is a view.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from piper.ops.registry import statistics_dtype


def dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def padded(x: Tensor, size: int) -> Tensor:
    """`x` with its last dimension dense and filled with zeros up to `size`."""
    return dense_rows(x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])))


def laid_out(x: Tensor, size: int) -> Tensor:
    """The first `size` columns of `x`, in the layout of a result."""
    strides = _strides(x, size)
    if x.shape[3] == size and x.stride() == strides:
        return x
    if x.shape[3] == size and x.transpose(1, 2).is_contiguous():
        # Only the strides of dimensions of size 1 differ.
        return x.as_strided(x.shape, strides)
    return _empty_heads(x, size).copy_(x[..., :size])


def empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:3], dtype=statistics_dtype(query.dtype))
    return _empty_heads(query, value.shape[-1]), lse


def empty_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (_empty_heads(x, x.shape[-1]) for x in (query, key, value))
    return dq, dk, dv


def _empty_heads(like: Tensor, size: int) -> Tensor:
    return like.new_empty_strided((*like.shape[:3], size), _strides(like, size))


def _strides(like: Tensor, size: int) -> tuple[int, ...]:
    _, heads, seq, _ = like.shape
    return (seq * heads * size, size, heads * size, 1)
