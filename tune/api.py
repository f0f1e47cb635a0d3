"""The names of `tune`."""

from tune.candidates import Candidate
from tune.jobs import tune_job
from tune.result import Result

__all__ = ["Candidate", "Result", "tune_job"]
