"""How an op is declared, and the conventions that all ops share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.library import CustomOpDef

IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}
"""The plain function behind each op. Kernels call it under `no_grad`, sparing the dispatcher."""


def piper_op(
    name: str, mutates_args: Sequence[str] = (), tags: Sequence[torch.Tag] = ()
) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """Make the decorated function the custom op `piper::name`."""

    def declare(function: Callable[..., Any]) -> CustomOpDef:
        IMPLEMENTATIONS[f"piper.{name}.default"] = function
        return torch.library.custom_op(
            f"piper::{name}", function, mutates_args=mutates_args, tags=tags
        )

    return declare


def save_inputs(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums over tensors of `dtype` are kept."""
    return torch.float64 if dtype == torch.float64 else torch.float32
