"""The prediction that `piper-run` puts beside a measured step."""

from dataclasses import replace

from piper.cluster.pool import Pool
from piper.ir.plan import Program
from piper.job import Job
from piper.job.cluster import cluster_for, stored_profile
from piper.job.tables import LOCAL
from piper.report.catalogue import Catalogue
from piper.report.run import Outlook
from sim.explain.explanation import explain
from sim.explain.pictures import sections
from sim.prediction import Prediction
from sim.step import simulate


def predicted(
    job: Job, program: Program, pool: Pool, timeline: bool = False
) -> tuple[Prediction, str]:
    """With the name of its profile: the job's or, if that is for another kind of device, this
    machine's own."""
    if job.cluster.profile != LOCAL and stored_profile(job).device.kind != pool.device_type:
        job = replace(job, cluster=type(job.cluster)(devices=job.cluster.devices))
    cluster = cluster_for(job, [program], pool)
    return simulate(
        program, cluster, **job.train.conditions, timeline=timeline
    ), cluster.profile.name


def outlook(job: Job, catalogue: Catalogue, pool: Pool) -> Outlook:
    prediction, profile = predicted(job, catalogue.program, pool, timeline=True)
    explanation = explain(prediction, catalogue)
    return Outlook(
        profile,
        explanation.recording,
        prediction.peak_memory_bytes,
        prediction.extrapolated,
        sections(explanation, " (simulated)"),
    )
