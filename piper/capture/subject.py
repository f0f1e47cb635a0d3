"""A model and the form of its batches, captured once for any number of strategies."""

import inspect
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from piper.capture import cache, huggingface
from piper.capture.batch import (
    Batch,
    BatchForm,
    Inputs,
    LossWeight,
    NextTokenCount,
    input_name,
    named,
)
from piper.capture.chunks import capture
from piper.capture.repeating import capture_stack
from piper.capture.targets import counted_targets
from piper.errors import InputError
from piper.ir.model import Model
from piper.models.transformer import Transformer


@dataclass(frozen=True, eq=False)
class Subject:
    """`module` is the user's model, and `model` its capture."""

    module: nn.Module
    model: Model
    form: BatchForm
    loss_weight: LossWeight | None


def capture_subject(
    module: nn.Module,
    batch: Batch,
    *,
    broadcast: Collection[str | int] = (),
    loss_weight: LossWeight | None = None,
    compute_dtype: torch.dtype | None = None,
    cache_key: str | None = None,
) -> Subject:
    """Capture `module`. With a `cache_key`, which must stand for all of the model's code and
    settings, the capture is kept on disk."""
    if not isinstance(module, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(module).__name__}.")
    if compute_dtype is not None and not getattr(compute_dtype, "is_floating_point", False):
        raise InputError(
            f"compute_dtype must be a type such as torch.bfloat16, not {compute_dtype!r}."
        )
    form = BatchForm.of(batch, broadcast)
    keys = [str(key) for key in batch] if form.keywords else []
    names = list(form.shapes)
    _check_signature(module, form.as_given(named(batch)))

    def forward(inputs: Inputs) -> Any:
        if keys:
            return module(**{key: inputs[name] for key, name in zip(keys, names)})  # noqa: B905
        return module(*[inputs[name] for name in names])

    def traced() -> Model:
        # Dynamo cannot follow the package's lazy imports, so have them done before it looks.
        for name in ("annotate", "combine", "dispatch", "grouped_mm"):
            getattr(sys.modules["piper"], name)
        with huggingface.adapted(module):
            return capture(module, forward, named(batch), form.broadcast, compute_dtype)

    def captured() -> Model:
        if type(module) is Transformer:
            return capture_stack(module, "layers", traced)
        return traced()

    if cache_key is None:
        model = captured()
    else:
        model = cache.remembered(_identity(module, form, compute_dtype, cache_key), captured)
    return Subject(module, model, form, loss_weight or _loss_weight(module, model, form))


def _check_signature(module: nn.Module, batch: Any) -> None:
    args, kwargs = ((), batch) if isinstance(batch, dict) else (batch, {})
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"The batch does not fit {type(module).__name__}.forward: {error}."
        ) from None


def _identity(module: nn.Module, form: BatchForm, dtype: torch.dtype | None, key: str) -> str:
    inputs = [
        (n, s if n in form.broadcast else s[1:], form.dtypes[n]) for n, s in form.shapes.items()
    ]
    weights = [(n, p.shape, p.dtype, p.requires_grad) for n, p in module.named_parameters()]
    modes = [inner.training for inner in module.modules()]
    return repr((key, inputs, sorted(form.broadcast), weights, modes, dtype))


def _loss_weight(module: nn.Module, model: Model, form: BatchForm) -> LossWeight | None:
    """How to count a microbatch's targets: from the graph, or else as a causal LM's next tokens."""
    names = list(inspect.signature(module.forward).parameters)
    key = "labels" if form.keywords or "labels" not in names else names.index("labels")
    if isinstance(module, Transformer):
        return NextTokenCount(key)
    causal = huggingface.is_causal_lm(module) and input_name(key) in form.shapes
    return counted_targets(model, form.broadcast) or (NextTokenCount(key) if causal else None)
