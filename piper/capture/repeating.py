"""Capture a deep stack of equal layers from its first few: Dynamo's time grows with depth."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor, nn

from piper.ir.model import BiasUpdate, Chunk, Model

# The first of a kind may start a running total, and the last two must be traced alike.
_TRACED = 3
# A layer of transformers knows its place, which it needs only for the cache.
_NUMBER = "layer_idx"
_PLAIN = (bool, int, float, str, type(None))


def capture_stack(module: nn.Module, path: str, capture: Callable[[], Model]) -> Model:
    """Capture a model that calls the layers at `path` in turn, tracing only a few equal ones."""
    layers: nn.ModuleList = module.get_submodule(path)  # type: ignore[assignment]
    callers = (module, module.get_submodule(path.rpartition(".")[0]))
    hooked = any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in callers)
    kinds = [_kind(layer) for layer in layers]
    alike = len(list(itertools.takewhile(kinds[-1].__eq__, reversed(kinds))))
    if alike <= _TRACED or hooked or _shares_tensors(module, layers):
        return capture()
    last = len(layers) - alike + _TRACED - 1
    with _shortened(layers, last + 1):
        model = capture()
    return _repeated(model, path, last, alike - _TRACED) or capture()


def _kind(layer: nn.Module) -> object:
    """Equal for layers that trace alike. Attributes that are not plain values go by identity, and
    so do tensors that are not registered, since their contents are captured."""
    registered = {*map(id, _tensors(layer))}

    def described(value: object) -> object:
        if isinstance(value, Tensor) and id(value) in registered:
            return value.shape, value.dtype, value.requires_grad
        if isinstance(value, dict):
            return tuple((key, described(item)) for key, item in value.items() if key != _NUMBER)
        if isinstance(value, nn.Module):
            # peft's layers keep the arguments that they were built with, their path among them.
            spent = {"kwargs": None} if type(value).__module__.startswith("peft.") else {}
            return type(value), described(vars(value) | spent)
        if isinstance(value, set | tuple | list):
            return tuple(map(described, value))
        return value if isinstance(value, _PLAIN) else id(value)

    return described(layer)


def _tensors(module: nn.Module) -> list[Tensor]:
    """A tensor that is registered twice is listed twice."""
    kinds = (module.named_parameters, module.named_buffers)
    return [tensor for named in kinds for _, tensor in named(remove_duplicate=False)]


def _shares_tensors(module: nn.Module, layers: nn.ModuleList) -> bool:
    places = Counter(map(id, _tensors(module)))
    return any(places[id(tensor)] > 1 for tensor in _tensors(layers))


@contextlib.contextmanager
def _shortened(layers: nn.ModuleList, count: int) -> Iterator[None]:
    rest = list(layers[count:])
    del layers[count:]
    try:
        yield
    finally:
        layers.extend(rest)


def _repeated(model: Model, path: str, last: int, copies: int) -> Model | None:
    """`model` with more of layer `last`, each following it as it follows the layer before."""
    before, layer = ([c for c in model.chunks if c.tag("LAYER") == at] for at in (last - 1, last))
    if not layer or [c.graph for c in before] != [c.graph for c in layer]:
        return None
    outside = (name for c in model.chunks if c.tag("LAYER") is None for name in c.inputs)
    if any(name.startswith(f"{path}.") for name in outside):
        return None
    pairs = list(zip(before, layer, strict=True))
    successor = {a: b for old, new in pairs for a, b in zip(old.outputs, new.outputs, strict=True)}
    strides = {tag: at - (old.tag(tag) or 0) for old, new in pairs for tag, at in new.tags}
    prefix = f"{path}.{last}"
    end = model.chunks.index(layer[-1]) + 1

    def renamed(name: str, copy: int) -> str:
        if name in successor:
            name, copy = successor[name], copy - 1
        if name in made:
            return f"{name}+{copy}" if copy else name
        inside = name == prefix or name.startswith(f"{prefix}.")
        return f"{path}.{last + copy}{name.removeprefix(prefix)}" if inside else name

    def moved(chunk: Chunk, copy: int) -> Chunk:
        return replace(
            chunk,
            inputs=tuple(renamed(name, copy) for name in chunk.inputs),
            outputs=tuple(renamed(name, copy) for name in chunk.outputs),
            tags=tuple((tag, at + copy * strides.get(tag, 0)) for tag, at in chunk.tags),
            module=renamed(chunk.module, copy),
        )

    made = set(successor.values())
    numbers = range(1, copies + 1)
    added = [moved(chunk, copy) for copy in numbers for chunk in layer]
    own = [name for name in model.sources if name.startswith(f"{prefix}.")]
    sources = {renamed(name, copy): model.sources[name] for copy in numbers for name in own}
    flowing = model.differentiable & {*own, *made}
    updates = [
        BiasUpdate(renamed(update.buffer, copy), renamed(update.counts, copy), update.rate)
        for copy in numbers
        for update in model.bias_updates
        if update.buffer in own
    ]
    return replace(
        model,
        chunks=(*model.chunks[:end], *added, *(moved(c, copies) for c in model.chunks[end:])),
        sources={**model.sources, **sources},
        differentiable=model.differentiable | {renamed(n, c) for c in numbers for n in flowing},
        bias_updates=(*model.bias_updates, *updates),
    )
