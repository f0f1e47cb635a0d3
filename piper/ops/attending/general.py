"""Attention where no fused kernel applies: fp64 on a GPU, and dropout on a CPU.

The backward pass runs the forward pass again, so that nothing of size seq x seq is saved.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from piper.ops.attending.options import Options
from piper.ops.registry import statistics_dtype


def forward(query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    # Whether gradients are wanted sways the choice of kernel, and so the dropout pattern.
    with _autograd(), _replayed(options, query.device):
        out = _attended([x.detach().requires_grad_() for x in (query, key, value)], options)
    # Should a fused kernel be switched on before the backward pass, NaN makes that loud.
    unknown = 0.0 if options.dropout else math.nan
    lse = query.new_full(query.shape[:3], unknown, dtype=statistics_dtype(query.dtype))
    return out.detach(), lse


def backward(
    grad: Tensor, qkv: tuple[Tensor, Tensor, Tensor], out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    with _autograd(), _replayed(options, grad.device):
        leaves = [x.detach().requires_grad_() for x in qkv]
        dq, dk, dv = torch.autograd.grad(_attended(leaves, options), leaves, grad)
    return dq, dk, dv


def _attended(qkv: Sequence[Tensor], options: Options) -> Tensor:
    query, key, value = qkv
    plain = options.fits_one_mask and options.mask is None
    bias = None if plain else options.bias(query, key, slice(None), slice(None))
    grouped = query.shape[1] != key.shape[1]
    if grouped and query.is_cuda:
        # With grouped heads PyTorch would write out the seq x seq scores.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        grouped = False
    causal, scale = plain and options.causal, options.scale
    return F.scaled_dot_product_attention(
        query, key, value, bias, options.dropout, causal, scale=scale, enable_gqa=grouped
    )


@contextmanager
def _replayed(options: Options, device: torch.device) -> Iterator[None]:
    """Draw from the call's seed inside the block, and leave the device's generator as it was."""
    if not options.dropout:
        yield
        return
    on_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_cuda else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(options.seed_number())
    try:
        yield
    finally:
        generator.set_state(state)


@contextmanager
def _autograd() -> Iterator[None]:
    """Switch autograd back on inside an op. `torch.func.vjp` would fail under a dispatch mode."""
    keys, excluded = torch.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        excluded(keys.AutogradFunctionality, False),
        excluded(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield
