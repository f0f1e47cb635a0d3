"""A plan in sentences, for the terminal and for the page."""

import itertools
from collections.abc import Iterator

from piper.text import amount_text, bytes_text, count_text, days_text, seconds_text
from tune.plan.options import Option, Unfit
from tune.plan.outages import Losses
from tune.plan.planning import Plan

_WORTH_SAYING = 0.001


def title(plan: Plan) -> str:
    job = plan.job
    words = [job.name, job.dtype and f"in {job.dtype}"]
    words += [f"under {job.train.framework}"] if job.train.other_framework else []
    parts = [" ".join(filter(None, words))]
    parts += [f"{job.source.seq_len:,} tokens a sample"] if job.source.seq_len else []
    parts += [f"{job.train.global_batch:,} samples a step"] if job.train.global_batch else []
    parts += [f"{count_text(job.train.tokens)} tokens"] if job.train.tokens else []
    return ", ".join(parts)


def fit_text(found: Option | Unfit) -> str:
    if isinstance(found, Unfit):
        return f"It does not fit on {found}. {found.reason}"
    figures = found.best.predicted
    return (
        f"It fits on {found}, with {bytes_text(figures.peak_memory_bytes)} of "
        f"{bytes_text(figures.usable_memory_bytes)} used on a GPU. A step of "
        f"{found.job.global_batch or found.clusters.subject().form.samples:,} samples takes "
        f"{seconds_text(figures.step_seconds)}."
    )


def memory_text(found: Unfit) -> str:
    least = 0.005 * sum(found.memory.values())
    return ", ".join(f"{bytes_text(n)} {kind}" for kind, n in found.memory.items() if n > least)


def verdict(plan: Plan) -> Iterator[str]:
    """The option to take, and how sure that is."""
    if not plan.options:
        return
    fastest = min(plan.options, key=lambda option: option.days)
    if (best := plan.cheapest) is None:
        largest = max(each.devices for each in plan.options if each.profile == fastest.profile)
        fix = "Try more --devices, with a larger --global-batch."
        if fastest.devices < largest:
            fix = "More GPUs are no faster at this batch, so try a larger --global-batch."
        outline = _outline(plan, fastest)
        yield f"None of these meets {plan.deadline:g} days. The fastest is {outline}. {fix}"
        return
    least = "The cheapest" if plan.has_prices else "The one with the fewest GPU-hours"
    timely = f" that meets {plan.deadline:g} days" if plan.deadline else ""
    yield f"{least}{timely} is {_outline(plan, best)}."
    if not plan.has_prices and len({each.profile for each in plan.options}) > 1:
        yield "Without a price for each kind of GPU, that need not be the cheapest."
    low, high = best.days_range
    late = ", so it may be late" * (high > (plan.deadline or high))
    yield f"Its 80% range is {days_text(low)} to {days_text(high)}{late}."
    yield outage_text(best)
    if fastest is not best:
        yield f"The fastest is {_outline(plan, fastest)}."


def _outline(plan: Plan, option: Option) -> str:
    outlay = amount_text(plan.outlay(option))
    price = f"a cost of {outlay}" if plan.has_prices else f"{outlay} GPU-hours"
    return f"{option}: {days_text(option.days)}, at {price}"


def outage_text(option: Option) -> str:
    losses, least = option.losses, option.least_losses
    lost = (
        f"Then it loses {days_text(losses.saving_seconds / 86400)} to checkpoints, and "
        f"{days_text(losses.failing_seconds / 86400)} to an expected "
        f"{amount_text(losses.failures, 1)} failures."
    )
    if losses is least:
        return f"It should save {_when(option, losses)}. {lost}"
    own = f"The job saves {_when(option, losses)}. {lost}"
    if (gain := losses.seconds - least.seconds) < _WORTH_SAYING * option.days * 86400:
        return own
    return f"{own} To save {_when(option, least)} would gain {days_text(gain / 86400)}."


def _when(option: Option, losses: Losses) -> str:
    if not (steps := losses.checkpoint_every):
        return "only at the end"
    return f"every {interval_text(option, losses)} (checkpoint_every = {steps})"


def interval_text(option: Option, losses: Losses) -> str:
    steps = losses.checkpoint_every
    return days_text(steps * option.best.predicted.step_seconds / 86400) if steps else "-"


def unfit_texts(plan: Plan) -> Iterator[str]:
    """Sizes with the same reason share a line. Where none fits, `fit_text` has said why."""
    told = {each.profile for each in plan.smallest if isinstance(each, Unfit)}
    rest = (each for each in plan.unfit if each.profile not in told)
    for (profile, reason), same in itertools.groupby(rest, lambda u: (u.profile, u.reason)):
        yield f"Not on {' or '.join(f'{each.tried:,}' for each in same)} × {profile}. {reason}"


def remarks(plan: Plan) -> list[str]:
    said = [*plan.notes]
    if plan.options:
        said.append(str(plan.outages))
        if unpriced := dict.fromkeys(each.profile for each in plan.options if each.cost is None):
            flags = " ".join(f"--price {name}=…" for name in unpriced)
            said.append(f"For costs, give what a GPU-hour costs you: {flags}")
    chosen = [plan.cheapest] if plan.cheapest else plan.fitting[: len(plan.smallest)]
    return [*dict.fromkeys([*said, *(c for each in chosen for c in each.confidence.cautions)])]
