"""The optimizer that a job describes."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from piper.capture.huggingface import pretrained_modules
from piper.errors import suggest
from piper.job.spec import JobSpec
from piper.job.tables import OPTIMIZERS, GroupTable, TrainTable
from piper.runtime.update.muon import MuonWithAdamW, muon_settings

HEADS = ("lm_head", "embed_out")

_MOMENTUM = 0.95
_NO_MATRICES = (nn.Embedding, nn.Conv1d, nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class JobOptimizer:
    """A parameter goes to the first group that it matches, or else has [train]'s settings."""

    train: TrainTable
    muon: frozenset[str] = frozenset()
    """The parameters that Muon takes. AdamW takes the others."""

    def __call__(self, named: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        tables, settings = self.train.groups or [], self.train.optimizer_settings
        own: list[dict[str, Any]] = [*(table.settings for table in tables), {}]
        groups: list[dict[str, Any]] = [{"params": [], **each} for each in own]
        if self.train.optimizer == "muon":
            further = muon_settings(momentum=settings.pop("momentum", _MOMENTUM))
            groups += [{"params": [], **further, **each} for each in own]
        for name, parameter in named:
            at = _group_of(name, parameter, tables) + len(own) * (name in self.muon)
            groups[at]["params"].append(parameter)
        if self.train.optimizer == "muon":
            return MuonWithAdamW(groups, fused=True, **settings)
        return getattr(torch.optim, OPTIMIZERS[self.train.optimizer][0])(groups, **settings)


def hidden_matrices(module: nn.Module) -> set[str]:
    """The trained matrices of linear layers and experts, but not the head or an embedding."""
    head = module.get_output_embeddings() if module in pretrained_modules(module) else None  # type: ignore[operator]
    left_out = {
        id(weight)
        for path, inner in module.named_modules()
        if isinstance(inner, _NO_MATRICES) or inner is head or path.rpartition(".")[2] in HEADS
        for weight in inner.parameters()
    }
    return {
        name
        for name, weight in module.named_parameters()
        if weight.requires_grad and id(weight) not in left_out and not name.endswith("bias")
        if (weight.dim() == 2 or (weight.dim() == 3 and "experts" in name))
        and min(weight.shape) > 1
    }


def check_groups(job: JobSpec, module: nn.Module) -> None:
    tables = job.train.groups or []
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    used = {_group_of(name, parameter, tables) for name, parameter in trained.items()}
    for at in sorted({*range(len(tables))} - used):
        examples = suggest("".join(tables[at].patterns[:1]), [*trained][:12])
        message = f"group {at + 1} gets no parameter. Its match is for whole names. {examples}"
        raise job.places.error("train.groups", message)


def _group_of(name: str, parameter: nn.Parameter, tables: list[GroupTable]) -> int:
    for at, table in enumerate(tables):
        named = any(fnmatch.fnmatchcase(name, pattern) for pattern in table.patterns)
        if named and (table.max_ndim is None or parameter.ndim <= table.max_ndim):
            return at
    return len(tables)
