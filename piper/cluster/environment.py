"""A worker's environment variables: the driver's, its host's, and those that Piper sets."""

import os
import warnings

import psutil

_FORWARDED = (
    "TORCH_", "PYTORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "TRITON_", "HF_HUB_",
    "CUDA_", "CUBLAS_", "CUBLASLT_", "CUDNN_", "NVIDIA_TF32_", "FLASH_ATTENTION_",
    "NCCL_", "GLOO_", "FI_", "OFI_NCCL_", "UCX_", "RDMAV_",
)  # fmt: skip
# These say which GPUs a host has given us, and where its CUDA is.
_OF_ONE_HOST = (
    "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MPS_", "CUDA_HOME", "CUDA_PATH", "CUDA_ROOT",
)  # fmt: skip
_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_FEWEST_QUEUES, _MOST_QUEUES = 8, 32  # CUDA's default, and its limit


def forwarded_environment() -> dict[str, str]:
    """Give the driver's settings that a worker takes unless its host has its own."""
    names = (name for name in os.environ if name.startswith(_FORWARDED))
    return {name: os.environ[name] for name in names if not name.startswith(_OF_ONE_HOST)}


def set_up_worker(
    forwarded: dict[str, str], device: str, threads: int, address: str | None
) -> None:
    """Set this worker's variables. Other hosts, if there are any, reach it at `address`."""
    own = os.environ
    own.update({**forwarded, **own}, OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
    for name in [name for name in own if name.startswith("TORCHELASTIC_")]:
        del own[name]  # a worker is not one of torchrun's ranks, though one may have started it
    if device != "cpu":
        if not (own.get("PYTORCH_ALLOC_CONF") or own.get("PYTORCH_CUDA_ALLOC_CONF")):
            # Sizes that change from step to step, like an expert's rows, fragment fixed segments.
            own["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        if not _has_enough_queues():  # streams that share a hardware queue hold each other up
            own[_QUEUES] = str(_MOST_QUEUES)
    if address is None:
        own.update({_GLOO: "lo", _NCCL: "lo", **own})
        return
    if own.get(_NCCL) == "lo":
        del own[_NCCL]
    interfaces = psutil.net_if_addrs()
    if not set(own.get(_GLOO, "").split(",")) <= interfaces.keys() - {"lo"}:
        own.pop(_GLOO, None)
        # Gloo would take the address of the host's name, which is often a loopback address.
        for name, entries in interfaces.items():
            if any(entry.address.partition("%")[0] == address for entry in entries):
                own[_GLOO] = name


def warn_of_overrides() -> None:
    """Megatron's scripts ask for one queue, which would keep a plan's streams from overlapping."""
    if os.environ.get(_QUEUES) and not _has_enough_queues():
        warnings.warn(
            f"{_QUEUES}={os.environ[_QUEUES]} would keep communication from overlapping with "
            f"compute, so the workers use {_MOST_QUEUES}. Unset it, or set it to "
            f"{_FEWEST_QUEUES} or more.",
            stacklevel=2,
        )


def _has_enough_queues() -> bool:
    count = os.environ.get(_QUEUES, "").strip()
    return count.isdecimal() and int(count) >= _FEWEST_QUEUES
