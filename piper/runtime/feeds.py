"""How a step's data reaches a worker: sent by the driver, or read by the worker itself."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from piper.errors import PiperError
from piper.ir.plan import LOSS_WEIGHT

# The targets in each of a replica's microbatches, or why they could not be read.
Counts = list[float] | PiperError


class Share(NamedTuple):
    """A replica's part of a batch. Each of `rows` holds its microbatches one after another, and
    each microbatch gets all of `whole` and one of `weights`, its share of the loss."""

    rows: Mapping[str, Tensor]
    whole: Mapping[str, Tensor]
    weights: list[float]

    def feeds(self, device: torch.device) -> dict[int, dict[str, Tensor]]:
        count = len(self.weights)
        columns = {name: rows.to(device).chunk(count) for name, rows in self.rows.items()}
        columns.update({name: (t.to(device),) * count for name, t in self.whole.items()})
        weights = torch.tensor(self.weights, dtype=torch.float64, device=device)
        columns[LOSS_WEIGHT] = weights.unbind()
        return {at: {name: parts[at] for name, parts in columns.items()} for at in range(count)}


class BatchPart(NamedTuple):
    """What a worker that reads its own data is told: the batch's `position`, which of its
    microbatches to run (`sources`), and each one's share of the loss."""

    position: int
    sources: list[int]
    weights: list[float]

    def bare(self) -> Share:
        """The share for a pipeline stage that reads none of the batch."""
        return Share({}, {}, self.weights)


class Reader(Protocol):
    def opens(self) -> bool: ...

    def read(self, position: int) -> Counts:
        """Read the replica's part of the batch at `position`, and keep it until it is asked for."""

    def share(self, part: BatchPart) -> Share: ...
