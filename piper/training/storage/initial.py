"""The values that a model starts from, also where it is on the meta device.

A module may initialise the tensors of any module below it. So the model is initialised a part at a
time: that part of a twin is given memory, and the rules of its modules and of all their parents
run.
"""

import zlib
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from piper.capture.huggingface import pretrained_modules
from piper.errors import InputError, cause_of
from piper.training.storage.constructors import (
    RULES,
    constructor_initialises,
    has_rule,
    is_users,
    never_initialised,
)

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
    skipped = {id(p) for outer in pretrained_modules(model) for p in never_initialised(outer)}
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
        self._weights = dict(model.named_parameters())
        twins = {module: object.__new__(type(module)) for module in model.modules()}
        for module, twin in twins.items():
            vars(twin).update(vars(module))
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
        firsts: dict[int, tuple[str, str]] = {}
        self._ties = [
            ((path, key), firsts[id(tensor)])
            for path, module in self._originals.items()
            for key, tensor in module._parameters.items()
            if tensor is not None and twins[module] not in self._homes
            if firsts.setdefault(id(tensor), (path, key)) != (path, key)
        ]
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
        elif self._twins[path] not in self._homes and self._is_lost(
            path, changes > max(made._version, 1)
        ):
            fault = "what a constructor did to it is lost. Do that in a reset_parameters method"
        else:
            return
        raise InputError(
            f"{name} is on the meta device, and {fault}, or build the model with real weights."
        )

    def _is_lost(self, path: str, has_more_changes: bool) -> bool:
        """Whether only a constructor initialises the module. One with a rule is taken at its
        word."""
        names = path.split(".")
        around = (self._originals[".".join(names[:depth])] for depth in range(len(names) + 1))
        users = [module for module in around if is_users(module)]
        if any(has_rule(module) for module in users):
            return False
        return has_more_changes or any(map(constructor_initialises, users))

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
        versions = {name: weight._version for name, weight in self._weights.items()}
        for path in part.paths:
            self._reset(path, path)
        parent = part.root
        while parent:
            parent = parent.rpartition(".")[0]
            self._reset(parent, f"{parent} {part.root}")
        for name in (n for n, weight in self._weights.items() if weight._version != versions[n]):
            raise InputError(
                f"{name} is initialised through a list or a closure, which Piper cannot follow on "
                "the meta device. Reach it through the module's children, or use real weights."
            )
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
        # A module's own rule is for a tensor that its parent then replaces.
        for (home, key), (first_home, first) in self._ties:
            shared: Any = self._twins[first_home]._parameters[first]
            spare = nn.Parameter(torch.empty_like(shared, device="meta"))
            self._twins[home]._parameters[key] = spare if home == path != first_home else shared
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {label}".encode()))
            try:
                for name in RULES:
                    getattr(twin, name, lambda: None)()
                if twin in self._homes:
                    self._homes[twin]._init_weights(twin)  # type: ignore[operator]
            except Exception as error:
                raise InputError(
                    f"{path or 'The model'} cannot be initialised a part at a time: "
                    f"{cause_of(error)}. Build the model with real weights, or name a file of them."
                ) from error
