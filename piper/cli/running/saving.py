"""When a run saves, and when it lets go of earlier checkpoints."""

import contextlib
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from piper.cli.running.resuming import Checkpoints
from piper.errors import RunError, WorkerError
from piper.job.tables import TrainTable
from piper.progress import note
from piper.training.data.feeder import Feeder
from piper.training.storage.checkpoint import Save
from piper.training.storage.folders import is_checkpoint, prune, remove, step_folder
from piper.training.training import Training

_DEFAULT_MINUTES = 15
_PROVING_STEPS = 5
_SET_ASIDE = "diverged"


class Saver:
    """The saves of one set of workers.

    An update can ruin the weights, which shows only some steps later. So the last checkpoint that
    enough finite steps have followed stays, even beyond `keep_checkpoints`.
    """

    def __init__(
        self, train: TrainTable, checkpoints: Checkpoints, training: Training, feeder: Feeder
    ) -> None:
        self._train, self._checkpoints = train, checkpoints
        self._training, self._feeder = training, feeder
        # A save that nobody asked for must not end the run if it fails.
        self._is_unasked = train.checkpoint_minutes is None and not train.checkpoint_every
        minutes = _DEFAULT_MINUTES if self._is_unasked else train.checkpoint_minutes
        self._period_seconds, self._last_seconds = 60 * (minutes or math.inf), time.monotonic()
        self._pending: Save | None = None
        self._proven = checkpoints.saved_step
        self._unproven: list[int] = []
        self._pruned: tuple[int | None, ...] = (self._proven, self._proven)
        self._is_owed = False
        self._pruning = ThreadPoolExecutor(1)

    def after_steps(self, last_finite: int, wait: bool) -> None:
        """Begin a save if one is due. `last_finite` is the last step that was not skipped."""
        step, every = self._training.steps, self._train.checkpoint_every
        self._is_owed |= bool(every and step % every == 0)
        is_late = time.monotonic() - self._last_seconds > self._period_seconds
        try:
            self._advance(wait=self._is_owed)
            self._prune(last_finite - _PROVING_STEPS)
            if step == last_finite and (self._is_owed or (is_late and not self._pending)):
                self._begin(self._checkpoints.folder, in_background=not wait)
                self._advance(wait)
        except RunError as error:
            if isinstance(error, WorkerError) or not self._is_unasked:
                raise
            note(f"warning: {error} The run goes on, and will try again.")

    def save_now(self, last_finite: int) -> Path | None:
        """Return the checkpoint of this step, or None if the run has no folder for one."""
        series, step = self._checkpoints.folder, self._training.steps
        if series is None or not step:
            return None
        self._advance(wait=True)
        if step != self._checkpoints.saved_step:
            self._begin(series, in_background=False)
            self._advance(wait=True)
        self._prune(step if step == last_finite else last_finite - _PROVING_STEPS)
        return step_folder(series, step)

    @property
    def has_saves(self) -> bool:
        return self._checkpoints.in_use or self._pending is not None

    def set_aside(self, last_finite: int) -> Path | None:
        """Keep the present state where no run goes on from it unasked. It takes the place of
        this run's checkpoints that are not proven."""
        if (series := self._checkpoints.folder) is None:
            return None
        self._advance(wait=True)
        self._prune(last_finite - _PROVING_STEPS)
        self._pruning.shutdown()
        target = step_folder(series / _SET_ASIDE, self._training.steps)
        self._save(target, in_background=False).is_done(wait=True)
        for step in self._unproven:
            remove(step_folder(series, step))
        return target

    def close(self) -> None:
        if save := self._pending:
            with contextlib.suppress(RunError):
                save.abandon()
            if is_checkpoint(save.folder):
                self._checkpoints.add(save.folder, save.step)
        self._pruning.shutdown()

    def _begin(self, series: Path | None, in_background: bool) -> None:
        self._is_owed, self._last_seconds = False, time.monotonic()
        if series is not None:
            self._pruning.submit(int).result()  # the room may be needed
            self._pending = self._save(step_folder(series, self._training.steps), in_background)

    def _save(self, folder: Path, in_background: bool) -> Save:
        notes = self._checkpoints.notes(self._feeder.position)
        return self._training.begin_save(folder, notes, in_background)

    def _advance(self, wait: bool) -> None:
        save, self._pending = self._pending, None
        if save and save.is_done(wait):
            self._checkpoints.add(save.folder, save.step)
            self._unproven.append(save.step)
        else:
            self._pending = save

    def _prune(self, proven_until: int) -> None:
        while self._unproven and self._unproven[0] <= proven_until:
            self._proven = self._unproven.pop(0)
        series, latest = self._checkpoints.folder, self._checkpoints.saved_step
        if series and latest and (latest, self._proven) != self._pruned:
            self._pruned = (latest, self._proven)
            self._pruning.submit(prune, series, latest, self._train.keep_checkpoints, self._proven)
