"""The page of a plan: the option to take, and cost against days."""

import itertools
from typing import Any

from piper.report.page import Cell, Chart, Page, Section, Table, Tile, plain
from piper.report.totals import seconds_cell
from piper.text import amount_text, bytes_text, count_text, days_text
from tune.plan import words
from tune.plan.options import Option, Unfit
from tune.plan.planning import Plan
from tune.report.legend import MFU, legend
from tune.report.scatters import COLOURS


def plan_page(plan: Plan) -> Page:
    best = plan.cheapest or min(plan.options, key=lambda option: option.days)
    outlay = "cost" if plan.has_prices else "GPU-hours"
    fits = [words.fit_text(each) for each in plan.smallest]
    fixes = [
        f"On {u}, try {fix}." for u in plan.smallest if isinstance(u, Unfit) for fix in u.fixes
    ]
    unfit = [*words.unfit_texts(plan)]
    terms = f"{legend((each.best for each in plan.options), figures=False)} {MFU}."
    remark = "Numbers are GPUs, and bars the 80% range of the time. Better is down and to the left."
    return Page(
        "piper-plan",
        "simulated",
        words.title(plan),
        best.best.strategy.terms(),
        _tiles(plan, best),
        [*words.verdict(plan), *words.remarks(plan)],
        [
            Section(
                f"{outlay[0].upper()}{outlay[1:]} against days", [remark, _chart(plan, outlay)]
            ),
            Section("Options", [_options(plan), terms, *unfit]),
            Section("Checkpoints and failures", [str(plan.outages), _outages(plan)]),
            Section("Will it fit?", [*fits, *fixes]),
        ],
    )


def _tiles(plan: Plan, best: Option) -> list[Tile]:
    low, high = best.days_range
    tone = "" if not plan.deadline else "good" if plan.cheapest else "bad"
    tiles = [
        Tile(_merit(plan) if plan.cheapest else "fastest", str(best), "of these options"),
        Tile(
            "time", days_text(best.days), f"80% range: {days_text(low)} to {days_text(high)}", tone
        ),
        Tile("GPU-hours", amount_text(best.gpu_hours), f"at {best.best.predicted.mfu:.0%} MFU"),
    ]
    if best.cost is not None:
        price = f"at {best.job.cluster.price_per_hour:g} a GPU-hour"
        tiles.append(Tile("cost", amount_text(best.cost), price))
    whose = "the best interval" if best.losses is best.least_losses else "as the job says"
    return [*tiles, Tile("checkpoint every", words.interval_text(best, best.losses), whose)]


def _merit(plan: Plan) -> str:
    return "cheapest" if plan.has_prices else "fewest GPU-hours"


def _chart(plan: Plan, outlay: str) -> Chart:
    def dots(name: str, options: list[Option], **style: Any) -> dict[str, Any]:
        return {
            "type": "scatter",
            "name": plain(name),
            "x": [option.days for option in options],
            "y": [plan.outlay(option) for option in options],
            "hovertext": [_hover(option) for option in options],
            "hoverinfo": "text",
            **style,
        }

    traces = []
    kinds = itertools.groupby(plan.options, lambda option: option.profile)
    for (name, group), colour in zip(kinds, itertools.cycle(COLOURS)):
        options = [*group]
        bars = {
            "array": [option.days_range[1] - option.days for option in options],
            "arrayminus": [option.days - option.days_range[0] for option in options],
            "thickness": 1,
            "width": 3,
        }
        labels = {"text": [f"{each.devices:,}" for each in options], "textposition": "top center"}
        marker = {"color": colour, "size": 9}
        traces.append(
            dots(name, options, mode="lines+markers+text", marker=marker, error_x=bars, **labels)
        )
    if plan.cheapest:
        ring = {"color": "#1c2433", "size": 17, "symbol": "circle-open", "line": {"width": 1.8}}
        traces.append(dots(_merit(plan), [plan.cheapest], mode="markers", marker=ring))
    top = 1.15 * max(map(plan.outlay, plan.options)) or 1.0
    if plan.deadline:
        line = {"mode": "lines", "line": {"color": "#d23f3f", "dash": "dash"}, "hoverinfo": "skip"}
        traces.append({"name": "deadline", "x": [plan.deadline] * 2, "y": [0, top], **line})
    layout = {
        "xaxis": {"title": {"text": "simulated days"}, "rangemode": "tozero"},
        "yaxis": {"title": {"text": outlay}, "range": [0, top]},
        "showlegend": True,
    }
    return Chart("", traces, layout, 440)


def _hover(option: Option) -> str:
    cost = "" if option.cost is None else f", cost {amount_text(option.cost)}"
    hours = f"{amount_text(option.gpu_hours)} GPU-hours"
    return f"<b>{plain(str(option))}</b><br>{days_text(option.days)}, {hours}{cost}"


def _days_cell(days: float) -> Cell:
    return Cell(days_text(days), days)


def _options(plan: Plan) -> Table:
    headings = [
        "GPUs",
        "strategy",
        "step",
        "tokens/s",
        "MFU",
        "memory",
        "time",
        "GPU-hours",
        "cost",
    ]
    rows: list[list[Cell | str]] = []
    for option in plan.options:
        figures, cost = option.best.predicted, option.cost
        rate = figures.samples_per_second * (option.job.source.seq_len or 0)
        rows.append(
            [
                Cell(str(option), option.devices),
                option.strategy_text,
                seconds_cell(figures.step_seconds),
                Cell(count_text(rate), rate),
                Cell(f"{figures.mfu:.1%}", figures.mfu),
                Cell(bytes_text(figures.peak_memory_bytes), figures.peak_memory_bytes),
                _days_cell(option.days),
                Cell(amount_text(option.gpu_hours), option.gpu_hours),
                Cell("-", 1e30) if cost is None else Cell(amount_text(cost), cost),
            ]
        )
    return Table("", headings, rows, len(rows))


def _outages(plan: Plan) -> Table:
    headings = [
        "GPUs",
        "a checkpoint",
        "interval",
        "failures",
        "training",
        "saving",
        "lost to failures",
    ]
    rows: list[list[Cell | str]] = [
        [
            Cell(str(option), option.devices),
            seconds_cell(option.losses.checkpoint_seconds),
            Cell(
                words.interval_text(option, option.losses),
                (option.losses.checkpoint_every or 0) * option.best.predicted.step_seconds,
            ),
            Cell(amount_text(option.losses.failures, 1), option.losses.failures),
            _days_cell(option.training_days),
            _days_cell(option.losses.saving_seconds / 86400),
            _days_cell(option.losses.failing_seconds / 86400),
        ]
        for option in plan.options
    ]
    return Table("", headings, rows, len(rows))
