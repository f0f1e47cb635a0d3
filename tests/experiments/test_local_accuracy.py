"""The arithmetic of the benchmark of the local profile."""

from experiments.local_accuracy import STRATEGIES, Outcome, summary
from piper.schedules.strategy import Strategy


def test_every_strategy_is_distinct_and_on_two_ranks():
    strategies = {Strategy(**fields) for fields in STRATEGIES.values()}
    assert len(strategies) == len(STRATEGIES) >= 12
    assert {strategy.devices for strategy in strategies} == {2}


def test_errors_are_of_medians_and_of_each_profile_alone():
    text = summary(
        [
            Outcome("tiny", 400, "a", [1, 1, 9], [1.1, 1.5, 1.0]),
            Outcome("tiny", 400, "b", [2, 2, 2], [1.0, 2.0, 1.0]),
            Outcome("tiny", 400, "c", [4, 4, 4], [4.8, 4.8, 4.0]),
        ]
    )
    assert "median error 20.0%, worst 50.0%; the simulated best is 100.0% slower" in text
    assert "alone: 20.0%, 20.0%, 0.0%" in text
