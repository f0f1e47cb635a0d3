"""From a job's setting to a result, by way of the study in its folder."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import optuna
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.trial import TrialState

from piper.errors import InputError
from piper.progress import note, progress
from piper.schedules.families import build, schedule_file
from piper.schedules.strategy import Strategy
from piper.text import seconds_text
from tune.candidates import Candidate, ranked
from tune.defaults import RESULT, STUDY
from tune.result import Result
from tune.search.advice import explain_no_fit
from tune.search.evaluate import Evaluator
from tune.search.finalists import as_finalist
from tune.search.loop import Budget, SearchOutcome, search
from tune.search.steady import short_counts
from tune.search.study import Codec, identity, study_name
from tune.search.trials import Trial, candidates_of
from tune.setting import TuningSetup
from tune.space.diagnosis import unusable_choices, valid_space
from tune.space.problem import Problem
from tune.space.staging import AUTO

# A stored prediction may differ from a fresh one by this share. Timed kernels vary far more.
_DRIFT, _DRIFT_IF_TIMED = 0.005, 0.25


def searched(
    setting: TuningSetup,
    budget: Budget,
    seed: int,
    storage: BaseStorage | None,
    rival: Candidate | None = None,
) -> Result:
    """A `rival` is ranked with what the search finds, and wins a tie."""
    job, problem = setting.job, setting.problem
    evaluator = Evaluator(problem, setting.pricing())
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = _study(setting, evaluator, seed, storage or InMemoryStorage(), budget.simulations > 0)
    stale = bool(setting.measure or study.get_trials(deepcopy=False))
    total = None if budget.simulations == math.inf or budget.work < math.inf else budget.simulations
    label = f"Simulating {problem.devices} devices"
    with job.places.blame(""), progress(label, int(total) if total else None) as task:

        def show(trials: Sequence[Trial]) -> None:
            found = candidates_of(trials)
            best = found and seconds_text(found[0].predicted.step_seconds)
            task.update(len(found), detail=f"best {best}" if best else "none fits yet")

        pricing = setting.pricing(lambda doing: task.update(task.done, detail=doing))
        timing = Evaluator(problem, pricing)
        found = search(problem, budget, seed=seed, evaluator=timing, study=study, on_trial=show)
    evaluator.polished = timing.polished
    if not found.candidates and not rival:
        raise job.places.error("", explain_no_fit(problem, found.trials))
    candidates = found.candidates
    candidates = _repriced(evaluator, candidates, stale) if candidates else candidates
    if candidates:
        evaluator.program(candidates[0].strategy)  # which verifies the winner
    if rival:
        if rival.strategy.schedule == AUTO:
            as_finalist(evaluator, rival.strategy)  # so that the evaluator has the same plans
        others = (each for each in candidates if each.strategy != rival.strategy)
        candidates = ranked(
            [rival, *(each for each in others if each.predicted != rival.predicted)]
        )
    return Result(
        model=job.name,
        profile=problem.cluster.profile.name,
        device=problem.cluster.profile.device.kind,
        devices=problem.devices,
        global_batch=problem.global_batch,
        seed=seed,
        candidates=candidates,
        default=_default(evaluator, Strategy(dp=problem.devices), candidates),
        exhausted=found.exhausted,
        cut_short=found.cut_short,
        floor_seconds=found.floor_seconds,
        outcomes=Counter(trial.outcome for trial in found.trials),
        refusals=found.refusals,
        notes=(
            *setting.notes,
            *unusable_choices(problem),
            *_notes(found),
            *_untried(problem, candidates),
        ),
        study=study,
        evaluator=evaluator,
    )


def _study(
    setting: TuningSetup, evaluator: Evaluator, seed: int, storage: BaseStorage, may_begin: bool
) -> optuna.Study:
    """The job's stored study, if its predictions still hold. Otherwise that stays as it is, like
    the studies of other jobs, and a new one begins with the same strategies."""
    problem, space = setting.problem, valid_space(setting.problem)
    job, codec = identity(problem, space, setting.job.name, seed), Codec(problem, space)
    name, stored = study_name(job), storage.get_all_studies()
    own = [study.study_name for study in stored if study.study_name.startswith(name)]
    others = [study.user_attrs.get("job", {}) for study in stored if study.study_name not in own]
    lack = f"--out has no {STUDY} with trials. Give that folder, or raise --trials."
    trials: list[Trial] = []
    if own:
        name, study = own[-1], optuna.load_study(study_name=own[-1], storage=storage)
        with contextlib.suppress(LookupError, TypeError, InputError):  # another hand wrote them
            trials = codec.finished(study)
        if trials and _still_hold(trials, evaluator, problem.measured):
            note(f"Resuming from the {len(trials)} trials in {STUDY}.")
            return study
        if study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED]):
            note(
                f"The predictions in {STUDY} no longer hold. They are kept, and a new study "
                "begins by simulating their strategies again."
            )
            name = f"{study_name(job)} no. {len(own) + 1}"
    elif others:
        differences = ([key for key in job if other.get(key) != job[key]] for other in others)
        fewest: list[str] = min(differences, key=len)
        if "devices" not in fewest or {*fewest} - {"devices", "choices", "cluster"}:
            note(f"{STUDY} holds studies of other jobs. They are kept, and a new one begins.")
        nearest = ", ".join(fewest)
        lack = f"the nearest in {STUDY} differs in its {nearest}. Give the job as it was searched."
    earlier = [trial for trial in trials if trial.outcome == "simulated"]
    if not may_begin and not earlier:
        raise InputError(f"--trials 0 takes a stored search as it is, but {lack}")
    study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
    study.set_user_attr("job", job)
    for trial in sorted(earlier, key=lambda trial: trial.seconds):
        codec.enqueue(study, trial)
    return study


def _still_hold(trials: Sequence[Trial], evaluator: Evaluator, timed: bool) -> bool:
    """The model's code, or Piper's, may have changed what the trials found."""
    then = min(reversed(trials), key=lambda trial: trial.seconds)
    now = evaluator.inspect(then.strategy)
    holds = math.isclose(now.peak_memory_bytes or 0, then.peak_memory_bytes or 0, rel_tol=_DRIFT)
    if holds and then.predicted:
        seconds = evaluator.predict(then.strategy).step_seconds
        drift = _DRIFT_IF_TIMED if timed else _DRIFT
        holds = now.outcome == "fits" and math.isclose(seconds, then.seconds, rel_tol=drift)
    return holds


def _repriced(
    evaluator: Evaluator, candidates: tuple[Candidate, ...], stale: bool
) -> tuple[Candidate, ...]:
    """The winner is simulated in full, on the profile as it stands now."""
    fresh: set[Strategy] = set()
    while (best := candidates[0]).strategy not in fresh and (
        stale or short_counts(evaluator.problem, best.strategy)
    ):
        fresh.add(best.strategy)
        now = replace(best, predicted=evaluator.predict(best.strategy))
        candidates = ranked([now, *candidates[1:]])
    return candidates


def _default(
    evaluator: Evaluator, plain: Strategy, candidates: Sequence[Candidate]
) -> Candidate | None:
    if known := next((c for c in candidates if c.strategy == plain), None):
        return known
    if evaluator.inspect(plain).peak_memory_bytes:
        return Candidate(plain, evaluator.predict(plain))
    return None


def _notes(found: SearchOutcome) -> Iterator[str]:
    if found.refusals:
        yield f"The compiler refused some strategies. Its reasons are in {RESULT}."
    if faults := [trial.reason for trial in found.trials if trial.outcome == "faulty"]:
        yield (
            f"{len(faults)} of the strategies failed verification and were left out. This is a "
            f"fault in Piper. The first: {faults[0]}"
        )


def _untried(problem: Problem, candidates: Sequence[Candidate]) -> Iterator[str]:
    """A note for each of the user's builders that has no place in the ranking."""
    placed = {each.strategy.schedule for each in candidates if each.strategy.pp > 1}
    for schedule in filter(schedule_file, problem.given.get("schedule", ())):
        if schedule not in placed and not problem.faults({"schedule": schedule, "pp": 2}):
            reason = "No pipeline with it compiles and fits."
            try:
                build(str(schedule), 2, 2)
            except InputError as error:
                reason = str(error)
            yield f"{Path(str(schedule)).name} is not in the ranking. {reason}"
