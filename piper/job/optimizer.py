"""The optimizer that a job describes."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from piper.errors import suggest
from piper.job.spec import JobSpec
from piper.job.tables import OPTIMIZERS, GroupTable, TrainTable


@dataclass(frozen=True)
class JobOptimizer:
    """A parameter goes to the first group that it matches, or else has [train]'s settings."""

    train: TrainTable

    def __call__(self, named: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        tables = self.train.groups or []
        groups: list[dict[str, Any]] = [{"params": [], **table.settings} for table in tables]
        groups.append({"params": []})
        for name, parameter in named:
            groups[_group_of(name, parameter, tables)]["params"].append(parameter)
        kind = getattr(torch.optim, OPTIMIZERS[self.train.optimizer][0])
        return kind(groups, **self.train.optimizer_settings)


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
