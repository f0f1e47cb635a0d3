"""Write the trained model as safetensors, holding one file's tensors at a time."""

import contextlib
import copy
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from piper.capture.huggingface import pretrained_modules
from piper.errors import RunError
from piper.training.storage.conversions import reverted
from piper.training.storage.folders import sync
from piper.training.storage.pretrained import INDEX_FILE, WEIGHTS_FILE
from piper.training.storage.weights import Weights

SHARD_BYTES = 2**31
_VERSION_KEY, _VERSION = "piper_version", "1"
_DRAFT_PREFIX = ".piper-export-"
_WEIGHT_FILES = r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"


def export(weights: Weights, folder: Path) -> None:
    """The folder's earlier weights are replaced only once all the new ones are written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(f"{_DRAFT_PREFIX}*"):
            shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=folder) as name:
            _write(weights, draft := Path(name))
            _publish(draft, folder)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunError(f"Cannot write the weights to {folder}: {cause}.") from None


def weight_files(folder: Path) -> list[Path]:
    """Those that an export to `folder` would replace, with the index first."""
    found = (path for path in folder.iterdir() if re.fullmatch(_WEIGHT_FILES, path.name))
    return sorted(found, key=lambda path: (path.name != INDEX_FILE, path))


def is_export(file: Path) -> bool:
    """Whether Piper wrote this safetensors file."""
    with contextlib.suppress(OSError, SafetensorError), safe_open(file, "pt") as opened:
        return _VERSION_KEY in (opened.metadata() or {})
    return False


def _publish(draft: Path, folder: Path) -> None:
    """Whenever this is cut off, the folder holds no mixture of earlier and later shards."""
    # The index goes last, since readers start from it.
    paths = sorted(draft.iterdir(), key=lambda path: path.name == INDEX_FILE)
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    is_one_file = (draft / WEIGHTS_FILE).exists()
    for path in weight_files(folder):
        if not (is_one_file and path.name == WEIGHTS_FILE):
            path.unlink()
    for path in paths:
        path.replace(folder / path.name)
    sync(folder)


def _write(weights: Weights, folder: Path) -> None:
    model: Any = weights.module
    pretrained = model in pretrained_modules(model)
    # Hugging Face ties these again as it loads. Otherwise, `load_state_dict` wants every name.
    tied = getattr(model, "all_tied_weights_keys", {}) if pretrained else {}
    firsts = {n: first for n, first in weights.aliases.items() if n not in tied or n == first}
    shards = list(_shards(firsts, weights.entries))
    files, total_bytes = {}, 0
    for number, names in enumerate(shards, start=1):
        file = (
            f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else WEIGHTS_FILE
        )
        whole = weights.whole({firsts[name] for name in names})
        tensors = {name: whole[firsts[name]] for name in names}
        tensors = reverted(model, tensors) if pretrained else tensors
        _save(tensors, folder / file)
        files.update(dict.fromkeys(tensors, file))
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        del whole, tensors
    if shards[1:]:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=1))
    if pretrained:
        _save_settings(model, folder)


def _shards(firsts: dict[str, str], entries: dict[str, Tensor]) -> Iterator[list[str]]:
    """A layer stays in one file, since a conversion may need several of its tensors."""
    shard: list[str] = []
    held = 0
    for _, names in itertools.groupby(firsts, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        layer = list(names)
        nbytes = sum(entries[firsts[name]].nbytes for name in layer)
        if shard and held + nbytes > SHARD_BYTES:
            yield shard
            shard, held = [], 0
        shard, held = shard + layer, held + nbytes
    yield shard


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    own, addresses = {}, set()
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        own[name] = (tensor.clone() if address in addresses else tensor).contiguous()
        addresses.add(address)
    path.touch()
    mode = path.stat().st_mode  # the library would let only the owner read it
    save_file(own, path, metadata={"format": "pt", _VERSION_KEY: _VERSION})
    path.chmod(mode)


def _save_settings(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # The library loads some settings that it then refuses to save.
        with contextlib.suppress(ValueError):
            model.generation_config.save_pretrained(folder)
