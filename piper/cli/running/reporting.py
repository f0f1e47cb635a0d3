"""The pictures of `piper-run`. Nothing that goes wrong with them may cost the run its results."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from piper.cli.running.outlook import outlook as predicted
from piper.cluster import Pool
from piper.errors import cause_of
from piper.files import write_text
from piper.ir.analysis.listing import label
from piper.ir.plan import Program
from piper.job import Job
from piper.progress import note
from piper.report import files, kernels
from piper.report.catalogue import Catalogue
from piper.report.perfetto import trace
from piper.report.recording import measured
from piper.report.results import RUN_FILES
from piper.report.run import Outlook, Run, run_page
from piper.report.totals import operation_rows
from piper.training.training import StepResult

Profiled = list[list[kernels.Slice]]


@contextlib.contextmanager
def profiling(pool: Pool, program: Program) -> Iterator[Profiled]:
    """Run PyTorch's profiler, on one device of each plan, around a step with `timeline=True`.

    The list that it gives is filled at the end.
    """
    firsts = {plan.devices[0]: plan for plan in program.plans}
    ranks = range(pool.size)
    pool.call("apply", [(kernels.start, rank in firsts) for rank in ranks])
    profiled: Profiled = []
    yield profiled
    labels = {rank: {label(*entry) for entry in plan.entries} for rank, plan in firsts.items()}
    answers = pool.call("apply", [(kernels.stop, labels.get(rank, ())) for rank in ranks])
    if failures := [answer for answer in answers if isinstance(answer, str)]:
        note(f"PyTorch's profiler failed, so the trace has no kernels: {failures[0]}")
    else:
        profiled.extend(answers[rank] for rank in firsts)


def write_run_report(
    out: Path,
    job: Job,
    program: Program,
    pool: Pool,
    *,
    title: str,
    terms: Sequence[str],
    result: Mapping[str, Any],
    timed: StepResult | None,
    profiled: Sequence[list[kernels.Slice]] = (),
) -> list[Path]:
    """Write `RUN_FILES`, and return those that were written. It raises no `Exception`.

    `timed` is a step with a timeline. The prediction may time kernels on `pool`, so the program
    should be unloaded, and all that the run made saved.
    """
    written: list[Path] = []
    try:
        step = measured(program, timed.spans) if timed and timed.spans else None
        run = Run(title, terms, result, Catalogue(program), step)
        # What was measured is on disk before the slower prediction starts.
        written = _write(out, run, None, profiled)
        try:
            outlook = predicted(job, run.catalogue, pool)
        except Exception as error:
            remark = f"There is no simulated step to compare with: {cause_of(error)}"
            note(remark)
            return _write(out, run, None, profiled, remark)
        return _write(out, run, outlook, profiled)
    except Exception as error:
        note(f"The run is saved, but its report failed: {cause_of(error)}")
        return written


def _write(
    out: Path,
    run: Run,
    outlook: Outlook | None,
    profiled: Sequence[list[kernels.Slice]],
    *remarks: str,
) -> list[Path]:
    recordings = [r for r in (run.measured, outlook and outlook.recording) if r]
    write_text(out / files.REPORT_FILE, run_page(run, outlook, remarks).html())
    write_text(out / files.TRACE_FILE, trace(run.catalogue, recordings, profiled))
    rows = operation_rows(run.catalogue, recordings)
    write_text(out / files.OPERATIONS_FILE, files.csv_text(rows))
    return [out / name for name in RUN_FILES]
