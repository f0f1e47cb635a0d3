"""Taking a search's best candidates to the hardware at hand: run them, or else rehearse them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from piper.cluster.pool import Pool
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.ir.plan import Program
from piper.machine import usable_cores
from piper.progress import note, progress
from piper.runtime.interpreter import Settings
from piper.schedules.strategy import Strategy
from piper.training.capacity import check_memory
from piper.training.training import Training
from sim.refine import refinement
from tune.candidates import Candidate, ranked, shortlist
from tune.result import Refined, Result
from tune.setting import TuningSetup
from tune.validate.rehearse import hindrance, least_seconds, rehearsed
from tune.validate.runs import validate
from tune.workers import mismatch

# So many of the candidates that were not run are simulated again on the refined profile.
_RERANKED = 20
_LONG_REHEARSAL_SECONDS = 60.0


class Validator:
    """Bad data, weights or address are refused when it is made, before a search takes its time."""

    def __init__(self, setting: TuningSetup) -> None:
        self._setting, self._problem = setting, setting.problem
        profile = self._problem.cluster.profile
        if framework := self._problem.framework:
            self.mismatch: str | None = f"a run here would time Piper, not {framework.name}"
            return
        if setting.job.dtype == "fp16":
            self.mismatch = "Piper's executor does not train in fp16"
            return
        self._hardware = setting.workers.hardware(profile.device.kind)
        self.mismatch = mismatch(profile, self._hardware)
        if not self.mismatch:
            self._batch = next(setting.job.batches(self._problem.subject))
            if setting.job.model.weights:
                setting.job.source.starting_point(self._problem.subject)
        if not setting.measure:
            setting.workers.close()  # a cluster's devices are free for others during the search

    def proved(self, result: Result, count: int) -> Result:
        if self.mismatch:
            return result
        chosen, devices = shortlist(result.candidates, count), self._problem.devices
        if (ranks := self._hardware.ranks) < devices:
            there = "the cluster has fewer" if self._setting.workers.address else None
            lack = f"the job has {devices} devices, and {there or f'this host can run {ranks}'}"
            return self._rehearsed(result, chosen, lack)
        programs = {c.strategy: result.evaluator.program(c.strategy) for c in chosen}
        shortages = {strategy: self._shortage(program) for strategy, program in programs.items()}
        if lack := shortages[chosen[0].strategy] or "":
            return self._rehearsed(result, chosen, lack)
        ran = self._run([c for c in chosen if not shortages[c.strategy]], programs)
        ran += [
            replace(c, failure=f"It was not started: {why}.", out_of_memory=True)
            for c in chosen
            if (why := shortages[c.strategy])
        ]
        return self._refined(_with(result, ran), programs)

    def _shortage(self, program: Program) -> str | None:
        problem = self._problem
        try:
            if not self._setting.workers.address:
                check_memory(problem.subject, program, problem.optimizer_states, not problem.on_cpu)
        except InputError as error:
            return str(error).partition(". ")[0]
        return None

    def _run(self, chosen: list[Candidate], programs: dict[Strategy, Program]) -> list[Candidate]:
        job = self._setting.job
        subject, found = job.source.starting_point()
        if subject.model is not self._problem.model:
            # From the directives, since `auto` need not choose the same order again.
            programs = {
                c.strategy: compile_subject(subject, programs[c.strategy].directives)
                for c in chosen
            }
        settings: dict[str, Any] = {"clip_norm": job.train.clip_norm, "seed": job.train.seed}
        settings |= {"optimizer": job.optimizer(), "pretrained": found}

        def load(strategy: Strategy, pool: Pool) -> Training:
            return Training(subject, programs[strategy], pool, **settings)

        with progress(f"Running the best {len(chosen)}") as task:
            return validate(chosen, load, self._setting.workers.pool, self._batch, task.update)

    def _refined(self, result: Result, programs: dict[Strategy, Program]) -> Result:
        """Fit the profile to the measurements, and simulate the next best on it."""
        observed = [
            (programs[c.strategy], c.measured.step_seconds) for c in result.candidates if c.measured
        ]
        if not observed:
            return result
        evaluator, states = result.evaluator, self._problem.optimizer_states
        again = [c for c in result.candidates if c.measured]
        again += shortlist([c for c in result.candidates if c.strategy not in programs], _RERANKED)
        with progress("Refining the profile", len(again)) as task:
            # A profile that is measured on demand holds the kernels of all candidates by now.
            cluster = evaluator.cluster_for(observed[0][0])
            try:
                fit = refinement(cluster, observed, optimizer_states=states)
            except InputError as error:
                why = str(error).partition(". ")[0]
                return replace(
                    result, notes=(*result.notes, f"The profile was not refined. {why}.")
                )
            for at, candidate in enumerate(again):
                prediction = evaluator.prediction(candidate.strategy, cluster=fit.cluster)
                again[at] = replace(candidate, refined_seconds=prediction.step_seconds)
                task.advance()
        # The others are scaled as these were on average, so that one ranking holds them all.
        ratios = [(c.refined_seconds or 0) / c.predicted.step_seconds for c in again]
        result, mean = _with(result, again), sum(ratios) / len(ratios)
        return replace(
            result,
            candidates=ranked(result.candidates, mean),
            refined=Refined(fit.cluster.profile, fit.scales._asdict()),
        )

    def _rehearsed(self, result: Result, chosen: Sequence[Candidate], lack: str) -> Result:
        job, workers, problem = self._setting.job, self._setting.workers, self._problem
        predictions = [result.prediction(candidate) for candidate in chosen]
        # A CPU rank must have the share of the cores that the profile's ranks have.
        on_cpu = min(problem.cluster.devices_per_node, problem.devices, usable_cores())
        most = on_cpu if problem.on_cpu else max(len(p.plans) for p in predictions)
        workers.resize(min(most, self._hardware.ranks))
        free_bytes, done, why = workers.free_bytes(), [], None
        subject, settings = problem.subject, Settings(job.train.seed, job.train.clip_norm)
        batch = subject.form.checked(self._batch)
        abreast = 1 if problem.on_cpu else workers.size
        possible = [one for one in predictions if not hindrance(one, free_bytes)]
        seconds = sum(least_seconds(one, abreast) for one in possible)
        if seconds > _LONG_REHEARSAL_SECONDS:
            note(
                f"Rehearsing takes {seconds / 60:.0f} min or more, and does not change the winner. "
                "To skip it, press Ctrl-C and repeat the command with --validate 0."
            )
        with progress(f"Rehearsing the best {len(chosen)}", len(chosen)) as task:
            for candidate, prediction in zip(chosen, predictions, strict=True):
                if hindered := hindrance(prediction, free_bytes):
                    why = why or hindered
                else:
                    outcome = rehearsed(
                        subject, prediction, workers.pool, batch, job.optimizer(), settings,
                        lambda rank: task.update(task.done, detail=f"pipeline rank {rank}"),
                    )  # fmt: skip
                    done.append(replace(candidate, rehearsed=outcome))
                task.advance()
        which = "Not all were" if done else "Nothing was"
        notes = (f"{which} rehearsed: {why}.",) if why else ()
        return replace(_with(result, done), skipped=lack, notes=(*result.notes, *notes))


def _with(result: Result, changed: Sequence[Candidate]) -> Result:
    newer = {candidate.strategy: candidate for candidate in changed}
    default = result.default and newer.get(result.default.strategy, result.default)
    candidates = ranked(newer.get(c.strategy, c) for c in result.candidates)
    return replace(result, candidates=candidates, default=default)
