"""`auto` on real models: against the named families, and against the clock."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import pandas as pd

from experiments.subjects import meta_subject
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.schedules.auto.search import best_order
from piper.schedules.auto.workload import PassCost, Stage, Workload
from piper.schedules.families import FAMILIES
from piper.schedules.strategy import Strategy
from profiles import Cluster, load_profile
from sim import simulate
from sim.planning import balanced_stages, compile_for_cluster

# The model, its global batch and sequence length, and the strategy. All run on H100s.
_UNEVEN: list[tuple[str, int, int, dict[str, Any]]] = [
    ("llama3-8b", 16, 4096, {"pp": 4, "microbatches": 16}),
    ("llama3-8b", 16, 4096, {"pp": 8, "microbatches": 16}),
    ("llama3-8b", 16, 8192, {"pp": 4, "microbatches": 16}),
    ("llama3-8b", 16, 4096, {"pp": 4, "microbatches": 16, "stage_layers": (10, 6, 10, 6)}),
    ("llama3-70b", 32, 8192, {"pp": 8, "tp": 4, "microbatches": 32, "sequence_parallel": True}),
    ("qwen3-30b-a3b", 256, 4096, {"pp": 4, "dp": 16, "ep": 16, "microbatches": 16, "zero": 1}),
]


def uneven() -> pd.DataFrame:
    """Simulated step seconds. A family gets the better of its own cuts and those by cost."""
    cluster, records = Cluster(load_profile("h100")), []
    for model, batch, length, fields in _UNEVEN:
        subject, named = meta_subject(model, batch, seq_len=length), {}
        for name in FAMILIES:
            named[name] = math.inf
            with contextlib.suppress(InputError):
                plain = Strategy(schedule=name, **fields)
                cuts = plain.stage_layers or balanced_stages(subject, plain, cluster)
                for strategy in (plain, plain.model_copy(update={"stage_layers": cuts})):
                    step = simulate(compile_subject(subject, strategy), cluster)
                    named[name] = min(named[name], step.step_seconds if step.fits else math.inf)
        program = compile_for_cluster(subject, Strategy(schedule="auto", **fields), cluster)
        auto, best = simulate(program, cluster), min(named, key=named.__getitem__)
        records.append(
            {
                "model": model,
                "tokens": length,
                "strategy": " ".join(f"{key}={value}" for key, value in fields.items()),
                "best family": best if named[best] < math.inf else "none fits",
                "its seconds": named[best],
                "auto": auto.step_seconds,
                "fits": auto.fits,
                "speed-up": named[best] / auto.step_seconds,
            }
        )
    return pd.DataFrame(records)


def speed() -> pd.DataFrame:
    """CPU seconds at 16 ranks and 64 microbatches, on Llama 3 70B where there is a model."""
    down = list(range(16))
    subject, cluster = meta_subject("llama3-70b", 64), Cluster(load_profile("h100"))
    plain = Strategy(pp=16, tp=4, microbatches=64, sequence_parallel=True, schedule="zb_v")
    auto = plain.with_schedule("auto")
    compile_subject(subject, plain.with_schedule("zerobubble"))  # derives the kernels
    cases: dict[str, Callable[[], object]] = {
        "the scheduler, one stage a rank": lambda: best_order(_even(down)),
        "the scheduler, a V": lambda: best_order(_even(down + down[::-1])),
        "compiling zb_v, for comparison": lambda: compile_subject(subject, plain),
        "compiling auto, quick": lambda: compile_for_cluster(subject, auto, cluster, quick=True),
        "compiling auto": lambda: compile_for_cluster(subject, auto, cluster),
    }
    records = []
    for name, case in cases.items():
        start = time.process_time()
        case()
        records.append({"work": name, "CPU seconds": time.process_time() - start})
    return pd.DataFrame(records)


def _even(homes: list[int]) -> Workload:
    costs = PassCost(1, 1), PassCost(1.9, -1), PassCost(1.2, -0.2), PassCost(0.7, -0.8)
    return Workload(tuple(Stage(r, *costs, 0.05) for r in homes), 64, (math.inf,) * 16, 16)
