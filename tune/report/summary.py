"""A result for people, in 80 columns."""

import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import RenderableType
from rich.table import Table

from piper.frameworks.catalogue import PIPER
from piper.job.launches.readout import change_lines, launch_lines, readout
from piper.report.files import REPORT_FILE
from piper.schedules.families import schedule_file
from piper.text import bytes_text, count_text, seconds_text
from tune.candidates import Candidate, shortlist
from tune.defaults import BEST_JOB, REFINED_PROFILE
from tune.report.against import contenders, gain_sentences, speed_text
from tune.report.legend import legend
from tune.result import Result

WIDTH = 80
_ROWS, _ROWS_BESIDE_BASELINE = 5, 3
# Not the search's own folder, where a run would replace the report and the result.
_RUN_FOLDER = "run"


def summary(result: Result, out: Path) -> list[RenderableType]:
    rows, count = _rows(result), len(result.candidates)
    noun = "strategy" if count == 1 else "strategies"
    extent = "no other can win" if result.exhausted else f"seed {result.seed}"
    heading = (
        f"{result.model} on {result.devices} × {result.profile} ({result.device}), global batch "
        f"{result.global_batch}: {count} {noun} simulated ({extent})"
    )
    if result.baseline:
        return _against_baseline(result, out, heading, rows)
    remarks = [
        *_verdict(result),
        *result.certainty(),
        *_failures(rows),
        *_refinement(result),
        *result.notes,
    ]
    return [
        wrapped(heading),
        _ranking(result, rows),
        wrapped(legend(rows.values())),
        "",
        *map(wrapped, remarks),
        *_rehearsals(rows),
        *_trade_off(result),
        *_sizes(result),
        "",
        *_next_step(result, out),
    ]


def _against_baseline(
    result: Result, out: Path, heading: str, rows: dict[int, Candidate]
) -> list[RenderableType]:
    table = _table("", "strategy", "step\nsimulated", "memory\nsimulated", "speed")
    for name, row in contenders(result).items():
        figures = (
            seconds_text(row.predicted.step_seconds),
            bytes_text(row.predicted.peak_memory_bytes),
        )
        table.add_row(name, str(row.strategy), *figures, speed_text(result, row))
    changes = [f"  {line}" for line in change_lines(result.launch)] if result.launch else []
    remarks = [
        *_verdict(result),
        *result.certainty(),
        *_failures(rows),
        *_refinement(result),
        *result.notes,
    ]
    return [
        *(readout(result.baseline.job, result.baseline.logged) if result.baseline else ()),
        wrapped(heading),
        table,
        *map(wrapped, gain_sentences(result)),
        *(["", "What to change:", *changes] if changes else []),
        _ranking(result, rows),
        wrapped(legend(rows.values())),
        "",
        *map(wrapped, remarks),
        *_rehearsals(rows),
        *_sizes(result),
        "",
        *_next_step(result, out),
    ]


def _next_step(result: Result, out: Path) -> list[str]:
    report, job = f"The report is {out / REPORT_FILE}.", str(out / BEST_JOB)
    if result.launch:
        return [report, *launch_lines(result.launch, out)]
    if result.framework != PIPER:
        return [wrapped(f"{report} The winner's settings for {result.framework} are in {job}.")]
    command = shlex.join(["piper-run", job, "--out", str(out / _RUN_FOLDER)])
    return [wrapped(f"{report} To train:"), f"  {command}"]


def _table(first: str, wide: str, *figures: str) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD,
        width=WIDTH,
        pad_edge=False,
        collapse_padding=True,
        padding=(0, 0, 0, 1),
    )
    table.add_column(first, justify="right", no_wrap=True)
    table.add_column(wide, ratio=1, overflow="fold")
    for header in figures:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _rows(result: Result) -> dict[int, Candidate]:
    """By their places: all that were run, and the next best that are worth telling apart."""
    ran = [c for c in result.candidates if c.measured or c.failure or c.rehearsed]
    count = _ROWS_BESIDE_BASELINE if result.baseline else _ROWS
    more = [c for c in shortlist(result.candidates, count) if c not in ran]
    # The best with each of the user's own schedules, wherever it stands.
    own = {
        c.strategy.schedule: c
        for c in result.candidates[::-1]
        if schedule_file(c.strategy.schedule) and c.strategy.pp > 1
    }
    shown = [*ran, *more[: max(count - len(ran), 0)], *own.values()]
    return {place: c for place, c in enumerate(result.candidates, start=1) if c in shown}


def _ranking(result: Result, rows: dict[int, Candidate]) -> Table:
    length = result.evaluator.problem.tokens_per_sample
    ran = any(row.measured or row.failure for row in rows.values())
    if ran:
        headers = ["step\nsimulated", "step\nmeasured", "memory\nsimulated", "memory\nmeasured"]
    else:
        rate = "tokens/s" if length else "samples/s"
        headers = [f"step\n{rate}", "memory", "MFU\nbubble"]
    table = _table("#", "strategy" if ran else "strategy (figures are simulated)", *headers)
    for number, row in rows.items():
        predicted = row.predicted
        step, memory = seconds_text(predicted.step_seconds), bytes_text(predicted.peak_memory_bytes)
        if ran:
            real_step, real_memory = _measured(row)
            figures = [step, real_step, memory, real_memory]
        else:
            speed = count_text(predicted.samples_per_second * (length or 1))
            figures = [f"{step}\n{speed}", memory, f"{predicted.mfu:.1%}\n{predicted.idle:.1%}"]
        table.add_row(str(number), result.described(row), *figures)
    return table


def _measured(candidate: Candidate) -> tuple[str, str]:
    if not (measured := candidate.measured):
        return "failed" if candidate.failure else "not run", "-"
    spread = f" ±{measured.spread:.0%}" if len(measured.steps_seconds) > 1 else ""
    peak = measured.peak_memory_bytes
    return seconds_text(measured.step_seconds) + spread, "-" if peak is None else bytes_text(peak)


def _verdict(result: Result) -> Iterator[str]:
    best = result.best
    if best.measured and not any(each.measured for each in result.candidates[1:]):
        yield "Only 1 was timed, so that shows no lead over the others. Raise --validate for that."
    elif best.measured:
        yield (
            f"The winner is 1, by measurement: the median of {len(best.measured.steps_seconds)} "
            "steps, ± half the range between their quartiles."
        )
        if len(result.candidates) > 1 and (second := result.candidates[1].measured):
            gap = second.step_seconds / best.measured.step_seconds - 1
            if 0 <= gap < best.measured.spread + second.spread:
                yield "Its lead over 2 is within the spread."
    else:
        skipped = f" Validation was skipped: {result.skipped}." if result.skipped else ""
        yield f"The winner is 1, by simulation.{skipped}"
    if (default := result.default) and default.strategy != best.strategy and not result.baseline:
        plain = f"Plain data parallelism ({default.strategy})"
        if default.predicted.fits:
            yield f"{plain} takes {seconds_text(default.predicted.step_seconds)} (simulated)."
        else:
            needs = bytes_text(default.predicted.peak_memory_bytes)
            yield f"{plain} does not fit: it needs {needs} (simulated)."


def _failures(rows: dict[int, Candidate]) -> Iterator[str]:
    for number, row in rows.items():
        if row.failure:
            yield f"{number} failed: {row.failure.splitlines()[0]}"
        elif row.measured and not row.measured.fits:
            limit = bytes_text(row.predicted.usable_memory_bytes)
            yield f"{number} ran, but went over the memory limit of {limit}."


def _refinement(result: Result) -> Iterator[str]:
    if not result.refined:
        return
    scales = ", ".join(f"{name} ×{scale:.2f}" for name, scale in result.refined.scales.items())
    yield f"The measurements refined the profile ({scales}; {REFINED_PROFILE}) and the ranking."
    rival = next((c for c in result.candidates if not c.measured and not c.failure), None)
    own = result.best.refined_seconds
    if own and rival and rival.refined_seconds and rival.refined_seconds < 0.97 * own:
        yield (
            f"On it, {rival.strategy} is simulated {1 - rival.refined_seconds / own:.0%} "
            "faster than the winner. Raise --validate to run it."
        )


def _rehearsals(rows: dict[int, Candidate]) -> Iterator[RenderableType]:
    figures = ("compute\nsimulated", "compute\nrehearsed", "memory\nsimulated", "memory\nrehearsed")
    table, failures = _table("#", "ranks", *figures), []
    for number, row in rows.items():
        if row.rehearsed and row.rehearsed.failure:
            failures.append(
                f"{number} failed in rehearsal: {row.rehearsed.failure.splitlines()[0]}"
            )
        if ranks := row.rehearsed and row.rehearsed.ranks:
            table.add_row(
                str(number),
                str(len(ranks)),
                seconds_text(max(rank.predicted_compute_seconds for rank in ranks)),
                seconds_text(max(rank.compute_seconds for rank in ranks)),
                bytes_text(max(rank.predicted_peak_memory_bytes for rank in ranks)),
                bytes_text(max(rank.peak_memory_bytes for rank in ranks)),
            )
    if table.rows:
        yield "\nRehearsal: each rank alone, without communication. It does not pick the winner."
        yield table
    yield from map(wrapped, failures)


def _trade_off(result: Result) -> Iterator[RenderableType]:
    """The frontier's ends, and between them the strategies that save the most for their time."""
    front = list(result.frontier)
    if len(front) < 2:
        return
    while len(front) > _ROWS:
        figures = [(c.predicted.step_seconds, c.predicted.peak_memory_bytes) for c in front]
        areas = [
            (figures[at + 1][0] - figures[at][0]) * (figures[at - 1][1] - figures[at][1])
            for at in range(1, len(front) - 1)
        ]
        del front[1 + areas.index(min(areas))]
    table = _table("memory", "strategy", "step", "slower")
    for candidate in front:
        seconds = candidate.predicted.step_seconds
        table.add_row(
            bytes_text(candidate.predicted.peak_memory_bytes),
            result.described(candidate),
            seconds_text(seconds),
            f"{seconds / front[0].predicted.step_seconds - 1:.1%}",
        )
    yield from ("\nSpeed against memory (simulated):", table)


def _sizes(result: Result) -> Iterator[RenderableType]:
    tokens = result.evaluator.problem.tokens_per_sample
    table = _table(
        "devices", "strategy", "step", "tokens/s" if tokens else "samples/s", "memory", "MFU"
    )
    for size in result.sizes:
        if size.best:
            predicted = size.best.predicted
            table.add_row(
                str(size.devices),
                result.described(size.best) + " (search cut short)" * size.cut_short,
                seconds_text(predicted.step_seconds),
                count_text(predicted.samples_per_second * (tokens or 1)),
                bytes_text(predicted.peak_memory_bytes),
                f"{predicted.mfu:.1%}",
            )
        else:
            table.add_row(str(size.devices), str(size.reason).partition(". ")[0], *["-"] * 4)
    if result.sizes:
        yield from ("\nOther cluster sizes, at the same global batch (simulated):", table)


def wrapped(text: str) -> str:
    return textwrap.fill(text, WIDTH, break_on_hyphens=False)
