"""`auto` against the searched schedules of Qi et al., "Zero Bubble Pipeline Parallelism".

The scheduler gets that paper's times and memory. Its order is then compiled and simulated, and
both the bubble and the memory are read from the simulated plans.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from experiments.subjects import meta_subject
from piper.compiler.programs import program_of
from piper.ir import instructions as ir
from piper.ir.plan import Program
from piper.schedules.auto.search import best_order
from piper.schedules.auto.workload import PassCost, Stage, Workload
from piper.schedules.families import Builder
from piper.schedules.strategy import Strategy
from profiles import Cluster, load_profile
from sim import FixedCosts, Prediction, simulate

# Hidden size and heads.
_SHAPES = {"1.5B": (2304, 24), "6.2B": (4096, 32), "14.6B": (5120, 40), "28.3B": (6144, 48)}


class Times(NamedTuple):
    """A stage's forward pass, input gradient and weight gradient, and one hop."""

    f: float
    b: float
    w: float
    hop: float = 0.0


class Row(NamedTuple):
    """`rates` go by schedule. Where they include ZB-V, `times` are those of half a stage."""

    model: str
    ranks: int
    microbatches: int
    times: Times
    rates: dict[str, float]

    @property
    def left_for_weights(self) -> float:
        """The share of a microbatch's activations that stays until its weight gradient."""
        hidden, heads = _SHAPES[self.model]
        return 32 * hidden / (34 * hidden + 5 * heads * 1024)


def read_rows(path: Path) -> list[Row]:
    """Tables with the columns Model, p, m, F, B, W and C, and then one for each schedule."""
    rows, names = [], []
    for line in path.read_text(encoding="utf-8").splitlines():
        first, *cells = (cell.strip() for cell in line.strip().strip("|").split("|"))
        if first == "Model":
            names = cells[6:]
        elif re.fullmatch(r"[\d.]+B", first):
            p, m, f, b, w, hop, *rates = map(float, cells)
            published = dict(zip(names, rates, strict=True))
            rows.append(Row(first, int(p), int(m), Times(f, b, w, hop), published))
    return rows


def simulated(
    schedule: str | Builder,
    ranks: int,
    stages: int,
    microbatches: int,
    times: Times,
    added: Sequence[dict[str, object]] = (),
) -> Prediction:
    """A step of compiled plans in which each stage's passes take `times`, and all else none.

    A stage is one layer of a tiny model. `added` are further directives.
    """
    strategy = Strategy(
        pp=ranks,
        schedule=schedule,
        virtual_stages=stages // ranks,
        microbatches=microbatches,
        stage_layers=[1] * stages,
    )
    model = meta_subject("tiny", microbatches, layers=stages).model
    program = program_of(model, microbatches, strategy, added)
    seconds = {"F": times.f, "B": times.b + times.w, "BI": times.b, "BW": times.w}
    cluster = Cluster(load_profile("h100"))
    costs = FixedCosts(cluster, lambda o: seconds[o.pass_] if _pays(o) else 0.0, times.hop)
    return simulate(program, cluster, costs=costs, timeline=True)


def compare(rows: Sequence[Row], staggered: bool = True) -> pd.DataFrame:
    """Rates are timed as in the paper. If `staggered`, the scheduler times its orders so too."""
    table = pd.DataFrame(record for row in rows for record in _records(row, staggered))
    return table.assign(excess=table["auto"] - table["published"])


def _records(row: Row, staggered: bool) -> Iterator[dict[str, object]]:
    down = list(range(row.ranks))
    cases = {"ZB-1p": (down, 1), "ZB-2p": (down, 2), "ZB-V": (down + down[::-1], 1)}
    for name, (homes, multiple) in cases.items():
        if name in row.rates:
            workload = replace(_workload(row, homes, multiple * row.ranks), staggered=staggered)
            found = best_order(workload)
            sizes = (row.ranks, len(homes), row.microbatches)
            step = simulated(found.builder, *sizes, row.times, workload.cost_directives())
            turns = len(homes) // row.ranks
            work = turns * row.microbatches * sum(row.times[:3])
            yield {
                "model": row.model,
                "p": row.ranks,
                "m": row.microbatches,
                "schedule": name,
                "cap": multiple * row.ranks,
                "held": _most_held(step.program, row.left_for_weights) / turns,
                "order": found.family or "own",
                "published": row.rates[name],
                "auto": 1 - work / _longest_span(step),
            }


def _workload(row: Row, homes: list[int], cap: int) -> Workload:
    (f, b, w, hop), left = row.times, row.left_for_weights
    costs = PassCost(f, 1), PassCost(b + w, -1), PassCost(b, left - 1), PassCost(w, -left)
    stages = tuple(
        Stage(rank, *costs, hop_seconds=hop * (rank != following))
        for rank, following in itertools.pairwise([*homes, homes[-1]])
    )
    return Workload(stages, row.microbatches, (math.inf,) * row.ranks, cap)


def _pays(origin: ir.Origin) -> bool:
    """One kernel of each pass through a layer takes all of its time."""
    return "MLP" in dict(origin.tags)


def _longest_span(step: Prediction) -> float:
    """As in the paper, each device is timed from its own first forward pass."""
    spans, plans = step.timeline.spans if step.timeline else (), step.program.plans
    blocks = [s for s in spans if isinstance(plans[s.plan].entries[s.entry][0], ir.Block)]
    by_plan = pd.DataFrame(blocks).groupby("plan")
    return float((by_plan["end"].max() - by_plan["start"].min()).max())


def _most_held(program: Program, left: float) -> float:
    """The most that any plan holds by the paper's account, in a stage's activations."""
    changes = {"F": 1, "B": -1, "BI": left - 1, "BW": -left}
    return max(
        held
        for plan in program.plans
        for held in itertools.accumulate(
            changes[i.origin.pass_]
            for i, _ in plan.flat()
            if isinstance(i, ir.Compute) and _pays(i.origin)
        )
    )
