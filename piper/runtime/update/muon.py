"""Muon on parameters that devices share.

Momentum is element-wise, and stays with each shard. Orthogonalizing is not: the pieces of a matrix
go in bf16 to one of the devices that hold them, and the results come back. That is exact, since
`torch.optim.Muon` rounds to bf16 at the same point.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz

from piper.runtime.links import GroupLink
from piper.runtime.parts import Box
from piper.runtime.update.fused import Trained
from piper.runtime.update.matrices import Matrices, Matrix, Piece

_MARK = "ns_steps"


class MuonWithAdamW(torch.optim.AdamW):
    """Muon for the groups that have its settings, and AdamW for the rest. Only workers step it."""


def muon_settings(**given: float) -> dict[str, Any]:
    """For such a group. The updates are as large as AdamW's, so that one rate serves both (Liu et
    al., "Muon is Scalable for LLM Training")."""
    stand_in = torch.optim.Muon([torch.zeros(1, 1)], adjust_lr_fn="match_rms_adamw", **given)  # type: ignore[arg-type]
    return {k: v for k, v in stand_in.defaults.items() if k not in ("lr", "weight_decay")}


def muon_groups(optimizer: Any) -> Iterator[tuple[torch.optim.Optimizer, dict[str, Any]]]:
    """Each group of Muon's, with the optimizer that keeps its state. An optimizer of a user's may
    hold a `torch.optim.Muon` beside another."""
    attributes = [*vars(optimizer).values()] if optimizer is not None else []
    inner = (each for v in attributes for each in (v if isinstance(v, list | tuple) else [v]))
    for each in dict.fromkeys(
        o for o in (optimizer, *inner) if isinstance(o, torch.optim.Optimizer)
    ):
        if type(each) in (torch.optim.Muon, MuonWithAdamW):
            yield from ((each, group) for group in each.param_groups if _MARK in group)


class SharedMuon:
    """`link` joins the devices of the plan, if they share any matrix."""

    def __init__(self, matrices: Matrices, link: GroupLink | None, device: torch.device) -> None:
        self._matrices, self._link, self._device = matrices, link, device

    def step(self, optimizer: Any, trained: Sequence[Trained], lr_factor: float) -> set[str]:
        """Update this device's pieces, and return the names of their parameters."""
        groups = {p: (own, group) for own, group in muon_groups(optimizer) for p in group["params"]}
        shards = {
            each.name: _Shard(
                each, *groups[each.parameter], self._matrices.starts[each.name], lr_factor
            )
            for each in trained
            if each.name in self._matrices.starts
        }
        for matrix in self._matrices.alone:
            shard, own = shards[matrix.member.name], matrix.pieces[self._matrices.rank]
            update = shard.update(own).to(self._device)
            shard.apply(own, shard.orthogonal(update.view(matrix.member.shape[-2:])), matrix)
        for matrices in self._matrices.rounds:
            self._exchange(matrices, shards)
        return {*shards}

    def _exchange(self, matrices: list[Matrix], shards: Mapping[str, "_Shard"]) -> None:
        rank, link = self._matrices.rank, self._link
        leaving = sorted(matrices, key=lambda matrix: matrix.owner)
        owned = [matrix for matrix in matrices if matrix.owner == rank]
        arriving = sorted((peer, at) for at, each in enumerate(owned) for peer in each.pieces)
        sent_sizes = [matrix.size(rank) for matrix in leaving]
        received_sizes = [owned[at].size(peer) for peer, at in arriving]
        sent, received = (
            torch.empty(sum(sizes), dtype=torch.bfloat16, device=self._device)
            for sizes in (sent_sizes, received_sizes)
        )
        to_each, from_each = [0] * self._matrices.size, [0] * self._matrices.size
        for matrix, flat in zip(leaving, sent.split(sent_sizes), strict=True):
            flat.copy_(shards[matrix.member.name].update(matrix.pieces[rank]))
            to_each[matrix.owner] += len(flat)
        boxes: dict[int, list[Box]] = defaultdict(list)
        for (peer, at), flat in zip(arriving, received.split(received_sizes), strict=True):
            boxes[at] += owned[at].boxes(peer, flat)
            from_each[peer] += len(flat)
        link.all_to_all(sent, received, to_each, from_each)  # type: ignore[union-attr]
        for at, matrix in enumerate(owned):
            whole = received.new_empty(matrix.member.whole_shape[-2:])
            for box in boxes[at]:
                box.within(whole).copy_(box.values)
            whole = shards[matrix.member.name].orthogonal(whole)
            for box in boxes[at]:
                box.values.copy_(box.within(whole))
        link.all_to_all(received, sent, from_each, to_each)  # type: ignore[union-attr]
        for matrix, flat in zip(leaving, sent.split(sent_sizes), strict=True):
            shards[matrix.member.name].apply(matrix.pieces[rank], flat, matrix)


class _Shard:
    """What a device has of a parameter, from element `start` of its part on."""

    def __init__(
        self,
        trained: Trained,
        optimizer: torch.optim.Optimizer,
        group: dict[str, Any],
        start: int,
        lr_factor: float,
    ) -> None:
        state = optimizer.state[trained.parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(trained.value)
        self._trained, self._momentum, self._start = trained, state["momentum_buffer"], start
        self._group, self._lr = group, float(group["lr"]) * lr_factor

    def _of(self, tensor: Tensor, piece: Piece) -> Tensor:
        return tensor.view(-1)[piece.start - self._start : piece.stop - self._start]

    def update(self, piece: Piece) -> Tensor:
        momentum, share = self._of(self._momentum, piece), self._group["momentum"]
        gradient = self._of(self._trained.gradient, piece).to(momentum)
        momentum.lerp_(gradient, 1 - share)
        return (gradient.lerp(momentum, share) if self._group["nesterov"] else momentum).bfloat16()

    def orthogonal(self, whole: Tensor) -> Tensor:
        settings = (self._group[key] for key in ("ns_coefficients", _MARK, "eps"))
        return _zeropower_via_newtonschulz(whole, *settings)

    def apply(self, piece: Piece, update: Tensor, matrix: Matrix) -> None:
        value, group = self._of(self._trained.value, piece), self._group
        rate = _adjust_lr(
            self._lr, group["adjust_lr_fn"], torch.Size(matrix.member.whole_shape[-2:])
        )
        value.mul_(1 - self._lr * group["weight_decay"])
        value.add_(update.reshape(-1).to(value.device), alpha=-rate)
        if self._trained.weights is not None:
            self._of(self._trained.weights, piece).copy_(value)
