"""`[model.lora]`: peft's LoRA layers, put into a job's model."""

import re
import warnings
from typing import Any

import torch
from torch import nn

from piper.capture.huggingface import is_causal_lm, pretrained_modules
from piper.errors import InputError, cause_of, suggest
from piper.job.optimizer import HEADS
from piper.job.tables import LoraTable
from piper.releases import optional

_ADAPTER, _ALL = "default", "all-linear"
_ROUTERS = ("gate", "router", "shared_expert_gate")


def add_adapters(model: nn.Module, lora: LoraTable, base: str | None = None) -> None:
    """In place, so that the model keeps its class. All else is frozen. `base` is where its weights
    are, unless they are its own."""
    peft = optional("peft", "LoRA")
    if any("peft_config" in vars(module) for module in model.modules()):
        raise InputError("the model has an adapter already. Remove that, or [model.lora].")
    is_pretrained = model in pretrained_modules(model)
    alpha = 2 * lora.rank if lora.alpha is None else lora.alpha
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora.targets),
        task_type="CAUSAL_LM" if is_causal_lm(model) else None,
        base_model_name_or_path=base or (model.name_or_path or None if is_pretrained else None),
    )
    is_blank = any(weight.is_meta for weight in model.parameters())
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which it then sets by itself
        try:
            peft.inject_adapter_in_model(config, model, _ADAPTER, low_cpu_mem_usage=is_blank)
        except (ValueError, TypeError) as error:
            raise InputError(f"peft cannot adapt the model: {cause_of(error):.300}.") from None


def draw_adapters(model: nn.Module) -> None:
    """Give the adapters the values that `peft.get_peft_model` would, from the same random state."""
    for layer in model.modules():
        if _ADAPTER in getattr(layer, "lora_A", ()):
            own: Any = layer
            halves = (own.lora_A[_ADAPTER], own.lora_B[_ADAPTER])
            dtype = own.get_base_layer().weight.dtype
            for half in halves:
                half.weight = nn.Linear(half.in_features, half.out_features, bias=False).weight
            own.reset_lora_parameters(_ADAPTER, True)
            for half in halves:
                half.to(dtype)


def _targets(model: nn.Module, wanted: str | list[str] | None) -> list[str] | str:
    """Each of those `wanted` is the end of a module's name."""
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    ]
    if wanted in (None, _ALL, [_ALL]):
        paths = [path for path in linear if not _is_head_or_router(model, path)]
        if not paths:
            raise InputError("the model has no linear layer to adapt. Remove [model.lora].")
    else:
        paths = []
        for target in [wanted] if isinstance(wanted, str) else wanted or ():
            if not (found := [path for path in linear if f".{path}".endswith(f".{target}")]):
                known = suggest(target, {path.rpartition(".")[2] for path in linear})
                raise InputError(f"targets has '{target}', which names no linear layer. {known}")
            paths += found
    ends = {path.rpartition(".")[2] for path in paths}
    named = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in ends}
    # In a model with experts, peft takes the names of a dense MLP's layers for those of theirs.
    if named == {*paths} and not any(weight.dim() > 2 for weight in model.parameters()):
        return sorted(ends)
    patterns = {re.sub(r"\d+", r"\\d+", re.escape(path)) for path in paths}
    is_exact = sum(
        bool(re.fullmatch("|".join(patterns), n)) for n, _ in model.named_modules()
    ) == len({*paths})
    return "|".join(sorted(patterns if is_exact else map(re.escape, {*paths})))


def _is_head_or_router(model: nn.Module, path: str) -> bool:
    parent, _, name = path.rpartition(".")
    is_beside_experts = hasattr(model.get_submodule(parent), "experts")
    head = model.get_output_embeddings() if model in pretrained_modules(model) else None  # type: ignore[operator]
    is_head = name in HEADS or model.get_submodule(path) is head
    return is_head or (is_beside_experts and name in _ROUTERS) or parent.endswith(".router")
