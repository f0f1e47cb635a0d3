"""The names of `piper` that need torch."""

from piper.capture.annotate import annotate
from piper.compiler.compile import compile
from piper.ops import combine, dispatch, grouped_mm
from piper.schedules.strategy import Strategy
from piper.training.checking import check
from piper.training.trainer import Trainer

__all__ = [
    "Strategy",
    "Trainer",
    "annotate",
    "check",
    "combine",
    "compile",
    "dispatch",
    "grouped_mm",
]
