"""A worker's reading of its own share of the data."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from piper.capture.batch import BatchForm, Inputs, LossWeight, counted
from piper.errors import PiperError
from piper.runtime.feeds import BatchPart, Counts, Share
from piper.training.data.order import Data, fingerprint
from piper.training.indices import IndexCheck

_PROBED_SAMPLES = 4


def probe(data: Data) -> str | None:
    """A fingerprint of the first samples, or None if this process cannot read them."""
    try:
        return fingerprint(data.rows(0, _PROBED_SAMPLES))
    except PiperError:
        return None


@dataclass
class ShareReader:
    """Reads the `microbatches` of each batch, of `samples` each. The plan takes the inputs `fed`.

    `whole` holds the inputs that every microbatch gets whole, and `probed` the driver's `probe`.
    """

    data: Data
    whole: Inputs
    form: BatchForm
    loss_weight: LossWeight | None
    checks: Sequence[IndexCheck]
    microbatches: range
    samples: int
    fed: frozenset[str]
    probed: str | None
    _waiting: dict[int, Inputs] = field(default_factory=dict)

    def opens(self) -> bool:
        """Stages that saw different data would pair one sample's inputs with another's labels."""
        return self.probed is not None and probe(self.data) == self.probed

    def read(self, position: int) -> Counts:
        count = len(self.microbatches)
        form = dataclasses.replace(self.form, samples=count * self.samples)
        try:
            rows = self._rows(position, self.microbatches.start, count)
            for check in self.checks:
                check.apply(rows | self.whole, form.samples)
            self._waiting[position] = rows
            return counted(form, form.split(rows | self.whole, count), self.loss_weight)
        except PiperError as error:
            return error

    def share(self, part: BatchPart) -> Share:
        rows = self._waiting.pop(part.position)
        if part.sources != [*self.microbatches]:
            parts = [self._rows(part.position, source, 1) for source in part.sources]
            rows = {name: torch.cat([part[name] for part in parts]) for name in rows}
        rows, whole = ({n: t[n] for n in self.fed & t.keys()} for t in (rows, self.whole))
        return Share(rows, whole, part.weights)

    def _rows(self, position: int, first: int, count: int) -> Inputs:
        return self.data.rows(position + first * self.samples, count * self.samples)
