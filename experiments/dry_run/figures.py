"""Print what the checks measure."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from experiments.dry_run.bench import PRESETS, Bench
from experiments.dry_run.strategies import CASES, run_case, unmatched_traffic
from experiments.dry_run.tight_plans import SEEDS, run_plan, tight_plan
from piper.errors import OutOfMemoryError
from profiles.cluster import GIB

_NAMESPACES = re.compile(r"^void |\(anonymous namespace\)::|\w+::")


def print_launches(bench: Bench, cases: Sequence[str]) -> None:
    """For each of `cases`, such as "moe/ep": each op's launches over all ranks, worst first."""
    for case in cases:
        model, _, name = case.partition("/")
        priced, kernels = Counter[str](), defaultdict[str, Counter[str]](Counter)
        for step in run_case(bench, model, name):
            priced.update(step.priced())
            for op, call in step.launches():
                kernels[op][_short(call.name)] += 1
        seen = Counter({op: names.total() for op, names in kernels.items()})
        print(f"\n{case:<40}{'seen':>7}{'priced':>7}")
        for op in sorted({*seen, *priced}, key=lambda op: (-abs(seen[op] - priced[op]), op)):
            names = ", ".join(f"{count} {name}" for name, count in kernels[op].most_common(5))
            print(f"{op:<40}{seen[op]:>7}{priced[op]:>7}  {names}")
        print(f"{'all':<40}{seen.total():>7}{priced.total():>7}")


def print_strategies(bench: Bench) -> None:
    """Launches are those of the rank that is furthest from its price."""
    print(f"{'':<32}launches  priced   error  races  unplanned waits  unmatched traffic")
    for model in PRESETS:
        for name in CASES:
            steps = run_case(bench, model, name)
            worst = max(steps, key=lambda step: abs(step.launch_error()))
            print(
                f"{f'{model}/{name}':<32}{len(worst.launches()):>8}{worst.priced().total():>8}"
                f"{worst.launch_error():>+8.1%}{sum(len(step.races) for step in steps):>7}"
                f"{sum(len(step.unplanned_waits()) for step in steps):>17}"
                f"{len([*unmatched_traffic(steps)]):>19}",
                flush=True,
            )


def print_memory(bench: Bench) -> None:
    print("seed  model  load  spare  card GiB  planned  allocated   held  retries  strategy")
    for seed in SEEDS:
        plan = tight_plan(seed)
        try:
            peaks = run_plan(bench, plan)
            measured = f"{peaks.allocated_bytes / GIB:>11.2f}{peaks.held_bytes / GIB:>7.2f}"
            measured += f"{peaks.retries:>9}"
        except OutOfMemoryError:
            measured = f"{'out of memory':>27}"
        print(
            f"{seed:>4}{plan.model:>7}{plan.prediction.expert_load:>6.2f}{plan.spare:>7.1%}"
            f"{plan.card_bytes / GIB:>10.2f}{plan.prediction.peak_memory_bytes / GIB:>9.2f}"
            f"{measured}  {' '.join(f'{key}={value}' for key, value in plan.fields.items())}",
            flush=True,
        )


def _short(kernel: str) -> str:
    return re.split(r"[<(]", _NAMESPACES.sub("", kernel))[0][:40]
