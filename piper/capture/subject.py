"""A model and the form of its batches, captured once for any number of strategies."""

import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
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
    named,
)
from piper.capture.chunks import capture
from piper.capture.failures import contained
from piper.capture.repeating import capture_stack
from piper.capture.splitting.flow import follow_batch
from piper.capture.splitting.targets import counted_targets
from piper.capture.splitting.totals import Totals, with_totals
from piper.capture.tracing.substitutes import for_any_batch_size
from piper.errors import InputError
from piper.ir.kernels.precision import AnyDtype, precision_of
from piper.ir.model import Model
from piper.models.transformer import Transformer


@dataclass(frozen=True, eq=False)
class Subject:
    """`module` is the user's model, and `model` its capture.

    Microbatches weigh as `loss_weight` counts, or else alike. With `totals`, the capture has been
    rewritten for that, and is right only for batches of `form`.
    """

    module: nn.Module
    model: Model
    form: BatchForm
    loss_weight: LossWeight | None
    totals: Totals | None = None

    def totals_of(self, inputs: Inputs, buffer: Callable[[str], torch.Tensor]) -> Inputs:
        """The further inputs that a whole batch gives. `buffer` gets one of the model's by name."""
        if not self.totals:
            return {}
        model, tensors = self.model, {}
        for name in self.totals.sources:
            tensor = inputs.get(name, model.literals.get(name))
            tensor = buffer(name) if tensor is None else tensor.detach()
            tensors[name] = tensor.to(model.sources[name].spec.dtype)
        return self.totals.of(tensors, self.form.samples)


def capture_subject(
    module: nn.Module,
    batch: Batch,
    *,
    broadcast: Collection[str | int] = (),
    loss_weight: LossWeight | None = None,
    compute_dtype: AnyDtype | None = None,
    grad_dtype: AnyDtype | None = None,
    cache_key: str | None = None,
) -> Subject:
    """Capture `module`. With a `cache_key`, which must stand for all of the model's code and
    settings, the capture is kept on disk."""
    if not isinstance(module, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(module).__name__}.")
    dtype, precision = precision_of(compute_dtype, grad_dtype)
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
        with contained(), for_any_batch_size(), huggingface.adapted(module):
            return capture(module, forward, named(batch), form.broadcast, dtype)

    def captured() -> Model:
        if type(module) is Transformer:
            return capture_stack(module, "layers", traced)
        if huggingface.has_plain_stack(module):
            return capture_stack(module, "model.layers", traced)
        return traced()

    if cache_key is None:
        model = captured()
    else:
        model = cache.remembered(_identity(module, form, dtype, cache_key), captured)
    model = replace(model, precision=precision, fallbacks=huggingface.fallback_layers(module))
    return _splittable(Subject(module, model, form, loss_weight))


def _splittable(subject: Subject) -> Subject:
    """`subject` with what makes its microbatches add up, or with the reason why nothing does."""
    model, form = subject.model, subject.form
    flows = follow_batch(model, form.broadcast, form.samples, weighed=False)
    has_balance_loss = bool(flows.loss.bent) and not flows.fault
    if subject.loss_weight:
        flows = follow_batch(model, form.broadcast, form.samples, weighed=True)
    grain = form.samples if flows.fault else flows.grain
    model = replace(
        model, mixes_samples=flows.fault, has_balance_loss=has_balance_loss, grain=grain
    )
    subject = replace(subject, model=model)
    if subject.loss_weight or flows.fault or not (flows.loss.scaled or flows.alters):
        return subject
    if counted := counted_targets(model, flows, form.broadcast):
        is_ours = type(subject.module) is Transformer
        key = "labels" if form.keywords else 1
        return replace(subject, loss_weight=NextTokenCount(key) if is_ours else counted)
    model, totals = with_totals(model, flows, form.samples)
    return replace(subject, model=model, totals=totals)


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
