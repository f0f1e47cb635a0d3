"""The values that a model starts from, also where it is on the meta device.

A module may initialise the tensors of any module below it. So the model is initialised a part at a
time: that part of a twin is given memory, and the rules of its modules and of all their parents
run.
"""

import copy
import zlib
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from piper.capture.huggingface import pretrained_modules
from piper.errors import InputError, cause_of

_PART_BYTES = 2**28


class _Part(NamedTuple):
    """The paths of modules that get memory together, each after its children."""

    root: str
    paths: list[str]


def initial_tensors(
    model: nn.Module, seed: int, names: Container[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter and buffer among `names`, under its first name. Those on the meta device
    follow from the seed and the model alone."""
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    wanted = {name: t for name, t in tensors.items() if names is None or name in names}
    # Hugging Face initialises nothing on the meta device, not even what was made elsewhere.
    inner = (module for outer in pretrained_modules(model) for module in outer.modules())
    siblings = ([*module.parameters(recurse=False)] for module in inner)
    skipped = {id(p) for some in siblings if any(p.is_meta for p in some) for p in some}
    blank = {name: t for name, t in wanted.items() if t.is_meta or id(t) in skipped}
    yield from ((name, t.detach()) for name, t in wanted.items() if name not in blank)
    if blank:
        yield from _Twin(model, seed).initialised([*blank])


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    slots = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in slots.items() if tensor is not None}


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class _Twin:
    """A copy of a model's modules, whose tensors are untied and on the meta device."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._seed, self._originals = seed, dict(model.named_modules())
        twins = {module: copy.copy(module) for module in model.modules()}
        for twin in twins.values():
            twin._modules = {name: twins.get(child) for name, child in twin._modules.items()}  # type: ignore[arg-type]
        self._twins = {path: twins[module] for path, module in self._originals.items()}
        self._children: dict[str, list[str]] = {path: [] for path in self._twins}
        for path in filter(None, self._twins):
            self._children[path.rpartition(".")[0]].append(path)
        pretrained = pretrained_modules(model)
        self._homes = {twins[m]: twins[outer] for outer in pretrained for m in outer.modules()}
        # Hugging Face initialises tied tensors apart, and then says which of them stays.
        self._stays = {
            _joined(path, dropped): _joined(path, kept)
            for path, module in self._originals.items()
            if module in pretrained
            for dropped, kept in getattr(module, "all_tied_weights_keys", {}).items()
        }
        self._fill([*self._twins], None)

    def initialised(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """A float that nothing sets stays NaN. Any other type differs between two blanks."""
        places = {name: self._stays.get(name, name).rpartition(".")[::2] for name in names}
        places = {
            n: p if p[0] in self._twins else n.rpartition(".")[::2] for n, p in places.items()
        }
        for part in self._parts(""):
            inside = {*part.paths}
            if not (slots := {name: at for name, at in places.items() if at[0] in inside}):
                continue
            made = again = self._made(part, slots, 0)
            if not all(tensor.is_floating_point() for tensor in made.values()):
                again = self._made(part, slots, 1)
            for name, tensor in made.items():
                self._check(name, *slots[name], tensor, again[name])
                yield name, tensor.detach()

    def _check(self, name: str, path: str, key: str, made: Tensor, again: Tensor) -> None:
        module = self._originals[path]
        # A tensor counts the changes made to it in place, also on the meta device.
        changes = _own_tensors(module)[key]._version
        if not (made == again).all():
            fault = f"nothing initialises it. Set it in {type(module).__name__}.reset_parameters"
        elif changes > max(made._version, 1) and self._twins[path] not in self._homes:
            fault = "what a constructor did to it is lost. Do that in a reset_parameters method"
        else:
            return
        raise InputError(
            f"{name} is on the meta device, and {fault}, or build the model with real weights."
        )

    def _parts(self, root: str) -> Iterator[_Part]:
        paths = [*self._below(root)]
        nbytes = sum(t.nbytes for path in paths for t in _own_tensors(self._twins[path]).values())
        if nbytes <= _PART_BYTES:
            yield _Part(root, paths)
        else:
            yield _Part(root, [root])
            for child in self._children[root]:
                yield from self._parts(child)

    def _below(self, root: str) -> Iterator[str]:
        for child in self._children[root]:
            yield from self._below(child)
        yield root

    def _made(self, part: _Part, slots: dict[str, tuple[str, str]], fill: int) -> dict[str, Tensor]:
        self._fill(part.paths, fill)
        for path in part.paths:
            self._reset(path, path)
        parent = part.root
        while parent:
            parent = parent.rpartition(".")[0]
            self._reset(parent, f"{parent} {part.root}")
        made = {name: _own_tensors(self._twins[path])[key] for name, (path, key) in slots.items()}
        self._fill(part.paths, None)
        return made

    def _fill(self, paths: list[str], fill: int | None) -> None:
        """Give these modules blank tensors or, without a `fill`, none that take memory."""

        def blank(tensor: Any) -> Any:
            if tensor is None or fill is None:
                return None if tensor is None else torch.empty_like(tensor, device="meta")
            if not tensor.is_meta:
                return tensor.detach().to("cpu", copy=True)
            value = torch.nan if tensor.is_floating_point() else fill
            return torch.full(tensor.shape, value, dtype=tensor.dtype, device="cpu")

        for path in paths:
            twin, original = self._twins[path], self._originals[path]
            twin._buffers = {name: blank(buffer) for name, buffer in original._buffers.items()}
            twin._parameters = {
                name: p if p is None else nn.Parameter(blank(p), p.requires_grad)
                for name, p in original._parameters.items()
            }

    def _reset(self, path: str, label: str) -> None:
        twin = self._twins[path]
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {label}".encode()))
            try:
                for name in ("reset_parameters", "_reset_parameters"):
                    getattr(twin, name, lambda: None)()
                if twin in self._homes:
                    self._homes[twin]._init_weights(twin)  # type: ignore[operator]
            except Exception as error:
                raise InputError(
                    f"{path or 'The model'} cannot be initialised a part at a time: "
                    f"{cause_of(error)}. Build the model with real weights, or name a file of them."
                ) from error
