"""The environment variables that workers take from the driver, and what a GPU worker needs."""

import os
import warnings
from collections.abc import Mapping

_PREFIXES = (
    "TORCH_", "PYTORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "TRITON_", "HF_HUB_",
    "CUDA_", "CUBLAS_", "CUBLASLT_", "CUDNN_", "NVIDIA_TF32_", "FLASH_ATTENTION_",
    "NCCL_", "GLOO_", "FI_", "OFI_NCCL_", "UCX_", "RDMAV_",
)  # fmt: skip
# These say which GPUs a host has given us, and where its CUDA is.
_OF_ONE_HOST = (
    "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MPS_", "CUDA_HOME", "CUDA_PATH", "CUDA_ROOT",
)  # fmt: skip
_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
# CUDA's default, and its limit.
_FEWEST_QUEUES, _MOST_QUEUES = 8, 32


def forwarded_environment() -> dict[str, str]:
    """Give the driver's settings that a worker on another host takes unless it has its own."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PREFIXES) and not name.startswith(_OF_ONE_HOST)
    }


def gpu_settings(chosen: Mapping[str, str]) -> dict[str, str]:
    """Give what to add to the `chosen` environment of a worker that has a GPU."""
    settings = {}
    if not any(chosen.get(name) for name in _ALLOCATOR):
        # Sizes that change from step to step, like an expert's rows, fragment fixed segments.
        settings["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if not _has_enough_queues(chosen):
        # Streams that share a hardware queue hold each other up. A plan has two for each channel.
        settings[_QUEUES] = str(_MOST_QUEUES)
    return settings


def warn_of_overrides() -> None:
    """Megatron's scripts ask for one queue, which would keep a plan's streams from overlapping."""
    if os.environ.get(_QUEUES) and not _has_enough_queues(os.environ):
        warnings.warn(
            f"{_QUEUES}={os.environ[_QUEUES]} would keep communication from overlapping with "
            f"compute, so the workers use {_MOST_QUEUES}. Unset it, or set it to "
            f"{_FEWEST_QUEUES} or more.",
            stacklevel=2,
        )


def _has_enough_queues(chosen: Mapping[str, str]) -> bool:
    count = chosen.get(_QUEUES, "").strip()
    return count.isdecimal() and int(count) >= _FEWEST_QUEUES
