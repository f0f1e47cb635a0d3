"""Moving a profile's kernel curves to imported times. The curves keep their shape."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from piper.ir.kernels.work import Work
from profiles.files import overlay
from profiles.format import Dtype, Figure, KernelCurve, Origin, Profile
from profiles.importers.findings import Fit, TimedKernel
from profiles.kernels import dimensions, memory_rate, op_seconds, peak_flops

_TORCH: dict[Dtype, torch.dtype] = {
    "fp8": torch.float8_e4m3fn,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
_MOST_SAMPLES = 1000
# The rate may be from a thousandth of the base's to a thousand times it.
_LOG_RANGE = math.log(1000)
_BISECTIONS = 20
_LONG_FLOORS = 5


class _Sample(NamedTuple):
    works: tuple[Work, ...]
    seconds: float


def fit_curve(
    profile: Profile, kernels: Sequence[TimedKernel], origin: Origin
) -> tuple[Profile, Fit] | None:
    """Set the efficiency of the kernels' curve. None if no kernel is bound by arithmetic."""
    kind = kernels[0].curve(profile)
    dtypes = tuple(sorted({kernel.dtype for kernel in kernels}))
    samples = _telling(profile, kernels)
    if not samples:
        return None
    points = [dimensions(work) for sample in samples for work in sample.works if work.flops]
    ranges = {
        name: (min(p[name] for p in points), max(p[name] for p in points)) for name in points[0]
    }
    curve = profile.curves.get(kind) or KernelCurve(origin=origin, efficiency=1.0)
    known = {"origin": origin, "ranges": ranges, "dtypes": dtypes}

    def scaled(factor: float) -> Profile:
        changed = curve.model_copy(update={**known, "efficiency": curve.efficiency * factor})
        return profile.model_copy(update={"curves": {**profile.curves, kind: changed}})

    fitted = overlay(profile, {"curves": {kind: dict(_best(scaled, samples).curves[kind])}})
    return fitted, Fit(
        kind, dtypes, len(samples), _error(profile, samples), _error(fitted, samples)
    )


def fit_rate(
    profile: Profile, kernels: Sequence[TimedKernel], origin: Origin
) -> tuple[Profile, Fit] | None:
    """Set the peak rate of the kernels' type, leaving the curve that other types share."""
    dtype, samples = kernels[0].dtype, _telling(profile, kernels)
    if not samples:
        return None
    peak = peak_flops(profile.device, _TORCH[dtype])

    def scaled(factor: float) -> Profile:
        rate = Figure(value=min(max(1.0, peak * factor), 1e24), origin=origin)
        device = profile.device.model_copy(
            update={"peak_flops": {**profile.device.peak_flops, dtype: rate}}
        )
        return profile.model_copy(update={"device": device})

    fitted = _best(scaled, samples)
    errors = _error(profile, samples), _error(fitted, samples)
    return fitted, Fit("matmul", (dtype,), len(samples), *errors)


def _telling(profile: Profile, kernels: Sequence[TimedKernel]) -> list[_Sample]:
    """One sample for each shape whose time is set by arithmetic, not by memory or a launch."""
    times: dict[TimedKernel, list[float]] = {}
    for kernel in kernels:
        times.setdefault(kernel._replace(seconds=0.0), []).append(kernel.seconds)
    device = profile.device
    floor = profile.host.op_seconds if device.kind == "cpu" else device.kernel_floor_seconds
    samples = []
    for kernel, seconds in times.items():
        sample = _Sample(_works(kernel), statistics.median(seconds))
        moving = sum(work.bytes for work in sample.works) / memory_rate(device)
        computing = sum(work.flops for work in sample.works) / peak_flops(
            device, _TORCH[kernel.dtype]
        )
        if 2 * computing > moving and sample.seconds > _LONG_FLOORS * floor.value:
            samples.append(sample)
    # A stride would fall in step with a table's grid.
    return sorted(samples, key=lambda sample: hash(sample.works[0].dims))[:_MOST_SAMPLES]


def _works(kernel: TimedKernel) -> tuple[Work, ...]:
    kind, dtype = kernel.kind, _TORCH[kernel.dtype]
    works = []
    for dims in kernel.dims:
        if kind in ("matmul", "grouped_matmul"):
            batch, m, n, k = dims
            flops, numel = 2 * batch * m * n * k, batch * (m * k + k * n + m * n)
        else:
            batch, heads, kv_heads, queries, keys, size, causal = dims
            flops = 4 * batch * heads * queries * keys * size // (1 + causal)
            numel = 2 * batch * size * (heads * queries + kv_heads * keys)
            if kind == "attention_backward":
                flops, numel = flops * 5 // 2, numel * 2
        nbytes = numel * dtype.itemsize
        works.append(Work(kind, kind, dtype, flops, nbytes, dims, flash=kernel.flash))
    if kernel.moved_bytes:
        works.append(Work("rows", "memory", dtype, 0, kernel.moved_bytes))
    return tuple(works)


def _ratios(profile: Profile, samples: Sequence[_Sample]) -> list[float]:
    return [sum(op_seconds(profile, work)[0] for work in s.works) / s.seconds for s in samples]


def _error(profile: Profile, samples: Sequence[_Sample]) -> float:
    return statistics.fmean(abs(ratio - 1) for ratio in _ratios(profile, samples))


def _best(scaled: Callable[[float], Profile], samples: Sequence[_Sample]) -> Profile:
    """The profile with as many samples too slow as too fast, which outliers cannot move."""
    low, high = -_LOG_RANGE, _LOG_RANGE
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        too_slow = statistics.median(_ratios(scaled(math.exp(middle)), samples)) > 1
        low, high = (middle, high) if too_slow else (low, middle)
    return scaled(math.exp((low + high) / 2))
