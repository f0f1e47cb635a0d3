"""Job files: a model, a cluster, how to train, and what is fixed of the strategy."""

from piper.job.job import Job
from piper.job.load import load_job
from piper.job.write import write_job

__all__ = ["Job", "load_job", "write_job"]
