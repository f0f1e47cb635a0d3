"""The scheduler behind `auto` as a pure function, and the cutting of stages."""

import itertools
import math
import random

import pytest

from piper.directives.partition import partition
from piper.schedules.auto.search import best_order, close_orders, family_orders, own_orders
from piper.schedules.auto.workload import PassCost, Stage, Workload
from piper.schedules.families import build


def drawn(seed):
    """Stages of any size on any ranks, some of whose BI keeps far more than their forward."""
    rng = random.Random(seed)
    ranks = rng.randint(1, 4)
    homes = [*range(ranks), *rng.choices(range(ranks), k=rng.choice([0, ranks, 2 * ranks]))]
    hides, stages = rng.choice([0, 0.5]), []
    for rank in homes:
        f, b, w = (rng.choice([0, 1, rng.uniform(0.5, 3)]) for _ in range(3))
        kept, left, extra = rng.randint(1, 9), rng.randint(0, 15), rng.randint(0, 5)
        costs = (
            PassCost(f, kept, kept + extra, hides * f),
            PassCost(b + w, -kept, extra, hides * b),
            PassCost(b, left - kept, max(0, left - kept) + extra, hides * b),
            PassCost(w, -left, extra),
        )
        stages.append(Stage(rank, *costs, rng.choice([0, 0.3])))
    mirrored = len(homes) == ranks and ranks % 2 == 0 and rng.random() < 0.5
    one = [5 + sum(s.forward.kept_bytes for s in stages if s.rank == r) for r in range(ranks)]
    least = [nbytes + one[~rank] * mirrored for rank, nbytes in enumerate(one)]
    room = tuple(nbytes * rng.choice([1, 1.5, 3, math.inf]) for nbytes in least)
    in_flight = math.inf if mirrored else rng.choice([1, 2.5, math.inf])
    return Workload(tuple(stages), rng.randint(2, 9), room, in_flight, mirrored)


@pytest.mark.parametrize("seed", range(20))
def test_close_orders_differ_and_fit(seed):
    every = close_orders(workload := drawn(seed))
    assert every and len({str(found.order) for found in every}) == len(every)
    for found in every:
        build(found.builder, workload.ranks, workload.microbatches)
        assert found.estimate.fits(workload)
        assert 1 <= (found.estimate.seconds or 1) / (every[0].estimate.seconds or 1) <= 1.04


@pytest.mark.parametrize("seed", range(150))
def test_orders_are_whole_steps_that_fit_if_one_microbatch_does(seed):
    workload = drawn(seed)
    for found in own_orders(workload):
        assert build(found.builder, workload.ranks, workload.microbatches).stages == len(
            workload.stages
        )
        assert found.estimate.fits(workload)
        assert found.estimate.seconds >= workload.least_seconds() - 1e-9 or found.overlaps
    best = best_order(workload).estimate.seconds
    for found in family_orders(workload):
        assert best <= 1.002 * found.estimate.seconds or not found.estimate.fits(workload)


def even(ranks, microbatches, **options):
    costs = PassCost(1, 1), PassCost(2, -1), PassCost(1, -0.75), PassCost(1, -0.25)
    stages = tuple(Stage(rank, *costs) for rank in range(ranks))
    return Workload(stages, microbatches, (math.inf,) * ranks, **options)


def test_twice_the_memory_of_1f1b_leaves_only_the_wait_for_the_first_input():
    assert best_order(even(4, 12, in_flight=4)).estimate.span_seconds[0] == 36 + 3
    estimate = best_order(even(4, 12, in_flight=8)).estimate
    assert (estimate.seconds, estimate.span_seconds) == (36 + 3, (36,) * 4)


def test_it_takes_no_more_memory_than_buys_time():
    assert max(own_orders(even(4, 64))[0].estimate.kept_bytes) <= 8


@pytest.mark.parametrize("seed", range(20))
def test_the_slowest_stage_is_as_fast_as_any_cut_makes_it(seed):
    rng = random.Random(seed)
    pieces, stages = [rng.randint(0, 9) for _ in range(9)], rng.randint(1, 5)
    costs = [[cost * rng.choice([1, 1.3]) for cost in pieces] for _ in range(stages)]

    def slowest(cuts):
        spans = itertools.pairwise([0, *cuts, 9])
        return max(sum(row[start:stop]) for row, (start, stop) in zip(costs, spans, strict=True))

    counts = partition(costs, range(stages))
    assert sum(counts) == 9 and min(counts) >= 1
    least = min(map(slowest, itertools.combinations(range(1, 9), stages - 1)))
    assert slowest(list(itertools.accumulate(counts))[:-1]) == pytest.approx(least)


def test_a_rank_with_a_heavy_stage_gets_a_light_one_beside_it():
    costs = [[1] * 10 + [6]] * 4
    first, second, third, last = partition(costs, [0, 1, 1, 0])
    assert (first, second + third, last) == (2, 8, 1)


def test_messages_queue_on_their_link():
    def seconds(link):
        first, last = even(2, 8).stages
        stages = first._replace(hop_seconds=5, link_seconds=link), last
        return best_order(Workload(stages, 8, (math.inf,) * 2)).estimate.seconds

    # The last microbatch leaves after the other seven, and goes there and back alone.
    assert seconds(5) == 1 + 7 * 5 + 5 + 2 + 5 + 2
    assert seconds(0) < 0.7 * seconds(5)
