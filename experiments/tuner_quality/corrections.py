"""Whether the Gaussian processes help: the same searches with them, and on the estimates alone.

    python -m experiments.tuner_quality.corrections [JOB ...]

The optimum is not known, so a gap is to the best that any of the searches found.
"""

import contextlib
import functools
import statistics
import sys
from typing import Any
from unittest import mock

import numpy as np
import optuna

from piper.job import load_job
from tune.estimates.estimator import Estimator
from tune.search import loop
from tune.search.evaluate import Evaluator
from tune.search.surrogate import Array, Surrogate
from tune.setting import setting_of

SEEDS, TRIALS = range(3), 24
_CLUSTER = {"cluster.profile": "h100", "cluster.devices": 16, "train.global_batch": 32}
JOBS: dict[str, dict[str, Any]] = {
    "dense": {"model.name": "llama3-8b", "model.layers": 8, "cluster.memory_gib": 16.0},
    "experts": {"model.name": "mixtral-8x7b", "model.layers": 4, "cluster.inter_node_gbps": 200.0},
    "small": {"model.name": "llama3-8b", "model.layers": 8, "model.seq_len": 256},
}


def _uncorrected(self: Surrogate, errors: Array, likeness: Array) -> tuple[Array, Array]:
    return np.zeros(len(likeness)), np.full(len(likeness), self._error)


def row(name: str) -> str:
    with setting_of(load_job(None, _CLUSTER | JOBS[name])) as setting:
        problem = setting.problem
    evaluator: Any = Evaluator(problem)
    evaluator.inspect, evaluator.predict = map(
        functools.cache, (evaluator.inspect, evaluator.predict)
    )
    ways = contextlib.nullcontext(), mock.patch.object(Surrogate, "_posterior", _uncorrected)
    bests = []
    with mock.patch.object(loop, "Estimator", return_value=Estimator(problem)):
        for way in ways:
            with way:
                budget = loop.Budget(TRIALS)
                found = (loop.search(problem, budget, seed=s, evaluator=evaluator) for s in SEEDS)
                bests.append([each.candidates[0].predicted.step_seconds for each in found])
    least = min(map(min, bests))
    gaps = (f"{statistics.fmean(way) / least - 1:.2%}" for way in bests)
    return f"| {name} | {least:.4f} s | {' | '.join(gaps)} |"


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print("| job | best step | mean gap | without the Gaussian processes |\n" + "|---" * 4 + "|")
    for job in sys.argv[1:] or JOBS:
        print(row(job), flush=True)
