"""Candidates: strategies with what was predicted, measured and rehearsed for them."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from piper.errors import several
from piper.schedules.strategy import Strategy
from sim import Prediction

# To be on the frontier, a strategy must save this share of the memory of the faster one before it.
_SAVING = 0.02


@dataclass(frozen=True)
class Predicted:
    """The figures of a simulation, without its plans, which are too large to keep.

    The last four are means over the pipeline's ranks, and add up to the step.
    """

    step_seconds: float
    samples_per_second: float
    mfu: float
    bubble: float
    peak_memory_bytes: int
    usable_memory_bytes: int
    fits: bool
    extrapolated: float
    compute_seconds: float = 0.0
    host_seconds: float = 0.0
    idle_seconds: float = 0.0
    exposed_seconds: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def idle(self) -> float:
        return self.idle_seconds / self.step_seconds if self.step_seconds else 0.0

    @classmethod
    def of(cls, prediction: Prediction) -> Self:
        *names, compute, host, idle, _ = (f.name for f in dataclasses.fields(cls))
        plans = prediction.plans
        purposes = sorted({purpose for plan in plans for purpose in plan.exposed_seconds})
        return cls(
            **{name: getattr(prediction, name) for name in names},
            **{n: statistics.fmean(getattr(p, n) for p in plans) for n in (compute, host, idle)},  # type: ignore[arg-type]
            exposed_seconds={
                purpose: statistics.fmean(plan.exposed_seconds.get(purpose, 0.0) for plan in plans)
                for purpose in purposes
            },
        )


@dataclass(frozen=True)
class Measured:
    """The timed steps of a real run, after warm-up, and the worst device's allocated peak."""

    steps_seconds: tuple[float, ...]
    peak_memory_bytes: int | None
    fits: bool = True

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.steps_seconds)

    @property
    def spread(self) -> float:
        """Half the range between the quartiles, as a share of the median."""
        if len(self.steps_seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.steps_seconds, n=4, method="inclusive")
        return (high - low) / 2 / self.step_seconds

    def as_dict(self) -> dict[str, Any]:
        return {
            "step_seconds": self.step_seconds,
            "spread": self.spread,
            "steps_seconds": list(self.steps_seconds),
            "peak_memory_bytes": self.peak_memory_bytes,
            "fits": self.fits,
        }


@dataclass(frozen=True)
class RehearsedRank:
    """One pipeline rank's plan, run alone as that of `device`, beside what was simulated for it."""

    device: int
    compute_seconds: float
    peak_memory_bytes: int
    predicted_compute_seconds: float
    predicted_peak_memory_bytes: int


@dataclass(frozen=True)
class Rehearsed:
    """The ranks that were rehearsed, and the cause if the next one did not get through."""

    ranks: tuple[RehearsedRank, ...]
    failure: str | None = None

    @property
    def compute_seconds(self) -> float | None:
        return max((rank.compute_seconds for rank in self.ranks), default=None)

    @property
    def peak_memory_bytes(self) -> int | None:
        return max((rank.peak_memory_bytes for rank in self.ranks), default=None)

    def as_dict(self) -> dict[str, Any]:
        return {
            "compute_seconds": self.compute_seconds,
            "peak_memory_bytes": self.peak_memory_bytes,
            "ranks": [dataclasses.asdict(rank) for rank in self.ranks],
            "failure": self.failure,
        }


@dataclass(frozen=True)
class Candidate:
    """`failure` is the cause, if the strategy was run and did not get through.

    `refined_seconds` is its step, simulated on the profile that the measurements refined.
    """

    strategy: Strategy
    predicted: Predicted
    measured: Measured | None = None
    failure: str | None = None
    out_of_memory: bool = False
    refined_seconds: float | None = None
    rehearsed: Rehearsed | None = None

    def rank(self, scale: float = 1.0) -> tuple[int, float, int]:
        """Lower is better: what ran, then what is untried, then what did not fit or failed.

        `scale` is on a prediction that was not made again on the refined profile.
        """
        if self.failure:
            return 3, self.predicted.step_seconds, 0
        if self.measured:
            return 0 if self.measured.fits else 2, self.measured.step_seconds, 0
        seconds = self.refined_seconds or scale * self.predicted.step_seconds or 1e-30
        # Differences below a millionth come from the order in which times were summed.
        return 1, round(math.log(seconds), 6), self.predicted.peak_memory_bytes

    @property
    def outline(self) -> tuple[Any, ...]:
        """What makes a strategy another one, and not the same with other streams or buckets."""
        fields = dict(self.strategy)
        if not isinstance(fields["recompute"], str):  # the first stage recomputes the most
            fields["recompute"] = fields["recompute"][0]
        major = [item for item in self.strategy.declarations().items() if item[1].major]
        return tuple(fields[name] if declared.matters(fields) else None for name, declared in major)

    def as_dict(self) -> dict[str, Any]:
        return {
            "strategy": self.strategy.as_dict(),
            "predicted": dataclasses.asdict(self.predicted),
            "measured": self.measured.as_dict() if self.measured else None,
            "refined": {"step_seconds": self.refined_seconds} if self.refined_seconds else None,
            "rehearsed": self.rehearsed.as_dict() if self.rehearsed else None,
            "failure": self.failure,
            "out_of_memory": self.out_of_memory,
        }


def ranked(candidates: Iterable[Candidate], scale: float = 1.0) -> tuple[Candidate, ...]:
    return tuple(sorted(candidates, key=lambda candidate: candidate.rank(scale)))


def shortlist(best_first: Sequence[Candidate], count: int) -> list[Candidate]:
    """The best of each outline. Variants of these fill the places that are left: first those that
    the simulator tells apart from all that are chosen."""
    firsts = {candidate.outline: at for at, candidate in reversed(list(enumerate(best_first)))}
    chosen = sorted(firsts.values())[:count]
    for margin in (0.02, -1):
        for at, candidate in enumerate(best_first):
            if len(chosen) < count and at not in chosen:
                seconds = candidate.predicted.step_seconds
                others = (best_first[other].predicted.step_seconds for other in chosen)
                if all(abs(other - seconds) > margin * seconds for other in others):
                    chosen.append(at)
    return [best_first[at] for at in sorted(chosen)]


def frontier(candidates: Iterable[Candidate]) -> tuple[Candidate, ...]:
    """By simulation: the fastest, and then each that is the fastest with less memory."""
    front: list[Candidate] = []
    by_speed = ranked(Candidate(c.strategy, c.predicted) for c in candidates if not c.failure)
    for candidate in by_speed:
        peak = candidate.predicted.peak_memory_bytes
        if not front or peak < (1 - _SAVING) * front[-1].predicted.peak_memory_bytes:
            front.append(candidate)
    return tuple(front)


def described(strategy: Strategy, global_batch: int) -> str:
    """The strategy, with the size of a microbatch after their number."""
    if strategy.directives:
        return str(strategy)
    count = f"microbatches={strategy.microbatches}"
    size = several(global_batch // (strategy.dp * strategy.microbatches), "sample")
    terms = [f"{term} (of {size})" if term == count else term for term in strategy.terms()]
    return " ".join(terms + [f"(a microbatch of {size})"] * (strategy.microbatches == 1))
