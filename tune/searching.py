"""From a job's setting to a result, by way of the study in its folder."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optuna.storages import BaseStorage

from piper.errors import InputError
from piper.progress import note, progress
from piper.schedules.strategy import Strategy
from piper.text import seconds_text
from tune.advice import explain_no_fit
from tune.candidates import Candidate, ranked
from tune.defaults import RESULT, STUDY
from tune.diagnosis import unusable_choices, valid_space
from tune.evaluate import Evaluator, Refusal, Sighting
from tune.result import Result
from tune.search import Budget, Found, search
from tune.setting import Setting
from tune.study import Record, identity
from tune.trials import Trial, candidates_of

# A stored prediction may differ from a fresh one by this share. Timed kernels vary far more.
_DRIFT, _DRIFT_IF_TIMED = 0.005, 0.25


def searched(setting: Setting, budget: Budget, seed: int, storage: BaseStorage | None) -> Result:
    job, problem = setting.job, setting.problem
    evaluator = Evaluator(problem, setting.pricing())
    record = _record(setting, evaluator, seed, storage)
    if not budget.simulations and not record.trials:
        raise InputError(f"--trials 0 takes a stored search as it is, but {_lack(record)}")
    total = None if budget.simulations == math.inf or budget.work < math.inf else budget.simulations
    label = f"Simulating {problem.devices} devices"
    with job.places.blame(""), progress(label, int(total) if total else None) as task:

        def show(trials: Sequence[Trial]) -> None:
            found = candidates_of(trials)
            best = found and seconds_text(found[0].predicted.step_seconds)
            task.update(len(found), detail=f"best {best}" if best else "none fits yet")

        pricing = setting.pricing(lambda doing: task.update(task.done, detail=doing))
        timing = Evaluator(problem, pricing)
        found = search(problem, budget, seed=seed, evaluator=timing, record=record, on_trial=show)
    if not found.candidates:
        raise job.places.error("", explain_no_fit(problem, found.trials))
    stale = bool(setting.measure or record.trials)
    candidates = _repriced(evaluator, found.candidates) if stale else found.candidates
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
        outcomes=Counter(trial.outcome for trial in found.trials),
        refusals=found.refusals,
        notes=(*setting.notes, *unusable_choices(problem), *_notes(found)),
        study=record.study,
        evaluator=evaluator,
    )


def _record(
    setting: Setting, evaluator: Evaluator, seed: int, storage: BaseStorage | None
) -> Record:
    problem, space = setting.problem, valid_space(setting.problem)
    drift = _DRIFT_IF_TIMED if problem.measured else _DRIFT

    def peak_bytes(strategy: Strategy) -> int | None:
        seen = evaluator.inspect(strategy)
        return seen.peak_memory_bytes if isinstance(seen, Sighting) else None

    def still_holds(trials: list[Trial]) -> bool:
        """The model's code, or Piper's, may have changed in ways that its identity misses."""
        if not (candidates := candidates_of(trials)):
            return not trials or peak_bytes(trials[-1].strategy) == trials[-1].peak_memory_bytes
        strategy, then = candidates[0].strategy, candidates[0].predicted
        if isinstance(evaluator.inspect(strategy), Refusal):
            return False
        now = evaluator.predict(strategy)
        same_memory = math.isclose(now.peak_memory_bytes, then.peak_memory_bytes, rel_tol=_DRIFT)
        on_time = math.isclose(now.step_seconds, then.step_seconds, rel_tol=drift)
        return now.fits and same_memory and on_time

    job = identity(problem, space, setting.job.name, seed)
    record = Record(problem, space, job, storage, still_holds)
    if record.trials:
        note(f"Resuming from the {len(record.trials)} trials in {STUDY}.")
    elif record.outdated:
        note(f"This job's study in {STUDY} no longer holds. It is kept, and a new one begins.")
    elif record.others:
        note(f"{STUDY} holds studies of other jobs. They are kept, and a new one begins.")
    return record


def _lack(record: Record) -> str:
    def differences(other: Mapping[str, Any]) -> list[str]:
        return [key for key, value in record.job.items() if other.get(key) != value]

    if record.outdated:
        return "its predictions no longer hold here. Leave --trials out, to search again."
    if not record.others:
        return f"--out has no {STUDY} with trials. Give that folder, or raise --trials."
    fewest: list[str] = min(map(differences, record.others), key=len)
    nearest = ", ".join(fewest)
    return f"the nearest in {STUDY} differs in its {nearest}. Give the job as it was searched."


def _repriced(evaluator: Evaluator, candidates: tuple[Candidate, ...]) -> tuple[Candidate, ...]:
    """The profile may have moved since a trial. The winner is priced as it stands now."""
    fresh: set[Strategy] = set()
    while candidates[0].strategy not in fresh:
        best, *rest = candidates
        fresh.add(best.strategy)
        candidates = ranked([replace(best, predicted=evaluator.predict(best.strategy)), *rest])
    return candidates


def _default(
    evaluator: Evaluator, plain: Strategy, candidates: Sequence[Candidate]
) -> Candidate | None:
    if known := next((c for c in candidates if c.strategy == plain), None):
        return known
    if isinstance(evaluator.inspect(plain), Sighting):
        return Candidate(plain, evaluator.predict(plain))
    return None


def _notes(found: Found) -> Iterator[str]:
    if found.refusals:
        yield f"The compiler refused some strategies. Its reasons are in {RESULT}."
    if faults := [trial.reason for trial in found.trials if trial.outcome == "faulty"]:
        yield (
            f"{len(faults)} of the plans failed verification and were left out. This is a fault "
            f"in Piper. The first: {faults[0]}"
        )
