"""The values that a model starts from, also where it is on the meta device."""

import copy
import zlib
from collections.abc import Container, Iterator

import torch
from torch import Tensor, nn

from piper.capture.huggingface import pretrained_modules
from piper.errors import InputError


def initial_tensors(
    model: nn.Module, seed: int, names: Container[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter and buffer among `names`, under its first name. Those on the meta device are
    initialised one module at a time, from the seed and the module's name alone."""
    seen: set[int] = set()
    pretrained = pretrained_modules(model)
    homes = {inner: outer for outer in pretrained for inner in outer.modules()}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        own = {name: t for name, t in _own_tensors(module).items() if id(t) not in seen}
        seen.update(map(id, own.values()))
        own = {name: t for name, t in own.items() if names is None or prefix + name in names}
        if blank := [name for name, tensor in own.items() if tensor.is_meta]:
            home = homes.get(module, pretrained[0] if pretrained else None)
            own.update(_initialised(module, blank, path, seed, home))
        yield from ((prefix + name, tensor.detach()) for name, tensor in own.items())


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))


def _initialised(
    module: nn.Module, names: list[str], path: str, seed: int, pretrained: nn.Module | None
) -> dict[str, Tensor]:
    """A float that is left alone stays NaN.

    Any other type comes out differently from two blanks.
    """
    made = again = _reset(module, f"{seed} {path}", pretrained, 0)
    if not all(tensor.is_floating_point() for tensor in made.values()):
        again = _reset(module, f"{seed} {path}", pretrained, 1)
    for name in names:
        if not (made[name] == again[name]).all():
            raise InputError(
                f"{f'{path}.{name}'.lstrip('.')} is on the meta device, and nothing initialises "
                f"it. Set it in {type(module).__name__}.reset_parameters, or build the model with "
                "real weights."
            )
    return {name: made[name] for name in names}


def _reset(
    module: nn.Module, seed: str, pretrained: nn.Module | None, fill: int
) -> dict[str, Tensor]:
    def blank(tensor: Tensor) -> Tensor:
        return torch.full_like(
            tensor, torch.nan if tensor.is_floating_point() else fill, device="cpu"
        )

    twin = copy.copy(module)
    twin._parameters = {
        n: p if p is None else nn.Parameter(blank(p), False) for n, p in module._parameters.items()
    }
    twin._buffers = {n: b if b is None else blank(b) for n, b in module._buffers.items()}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(zlib.crc32(seed.encode()))
        for name in ("reset_parameters", "_reset_parameters"):
            getattr(twin, name, lambda: None)()
        if pretrained is not None:
            pretrained._init_weights(twin)  # type: ignore[operator]
    return _own_tensors(twin)
