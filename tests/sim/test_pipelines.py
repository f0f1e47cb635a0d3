"""Compiled pipelines in the simulator, against published closed forms and bubble rates.

The figures are from Qi et al., "Zero Bubble Pipeline Parallelism" (Tables 2, 5, 8 and 9).
"""

import pytest

from experiments.schedules.bubbles import Row, Times, compare, read_rows, simulated


@pytest.mark.parametrize(("p", "m"), [(2, 2), (2, 8), (4, 12)])
@pytest.mark.parametrize(
    ("schedule", "v", "idle"),
    [
        ("gpipe", 1, 27),
        ("1f1b", 1, 27),
        ("interleaved_1f1b", 2, 27 / 2),
        ("interleaved_1f1b", 4, 27 / 4),
        ("zerobubble", 1, 15),
    ],
)
def test_idle_time_equals_the_closed_form(schedule, v, idle, p, m):
    """With F, B and W of 10, 11 and 6, each device idles for p - 1 times `idle`."""
    step = simulated(schedule, p, p * v, m, Times(10 / v, 11 / v, 6 / v))
    assert step.step_seconds == pytest.approx(27 * m + (p - 1) * idle)
    assert [plan.idle_seconds for plan in step.plans] == pytest.approx([(p - 1) * idle] * p)
    assert step.bubble == pytest.approx((p - 1) * idle / step.step_seconds)


@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 8), (8, 24)])
def test_zb_v_idles_only_until_a_device_has_its_first_input(p, m):
    """It has no slack, so the waits for its sends must be placed by the true costs."""
    seconds = {"F": 1, "BI": 1, "BW": 1}
    costs = [{"op": "cost", "filter": {"PP": at}, "seconds": seconds} for at in range(2 * p)]
    assert simulated("zb_v", p, 2 * p, m, Times(1, 1, 1), costs).step_seconds == 6 * m + p - 1


def test_1f1b_with_hops_has_a_published_bubble():
    step = simulated("1f1b", 8, 8, 24, Times(18.522, 18.086, 9.337, 0.601))
    assert round(step.bubble, 4) == 0.2431


def test_1f1b_has_the_published_bubble_in_every_row(shared_data):
    rows = read_rows(shared_data / "runs/bubbles.md")
    assert len(rows) == 21
    for _, p, m, (f, b, w, hop), rates in rows:
        halves = 2 if "ZB-V" in rates else 1
        step = simulated("1f1b", p, p, m, Times(halves * f, halves * b, halves * w, hop))
        assert round(step.bubble, 4) == rates["1F1B"]


def test_auto_reaches_published_bubbles_under_their_caps():
    rates = {"ZB-1p": 0.1323, "ZB-2p": 0.0029}
    table = compare([Row("6.2B", 8, 24, Times(29.718, 29.444, 19.927, 0.527), rates)])
    assert list(table["excess"] < 0.0005) == [True, True]
    assert all(table["held"] <= table["cap"] + 1e-6)
