"""The candidates, best first, as a table and as CSV."""

import json

from piper.report.page import Cell, Part, Section, Table
from piper.report.totals import seconds_cell
from piper.text import bytes_text, count_text, seconds_text
from tune.candidates import Candidate
from tune.report.legend import legend
from tune.result import Result

_MOST_ROWS = 300
_ABSENT = Cell("-", 1e30)


def ranking_section(result: Result) -> Section:
    first = result.candidates[:_MOST_ROWS]
    shown = [
        (rank, c)
        for rank, c in enumerate(result.candidates, 1)
        if rank <= len(first) or _stands_out(result, c)
    ]
    slowest = max(candidate.predicted.step_seconds for _, candidate in shown[:10])
    rows = [_row(result, rank, candidate, slowest) for rank, candidate in shown]
    headings = [key for key in rows[0] if any(row[key] not in (_ABSENT, "") for row in rows)]
    remark = (
        "Click a heading to sort. All figures are simulated, unless their heading says otherwise."
    )
    if any(candidate.measured for candidate in result.candidates):
        remark = f"Strategies that ran for real come first, by their measured time. {remark}"
    table = Table("", headings, [[row[key] for key in headings] for row in rows])
    return Section("Ranking", [remark, table, legend(candidate for _, candidate in shown)])


def sizes_sections(result: Result) -> list[Section]:
    """The best strategy for each number of devices, if the search was over several."""
    rates = [size.best.predicted.samples_per_second for size in result.sizes if size.best]
    rows: list[list[Cell | str]] = []
    for size in result.sizes:
        figures, words = [_ABSENT] * 4, (size.reason or "").partition("\n")[0]
        if best := size.best:
            predicted = best.predicted
            words = result.described(best) + " (search cut short)" * size.cut_short
            rate = predicted.samples_per_second
            figures = [
                seconds_cell(predicted.step_seconds),
                Cell(f"{rate:,.2f}", rate, share=rate / max(rates)),
                _bytes_cell(predicted.peak_memory_bytes),
                Cell(f"{predicted.mfu:.1%}", predicted.mfu),
            ]
        rows.append([Cell(f"{size.devices:,}", size.devices), words, *figures])
    headings = ["devices", "best strategy", "step", "samples a second", "memory", "MFU"]
    parts: list[Part] = ["All figures are simulated.", Table("", headings, rows, len(rows))]
    return [Section("Cluster sizes", parts)] if rows else []


def _stands_out(result: Result, candidate: Candidate) -> bool:
    return bool(candidate.failure or candidate.measured or candidate == result.default)


def _row(result: Result, rank: int, candidate: Candidate, slowest: float) -> dict[str, Cell | str]:
    predicted, measured, refined = (
        candidate.predicted,
        candidate.measured,
        candidate.refined_seconds,
    )
    step = peak = _ABSENT
    rate = predicted.samples_per_second * (result.evaluator.problem.tokens_per_sample or 0)
    if measured:
        spread = f" ±{measured.spread:.0%}" * (len(measured.steps_seconds) > 1)
        step = Cell(seconds_text(measured.step_seconds) + spread, measured.step_seconds)
        peak = _bytes_cell(measured.peak_memory_bytes)
    remarks = {
        "the default": result.default and candidate.strategy == result.default.strategy,
        "does not fit": not predicted.fits or (measured and not measured.fits),
        f"failed: {str(candidate.failure).partition(chr(10))[0]}": candidate.failure,
    }
    return {
        "#": Cell(str(rank), rank),
        "strategy": result.described(candidate),
        "step": seconds_cell(predicted.step_seconds, min(predicted.step_seconds / slowest, 1.0)),
        "tokens/s": Cell(count_text(rate), rate) if rate else _ABSENT,
        "step, refined": seconds_cell(refined) if refined else _ABSENT,
        "step, measured": step,
        "memory": _bytes_cell(predicted.peak_memory_bytes),
        "memory, measured": peak,
        "MFU": Cell(f"{predicted.mfu:.1%}", predicted.mfu),
        "bubble": Cell(f"{predicted.idle:.1%}", predicted.idle),
        "remark": "; ".join(remark for remark, holds in remarks.items() if holds),
    }


def _bytes_cell(nbytes: int | None) -> Cell:
    return _ABSENT if nbytes is None else Cell(bytes_text(nbytes), nbytes)


def candidate_rows(result: Result) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for rank, candidate in enumerate(result.candidates, 1):
        predicted, measured = candidate.predicted, candidate.measured
        fields = candidate.strategy.as_dict().items()
        rows.append(
            {
                "rank": rank,
                "simulated_step_seconds": predicted.step_seconds,
                "simulated_peak_memory_bytes": predicted.peak_memory_bytes,
                "fits": predicted.fits,
                "mfu": predicted.mfu,
                "bubble": predicted.bubble,
                "measured_step_seconds": measured and measured.step_seconds,
                "measured_peak_memory_bytes": measured and measured.peak_memory_bytes,
                "failure": candidate.failure,
                **{
                    k: json.dumps(v) if isinstance(v, list | tuple | dict) else v for k, v in fields
                },
            }
        )
    return rows
