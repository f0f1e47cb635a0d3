"""A plan for the terminal."""

from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import RenderableType
from rich.table import Table

from piper.report.files import REPORT_FILE
from piper.text import amount_text, count_text, days_text, facts
from tune.plan import words
from tune.plan.files import job_file, other_jobs
from tune.plan.options import Option, Unfit
from tune.plan.planning import Plan
from tune.report.legend import MFU, legend
from tune.report.summary import wrapped


def summary(plan: Plan, out: Path) -> Iterator[RenderableType]:
    yield wrapped(f"{words.title(plan)}. All figures are simulated.")
    for found in plan.smallest:
        yield from ("", wrapped(words.fit_text(found)))
        if isinstance(found, Unfit):
            rows = {"memory": words.memory_text(found), "what would help": "\n".join(found.fixes)}
        else:
            rows = {"strategy": found.strategy_text, "job file": str(out / job_file(found))}
        yield facts({label: text for label, text in rows.items() if text})
    shown = [each.best for each in plan.smallest if isinstance(each, Option)]
    if terms := legend(shown, figures=False):
        yield from ("", wrapped(terms))
    if plan.options:
        yield _options(plan)
        yield wrapped(f"{MFU}. Lost: the share of the time that goes to checkpoints and failures.")
    yield from map(wrapped, words.unfit_texts(plan))
    for sentences in filter(None, ([*words.verdict(plan)], words.remarks(plan))):
        yield from ("", *map(wrapped, sentences))
    if plan.options:
        yield f"\nThe page is {out / REPORT_FILE}. Each option's job file is beside it."
    if plan.options and (others := other_jobs(plan, out)):
        yield wrapped(f"Not from this plan, though in {out}: {', '.join(others)}.")


def _options(plan: Plan) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    rows = [_row(option) for option in plan.options]
    headings = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    for name in headings:
        table.add_column(name, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*(row[name] for name in headings))
    return table


def _row(option: Option) -> dict[str, str]:
    figures = option.best.predicted
    return {
        "GPUs": str(option),
        "tokens/s": count_text(figures.samples_per_second * (option.job.source.seq_len or 0)),
        "MFU": f"{figures.mfu:.0%}",
        "time": days_text(option.days),
        "lost": f"{1 - option.training_days / option.days:.1%}",
        "GPU-hours": amount_text(option.gpu_hours),
        "cost": "-" if option.cost is None else amount_text(option.cost),
    }
