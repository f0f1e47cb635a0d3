"""Plans that are said to only just fit do run on cards of that size."""

import pytest

from experiments.dry_run.tight_plans import MOST_SPARE, SEEDS, run_plan, tight_plan
from piper.errors import OutOfMemoryError


@pytest.mark.parametrize("seed", SEEDS)
def test_a_plan_that_only_just_fits_runs(bench, seed):
    plan = tight_plan(seed)
    assert plan.prediction.fits
    assert 0 <= plan.spare < MOST_SPARE
    peaks = run_plan(bench, plan)
    assert peaks.allocated_bytes == pytest.approx(plan.prediction.peak_memory_bytes, rel=0.05)
    assert peaks.allocated_bytes < peaks.held_bytes <= plan.card_bytes


def test_a_plan_runs_out_of_memory_on_a_smaller_card(bench):
    plan = tight_plan(1)
    with pytest.raises(OutOfMemoryError):
        run_plan(bench, plan, int(0.85 * plan.card_bytes))
