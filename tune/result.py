"""What tuning comes to."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import optuna

from piper.frameworks.catalogue import PIPER
from piper.frameworks.changes import Written
from piper.job.launches.readout import launch_data, read_data
from piper.text import seconds_text
from profiles import Profile
from sim import Prediction
from sim.confidence import Confidence
from sim.frameworks.constants import shipped_constants
from tune.baseline.gains import OnPiper
from tune.baseline.preparing import Baseline
from tune.candidates import Candidate, described, frontier
from tune.search.evaluate import Evaluator, Outcome

_MOST_TIED = 6


@dataclass(frozen=True)
class Size:
    """The best strategy for a number of devices, by simulation; or else the `reason` for none."""

    devices: int
    best: Candidate | None
    reason: str | None = None
    cut_short: bool = False

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "best": self.best and self.best.as_dict()}


@dataclass(frozen=True)
class Refined:
    """The profile fitted to the measurements, and the factors on its times that it took."""

    profile: Profile
    scales: Mapping[str, float]


@dataclass(frozen=True)
class Result:
    """`candidates` has every simulated strategy, best first. `default` is plain data parallelism,
    whether it fits or not, and `outcomes` counts what came of the search's trials.

    `skipped` says why validation was asked for and not done. If the search is `exhausted`, bounds
    rule out all that it did not try. `launch` has the winner's files for another framework.
    """

    model: str
    profile: str
    device: str
    devices: int
    global_batch: int
    seed: int
    candidates: tuple[Candidate, ...]
    default: Candidate | None
    exhausted: bool
    outcomes: Counter[Outcome]
    refusals: tuple[str, ...]
    notes: tuple[str, ...]
    study: optuna.Study = field(repr=False, compare=False)
    evaluator: Evaluator = field(repr=False, compare=False)
    skipped: str | None = None
    refined: Refined | None = None
    sizes: tuple[Size, ...] = ()
    baseline: Baseline | None = field(default=None, repr=False, compare=False)
    on_piper: OnPiper | None = None
    launch: Written | None = field(default=None, repr=False)
    cut_short: bool = False
    floor_seconds: float = 0.0

    @property
    def own(self) -> Candidate | None:
        """The baseline's candidate, with its measurements if it was run."""
        own = self.baseline.candidate if self.baseline else None
        same = (
            c
            for c in self.candidates
            if own and (c.strategy, c.predicted) == (own.strategy, own.predicted)
        )
        return next(same, own)

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def frontier(self) -> tuple[Candidate, ...]:
        """The trade-off between speed and memory, from the fastest to the leanest."""
        by_strategy = {candidate.strategy: candidate for candidate in self.candidates}
        return tuple(by_strategy[c.strategy] for c in frontier(self.candidates))

    @property
    def confidence(self) -> Confidence:
        return self.evaluator.problem.confidence(self.best.strategy)

    @property
    def framework(self) -> str:
        other = self.evaluator.problem.framework
        return other.name if other else PIPER

    @property
    def tied(self) -> tuple[int, ...]:
        """The places of the strategies that simulation cannot tell from an unmeasured best."""
        limit = self.best.predicted.step_seconds * (1 + shipped_constants().tie)
        firsts: dict[object, int] = {}
        for place, each in enumerate(self.candidates, 1):
            if each.predicted.step_seconds <= limit and each.predicted.fits and not each.failure:
                firsts.setdefault(each.outline, place)
        return () if self.best.measured else tuple(firsts.values())[1:]

    def certainty(self) -> list[str]:
        """How sure the simulation is, in sentences."""
        confidence, tied, sentences = self.confidence, self.tied, []
        if not self.best.measured:
            likely = confidence.range_text(self.best.predicted.step_seconds)
            sentences.append(f"The winner's 80% range is {likely}, going by {confidence.basis}.")
        if tied:
            places = ", ".join(map(str, tied[:_MOST_TIED])) + ", …" * (len(tied) > _MOST_TIED)
            sentences.append(
                f"It cannot be told apart from {places}: within {shipped_constants().tie:.0%}, "
                "published runs often came in the other order. Time them on your cluster."
            )
        if self.cut_short:
            sentences.append(
                f"The time budget cut the search short, at {len(self.candidates)} simulated. The "
                "same command with a larger budget goes on from there."
            )
        if self.gap and not self.best.measured:
            sentences.append(
                f"No strategy should save more than {self.gap:.0%} of its step: the model's "
                f"kernels alone take {seconds_text(self.floor_seconds)}, in the best layout tried."
            )
        return [*sentences, *confidence.cautions]

    @property
    def gap(self) -> float | None:
        """The share of the winner's step that the optimum may lack, if that is known."""
        if self.exhausted or not self.floor_seconds:
            return 0.0 if self.exhausted else None
        return max(1 - self.floor_seconds / self.best.predicted.step_seconds, 0.0)

    def described(self, candidate: Candidate) -> str:
        return described(candidate.strategy, self.global_batch)

    def prediction(self, candidate: Candidate, timeline: bool = False) -> Prediction:
        """The candidate's whole simulation, made again."""
        return self.evaluator.prediction(candidate.strategy, timeline=timeline)

    def as_dict(self) -> dict[str, Any]:
        return {
            "best": self.best.as_dict(),
            "range_seconds": self.confidence.range_seconds(self.best.predicted.step_seconds),
            "confidence": self.confidence.as_dict(),
            "tied": list(self.tied),
            "framework": self.framework,
            "model": self.model,
            "profile": self.profile,
            "device": self.device,
            "devices": self.devices,
            "global_batch": self.global_batch,
            "seed": self.seed,
            "trials": len(self.candidates),
            "outcomes": dict(self.outcomes),
            "exhausted": self.exhausted,
            "cut_short": self.cut_short,
            "gap": self.gap,
            "validation_skipped": self.skipped,
            "refined_scales": dict(self.refined.scales) if self.refined else None,
            "refusals": list(self.refusals),
            "notes": list(self.notes),
            "default": self.default.as_dict() if self.default else None,
            "baseline": self.own.as_dict() if self.own else None,
            "baseline_cannot_run": (self.baseline and self.baseline.refusal) or None,
            "read": self.baseline and read_data(self.baseline.job, self.baseline.logged),
            "on_piper": self.on_piper and self.on_piper.as_dict(),
            "launch": launch_data(self.launch),
            "frontier": [candidate.as_dict() for candidate in self.frontier],
            "sizes": [size.as_dict() for size in self.sizes],
            "candidates": [candidate.as_dict() for candidate in self.candidates],
        }
