"""A search's answer to a user who has a job already: what they gain, why, and what to change."""

from collections.abc import Iterator

from piper.job.launches.readout import change_lines, read_rows
from piper.report.kinds import KINDS
from piper.report.page import Cell, Section, Table
from piper.text import bytes_text, seconds_text
from sim.frameworks.constants import shipped_constants
from tune.candidates import Candidate, Predicted
from tune.result import Result

_LEAST_SHARE = 0.005


def contenders(result: Result) -> dict[str, Candidate]:
    found = {
        "yours": result.own,
        "best": result.best,
        "on Piper": result.on_piper and result.on_piper.best,
    }
    return {name: candidate for name, candidate in found.items() if candidate}


def speed_text(result: Result, candidate: Candidate) -> str:
    """Over the baseline, or over the winner if the baseline does not run."""
    own = result.own if result.own and result.own.predicted.fits else result.best
    ratio = own.predicted.step_seconds / candidate.predicted.step_seconds
    return f"{ratio:.2f}×" if candidate.predicted.fits else "no fit"


def gain_sentences(result: Result) -> Iterator[str]:
    if not result.baseline:
        return
    own, best = result.own, result.best
    if own is None or result.baseline.refusal:
        yield f"As it stands, {result.baseline.refusal}"
    elif not own.predicted.fits:
        usable = bytes_text(own.predicted.usable_memory_bytes)
        yield (
            f"Yours is simulated to need {bytes_text(own.predicted.peak_memory_bytes)}, and "
            f"{usable} is usable."
        )
    elif own.predicted == best.predicted:
        yield "Yours is the best that the search found."
    else:
        yield f"Why: {differences(own.predicted, best.predicted)}."
        if (
            own.predicted.step_seconds < (1 + shipped_constants().tie) * best.predicted.step_seconds
            and not best.measured
        ):
            yield "So small a gain is within the simulation's error: time both before you change."
    if ours := result.on_piper:
        gain = best.predicted.step_seconds / ours.best.predicted.step_seconds
        own_gain = ours.same.predicted.step_seconds / ours.best.predicted.step_seconds
        if gain > 1 + _LEAST_SHARE:
            yield (
                f"Piper's own executor would be {gain:.2f}× as fast as the best. Its strategy "
                "gives "
                f"{own_gain:.2f}×, and the rest is its kernels, which no run on a GPU has checked."
            )
        else:
            yield "Piper's own executor would gain nothing on top."


def differences(old: Predicted, new: Predicted) -> str:
    def parts(each: Predicted) -> dict[str, float]:
        exposed = {f"exposed {KINDS[kind].title}": s for kind, s in each.exposed_seconds.items()}
        return {
            "computation": each.compute_seconds,
            "waiting for the host": each.host_seconds,
            "the bubble": each.idle_seconds,
            **exposed,
        }

    before, after = parts(old), parts(new)
    saved = {name: before.get(name, 0.0) - after.get(name, 0.0) for name in {**before, **after}}
    phrases = []
    for verb, sign in (("saves", 1), ("loses", -1)):
        names = sorted(
            (n for n in saved if sign * saved[n] > _LEAST_SHARE * old.step_seconds),
            key=lambda n: -abs(saved[n]),
        )
        if names:
            phrases.append(
                f"{verb} {', '.join(f'{seconds_text(abs(saved[n]))} on {n}' for n in names[:3])}"
            )
    return f"the best {', and '.join(phrases) or 'differs little'}"


def baseline_sections(result: Result) -> list[Section]:
    if not (baseline := result.baseline):
        return []
    rows: list[list[Cell | str]] = [
        [
            name,
            str(c.strategy),
            Cell(seconds_text(c.predicted.step_seconds), c.predicted.step_seconds),
            Cell(bytes_text(c.predicted.peak_memory_bytes), c.predicted.peak_memory_bytes),
            speed_text(result, c),
        ]
        for name, c in contenders(result).items()
    ]
    tables = [Table("", ["", "strategy", "step", "memory", "speed"], rows)]
    if lines := [*change_lines(result.launch)] if result.launch else []:
        tables.append(
            Table(
                "What to change",
                ["", "setting"],
                [line.split(None, 1) for line in lines],
                len(lines),
            )
        )
    if read := read_rows(baseline.job, baseline.logged):
        tables.append(Table("What was read", ["", baseline.name], [*map(list, read.items())]))
    return [Section("Your job", tables)]
