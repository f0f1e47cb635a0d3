"""The default search against one ten times as long, and against searches with one field fixed.

python -m experiments.tuner_quality.random_jobs [--jobs 30] [--seed 0] [--only N ...]

The jobs are dense and MoE, on thin and fast networks, in tight memory and on odd numbers of
devices. The long search has another seed, and ten times the default's simulations. Each fixed
search has a value that the default's winner lacks, and the default budget.
"""

import argparse
import math
import random
import time
from typing import Any

import optuna

from piper.errors import InputError
from piper.job import load_job
from piper.schedules.strategy import Strategy
from tune.estimates.probes import Prober
from tune.search.loop import Budget, search
from tune.setting import setting_of
from tune.space.diagnosis import valid_space
from tune.space.problem import Problem

_MODELS = ("llama3-8b", "mixtral-8x7b", "llama3-70b", "qwen3-30b-a3b")
_FIELDS = ("pp", "tp", "ep", "zero", "recompute", "schedule")
_LONGER, _FIXED = 10, 2
_STATE_BYTES = 18


def drawn_job(number: int, seed: int) -> dict[str, Any]:
    draws = random.Random(f"{seed} {number}")
    devices = draws.choice((8, 12, 16, 24, 32))
    return {
        "model.name": _MODELS[number % len(_MODELS)],
        "model.layers": draws.choice((3, 4, 5, 6)),
        "model.seq_len": draws.choice((2048, 4096, 8192)),
        "cluster.profile": draws.choice(("a100", "h100", "h200")),
        "cluster.devices": devices,
        "cluster.devices_per_node": 4 if devices % 8 else draws.choice((4, 8)),
        "cluster.inter_node_gbps": float(draws.choice((50, 100, 400, 3200))),
        "train.global_batch": devices * draws.choice((1, 2, 3)),
    }


def posed(keys: dict[str, Any]) -> Problem:
    with setting_of(load_job(None, keys)) as setting:
        return setting.problem


def tightened(keys: dict[str, Any]) -> dict[str, Any]:
    """In memory for twice the sharded state, and 10 GiB besides."""
    problem = posed(keys)
    weights = sum(p.numel() for p in problem.subject.module.parameters())
    gib = round(2 * _STATE_BYTES * weights / problem.devices / 2**30 + 10)
    return keys | {"cluster.memory_gib": float(min(gib, 80))}


def best(
    problem: Problem, budget: Budget, seed: int, prober: Prober
) -> tuple[float, Strategy | None, int]:
    """The best step's seconds and strategy, and how many were simulated."""
    found = search(problem, budget, seed=seed, prober=prober).candidates
    if not found:
        return math.inf, None, 0
    return found[0].predicted.step_seconds, found[0].strategy, len(found)


def rivals(problem: Problem, winner: Strategy, draws: random.Random) -> list[tuple[str, Any]]:
    decisions = valid_space(problem).decisions
    others = {
        name: [value for value in decisions[name].choices if value != getattr(winner, name)]
        for name in _FIELDS
        if name in decisions
    }
    names = draws.sample([name for name, values in others.items() if values], _FIXED)
    return [(name, draws.choice(others[name])) for name in names]


def gaps(number: int, seed: int) -> tuple[float, float]:
    """By what shares the default search is behind the long one, and behind the best fixed one."""
    keys, start = drawn_job(number, seed), time.monotonic()
    problem = posed(keys := tightened(keys) if number % 3 == 0 else keys)
    prober = Prober(problem)  # to share it saves time, and changes no result
    seconds, winner, count = best(problem, Budget.usual(), 0, prober)
    if winner is None:
        raise SystemExit(f"The default search finds nothing that fits job {number}: {keys}")
    longer, strategy, _ = best(problem, Budget(_LONGER * count), 1, prober)
    print(f"{number}: {' '.join(map(str, keys.values()))}")
    print(f"  default, {count} simulated: {seconds:.4f} s {winner}")
    print(f"  long: {seconds / longer - 1:+.2%} {strategy}")
    fixed = math.inf
    for name, value in rivals(problem, winner, random.Random(f"{seed} {number}")):
        try:
            told, strategy, _ = best(
                posed(keys | {f"strategy.{name}": value}), Budget.usual(), 0, prober
            )
        except InputError:  # no strategy has that value
            continue
        fixed = min(fixed, told)
        print(f"  {name} = {value}: {seconds / told - 1:+.2%} {strategy}")
    print(f"  took {time.monotonic() - start:.0f} s", flush=True)
    return seconds / longer - 1, seconds / fixed - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the jobs to run")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    found = [gaps(number, options.seed) for number in options.only or range(options.jobs)]
    longer, fixed = zip(*found, strict=True)
    print(
        f"Within 1% of the long search: {sum(gap <= 0.01 for gap in longer)} of {len(found)}. "
        f"At worst {max(longer):.2%} behind it, and {max(fixed):.2%} behind a fixed field."
    )


if __name__ == "__main__":
    main()
