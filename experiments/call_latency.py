"""What a call to every worker costs, beside the same call to Ray actors.

python -m experiments.call_latency [RANKS]
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from piper.cluster import start_pool
from piper.runtime.placement import RankPlacement

_ROUNDS, _CALLS = 5, 100


class Idle:
    def __init__(self, placement: RankPlacement | None = None) -> None:
        torch.set_num_threads(1)

    def step(self, feeds: list[dict[str, torch.Tensor]]) -> float:
        return 0.0


def main(ranks: int) -> None:
    def feeds() -> list[dict[str, torch.Tensor]]:
        names = ("input_ids", "labels")
        return [{name: torch.zeros(2, 128, dtype=torch.int64) for name in names} for _ in range(4)]

    with start_pool(Idle, ranks, launcher="ray", device="cpu") as pool:
        ray: Any = sys.modules["ray"]
        actors = [ray.remote(num_cpus=0)(Idle).remote() for _ in range(ranks)]
        for name, make in (("no data", list), ("4 microbatches", feeds)):
            args = [(make(),) for _ in range(ranks)]
            ours, theirs = _medians(
                lambda args=args: pool.call("step", args),  # type: ignore[misc]
                lambda args=args: ray.get(  # type: ignore[misc]
                    [actor.step.remote(*own) for actor, own in zip(actors, args, strict=True)]
                ),
            )
            print(f"{name}: pool {ours * 1e3:.3f} ms, Ray actors {theirs * 1e3:.3f} ms")


def _medians(*calls: Callable[[], object]) -> list[float]:
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, times in zip(calls, seconds, strict=True):
            for _ in range(_CALLS):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
