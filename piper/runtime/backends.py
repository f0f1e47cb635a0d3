"""PyTorch's process-wide choices of precision and kernels, which workers take from the driver."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# Each setting's name and value.
Backends = tuple[tuple[str, Any], ...]


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(path: str) -> _Switch:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch.backends)
    return _Switch(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _attention_kernel(name: str) -> _Switch:
    cuda = torch.backends.cuda
    return _Switch(getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"))


def _determinism() -> tuple[bool, bool]:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warns


# TF32 has an older and a newer interface. The older and the more general settings come first,
# because each also sets some of those after it.
_ATTRIBUTES = (
    "cudnn.allow_tf32",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
)
_SETTINGS = {
    "matmul": _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{path: _attribute(path) for path in _ATTRIBUTES},
    **{name: _attention_kernel(name) for name in ("flash", "mem_efficient", "cudnn", "math")},
    "deterministic": _Switch(
        _determinism, lambda both: torch.use_deterministic_algorithms(both[0], warn_only=both[1])
    ),
}


def current_backends() -> Backends:
    return tuple(
        (name, value) for name, each in _SETTINGS.items() if (value := _value(each)) is not None
    )


def adopt_backends(backends: Backends) -> None:
    """What is already equal is left alone, so that it still follows its more general setting."""
    for name, value in backends:
        if _value(_SETTINGS[name]) != value:
            _SETTINGS[name].write(value)


def _value(setting: _Switch) -> Any:
    """PyTorch refuses to read TF32's older settings once the newer ones contradict them."""
    with contextlib.suppress(RuntimeError):
        return setting.read()
    return None
