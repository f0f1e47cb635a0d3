"""The training loop, and what it has measured. Both outlast a restart of the workers."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from piper.cli.running import reporting
from piper.cli.running.metrics import Metrics
from piper.cli.running.resuming import Checkpoints
from piper.cli.running.saving import Saver
from piper.cli.running.stopping import Stop
from piper.errors import RunError, WorkerError
from piper.inputs.text import shown
from piper.job import Job
from piper.job.data.batches import JobData
from piper.progress import Progress, note, progress
from piper.runtime.worker import StepRequest
from piper.training.data.feeder import Feeder
from piper.training.evaluation import Evaluation
from piper.training.training import StepResult, Training

# The first step makes the optimizer's state. The second counts memory, which slows a CPU.
WARMUP_STEPS = 2
_MEMORY_STEP, _TIMELINE_STEP, _KERNELS_STEP = 2, 3, 4
# Short steps share a call to the workers. This bounds it, and so the wait after Ctrl-C.
_CALL_SECONDS = 0.5
_MOST_STEPS_A_CALL = 32
_SKIPS_TO_ANNOUNCE = 10
_MOST_SKIPS_IN_A_ROW = 20


@dataclass
class Loop:
    """With `timeline`, one step is `timed`; with `kernels`, another is `profiled`.

    `results` and `evaluations` are by the number of the step, which counts from 1.
    """

    job: Job
    data: JobData
    validation: tuple[Evaluation, JobData] | None
    checkpoints: Checkpoints
    metrics: Metrics
    timeline: bool
    kernels: bool
    samples: int | None = None
    """Those of one epoch, if that is known."""
    predicted_seconds: float | None = None
    peak_flops_per_second: float = math.inf
    results: dict[int, StepResult] = field(default_factory=dict)
    evaluations: dict[int, float] = field(default_factory=dict)
    warm_seconds: list[float] = field(default_factory=list)
    timed: StepResult | None = None
    profiled: reporting.Profiled = field(default_factory=list)
    _skips: int = 0
    _last_finite: int = 0
    # What each of the last few steps took with its reading, which a step's own time leaves out.
    _wall_seconds: float = math.inf

    @contextlib.contextmanager
    def run(self, training: Training, stop: Stop) -> Iterator[None]:
        """Go on from the latest checkpoint, to the last step or until a signal comes.

        If that fails, or the block that then writes the results, what was trained is saved.
        """
        position = self.checkpoints.restore(training)
        self._rewind(first := training.steps)
        feeder = Feeder(training, self.data.data, self.data.whole, position)
        if feeder.could_share and not feeder.by_workers:
            note("The driver reads the data, as some worker finds none, or other samples.")
        train = self.job.train
        with contextlib.closing(Saver(train, self.checkpoints, training, feeder)) as saver:
            with (
                self._saving_on_failure(training, saver),
                progress("Training", train.steps) as task,
            ):
                while not (diverged := self._has_diverged(training)):
                    if training.steps >= train.steps or stop.signal is not None:
                        break
                    self._take_steps(training, feeder, first, task)
                    self._between_steps(training, saver, first, stop)
            if diverged:
                raise self._divergence(training, saver)
            if training.steps < train.steps:
                self._save_and_say(training, saver)
                stop.leave()
            try:
                if saver.has_saves:
                    saver.save_now(self._last_finite)
            finally:  # the weights alone may fit where a checkpoint does not
                if training.pool.alive:
                    with self._saving_on_failure(training, saver):
                        yield

    @contextlib.contextmanager
    def _saving_on_failure(self, training: Training, saver: Saver) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            if training.pool.alive and not isinstance(failure, WorkerError):
                try:
                    self._save_and_say(training, saver)
                except RunError as error:
                    note(f"Step {training.steps} could not be saved. {error}")
            raise

    def _has_diverged(self, training: Training) -> bool:
        train, streak = self.job.train, training.steps - self._last_finite
        ends_so = training.steps == train.steps and streak >= min(2, train.steps)
        return streak > self._most_skips or (ends_so and train.max_skipped_steps is None)

    def _divergence(self, training: Training, saver: Saver) -> RunError:
        message = (
            f"No gradient has been finite from step {self._last_finite + 1} to {training.steps}, "
            "so the run has stopped, and has exported nothing. Lower lr, set clip_norm or "
            "warmup_steps, or look for bad samples. To pass over them, raise max_skipped_steps."
        )
        try:
            if aside := saver.set_aside(self._last_finite):
                message += f"\nThe present state is in {shown(aside)}, for --resume."
        except RunError as error:
            message += f"\n{error}"
        if latest := self.checkpoints.latest:
            message += f"\nThe same command goes on from {shown(latest)}."
        return RunError(message)

    @property
    def _most_skips(self) -> int:
        given = self.job.train.max_skipped_steps
        return _MOST_SKIPS_IN_A_ROW if given is None else given

    def _rewind(self, step: int) -> None:
        self.results = {n: result for n, result in self.results.items() if n <= step}
        self.evaluations = {n: loss for n, loss in self.evaluations.items() if n <= step}
        finite = (n for n, result in self.results.items() if not result.skipped)
        self._last_finite = max(finite, default=min(self.results, default=step + 1) - 1)
        self.metrics.rewind(step)

    def _take_steps(self, training: Training, feeder: Feeder, first: int, task: Progress) -> None:
        train, done = self.job.train, training.steps

        def is_step(number: int) -> bool:
            """Whether the next is that step since the start, or the last of a shorter run."""
            return done + 1 == min(first + number, train.steps)

        pace = 1 if done < first + _KERNELS_STEP else self._pace()
        periods = filter(None, (train.checkpoint_every, train.eval_every))
        count = min(pace, train.steps - done, *(period - done % period for period in periods))
        count = min(count, self._last_finite + self._most_skips + 1 - done)
        timed = self.timeline and self.timed is None and is_step(_TIMELINE_STEP)
        profiled = self.kernels and not self.profiled and is_step(_KERNELS_STEP)
        orders = [
            StepRequest(number, train.lr_factor(number), is_step(_MEMORY_STEP), timed or profiled)
            for number in range(done, done + count)
        ]
        records: list[dict[str, Any]] = []
        start, position = time.perf_counter(), feeder.position
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self.metrics.add(_dated(records, self.metrics.elapsed_seconds)))
            if profiled:
                self.profiled = stack.enter_context(
                    reporting.profiling(training.pool, training.program)
                )
            results = feeder.steps(orders, min(pace, train.steps - done - count))
            for number, result in enumerate(results, start=done + 1):
                self.timed = result if timed else self.timed
                self.results[number] = replace(result, spans=())
                if number > first + WARMUP_STEPS and not profiled:
                    self.warm_seconds.append(result.seconds)
                if result.skipped:
                    self._announce_skip(number)
                else:
                    self._last_finite = number
                position += training.program.global_batch
                records.append(self._record(training, number, result, position))
        self._wall_seconds = (time.perf_counter() - start) / count
        shown_now = records[-1] | self._rates(training, self._wall_seconds)
        task.update(training.steps, detail=_detail(shown_now))

    def _pace(self) -> int:
        seconds = min(_CALL_SECONDS, (self.job.train.timeout or math.inf) / 10)
        return max(1, min(_MOST_STEPS_A_CALL, int(seconds / self._wall_seconds)))

    def _announce_skip(self, number: int) -> None:
        self._skips += 1
        if self._skips <= _SKIPS_TO_ANNOUNCE:
            note(f"warning: step {number} was skipped, as its gradient is not finite.")

    def _record(
        self, training: Training, number: int, result: StepResult, position: int
    ) -> dict[str, Any]:
        train, seq_len = self.job.train, self.job.source.seq_len
        return {
            "step": number,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "skipped": result.skipped,
            "lr": train.base_lr * train.lr_factor(number - 1),
            "tokens_seen": seq_len and position * seq_len,
            "epoch": self.samples and position / self.samples,
            "step_seconds": result.seconds,
            "predicted_step_seconds": self.predicted_seconds,
            **self._rates(training, result.seconds),
        }

    def _rates(self, training: Training, seconds: float | None) -> dict[str, float | None]:
        amounts = {
            "samples_per_second": training.program.global_batch,
            "tokens_per_second": self.job.tokens_per_step(training.subject),
            "mfu": training.program.model_flops / self.peak_flops_per_second,
        }
        return {k: None if n is None or not seconds else n / seconds for k, n in amounts.items()}

    def _between_steps(self, training: Training, saver: Saver, first: int, stop: Stop) -> None:
        train, step = self.job.train, training.steps
        is_due = step == train.steps or bool(train.eval_every and step % train.eval_every == 0)
        if self.validation and is_due:
            self._evaluate(training, *self.validation, stop)
        if step < train.steps:
            # A save in the background would disturb the steps that are measured.
            saver.after_steps(self._last_finite, wait=step < first + _KERNELS_STEP)

    def _evaluate(self, training: Training, plans: Evaluation, data: JobData, stop: Stop) -> None:
        total = targets = 0.0
        for batch in itertools.islice(data.once(), self.job.train.eval_batches):
            if stop.signal is not None:
                return
            loss, count = plans.run(training, batch)
            total, targets = total + loss * count, targets + count
        loss = self.evaluations[training.steps] = total / targets
        self.metrics.add([{"step": training.steps, "eval_loss": loss}])
        note(f"Evaluation after step {training.steps}: loss {loss:.4f}")

    def _save_and_say(self, training: Training, saver: Saver) -> None:
        if saved := saver.save_now(self._last_finite):
            note(f"Saved step {training.steps} to {shown(saved)}. Run again to go on.")
        elif training.steps:
            note("Nothing was saved, as the run has no --out.")

    def measured(self, training: Training) -> dict[str, Any]:
        steps: Sequence[StepResult] = [*self.results.values()]
        times = self.warm_seconds or sorted(step.seconds for step in steps)[:1]
        seconds = statistics.median(times) if times else None
        peaks = [step.peak_memory_bytes for step in steps if step.peak_memory_bytes is not None]
        return {
            "first_step": min(self.results, default=training.steps + 1),
            "losses": [step.loss for step in steps],
            "grad_norms": [step.grad_norm for step in steps],
            "skipped_steps": [number for number, step in self.results.items() if step.skipped],
            "evaluations": [{"step": n, "loss": loss} for n, loss in self.evaluations.items()],
            "step_seconds": seconds,
            **self._rates(training, seconds),
            "peak_memory_bytes": max(peaks, default=None),
        }


def _dated(records: list[dict[str, Any]], seconds: float) -> list[dict[str, Any]]:
    """Steps that shared a call, of which the last ended after so many `seconds`."""
    for record in reversed(records):
        record["elapsed_seconds"], seconds = seconds, seconds - record["step_seconds"]
    return records


def _detail(record: dict[str, Any]) -> str:
    tokens, samples = record["tokens_per_second"], record["samples_per_second"]
    rate = f"{samples:,.1f} samples/s" if tokens is None else f"{tokens:,.0f} tokens/s"
    return f"loss {record['loss']:.4f}, {rate}, MFU {record['mfu']:.1%}"
