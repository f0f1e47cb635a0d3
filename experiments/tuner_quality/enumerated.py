"""The search against the optimum of spaces that were simulated in full, and against random search.

    python -m experiments.tuner_quality.enumerated [--cache FOLDER] [SPACE ...]

Each point is simulated once, and the searches replay those results. Every trial counts as a
simulation here, even one that the search rules out after compiling it.
"""

import argparse
import contextlib
import math
import pickle
import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna

from piper.job import load_job
from piper.schedules.strategy import Strategy
from tune.candidates import Predicted
from tune.estimates.estimator import Estimator
from tune.search.evaluate import Evaluator, Verdict
from tune.search.loop import Budget, search
from tune.search.trials import Trial
from tune.setting import setting_of
from tune.space.decisions import strategy_space
from tune.space.problem import Problem

SEEDS = range(5)
_DRAWS = 1000
_ONE_DETAIL = {"prefetch": [1], "reshard": ["pass"], "mesh_order": [["tp", "dp", "pp"]]}
_ONE_DETAIL |= {"streams": [{}], "bucket_mib": [256.0]}  # type: ignore[dict-item]
_PLAIN: dict[str, Any] = {
    "cp": [1],
    "reserved_sms": [0],
    "offload": [[]],
    "recompute_modules": [[]],
}
_FAMILIES = ["1f1b", "gpipe", "zerobubble", "zb_v", "dualpipe", "dualpipev"]
SPACES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    # Memory decides: most strategies do not fit.
    "dense": (
        {"model.name": "llama3-8b", "model.layers": 8, "model.vocab": 32_000}
        | {"cluster.profile": "h100", "cluster.devices": 8, "cluster.memory_gib": 16.0}
        | {"train.global_batch": 8},
        _ONE_DETAIL
        | {"pp": [1, 2, 4], "tp": [1, 2, 4], "zero": [1, 3], "microbatches": [1, 2, 4, 8]}
        | {"sequence_parallel": [True], "schedule": _FAMILIES}
        | {"recompute": ["none", "selective", "full"]},
    ),
    # Experts across nodes on a thin network: the layout decides.
    "experts": (
        {"model.name": "mixtral-8x7b", "model.layers": 4, "cluster.profile": "a100"}
        | {"cluster.devices": 8, "cluster.devices_per_node": 4, "cluster.inter_node_gbps": 100.0}
        | {"train.global_batch": 16},
        _ONE_DETAIL
        | {"pp": [1, 2], "tp": [1, 2], "zero": [0, 1, 2], "microbatches": [2, 4]}
        | {"sequence_parallel": [True], "schedule": ["1f1b", "zerobubble", "dualpipev"]}
        | {"recompute": ["none"], "mesh_order": [["tp", "dp", "pp"], ["pp", "tp", "dp"]]}
        | {"streams": [{}, {"ep": "compute", "reduce": "compute"}]},
    ),
    # A small model on one layout: ZeRO, buckets and streams decide, and the host's launches.
    "traffic": (
        {"model.name": "gpt3-175b", "model.layers": 4, "model.hidden": 1024, "model.heads": 16}
        | {"model.seq_len": 1024, "model.vocab": 8192, "cluster.profile": "h200"}
        | {"cluster.devices": 16, "cluster.inter_node_gbps": 800.0, "train.global_batch": 128},
        {"pp": [1], "tp": [1], "microbatches": [1, 2], "recompute": ["none"]}
        | {"bucket_mib": [4.0, 16.0, 64.0, 256.0]},
    ),
}


class StoredEvaluator(Evaluator):
    """An evaluator that looks up what a real one found."""

    def __init__(self, problem: Problem, path: Path | None) -> None:
        super().__init__(problem)
        estimator, evaluator = Estimator(problem), Evaluator(problem)
        self.strategies = [*{estimator.strategy(p): 0 for p in strategy_space(problem).points()}]
        self.verdicts: dict[Strategy, Verdict] = {}
        self.predictions: dict[str, Predicted] = {}
        if path and path.exists():
            self.verdicts, self.predictions = pickle.loads(path.read_bytes())
        for strategy in (s for s in self.strategies if s not in self.verdicts):
            seen = evaluator.inspect(strategy)
            least = evaluator.least_seconds(strategy) if seen.outcome == "fits" else 0.0
            self.verdicts[strategy] = replace(seen, least_seconds=least)
            if seen.fingerprint and seen.fingerprint not in self.predictions:
                self.predictions[seen.fingerprint] = evaluator.predict(strategy)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps((self.verdicts, self.predictions)))

    def inspect(self, strategy: Strategy) -> Verdict:
        return self.verdicts[strategy]

    def least_seconds(self, strategy: Strategy) -> float:
        return self.verdicts[strategy].least_seconds

    def predict(self, strategy: Strategy) -> Predicted:
        return self.predictions[self.verdicts[strategy].fingerprint]


class _OverError(Exception):
    """The budget is spent, or the optimum is found."""


def gaps(
    problem: Problem, stored: Evaluator, optimum: float, budget: int, seed: int
) -> list[float]:
    """After each trial, by what share the best strategy so far is slower than the optimum."""
    found: list[float] = []

    def follow(trials: Sequence[Trial]) -> None:
        seconds = [trial.predicted.step_seconds for trial in trials if trial.predicted]
        found.append(min(seconds, default=math.inf) / optimum - 1)
        if len(trials) == budget or found[-1] < 1e-9:
            raise _OverError

    with contextlib.suppress(_OverError):
        search(problem, Budget(budget), seed=seed, evaluator=stored, on_trial=follow)
    return found


def row(name: str, cache: Path | None) -> str:
    keys, listed = SPACES[name]
    fields = {f"search.{field}": values for field, values in (_PLAIN | listed).items()}
    job = load_job(None, keys | fields)
    with setting_of(job) as setting:
        problem = setting.problem
    stored = StoredEvaluator(problem, cache and cache / f"{name}.pickle")
    prints = dict.fromkeys(stored.verdicts[strategy].fingerprint for strategy in stored.strategies)
    predictions = [stored.predictions[plans] for plans in prints if plans]
    seconds = [p.step_seconds if p.fits else math.inf for p in predictions]
    optimum, budget = min(seconds), len(seconds) // 5
    runs = [gaps(problem, stored, optimum, budget, seed) for seed in SEEDS]
    near = [next((at for at, gap in enumerate(run, 1) if gap <= 0.01), math.inf) for run in runs]
    # Random search is spared the repeats too.
    draws = [min(random.Random(n).sample(seconds, budget)) / optimum - 1 for n in range(_DRAWS)]
    cells = (
        name,
        f"{len(stored.strategies)} / {len(seconds)} / {sum(map(math.isfinite, seconds))}",
        budget,
        f"{max(run[-1] for run in runs):.2%}",
        ", ".join(map(str, near)),
        f"{statistics.fmean(draws):.2%}",
        f"{statistics.fmean(gap <= 0.01 for gap in draws):.0%}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="The search against enumerated spaces.")
    parser.add_argument("spaces", nargs="*", help=f"some of {', '.join(SPACES)}")
    parser.add_argument("--cache", type=Path, help="keeps the simulations; stale once code changes")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if unknown := {*options.spaces} - SPACES.keys():
        parser.error(f"there is no space {unknown.pop()}")
    print(
        "| space | strategies / distinct plans / that fit | budget | worst gap | trials to 1% "
        "| random: mean gap | random: within 1% |\n" + "|---" * 7 + "|"
    )
    for name in options.spaces or SPACES:
        print(row(name, options.cache), flush=True)


if __name__ == "__main__":
    main()
