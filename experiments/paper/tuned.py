"""The row that the paper lacks: what the tuner finds for the same model, devices and batch."""

import functools
import json
from pathlib import Path

import pandas as pd

from experiments.paper.ablations import Ablation
from experiments.paper.bench import Assumptions, Scale, Setting
from experiments.paper.simulated import PAPER_SCALE, PRESETS, PROFILE, Simulator, node_of
from piper.job import Job, load_job
from piper.job.cluster import cluster_for
from piper.job.tables import ClusterTable, ModelTable, TrainTable
from piper.schedules.strategy import Strategy
from sim import simulate
from tune import tune_job
from tune.defaults import BEST_JOB, RESULT


def table(ablation: Ablation, out: Path, scale: Scale = PAPER_SCALE) -> pd.DataFrame:
    """The winners, each in the unit of the first figure of its setting."""
    bench, rows = Simulator(scale), {}
    for first in ablation.figures(bench) if ablation.tuned else ():
        setting = first.setting
        if setting not in rows and ablation.tuned and ablation.tuned(setting):
            speed, plan = _winner(setting, bench.assumptions, out)
            if first.base:
                speed *= first.value / bench.steps([first.base])[0].tokens_per_second
            rows[setting] = (str(setting), "piper-tune", speed, plan)
    return pd.DataFrame(rows.values(), columns=["setting", "case", "simulated", "plan"])


@functools.cache
def _winner(setting: Setting, given: Assumptions, out: Path) -> tuple[float, str]:
    """Tokens a second, and the strategy. A winner that `out` already holds is simulated again."""
    folder = out / f"tuned-{setting.model}-{setting.pp}x{setting.dp}"
    if not (folder / RESULT).exists():
        tune_job(_job(setting, given), validate=0, out=folder)
    job = load_job(folder / BEST_JOB)
    program = job.compile(job.subject(real_weights=False), job.fixed_strategy())
    step = simulate(program, cluster_for(job, [program]))
    fields = json.loads((folder / RESULT).read_text("utf-8"))["best"]["strategy"]
    return step.samples_per_second * given.seq_len, str(Strategy(**fields))


def _job(setting: Setting, given: Assumptions) -> Job:
    return Job(
        ModelTable(name=PRESETS[setting.model], seq_len=given.seq_len, dtype="bf16"),
        ClusterTable(profile=PROFILE, devices=setting.pp * setting.dp, **node_of(setting, given)),
        TrainTable(global_batch=given.global_batch(setting)),
        {},
        {},
    )
