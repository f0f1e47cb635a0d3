"""FlashAttention through PyTorch's ops: its own version 2, or 3 or 4 where one is installed."""

import functools
import warnings
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import attention as registry

from piper.errors import cause_of
from piper.ops.attending.layout import padded
from piper.ops.attending.options import Options

aten = torch.ops.aten

_SIZE_MULTIPLE = 8
# By compute capability: PyTorch's name for the version, and the module that holds it.
_NEWER = {9: ("FA3", "flash_attn_interface"), 10: ("FA4", "flash_attn.cute")}


@functools.cache
def newer_version(capability: int) -> str | None:
    """Put FlashAttention-3 or -4 behind PyTorch's ops if it is installed, and give its name."""
    name, module = _NEWER.get(capability, (None, ""))
    if name is None or not (find_spec(module.partition(".")[0]) and find_spec(module)):
        return None
    try:
        registry.activate_flash_attention_impl(name)
    except (ImportError, RuntimeError, ValueError) as error:
        warnings.warn(f"{module} is installed but unusable: {cause_of(error)}.", stacklevel=1)
        return None
    return name


def head_size(key: Tensor, value: Tensor) -> int:
    """The one size to which all heads are padded."""
    size = max(key.shape[-1], value.shape[-1])
    return size + -size % _SIZE_MULTIPLE


def forward(query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    size = head_size(key, value)
    q, k, v = (padded(x, size).transpose(1, 2) for x in (query, key, value))
    out, lse, *_ = aten._flash_attention_forward.default(
        q, k, v, None, None, q.shape[1], k.shape[1], 0.0, options.causal, False,
        scale=options.scale, **_window(options),
    )  # fmt: skip
    return out.transpose(1, 2), lse


def backward(
    grad: Tensor, qkv: tuple[Tensor, Tensor, Tensor], out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    size = head_size(*qkv[1:])
    tensors = (padded(x, size).transpose(1, 2) for x in (grad, *qkv, out))
    # Without dropout the kernel never reads its generator state.
    state = grad.new_empty(2, dtype=torch.uint64), grad.new_empty((), dtype=torch.uint64)
    dq, dk, dv = aten._flash_attention_backward.default(
        *tensors, lse, None, None, qkv[0].shape[2], qkv[1].shape[2], 0.0, options.causal, *state,
        scale=options.scale, **_window(options),
    )  # fmt: skip
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _window(options: Options) -> dict[str, int]:
    if options.window is None:
        return {}
    back, ahead = options.reach(0, 0)
    return {"window_size_left": back, "window_size_right": ahead}
