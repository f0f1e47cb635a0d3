"""All checks, in the order in which they run: the simplest first, and the least certain last."""

import functools
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from experiments.gpu_check.bench import Bench
from experiments.gpu_check.cases import CASES, MIXED_CASES
from experiments.gpu_check.outcome import Check, Figures

_OPS = (
    "attention",
    "attention_dropout",
    "attention_rules",
    "rotary_and_gated",
    "grouped_mm",
    "routing",
    "rms_norm",
    "loss",
    "accumulation",
)
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_FP8 = ("fp8", "fp8_row")
_PRESETS = {"dense": "llama3-8b", "experts": "qwen3-30b-a3b"}
_REHEARSED: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("dense", {}),
    "dense-tp": ("dense", {"tp": 8, "sequence_parallel": True}),
    "dense-recompute": ("dense", {"dp": 8, "zero": 1, "recompute": "full"}),
    "experts-ep": ("experts", {"dp": 8, "ep": 8, "zero": 1}),
    "dense-fp8": ("dense", {"dtype": "fp8"}),
    "dense-fp8-row": ("dense", {"dtype": "fp8_row"}),
    "experts-fp8": ("experts", {"dp": 8, "ep": 8, "zero": 1, "dtype": "fp8"}),
    "dense-cp": ("dense", {"cp": 4, "zero": 1, "seq_len": 32768}),
    "dense-offload": ("dense", {"dp": 8, "zero": 1, "offload": ["optimizer"]}),
}
_MEMORY = {
    "one-device": {},
    "1f1b-recompute": {"pp": 2, "recompute": "full"},
    "zero-3": {"dp": 2, "zero": 3},
    "cp": {"cp": 2},
    "offload": {"offload": ["optimizer", "activations"]},
}


def checks() -> Iterator[Check]:
    for op in _OPS:
        for name, dtype in _DTYPES.items():
            yield _check(f"ops/{op.replace('_', '-')}-{name}", f"ops.fused_ops.{op}", dtype)
    for name, dtype in _DTYPES.items():
        yield _check(
            f"ops/attention-blocks-{name}", "ops.added_ops.attention_blocks", dtype, seconds=20
        )
    yield from (_check(f"ops/{recipe}", "ops.added_ops.fp8", recipe) for recipe in _FP8)
    yield _check("streams/order", "traffic.stream_order")
    yield _check("links/one-rank", "traffic.lone_link", seconds=15)
    yield _check("links/all-ranks", "traffic.links", seconds=15)
    yield from (_check(f"equal/{name}", "training.equal", name, seconds=15) for name in CASES)
    for name in MIXED_CASES:
        yield _check(f"bf16/{name}", "training.mixed_precision", name, seconds=15)
    mixed = "training.mixed_precision"
    yield _check("bf16/gradients", mixed, "dense", None, "bf16", seconds=15)
    for recipe, name in itertools.product(_FP8, ("dense", "experts")):
        yield _check(f"{recipe}/{name}", mixed, name, recipe, seconds=15)
    yield _check("dropout/replay", "training.dropout_replay", seconds=15)
    yield _check("state/skip-and-resume", "training.skip_and_resume", seconds=15)
    for name in ("dense", "experts"):
        yield _check(f"host/{name}", f"host_waits.{name}", seconds=15)
    for name, fields in _MEMORY.items():
        yield _check(f"memory/{name}", "performance.memory", fields, seconds=20)
    yield _check("time/eager", "performance.against_eager", seconds=20)
    yield _check("time/one-device", "performance.step_time", {}, seconds=30)
    yield _check("time/1f1b", "performance.step_time", {"pp": 2}, seconds=30)
    for name, preset in _PRESETS.items():
        yield _check(f"prices/ops-{name}", "prices.ops", preset, {}, seconds=20)
    for name, (model, fields) in _REHEARSED.items():
        yield _check(f"prices/step-{name}", "prices.step", _PRESETS[model], fields, seconds=15)
    yield _check("ray/search", "performance.ray_search", seconds=45)
    yield _check("time/torch-compile", "performance.against_eager", True, seconds=90)
    yield _check("time/zero-3", "performance.step_time", {"dp": 2, "zero": 3}, seconds=30)
    yield _check("time/layer-norm", "performance.step_time", {}, True, seconds=30)
    yield _check("links/nccl-on-one-gpu", "traffic.nccl_on_one_gpu", seconds=30)


def _check(name: str, function: str, *arguments: Any, seconds: float = 10) -> Check:
    return Check(name, functools.partial(_call, function, arguments), seconds)


def _call(function: str, arguments: tuple[Any, ...], bench: Bench) -> Figures:
    """Import late, so that a missing package skips only the checks that need it."""
    module, name = function.rsplit(".", 1)
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)(bench, *arguments)
