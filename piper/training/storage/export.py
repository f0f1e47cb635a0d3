"""Write the trained model as safetensors, holding one file's tensors at a time."""

import contextlib
import copy
import itertools
import json
import os
import re
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor

from piper.capture.huggingface import pretrained_modules
from piper.errors import InputError, RunError
from piper.ir.kernels.precision import AnyDtype
from piper.training.storage.adapters import ADAPTER_FILE, CONFIG_FILE
from piper.training.storage.conversions import reverted
from piper.training.storage.folders import VERSION_KEY, is_ours, sync
from piper.training.storage.pretrained import INDEX_FILE, WEIGHTS_FILE, first_names
from piper.training.storage.weights import Weights

SHARD_BYTES = 2**31
_METADATA = {"format": "pt", VERSION_KEY: "1"}
_DRAFT_PREFIX = ".piper-export-"
_WEIGHT_FILES = r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
_SETTINGS_FILES = ("config.json", "generation_config.json")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(
    weights: Weights, folder: Path, dtype: AnyDtype | None = None, merge: bool = False
) -> None:
    """The folder's earlier weights are replaced only once all the new ones are written."""
    if dtype is not None and (dtype := _DTYPES.get(str(dtype), dtype)) not in (
        *_DTYPES.values(),
        torch.float64,
    ):
        raise InputError(f"dtype must be a type such as torch.bfloat16, not {dtype!r}.")
    if merge and not weights.adapter:
        raise InputError("The model has no adapter to merge, or trains other weights beside it.")
    if merge and weights.adapter:
        weights.adapter.check_merges()
    if not weights.adapter and any("peft_config" in vars(m) for m in weights.module.modules()):
        warnings.warn(
            "The model trains weights beside those of one adapter, so all of it is written, in a "
            "form that peft cannot open. List them in the adapter's modules_to_save.",
            stacklevel=4,
        )
    wanted = dtype if isinstance(dtype, torch.dtype) else None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(f"{_DRAFT_PREFIX}*"):
            shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=folder) as name:
            if weights.adapter and not merge:
                for file, content in adapter_files(weights, wanted).items():
                    Path(name, file).write_bytes(content)
            else:
                _write(weights, Path(name), wanted)
            _publish(Path(name), folder)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunError(f"Cannot write the weights to {folder}: {cause}.") from None


def adapter_files(weights: Weights, dtype: torch.dtype | None = None) -> dict[str, bytes]:
    """What `PeftModel.from_pretrained` reads, if the model has an adapter."""
    if not (adapter := weights.adapter):
        return {}
    whole = weights.whole({*adapter.keys.values()})
    tensors = {key: _cast(key, whole[name], dtype).clone() for key, name in adapter.keys.items()}
    return {CONFIG_FILE: adapter.settings.encode(), ADAPTER_FILE: save(tensors, _METADATA)}


def weight_files(folder: Path) -> list[Path]:
    """Those that an export to `folder` may replace, with the index first."""
    found = (path for path in folder.iterdir() if re.fullmatch(_WEIGHT_FILES, path.name))
    return sorted(found, key=lambda path: (path.name != INDEX_FILE, path))


def _publish(draft: Path, folder: Path) -> None:
    """Whenever this is cut off, the folder holds no mixture of earlier and later shards."""
    # The index goes last, since readers start from it.
    paths = sorted(draft.iterdir(), key=lambda path: path.name == INDEX_FILE)
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    # transformers would take an earlier adapter for the model, or put it on top of the new one.
    is_adapter, earlier = (draft / ADAPTER_FILE).exists(), weight_files(folder)
    has_own_model = any(is_ours(path) for path in earlier if path.name != ADAPTER_FILE)
    for path in earlier:
        if path.name == ADAPTER_FILE:
            if not is_adapter and is_ours(path):
                path.unlink()
                (folder / CONFIG_FILE).unlink(missing_ok=True)
        elif (has_own_model or not is_adapter) and not (
            path.name == WEIGHTS_FILE and (draft / WEIGHTS_FILE).exists()
        ):
            path.unlink()
    for name in _SETTINGS_FILES if is_adapter and has_own_model else ():
        (folder / name).unlink(missing_ok=True)
    for path in paths:
        path.replace(folder / path.name)
    sync(folder)


def _write(weights: Weights, folder: Path, dtype: torch.dtype | None) -> None:
    """An adapter is merged into the model, which by default gets the types that it came in."""
    adapter = weights.adapter
    beneath = adapter.taken_out if adapter else lambda: contextlib.nullcontext(weights.module)
    own = {id(tensor): name for name, tensor in weights.entries.items()}
    model: Any
    with beneath() as model:
        aliases, entries = first_names(model), model.state_dict(keep_vars=True)
        parameters = dict(model.named_parameters())
    dtypes = dict.fromkeys(parameters, dtype)
    if adapter and not dtype:
        dtypes = {name: weights.stored_dtypes[own[id(p)]] for name, p in parameters.items()}
    pretrained = model in pretrained_modules(model)
    # Hugging Face ties these again as it loads. Otherwise, `load_state_dict` wants every name.
    tied = getattr(model, "all_tied_weights_keys", {}) if pretrained else {}
    firsts = {n: first for n, first in aliases.items() if n not in tied or n == first}
    shards = list(_shards(firsts, entries))
    files, total_bytes = {}, 0
    for number, names in enumerate(shards, start=1):
        file = (
            f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else WEIGHTS_FILE
        )
        wanted = {firsts[name] for name in names}
        whole = adapter.merged(wanted, weights.whole) if adapter else weights.whole(wanted)
        tensors = {n: _cast(n, whole[firsts[n]], dtypes.get(firsts[n])) for n in names}
        with beneath():
            tensors = reverted(model, tensors) if pretrained else tensors
        _save(tensors, folder / file)
        files.update(dict.fromkeys(tensors, file))
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        del whole, tensors
    if shards[1:]:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=1))
    if pretrained:
        usual = Counter(filter(None, dtypes.values())).most_common(1)
        _save_settings(model, folder, usual[0][0] if usual else model.dtype)


def _cast(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point():
        return tensor
    if not (narrow := tensor.to(dtype)).isfinite().equal(tensor.isfinite()):
        raise RunError(f"{name} has values beyond the range of {dtype}. Export it in bf16.")
    return narrow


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
    save_file(own, path, metadata=_METADATA)
    path.chmod(mode)


def _save_settings(model: Any, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # The library loads some settings that it then refuses to save.
        with contextlib.suppress(ValueError):
            model.generation_config.save_pretrained(folder)
