"""Which checkpoint a run goes on from, and what its own note of it."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from torch import nn

from piper.errors import InputError
from piper.inputs.text import shown
from piper.job import Job
from piper.job.data.batches import JobData
from piper.progress import note
from piper.training.storage.adapters import adapter_of
from piper.training.storage.blocks import DamagedError
from piper.training.storage.checkpoint import latest_in
from piper.training.storage.folders import checkpoints_in, is_checkpoint
from piper.training.storage.manifest import read_manifest
from piper.training.storage.pretrained import Found, fingerprint
from piper.training.training import Training

_FOLDER = "checkpoints"
# What lies under this key is part of the checkpoint's format.
_NOTES_KEY = "piper-run"


def checkpoint_folder(job: Job, out: Path | None) -> Path | None:
    if job.train.checkpoint_dir:
        return Path(job.train.checkpoint_dir)
    for key in ("checkpoint_every", "checkpoint_minutes"):
        if out is None and getattr(job.train, key):
            message = "checkpoints need a folder. Give --out, or set checkpoint_dir under [train]."
            raise job.places.error(f"train.{key}", message)
    return out and out.absolute() / _FOLDER


class Checkpoints:
    """A run goes on from the latest in `folder`, if that is the same job's, or else from `resume`.

    Its saves note where `resume` pointed, so that the same command later goes on from them.
    """

    def __init__(
        self,
        job: Job,
        data: JobData,
        module: nn.Module,
        pretrained: Found,
        folder: Path | None,
        resume: Path | None,
    ) -> None:
        self.folder, self._train, self._first_sample = folder, job.train, data.first
        free: Any = {"dtype": True, "weights": True, "lora": {"merge"}}
        model = job.model.model_dump(mode="json", exclude=free, exclude_none=True)
        self._identity = {
            "model": json.dumps(model | {"name": Path(job.model.name).name}, sort_keys=True),
            "weights": fingerprint(pretrained),
            "data": data.data.identity,
            "seed": job.train.seed,
        }
        if adapter_of(module):
            self._identity["base"] = _base(module, pretrained, job.train.seed)
        self._origin = resume and str(resume.resolve())
        self.saved_step: int | None = None
        self._found = checkpoints_in(folder) if folder else []
        latest, notes = _latest_intact(self._found)
        self._check_base(
            *(_latest_intact(_named(resume.absolute())) if resume else (latest, notes))
        )
        notes = {"base": self._identity.get("base"), **notes}
        other = [key for key, value in self._identity.items() if notes.get(key) != value]
        if resume is None and latest and other:
            raise InputError(
                f"{shown(latest)} is from a job that differs in its {' and '.join(other)}. "
                "To start afresh, use another folder or remove this one's checkpoints. "
                f"To go on from it all the same, give --resume {shown(latest)}."
            )
        if resume is not None and (other or notes.get("origin") != self._origin):
            self._found = _named(resume.absolute())
            if latest and latest.resolve() != _resolved(_latest_intact(self._found)[0]):
                raise InputError(
                    f"{shown(latest)} is not what --resume names, and this run's checkpoints would "
                    "replace it or be mixed up with it. Give another --out or checkpoint_dir, or "
                    "move it away."
                )

    def _check_base(self, folder: Path | None, notes: dict[str, Any]) -> None:
        """An adapter's checkpoint lacks the frozen weights, so these must be the same."""
        if folder and notes.get("base", own := self._identity.get("base")) != own and own:
            raise InputError(
                f"{shown(folder)} holds an adapter that was trained on other frozen weights than "
                "this job's. Go back to that model and seed, or start afresh in another folder. "
                "To begin with this adapter all the same, set weights under [model] to it."
            )

    @property
    def progress(self) -> tuple[int, int | None]:
        """The steps that were taken, and the position in the data if that is known."""
        folder, notes = _latest_intact(self._found)
        if folder is None or not notes:
            return 0, None
        return read_manifest(folder).step, notes["position"] * (
            notes["data"] == self._identity["data"]
        )

    @property
    def resumes(self) -> bool:
        return bool(self._found)

    @property
    def in_use(self) -> bool:
        """Whether the run has checkpoints, or will have."""
        return self.resumes or bool(self._train.checkpoint_every or self._train.checkpoint_minutes)

    @property
    def latest(self) -> Path | None:
        return next(filter(is_checkpoint, self._found), None)

    def restore(self, training: Training) -> int:
        """Load the latest that is intact, if there are any. Return the position in the data."""
        found = [*filter(is_checkpoint, self._found)]
        for at, folder in enumerate(found, start=1):
            try:
                notes = _ours(training.load(folder, groups=False))
            except DamagedError as error:
                if at == len(found):
                    raise
                note(f"warning: {error}")
                continue
            self.saved_step = training.steps if folder.parent == self.folder else None
            note(f"Resuming after step {training.steps}, from {shown(folder)}.")
            return self._position(notes, training.steps * training.program.global_batch)
        return 0

    def notes(self, position: int) -> dict[str, Any]:
        place = {"position": position, "first": self._first_sample, "origin": self._origin}
        return {_NOTES_KEY: self._identity | place}

    def add(self, saved: Path, step: int) -> None:
        self._found = [saved, *(f for f in self._found if f != saved and is_checkpoint(f))]
        self.saved_step = step

    def _position(self, notes: dict[str, Any], default: int) -> int:
        if not notes:
            return default
        if notes["data"] != self._identity["data"]:
            note("The data is not the checkpoint's, so it starts at its beginning.")
            return 0
        if notes["first"] != self._first_sample:
            note(
                "warning: the data's first sample is not what it was when the checkpoint was "
                "saved. Its function has changed, or does not give the same each time."
            )
        return notes["position"]


def _base(module: nn.Module, pretrained: Found, seed: int) -> str:
    """Tells one set of frozen weights from another: in files, in memory, or yet to be drawn."""
    frozen = {name: p for name, p in module.named_parameters() if not p.requires_grad}
    if stored := fingerprint({name: pretrained[name] for name in frozen.keys() & pretrained}):
        return stored
    if any(weight.is_meta for weight in frozen.values()):
        return f"drawn from {seed}"
    starts = [weight.flatten()[:8].tolist() for weight in frozen.values()]
    return hashlib.sha256(repr(starts).encode()).hexdigest()[:16]


def _named(resume: Path) -> list[Path]:
    """A checkpoint, or those of a series or of a run's folder."""
    if checkpoints_in(resume / _FOLDER):
        resume /= _FOLDER
    return [resume] if latest_in(resume) == resume else checkpoints_in(resume)


def _latest_intact(found: list[Path]) -> tuple[Path | None, dict[str, Any]]:
    """As far as its manifest tells; and our notes in it."""
    for folder in found:
        with contextlib.suppress(DamagedError):
            return folder, _ours(read_manifest(folder).notes)
    return None, {}


def _resolved(path: Path | None) -> Path | None:
    return path and path.resolve()


def _ours(notes: dict[str, Any]) -> dict[str, Any]:
    return notes.get(_NOTES_KEY, {})
