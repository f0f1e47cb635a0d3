"""The simulator: from plans and a profile to a step's time, its memory and the reasons for both."""

from sim.costs import Costs, FixedCosts
from sim.prediction import Breakdown, Prediction, Timeline
from sim.step import lower_bound_seconds, simulate

__all__ = [
    "Breakdown",
    "Costs",
    "FixedCosts",
    "Prediction",
    "Timeline",
    "lower_bound_seconds",
    "simulate",
]
