"""How far a prediction may be off, from the errors on like runs, and which way."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from piper.frameworks.catalogue import Framework
from piper.text import seconds_text
from profiles.borrowing import unmeasured_text
from profiles.cluster import Cluster
from profiles.format import Profile
from profiles.importers.findings import gpu_model
from sim.frameworks.constants import Errors, shipped_constants

ANY = "any framework"
# docs/reference/calibration.md has a median error of 11%. Of normal errors, 80% lie within 1.9
# medians.
_ON_CPUS = 0.21


class Confidence(NamedTuple):
    """80% of like runs took from `low` to `high` times their prediction. `basis` names them."""

    low: float
    high: float
    basis: str
    cautions: tuple[str, ...] = ()

    def range_seconds(self, seconds: float) -> tuple[float, float]:
        return seconds * self.low, seconds * self.high

    def range_text(self, seconds: float) -> str:
        return " to ".join(map(seconds_text, self.range_seconds(seconds)))

    def as_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "cautions": list(self.cautions)}


def kind_of(family: str, routed: bool, profile: Profile | None = None) -> str:
    """Runs on Blackwell are a kind of their own, since their software and machines vary more."""
    blackwell = profile and profile.device.is_blackwell
    return (
        f"{family}'s {'MoE' if routed else 'dense'} layouts{' on Blackwell' if blackwell else ''}"
    )


def like_runs(
    errors: dict[str, Errors], framework: Framework | None, routed: bool, profile: Profile
) -> str:
    """The runs to go by: the framework's on this GPU, or else all, under default constants."""
    if framework:
        own = kind_of(framework.family, routed, profile)
        known = errors.get(own)
        if known and framework.name in known.frameworks and _ran_on(known, profile):
            return own
    return kind_of(ANY, routed)


def _ran_on(errors: Errors, profile: Profile) -> bool:
    """The H200 has the H100's chip."""
    chips = [
        str(gpu_model(name)).replace("h200", "h100")
        for name in (profile.device.name, *errors.profiles)
    ]
    return chips[0] in chips[1:]


def confidence(
    cluster: Cluster,
    framework: Framework | None,
    devices: int,
    routed: bool,
    expert_load: float,
    exchanges_tokens: bool,
    fallbacks: tuple[str, ...] = (),
) -> Confidence:
    unfused = tuple(map(_fallback_text, fallbacks))
    if cluster.profile.device.kind == "cpu":
        return Confidence(1 - _ON_CPUS, 1 + _ON_CPUS, "Piper's own runs on CPUs", unfused)
    known = shipped_constants().errors
    errors = known[kind := like_runs(known, framework, routed, cluster.profile)]
    own = not kind.startswith(ANY)
    family, _, models = kind.partition("'s ")
    runs = f"{errors.layouts} published runs of {models.replace('layouts', 'models')}"
    basis = f"the errors on {runs} under {family if own else 'several frameworks'}"
    cautions = [*unfused, *_cautions(cluster, errors, devices)]
    if routed and expert_load == 1 and not (framework and framework.options.expert_capacity):
        cautions.append(
            "Likely too fast: routing is taken as even, and real routing was 9 to 24% slower in "
            "published runs. Set expert_load."
        )
    if routed and framework and not exchanges_tokens:
        cautions.append(
            "Likely too fast: every known run of a model with experts had ep above 1. Time this "
            "one before you rely on it, or fix --ep."
        )
    if framework is None:
        cautions.append(
            "Likely too fast: no run of Piper's executor on GPUs is known, and other frameworks "
            "take longer than the profile's prices."
        )
    elif not own:
        cautions.append(f"Too few like runs of {framework.name} are known to give its own range.")
    return Confidence(errors.low, errors.high, basis, tuple(cautions))


def _fallback_text(layer: str) -> str:
    return (
        f"{layer} is priced as transformers' slow fallback in plain PyTorch, which Piper runs, not "
        "as the fused kernels for Mamba and linear attention. With those, a step takes less time "
        "and memory, and another strategy may be best."
    )


def _cautions(cluster: Cluster, errors: Errors, devices: int) -> Iterator[str]:
    profile = cluster.profile
    if lacking := unmeasured_text(profile):
        yield lacking
    if devices > errors.most_devices:
        yield (
            f"Likely too fast: like runs had at most {errors.most_devices:,} GPUs, and more "
            "meet more slow devices and links."
        )
    tested = any(_ran_on(each, profile) for each in shipped_constants().errors.values())
    if not (tested or profile.tables.kernels):
        yield (
            f"Likely too fast: no known run was on {profile.device.name}, and GPUs slow down under "
            "a lasting load."
        )
