"""Find each of a model's tensors in safetensors files or a checkpoint, reading none of them."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from piper.capture.huggingface import pretrained_modules
from piper.errors import InputError, several
from piper.inputs.text import refuse_pointer
from piper.training.storage.adapters import (
    ADAPTER_FILE,
    CONFIG_FILE,
    Adapter,
    adapter_of,
    holds_adapter,
)
from piper.training.storage.blocks import FileBlock, Stored
from piper.training.storage.conversions import Converted, converted
from piper.training.storage.folders import checkpoints_in, is_checkpoint
from piper.training.storage.manifest import read_manifest

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"

Found = dict[str, Stored | Converted]

_GLIMPSE_BYTES = 256
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def first_names(model: nn.Module) -> dict[str, str]:
    """For each tensor in the state dict, the name under which plans know it."""
    firsts = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
    entries = model.state_dict(keep_vars=True)
    return {name: firsts[id(tensor)] for name, tensor in entries.items() if id(tensor) in firsts}


def find_weights(model: nn.Module, path: Path) -> Found:
    """Under first names. A tensor that either side lacks is refused or reported."""
    adapter = adapter_of(model)
    if holds_adapter(path):
        return _of_adapter(adapter, path)
    tensors = _tensors_at(path.absolute())
    if adapter is None or not tensors.keys().isdisjoint(adapter.keys.values()):
        return _matched(model, tensors, path)
    firsts = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
    with adapter.taken_out() as plain:
        entries, found = plain.state_dict(keep_vars=True), _matched(plain, tensors, path)
    return {firsts[id(entries[name])]: stored for name, stored in found.items()}


def _of_adapter(adapter: Adapter | None, folder: Path) -> Found:
    if adapter is None:
        raise InputError(
            f"{folder} holds an adapter, and the model has none. Give it LoRA layers like those in "
            f"{CONFIG_FILE} there, or merge the adapter first."
        )
    adapter.check_scaling(folder)
    tensors, entries = _tensors_in(folder / ADAPTER_FILE), adapter.module.state_dict()
    for key in sorted(tensors.keys() | adapter.keys.keys()):
        theirs = list(tensors[key].shape) if key in tensors else "missing"
        ours = list(entries[adapter.keys[key]].shape) if key in adapter.keys else "missing"
        if theirs != ours:
            raise InputError(
                f"{key} is {theirs} in {folder}, and {ours} here. Give the rank and the targets "
                f"of its {CONFIG_FILE}."
            )
    return {name: tensors[key] for key, name in adapter.keys.items()}


def _matched(model: nn.Module, tensors: dict[str, Stored], path: Path) -> Found:
    keyed: Mapping[str, Stored | Converted] = tensors
    if model in pretrained_modules(model):
        keyed = converted(model, tensors)
    entries, firsts, found, keys = model.state_dict(), first_names(model), Found(), {}
    for name, first in firsts.items():
        if name not in keyed:
            continue
        stored, own = keyed[name], entries[name]
        if stored.shape != own.shape:
            shapes = f"{list(stored.shape)}, but the model's is {list(own.shape)}"
            raise InputError(f"In {path}, {name} is {shapes}. They are another model's weights.")
        if own.is_floating_point() and not stored.dtype.is_floating_point:
            raise InputError(f"In {path}, {name} is quantised. Use weights that are not.")
        if first not in found:
            found[first], keys[first] = stored, name
        elif not found[first].whole().equal(stored.whole()):
            raise InputError(
                f"In {path}, {keys[first]} and {name} differ, but the model ties them. Untie them "
                "(tie_word_embeddings = false; for a preset, tied_embeddings), or use other "
                "weights."
            )
    parameters = dict(model.named_parameters())
    missing = [name for name in dict.fromkeys(firsts.values()) if name not in found]
    if blank := [n for n in missing if n in parameters and (parameters[n].is_meta or not found)]:
        raise InputError(
            f"{path} has no {_some(blank)}. Name weights that have them, or give those "
            "parameters real values, which they then keep."
        )
    report_unmatched(path, missing, _unused(model, keyed.keys() - firsts.keys()))
    return found


def report_unmatched(path: object, missing: list[str], unused: list[str]) -> None:
    if missing:
        warnings.warn(f"{path} has no {_some(missing)}. The model's own stay.", stacklevel=3)
    if unused:
        message = f"{path} has {_some(unused)}, for which the model has no place."
        warnings.warn(f"{message} They are left out.", stacklevel=3)


def _unused(model: nn.Module, keys: set[str]) -> list[str]:
    """Leave out buffers that the model makes for itself, and keys that it says it has given up."""
    given_up = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    keys = keys - dict(model.named_buffers()).keys()
    patterns = (r"\.inv_freq$", *given_up)
    return sorted(key for key in keys if not any(re.search(each, key) for each in patterns))


def fingerprint(found: Found) -> str | None:
    """Tells one set of weights from another wherever it lies, by the start of each tensor."""
    digest = hashlib.sha256()
    for _, tensor in sorted(found.items()):
        for block in tensor.blocks[:1] if isinstance(tensor, Stored) else ():
            digest.update(block.head(_GLIMPSE_BYTES))
    return digest.hexdigest()[:16] if found else None


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {several(len(names) - 1, 'other tensor')})" if names[1:] else "")


def _tensors_at(path: Path) -> dict[str, Stored]:
    if path.is_dir():
        for folder in [path] if is_checkpoint(path) else checkpoints_in(path):
            entries = read_manifest(folder).model
            tensors = {name: entry.stored(folder) for name, entry in entries.items()}
            for block in (block for stored in tensors.values() for block in stored.blocks):
                block.verify()
            return tensors
    tensors, homes = {}, dict[str, Path]()
    for file in _files_at(path):
        tensors |= (held := _tensors_in(file))
        for key in (key for key in held if homes.setdefault(key, file) != file):
            raise InputError(
                f"{homes[key]} and {file} both have {key}. Name one, or move one away."
            )
    return tensors


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        for name in (WEIGHTS_FILE, INDEX_FILE):
            if (path / name).exists():
                return _files_at(path / name)
        if files := sorted(path.glob("*.safetensors")):
            return files
        raise InputError(f"{path} has no .safetensors file and no checkpoint.")
    if path.suffix != ".json":
        return [path]
    try:
        names = sorted({*json.loads(path.read_bytes())["weight_map"].values()})
        files = [path.parent / name for name in names]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is no index of safetensors files: {error!r}.") from None
    if absent := [file.name for file in files if not file.exists()]:
        raise InputError(
            f"{path} lists {several(len(files), 'file')} of weights, and {len(absent)} are "
            f"missing, such as {absent[0]}. Finish the download. For fresh weights, remove the "
            "index."
        )
    return files


def _tensors_in(path: Path) -> dict[str, Stored]:
    try:
        refuse_pointer(path)
        with path.open("rb") as file, safe_open(path, "pt"):  # which checks the header
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise InputError(f"{path} is cut short, or is no safetensors file ({error}).") from None
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise InputError(f"In {path}, {key} is {entry['dtype']}. Use unquantised weights.")
        shape, dtype = tuple(entry["shape"]), _DTYPES[entry["dtype"]]
        start = 8 + length + entry["data_offsets"][0]
        tensors[key] = Stored(
            shape, dtype, (FileBlock(str(path), start, dtype, (0,) * len(shape), shape),)
        )
    return tensors
