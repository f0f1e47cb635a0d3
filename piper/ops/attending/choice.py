"""Pick the fastest kernel that can compute one call of attention."""

from types import ModuleType

import torch
from torch import Tensor
from torch.backends import cuda

from piper.ops import fused
from piper.ops.attending import cpu, cudnn, flash, general
from piper.ops.attending.options import Options

_HOPPER = 9
# Every build of FlashAttention-3 and -4 takes these, in both directions.
_NEWER_HEAD_SIZES = (64, 128)

_libraries: dict[object, ModuleType | None] = {}


def kernel_for(query: Tensor, key: Tensor, value: Tensor, options: Options) -> ModuleType:
    if query.is_cuda and options.by_position and not options.dropout:
        switches = (
            cuda.cudnn_sdp_enabled(),
            cuda.flash_sdp_enabled(),
            torch.are_deterministic_algorithms_enabled(),
        )
        shapes = query.shape, key.shape, value.shape
        case = (query.device, query.dtype, shapes, options.causal, options.window, switches)
        if case not in _libraries:
            _libraries[case] = _library(query, key, value, options)
        if library := _libraries[case]:
            return library
    if fused.runs_on(query):
        from piper.ops.attending import tiled  # needs Triton

        if max(key.shape[3], value.shape[3]) <= tiled.MAX_HEAD_SIZE:
            return tiled
    return cpu if query.is_cpu and not options.dropout else general


def _library(query: Tensor, key: Tensor, value: Tensor, options: Options) -> ModuleType | None:
    capability, _ = torch.cuda.get_device_capability(query.device)
    newer, size = flash.newer_version(capability), flash.head_size(key, value)
    slides = options.window is not None

    def allows(check: object, *sizes: int) -> bool:
        """Some GPUs have only the forward kernel at large head sizes, so ask about both."""
        q, k, v = (
            x.new_empty(size).expand(*x.shape[:3], size).requires_grad_()
            for x, size in zip((query, key, value), sizes, strict=True)
        )
        with torch.enable_grad():
            grouped = q.shape[1] != k.shape[1]
            return check(cuda.SDPAParams(q, k, v, None, 0.0, options.causal, grouped))  # type: ignore[operator]

    can_flash = allows(cuda.can_use_flash_attention, size, size, size)
    # Flash counts a window from the last key, and PyTorch may not pass one on to version 4.
    can_flash &= not slides or (query.shape[2] == key.shape[2] and newer != "FA4")
    if newer:
        can_flash &= size in _NEWER_HEAD_SIZES
        if can_flash:
            return flash
    sizes = (x.shape[3] for x in (query, key, value))
    if capability >= _HOPPER and not slides and allows(cuda.can_use_cudnn_attention, *sizes):
        return cudnn
    return flash if can_flash else None
