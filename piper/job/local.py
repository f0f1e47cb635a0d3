"""Which of this host's devices the profile `local` stands for."""

from dataclasses import replace
from typing import TypeVar

import torch

from piper.cluster.capacity import MAX_CPU_RANKS
from piper.job.spec import JobSpec
from piper.job.tables import LOCAL

J = TypeVar("J", bound=JobSpec)


def local_kind_for(devices: int) -> str:
    """The local profile's device. A lone GPU has no link to measure, so CPU ranks stand in."""
    gpus = torch.cuda.device_count()
    return "cpu" if not gpus or gpus == 1 < devices <= MAX_CPU_RANKS else "cuda"


def on_this_host(job: J, devices: int) -> tuple[J, tuple[str, ...]]:
    """`job` as this host would run it on `devices`, and what the user should know of that."""
    if job.cluster.profile != LOCAL or not torch.cuda.device_count():
        return job, ()
    if local_kind_for(devices) == "cuda":
        return job, ()
    if not job.model.dtype and not job.model.function:
        job = replace(job, model=job.model.model_copy(update={"dtype": "fp32"}))
    return job, (f"This host has one GPU, so the job's {devices} devices are CPU ranks.",)
