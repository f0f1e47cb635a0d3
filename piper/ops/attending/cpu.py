"""PyTorch's flash kernel for CPUs. It takes one mask, so other rules are applied tile by tile."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from piper.ops.attending.layout import dense_rows, empty_gradients, empty_results, padded
from piper.ops.attending.options import Options

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

_TILE_QUERIES = 256


def forward(query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    size = max(key.shape[-1], value.shape[-1])
    q, k, v = padded(query, size), padded(key, size), padded(value, size)
    if options.fits_one_mask:
        mask = _additive(options.mask, q.dtype)
        return _forward(q, k, v, 0.0, options.causal, attn_mask=mask, scale=options.scale)
    out, lse = (x.zero_() for x in empty_results(q, k, v))
    for rows, columns, bias in _tiles(q, k, options):
        parts = q[:, :, rows], k[:, :, columns], v[:, :, columns]
        out[:, :, rows], lse[:, :, rows] = _forward(*parts, attn_mask=bias, scale=options.scale)
    return out, lse


def backward(
    grad: Tensor, qkv: tuple[Tensor, Tensor, Tensor], out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    size, scale = max(qkv[1].shape[-1], qkv[2].shape[-1]), options.scale
    grad, q, k, v, out = (padded(x, size) for x in (grad, *qkv, out))
    if options.fits_one_mask:
        mask = _additive(options.mask, q.dtype)
        return _backward(grad, q, k, v, out, lse, 0.0, options.causal, attn_mask=mask, scale=scale)
    dq, dk, dv = (x.zero_() for x in empty_gradients(grad, q, k, v))
    for rows, columns, bias in _tiles(q, k, options):
        parts = grad[:, :, rows], q[:, :, rows], k[:, :, columns], v[:, :, columns]
        results = out[:, :, rows], lse[:, :, rows]
        found = _backward(*parts, *results, 0.0, False, attn_mask=bias, scale=scale)
        for total, at, part in zip((dq, dk, dv), (rows, columns, columns), found, strict=True):
            total[:, :, at].add_(part)
    return dq, dk, dv


def _tiles(query: Tensor, key: Tensor, options: Options) -> Iterator[tuple[slice, slice, Tensor]]:
    """Runs of queries, each with the keys within its reach and the bias between them."""
    queries, keys = query.shape[2], key.shape[2]
    back, ahead = options.reach(queries, keys)
    for start in range(0, min(queries, keys + back), _TILE_QUERIES):
        rows = slice(start, start + _TILE_QUERIES)
        columns = slice(max(start - back, 0), rows.stop + ahead)
        yield rows, columns, dense_rows(options.bias(query, key, rows, columns))


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        return mask.new_full(mask.shape, -math.inf, dtype=dtype).masked_fill_(mask, 0.0)
    return dense_rows(mask.detach().to(dtype))
