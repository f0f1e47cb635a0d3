"""Inputs that the data gives and the model takes, beyond those of its example batch."""

import contextlib
import inspect
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from piper.capture.batch import Batch, BatchForm, input_name
from piper.capture.huggingface import is_causal_lm
from piper.errors import InputError
from piper.inputs.user_code import UserFunction
from piper.job.spec import JobSpec
from piper.job.tables import function_in
from piper.training.data.custom import first_item


def data_function(job: JobSpec, key: str = "data") -> UserFunction | None:
    """That of `key` in [train], if it names one."""
    names = getattr(job.train, key) or []
    first, *others = [names] if isinstance(names, str) else names or [""]
    if others or not (found := function_in(first)):
        return None
    function = UserFunction(Path(found[0]), found[1], getattr(job.train, f"{key}_args") or {})
    function.check(job.places, f"train.{key}", f"train.{key}_args")
    return function


def with_positions(job: JobSpec, batch: Batch) -> Batch:
    """Under `packing`, positions that start again say where a document does."""
    if not job.train.packing:
        return batch
    if not (isinstance(batch, Mapping) and "input_ids" in batch):
        message = "packing needs a model whose batch is a dict of input_ids and labels. Remove it."
        raise job.places.error("train.packing", message)
    tokens = batch["input_ids"]
    return {**batch, "position_ids": torch.arange(tokens.shape[-1]).expand_as(tokens)}


def with_inputs_of_data(job: JobSpec, module: nn.Module, batch: Batch) -> Batch:
    """`batch` with such inputs as `attention_mask` and `position_ids`, which change the plan.

    Data that cannot be read is left for a run to refuse: a prediction can do without it.
    """
    if not isinstance(batch, Mapping):
        return batch
    further = {*inspect.signature(module.forward).parameters} - batch.keys()
    if is_causal_lm(module):  # its loss takes this from further keywords
        further |= {"shift_labels"} - batch.keys()
    form, item = BatchForm.of(batch, job.model.broadcast or ()), None
    with contextlib.suppress(InputError):
        if further and (function := data_function(job)):
            item = first_item(function, job.train.seed)
    if not isinstance(item, Mapping):
        return batch
    tensors = {}
    for key in (key for key in item if key in further or key in batch):
        with contextlib.suppress(TypeError, ValueError):
            value = item[key]
            tensors[key] = value if torch.is_tensor(value) else torch.from_numpy(np.array(value))
    known = next((k for k in tensors if k in batch and input_name(k) not in form.broadcast), None)
    if known is None:
        return batch
    if tensors[known].dim() == batch[known].dim():
        tensors = {key: tensor[0] for key, tensor in tensors.items() if tensor.dim()}
    if tensors[known].shape != batch[known].shape[1:]:
        return batch
    like = next(module.parameters()).dtype
    added = {
        key: (t.to(like) if t.is_floating_point() else t).expand(form.samples, *t.shape)
        for key, t in tensors.items()
        if key in further
    }
    return {**batch, **added}
