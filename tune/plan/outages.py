"""The time that a run loses to checkpoints and failures.

Failures come at random, also during a checkpoint or a restart. The expected time and the best
interval are from J. Daly, "A higher order estimate of the optimum checkpoint interval for restart
dumps" (Future Generation Computer Systems 22, 2006).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from piper.errors import InputError
from tune.defaults import MTBF_HOURS, RESTART_MINUTES

# Assumed: what a node writes to shared storage in a second, and the most that all nodes do.
_NODE_BYTES_PER_SECOND, _STORAGE_BYTES_PER_SECOND = 2e9, 100e9
_MOST_EXPONENT = 50


class Losses(NamedTuple):
    """A run that saves after so many steps, or with None only at its end."""

    checkpoint_every: int | None
    checkpoint_seconds: float
    failures: float
    saving_seconds: float
    failing_seconds: float

    @property
    def seconds(self) -> float:
        return self.saving_seconds + self.failing_seconds


@dataclass(frozen=True)
class Outages:
    """One GPU fails once in `mtbf_hours`. A checkpoint stops training for `checkpoint_seconds`, or
    else for as long as its state takes to write."""

    mtbf_hours: float = MTBF_HOURS
    restart_minutes: float = RESTART_MINUTES
    checkpoint_seconds: float | None = None

    def __post_init__(self) -> None:
        if not self.mtbf_hours > 0:
            raise InputError("--mtbf-hours must be above 0. For no failures, give inf.")
        for name in ("restart_minutes", "checkpoint_seconds"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be a number from 0 up.")

    def saving(self, state_bytes: float, nodes: int) -> float:
        if self.checkpoint_seconds is not None:
            return self.checkpoint_seconds
        return state_bytes / min(nodes * _NODE_BYTES_PER_SECOND, _STORAGE_BYTES_PER_SECOND)

    def losses(
        self, steps: int, step_seconds: float, devices: int, saving: float, every: int | None = None
    ) -> Losses:
        """With a checkpoint after `every` so many steps, or else at the best interval."""
        between = self.mtbf_hours * 3600 / devices
        if between == math.inf:
            count = -(-steps // (every or steps))
            return Losses(every if count > 1 else None, saving, 0.0, count * saving, 0.0)
        share = saving / (2 * between)
        best = math.sqrt(2 * saving * between) * (1 + math.sqrt(share) / 3 + share / 9) - saving
        every = every or min(max(round((best if share < 1 else between) / step_seconds), 1), steps)

        def expected(count: int) -> float:
            tried, restart = count * step_seconds + saving, self.restart_minutes * 60
            late, again = (min(each / between, _MOST_EXPONENT) for each in (tried, restart))
            return max(between * math.exp(again) * math.expm1(late), tried) if count else 0.0

        whole, rest = divmod(steps, every)
        seconds, saves = whole * expected(every) + expected(rest), (whole + bool(rest)) * saving
        lost = max(seconds - steps * step_seconds - saves, 0.0)
        return Losses(every if every < steps else None, saving, seconds / between, saves, lost)

    def __str__(self) -> str:
        saving = (
            f"a checkpoint is written at {_NODE_BYTES_PER_SECOND / 1e9:g} GB/s a node and "
            f"{_STORAGE_BYTES_PER_SECOND / 1e9:g} in all"
            if self.checkpoint_seconds is None
            else f"a checkpoint stops training for {self.checkpoint_seconds:g} s"
        )
        failing = (
            f"a GPU fails once in {self.mtbf_hours:,g} hours (--mtbf-hours), a restart takes "
            f"{self.restart_minutes:g} minutes (--restart-minutes)"
            if self.mtbf_hours < math.inf
            else "nothing fails"
        )
        return f"It is assumed that {failing}, and {saving} (--checkpoint-seconds)."
