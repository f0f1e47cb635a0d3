"""Before a search with a baseline: the cluster as its log measured it, and the baseline's cost."""

from dataclasses import dataclass, replace
from pathlib import Path

from piper.errors import InputError
from piper.frameworks.catalogue import framework_of
from piper.inputs.text import shown
from piper.job import Job
from piper.job.cluster import check_cluster, cluster_for
from piper.job.launches.limits import faults_of, job_facts, own_reading, refusal
from piper.job.launches.logged import Logged, logged_run
from piper.job.launches.readout import shape_data
from piper.progress import progress
from piper.schedules.strategy import Strategy
from profiles.files import save_profile
from tune.candidates import Candidate
from tune.defaults import CALIBRATED_PROFILE
from tune.search.evaluate import Evaluator
from tune.search.finalists import as_finalist
from tune.setting import TuningSetup

# These change no number that is computed, and need nothing installed. The surest come first.
_OVERLAPS = ("overlap_reduce", "overlap_gather", "overlap_tp")


@dataclass(frozen=True)
class Baseline:
    """The user's own job. If there is a `refusal`, a reason why it cannot run, it may have no
    `candidate`."""

    job: Job
    evaluator: Evaluator
    candidate: Candidate | None
    refusal: str = ""
    logged: Logged | None = None

    @property
    def name(self) -> str:
        file = self.job.reading.launch.file if self.job.reading else self.job.places.file
        return str(shown(file)) if file else "the baseline"


def calibrated(job: Job, folder: Path | None) -> tuple[Job, Logged | None]:
    """The job on the cluster that its log measured, if it comes from one."""
    if not (job.reading and job.reading.launch.measured and folder):
        return job, None
    check_cluster(job, job.cluster.devices or 1)
    if Path(job.cluster.profile) == (path := (folder / CALIBRATED_PROFILE).resolve()):
        raise InputError(
            f"The job reads {shown(path)}, which would be overwritten. Give another --out."
        )
    with progress("Calibrating on the log"):
        logged = (found := logged_run(job)) and found.calibrated()
    if not (logged and logged.refinement):
        return job, logged
    profile = logged.refinement.cluster.profile
    save_profile(profile.model_copy(update={"name": f"{profile.name}, calibrated"}), path)
    memory_gib = (cluster_for(job, []).memory_bytes - logged.excess_bytes) / 2**30
    memory = {"memory_gib": round(memory_gib, 2)} if logged.excess_bytes and memory_gib > 1 else {}
    return job.changed(cluster={"profile": str(path), **memory}), logged


def check_alike(job: Job, baseline: Job) -> None:
    """Only the same work can be compared."""

    def work(each: Job) -> dict[str, object]:
        batch = {"global_batch": each.global_batch, "profile": each.cluster.profile}
        return {**shape_data(each), **batch} | ({} if each.source.sizes else {"model": each.name})

    ours, theirs = work(job), work(baseline)
    for key in (key for key in ours if ours[key] != theirs.get(key)):
        raise baseline.places.error(
            "",
            f"the baseline has {key} = {theirs.get(key)}, and the job {ours[key]}. Make them "
            "agree, "
            "or compare them with piper-sim.",
        )


def baseline_of(setting: TuningSetup, job: Job, logged: Logged | None) -> Baseline:
    """The baseline under its own framework and options, on the search's cluster."""
    strategy, problem = job.fixed_strategy(setting.problem.devices), setting.problem
    is_alike = (job.grad_dtype or "fp32") == (setting.job.grad_dtype or "fp32")
    subject = problem.subject if is_alike else job.subject(real_weights=False)
    own = replace(problem, subject=subject, fixed={}, listed={}, rules=None, **job.train.conditions)
    evaluator = Evaluator(own, setting.pricing())
    why = refusal(job, faults) if (faults := faults_of(job, strategy)) else ""
    is_undefined = job.reading and job.reading.undefined
    if why and (is_undefined or not evaluator.inspect(strategy).peak_memory_bytes):
        return Baseline(job, evaluator, None, why, logged)
    with job.places.blame(""), progress("Simulating the baseline"):
        if (devices := evaluator.program(strategy).devices) != problem.devices:
            raise InputError(
                f"the baseline has {devices} devices, and the job {problem.devices}. Make them "
                "agree."
            )
        return Baseline(job, evaluator, as_finalist(evaluator, strategy), why, logged)


def with_overlaps(setting: TuningSetup, baseline: Baseline) -> tuple[TuningSetup, Candidate | None]:
    """The search turns on the overlaps that the user's file lacks, unless they would slow their own
    layout. Also gives that layout as a candidate, if the search may choose it."""
    job, framework, reading = setting.job, setting.problem.framework, own_reading(setting.job)
    asked = setting.job.places.flags | {*setting.job.places.lines}
    is_open = reading and framework and "train.framework_options" not in asked
    lacking = [
        name
        for name in (_OVERLAPS if is_open and framework else ())
        if framework and name in framework.takes and not getattr(framework.options, name)
    ]
    compiles = framework and (
        framework.transformer_engine or (setting.problem.start or Strategy()).compile
    )
    if "overlap_tp" in lacking and not (compiles and setting.problem.cluster.has_nvlink):
        lacking.remove("overlap_tp")
    while True:
        options = {**(job.train.framework_options or {}), **dict.fromkeys(lacking, True)}
        changed = _with_options(setting, options)
        rival = _as_candidate(changed, baseline)
        own = None if baseline.refusal else baseline.candidate
        if (
            not lacking
            or not own
            or (rival and rival.predicted.step_seconds <= own.predicted.step_seconds)
        ):
            return changed, rival if rival and _agrees(changed, rival) else None
        lacking.pop()


def _with_options(setting: TuningSetup, options: dict[str, object]) -> TuningSetup:
    job = setting.job.changed(train={"framework_options": options or None})
    framework = framework_of(job.train.framework, options)
    return replace(
        setting,
        job=job,
        problem=replace(setting.problem, framework=framework, facts=job_facts(job)),
    )


def _as_candidate(setting: TuningSetup, baseline: Baseline) -> Candidate | None:
    if (own := baseline.candidate) is None or baseline.refusal:
        return None
    problem, strategy = setting.problem, own.strategy
    if problem.conditions == baseline.evaluator.problem.conditions:
        return own
    if problem.facts.get("overlap_tp") and strategy.tp > 1:
        strategy = strategy.model_copy(update={"sequence_parallel": True})
    evaluator = Evaluator(problem, setting.pricing())
    is_compiled = evaluator.inspect(strategy).outcome in ("fits", "too large")
    return as_finalist(evaluator, strategy) if is_compiled else None


def _agrees(setting: TuningSetup, candidate: Candidate) -> bool:
    """Whether it fits, and has what the user fixed or listed."""
    fields = dict(candidate.strategy) | {
        "streams": tuple(sorted(candidate.strategy.streams.items()))
    }
    return candidate.predicted.fits and all(
        fields[n] in some for n, some in setting.problem.given.items()
    )
