"""The driver's side of a checkpoint."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from piper.errors import InputError, RunError
from piper.runtime.parts import whole_box
from piper.training.storage import shares
from piper.training.storage.adapters import holds_adapter
from piper.training.storage.blocks import SHARING_ADVICE, DamagedError, Stored
from piper.training.storage.chunks import METADATA_FILE, Written, metadata, write_boxes
from piper.training.storage.export import adapter_files
from piper.training.storage.folders import checkpoints_in, drafted, is_checkpoint
from piper.training.storage.manifest import (
    MANIFEST_FILE,
    Manifest,
    Optimized,
    StoredChunk,
    StoredTensor,
    read_manifest,
)
from piper.training.storage.weights import Weights

_Tensors = dict[str, tuple[Sequence[int], Sequence[Written]]]


class Save:
    """A checkpoint of the state as it is now. With `in_background`, steps may go on meanwhile.

    It counts only once `is_done` has said so.
    """

    def __init__(
        self,
        weights: Weights,
        folder: Path,
        step: int,
        seed: int,
        notes: Mapping[str, Any],
        in_background: bool,
    ) -> None:
        try:
            self._facts = {"step": step, "seed": seed, "notes": json.loads(json.dumps(dict(notes)))}
        except (TypeError, ValueError) as error:
            raise InputError(
                f"A checkpoint's notes must be a dict that JSON can hold: {error}."
            ) from None
        self.folder, self.step, self._weights = folder, step, weights
        self._commit: Future[None] | None = None
        with contextlib.ExitStack() as stack:
            self._draft = draft = stack.enter_context(drafted(folder, bool(weights.adapter)))
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            self._paths = [(draft.data_file(rank),) for rank in range(len(weights.owners))]
            neighbours = weights.most_on_a_host if in_background else None
            calls = zip(self._paths, (own - weights.frozen for own in weights.owners), strict=True)
            self._names = [name for name in weights.entries if name not in weights.frozen]
            self._beside = adapter_files(weights)
            weights.on_workers(shares.save_share, [(*p, names, neighbours) for p, names in calls])
            spare = itertools.starmap(whole_box, weights.spare_tensors(self._names))
            self._spare = self._thread.submit(write_boxes, draft.data_file("driver"), spare)
            self._open = stack.pop_all()

    def is_done(self, wait: bool) -> bool:
        """Raise if the save has failed, and then leave nothing of it."""
        on_workers = self._weights.on_workers
        with self._open as stack:
            if not self._commit and (wait or not any(on_workers(shares.is_saving, self._paths))):
                saved = [*filter(None, on_workers(shares.saved_share, self._paths))]
                self._commit = self._thread.submit(self._committed, saved)
            if self._commit and (wait or self._commit.done()):
                self._commit.result()
                return True
            self._open = stack.pop_all()
        return False

    def abandon(self) -> None:
        """A commit that has begun still ends."""
        self._open.close()

    def _committed(self, saved: Sequence[shares.Saved]) -> None:
        weights, draft = self._weights, self._draft
        written: dict[str, list[Written]] = defaultdict(list)
        for some in (self._spare.result(), *(share.written for share in saved)):
            for key, chunks in some.items():
                written[key].extend(chunks)
        shapes = {name: tuple(weights.entries[name].shape) for name in self._names}
        tensors: _Tensors = {name: (shape, written[name]) for name, shape in shapes.items()}
        model = {name: _entry(*tensors[name]) for name in shapes}
        optimized = _optimized(saved, shapes, written, tensors)
        tensors.update(
            {alias: tensors[name] for alias, name in weights.aliases.items() if name in shapes}
        )
        manifest = Manifest(
            **self._facts,
            files={draft.data_file("driver").name: 0} | _file_sizes(written),
            model=model,
            optimizer=next(share.optimizer for share in saved if share.optimizer),
            optimized=optimized,
        )
        contents = {METADATA_FILE: metadata(tensors), MANIFEST_FILE: manifest.encoded()}
        draft.commit(self._beside | contents, manifest.files)


def _optimized(
    saved: Sequence[shares.Saved],
    shapes: Mapping[str, tuple[int, ...]],
    written: Mapping[str, list[Written]],
    tensors: _Tensors,
) -> dict[str, Optimized]:
    """The optimizer's state by parameter. Its tensors are added to `tensors`."""
    optimized = {}
    for name, kept in {n: kept for share in saved for n, kept in share.kept.items()}.items():
        entries = {}
        for key, spread in kept.tensors.items():
            chunks = written[full_key := shares.state_key(name, key)]
            # Each shard has its own copy of a scalar such as the step count, and they are equal.
            found = (shapes[name], chunks) if spread else (chunks[0].block.sizes, chunks[:1])
            try:
                tensors[full_key], entries[key] = found, _entry(*found)
            except ValueError:
                raise InputError(
                    f"The optimizer's '{key}' has another form on each shard of {name}, so it "
                    "cannot be saved. Make it a scalar, or give it the parameter's shape."
                ) from None
        optimized[name] = Optimized(group=kept.group, values=kept.values, tensors=entries)
    return optimized


def _entry(shape: Sequence[int], written: Sequence[Written]) -> StoredTensor:
    chunks = [
        StoredChunk(
            file=Path(b.path).name,
            start=b.start,
            offsets=b.offsets,
            sizes=b.sizes,
            crc32=b.crc32 or 0,
        )
        for b, _, _ in written
    ]
    dtype = str(written[0].block.dtype).removeprefix("torch.")
    return StoredTensor(shape=tuple(shape), dtype=dtype, chunks=chunks)


def _file_sizes(written: Mapping[str, list[Written]]) -> dict[str, int]:
    sizes: dict[str, int] = defaultdict(int)
    for block, _, length in (chunk for chunks in written.values() for chunk in chunks):
        sizes[block.path] += length
    for path, size in sizes.items():
        if not Path(path).is_file() or Path(path).stat().st_size != size:
            raise RunError(
                f"A worker wrote {path}, but this host does not see it. {SHARING_ADVICE}"
            )
    return {Path(path).name: size for path, size in sizes.items()}


def latest_in(folder: Path) -> Path:
    """`folder` if it is a checkpoint, or else the latest of the series that it holds."""
    for found in [folder] if is_checkpoint(folder) else checkpoints_in(folder):
        return found
    raise InputError(
        f"There is no checkpoint in {folder}: it has no {MANIFEST_FILE}, or its save never ended."
    )


def load_checkpoint(weights: Weights, folder: Path, groups: bool = True) -> Manifest:
    """Change nothing unless the checkpoint fits the model, and every byte to be read is intact."""
    try:
        manifest = read_manifest(folder)
        stored = {name: entry.stored(folder) for name, entry in manifest.model.items()}
        _check_fit(weights, stored)
        if weights.adapter and holds_adapter(folder):
            weights.adapter.check_scaling(folder)
        kept = {
            name: shares.Kept(
                o.group, o.values, {k: e.stored(folder) for k, e in o.tensors.items()}
            )
            for name, o in manifest.optimized.items()
        }
        calls = [
            (
                {name: stored[name] for name in names & stored.keys()},
                {name: kept[name] for name in (names | {""}) & kept.keys()},
            )
            for names in weights.holders
        ]
        checks = [(own, manifest.optimizer, state, groups) for own, state in calls]
        weights.on_workers(shares.verify_share, checks)
        for block in (
            block for name in weights.spare & stored.keys() for block in stored[name].blocks
        ):
            block.verify()
    except DamagedError as error:
        raise DamagedError(f"{error} Nothing was loaded. Use an earlier checkpoint.") from None
    except InputError as error:
        raise InputError(f"Cannot load the checkpoint {folder}: {error}") from None
    weights.on_workers(shares.load_share, [(*call, groups) for call in calls])
    weights.replace_spare(stored)
    return manifest


def _check_fit(weights: Weights, stored: Mapping[str, Stored]) -> None:
    fix = "It is another model's."
    for name, tensor in weights.entries.items():
        if name not in stored:
            if name in weights.frozen:
                continue
            raise InputError(f"it has no {name}. {fix}")
        if stored[name].shape != tensor.shape:
            shapes = f"{list(stored[name].shape)} there, and {list(tensor.shape)} here"
            raise InputError(f"{name} is {shapes}. {fix}")
    for name in sorted(stored.keys() - weights.entries.keys()):
        raise InputError(f"it has {name}, which this model lacks. {fix}")
