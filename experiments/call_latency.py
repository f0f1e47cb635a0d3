"""What a call to every worker costs, under each launcher that needs no other program.

python -m experiments.call_latency [RANKS]
"""

import statistics
import sys
import timeit

import torch

from piper.cluster import Pool, start_pool
from piper.runtime.placement import RankPlacement

_CALLS = 500


class Idle:
    def __init__(self, placement: RankPlacement) -> None:
        torch.set_num_threads(1)

    def step(self, feeds: list[torch.Tensor]) -> float:
        return 0.0


def call_seconds(pool: Pool, tensors: int) -> float:
    ranks = range(pool.size)
    args = [([torch.zeros(2, 128, dtype=torch.int64) for _ in range(tensors)],) for _ in ranks]
    return statistics.median(
        timeit.repeat(lambda: pool.call("step", args), number=1, repeat=_CALLS)
    )


def main(ranks: int) -> None:
    for launcher in ("ray", "spawn"):
        with start_pool(Idle, ranks, launcher=launcher, device="cpu") as pool:
            for tensors in (0, 8):
                print(f"{launcher}, {tensors} tensors: {call_seconds(pool, tensors) * 1e3:.2f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
