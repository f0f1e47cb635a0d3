"""A worker's side of a checkpoint: it writes and reads only what it holds."""

import json
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from piper.errors import InputError, RunError
from piper.machine import free_memory_bytes
from piper.runtime.parts import Box, whole_box
from piper.runtime.state import State
from piper.training.storage.blocks import SHARING_ADVICE, Stored
from piper.training.storage.chunks import Written, write_boxes

# Keys of a parameter group that say how to compute, not what. They follow the device.
_LOCAL_KEYS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
# Torch keeps these scalars on the host, unless the optimizer is fused or capturable.
_HOST_SCALARS = ("step", "mu_product")
_SHARE_OF_FREE_MEMORY = 0.7


class Kept(NamedTuple):
    """What an optimizer keeps for one parameter, or under the name "" for none.

    When saving, `tensors` gives for each key whether it has one number for each element.
    """

    group: dict[str, Any]
    values: dict[str, Any]
    tensors: dict[str, Any]


class Saved(NamedTuple):
    written: dict[str, list[Written]]
    optimizer: str | None
    kept: dict[str, Kept]


def state_key(name: str, key: str) -> str:
    return ".".join(filter(None, ("optimizer.state", name, key)))


_saving: dict[Path, Future[Saved]] = {}


def save_share(state: State, path: Path, names: Collection[str], neighbours: int | None) -> None:
    """Write this device's share of the tensors `names`, and of the optimizer's state.

    If the host has room for so many `neighbours` to do likewise, a copy is written in the
    background.
    """
    boxes, kept = state.owned(names), {}
    for name, group, parameter, entries in _optimized(state):
        if name and not state.owns(name):
            continue
        stretch, kept[name] = state.stretches.get(name), Kept(_settings(group), {}, {})
        for key, value in entries.items():
            if not isinstance(value, Tensor):
                kept[name].values[key] = _plain(value, name, key)
                continue
            spread = kept[name].tensors[key] = bool(name) and value.shape == parameter.shape
            found = stretch.boxes(value.contiguous()) if stretch and spread else ()
            for box in found if spread else [whole_box(name, value)]:
                boxes.append(box._replace(name=state_key(name, key)))
    needed = sum(box.values.nbytes for box in boxes) * (neighbours or 0)
    copies = neighbours is not None and needed < _SHARE_OF_FREE_MEMORY * free_memory_bytes()
    if copies:
        boxes = [box._replace(values=box.values.detach().to("cpu", copy=True)) for box in boxes]
    thread = ThreadPoolExecutor(1)
    _saving.clear()
    _saving[path] = thread.submit(_written, path, boxes, _kind(state), kept)
    thread.shutdown(wait=not copies)


def is_saving(state: State, path: Path) -> bool:
    return not _saving[path].done()


def saved_share(state: State, path: Path) -> Saved:
    return _saving.pop(path).result()


def _written(path: Path, boxes: list[Box], optimizer: str | None, kept: dict[str, Kept]) -> Saved:
    try:
        return Saved(write_boxes(path, boxes) if boxes else {}, optimizer, kept)
    except OSError as error:
        advice = SHARING_ADVICE if isinstance(error, FileNotFoundError) else ""
        raise RunError(f"Cannot write {path}: {error.strerror}. {advice}".rstrip()) from None


def verify_share(
    state: State, weights: Mapping[str, Stored], kind: str, kept: Mapping[str, Kept], groups: bool
) -> None:
    """Refuse all that `load_share` could fail on, while nothing has changed yet."""
    if _kind(state) not in (None, kind):
        raise InputError(f"it holds the state of {kind}, but this optimizer is {_kind(state)}.")
    blocks = {block for box in state.held(weights) for block in weights[box.name].behind([box])}
    firsts: dict[int, str] = {}
    for name, group, parameter, _ in _optimized(state):
        if name not in kept:
            if name:
                raise InputError(f"{name} was not being trained when it was saved.")
            continue
        first = firsts.setdefault(id(group), name)
        if groups and kept[name].group != kept[first].group:
            raise InputError(f"{first} and {name} were in different groups of the optimizer.")
        for stored in kept[name].tensors.values():
            if _is_spread(state, name, stored):
                blocks.update(stored.behind(state.stretches[name].boxes(parameter.detach())))
            else:
                blocks.update(stored.blocks)
    for block in sorted(blocks, key=lambda block: block[:2]):
        block.verify()


def load_share(
    state: State, weights: Mapping[str, Stored], kept: Mapping[str, Kept], groups: bool
) -> None:
    """With `groups`, settings such as the learning rate are taken from the checkpoint too."""
    fill_share(state, weights)
    state.restart_optimizer()
    for name, group, parameter, entries in list(_optimized(state)):
        if name not in kept:
            continue
        if groups:
            _restore_settings(group, kept[name].group)
        entries.update(kept[name].values)
        for key, stored in kept[name].tensors.items():
            if _is_spread(state, name, stored):
                like_weight = name in weights and stored.dtype == weights[name].dtype
                dtype = (
                    parameter.dtype if like_weight and key not in _HOST_SCALARS else stored.dtype
                )
                tensor = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
                for box in state.stretches[name].boxes(tensor):
                    stored.fill(box)
            else:
                tensor = stored.whole()
            on_host = key in _HOST_SCALARS and not (group.get("fused") or group.get("capturable"))
            entries[key] = tensor.to("cpu" if on_host or not name else parameter.device)
        if not name and state.updater and state.updater.optimizer:
            loose: dict[Any, Any] = state.updater.optimizer.state
            loose.update(entries)


def fill_share(state: State, weights: Mapping[str, Stored]) -> None:
    for box in state.held(weights):
        weights[box.name].fill(box)


def _is_spread(state: State, name: str, stored: Stored) -> bool:
    return bool(name) and stored.shape == state.stretches[name].whole_shape


def _kind(state: State) -> str | None:
    optimizer = state.updater and state.updater.optimizer
    return type(optimizer).__name__ if optimizer else None


def _optimized(state: State) -> Iterator[tuple[str, dict[str, Any], Any, dict[str, Any]]]:
    """Each parameter's name, group, tensor and state; and last, the state of none of them."""
    if not (state.updater and (optimizer := state.updater.optimizer)):
        return
    names = {trained.parameter: trained.name for trained in state.updater.trained}
    for group in optimizer.param_groups:
        for parameter in filter(names.__contains__, group["params"]):
            yield names[parameter], group, parameter, optimizer.state[parameter]
    loose: dict[Any, Any] = optimizer.state
    yield "", {}, None, {key: value for key, value in loose.items() if isinstance(key, str)}


def _plain(value: Any, name: str, key: str) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        raise InputError(
            f"The optimizer keeps '{key}' of {name or 'its own'} as a {type(value).__name__}, "
            "which a checkpoint cannot hold. Keep tensors, numbers or text."
        ) from None


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Anything but numbers and text, such as a function, is left to the new optimizer."""

    def number(value: Any) -> Any:
        if isinstance(value, Tensor) and value.numel() == 1:
            return value.item()
        raise TypeError

    settings = {}
    for key in group.keys() - _LOCAL_KEYS:
        try:
            settings[key] = json.loads(json.dumps(group[key], default=number))
        except (TypeError, ValueError):
            continue
    return settings


def _restore_settings(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    def like(present: Any, saved: Any) -> Any:
        if isinstance(present, Tensor):
            return torch.full_like(present, saved)
        if isinstance(present, tuple) and isinstance(saved, list) and len(saved) == len(present):
            return tuple(map(like, present, saved))
        return saved

    group.update({key: like(group.get(key), saved) for key, saved in settings.items()})
