"""Run a model through a torch.compile backend on fake tensors, and keep the graph."""

import contextlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from piper.capture.annotate import enter_scope, leave_scope, marking
from piper.capture.failures import check_types, explained, refuse_rounded_angles
from piper.capture.tracing.tagging import tagged
from piper.errors import InputError

Forward = Callable[[dict[str, torch.Tensor]], Any]


@dataclass(frozen=True)
class Trace:
    """Dynamo's graph, and the kind and name of each tensor that enters it."""

    module: fx.GraphModule
    sources: dict[fx.Node, tuple[str, str]]
    literals: dict[str, torch.Tensor]


class _Captured(BaseException):
    """Stops Dynamo once it has handed over the graph, before it replays Python side effects."""


def mark_loss(loss: torch.Tensor) -> None:
    """Marks the loss: Dynamo's graph may have other outputs."""


def trace(
    model: nn.Module,
    forward: Forward,
    inputs: Mapping[str, torch.Tensor],
    broadcast: frozenset[str],
    compute_dtype: torch.dtype | None,
) -> Trace:
    """Trace `forward`, which calls `model`. The model is left as it was.

    Under a `compute_dtype`, each input and buffer keeps its precision if the model runs that way:
    a target or a table of angles would suffer from rounding.
    """

    def traced(cast: Collection[str]) -> Trace:
        return _trace(model, forward, inputs, broadcast, _Fakes(compute_dtype, cast))

    floats = [name for name, tensor in inputs.items() if tensor.is_floating_point()]
    buffers = [_role(name) for name, b in model.named_buffers() if b.is_floating_point()]
    cast = [*dict.fromkeys([*buffers, *floats])] if compute_dtype else []
    for usual in dict.fromkeys([(), (*floats[:1],)]) if cast else ():
        with contextlib.suppress(InputError):
            return traced(usual)
    found = traced(cast)
    for spared in [*cast] if cast[1:] else ():
        with contextlib.suppress(InputError):
            found = traced([name for name in cast if name != spared])
            cast.remove(spared)
    for node, (kind, name) in found.sources.items():
        if kind == "buffer" and _role(name) in cast:
            refuse_rounded_angles(node, name, found.sources)
    return found


def _role(buffer: str) -> str:
    """The same buffer of every layer is cast alike, since each choice costs a trace."""
    return "buffer " + re.sub(r"(?<![^.])\d+(?![^.])", "*", buffer)


def _trace(
    model: nn.Module,
    forward: Forward,
    inputs: Mapping[str, torch.Tensor],
    broadcast: frozenset[str],
    fakes: "_Fakes",
) -> Trace:
    for marker in (enter_scope, leave_scope, mark_loss):
        torch.compiler.allow_in_graph(marker)
    batch = {name: fakes.input(name, value, name in broadcast) for name, value in inputs.items()}
    traces = []

    def backend(module: fx.GraphModule, examples: list[Any]) -> Any:
        traces.append(fakes.named(module, examples))
        return _stop

    def run(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = _loss_of(forward(batch))
        mark_loss(loss)
        return loss

    with (
        _importable(model),
        fakes.inside(model),
        tagged(model),
        marking(),
        torch.enable_grad(),
        explained(),
    ):
        # Dynamo keeps state in a function's code object and its globals, so both are new each time.
        fresh = types.FunctionType(run.__code__.replace(), {**globals()}, closure=run.__closure__)
        with contextlib.suppress(_Captured):
            torch.compile(fresh, backend=backend, fullgraph=True, dynamic=False)(batch)
    if not traces:
        raise InputError("torch.compile is switched off, so the model cannot be captured. Unset "
                         "TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE.")  # fmt: skip
    check_types(traces[0].module.graph)
    return traces[0]


@contextlib.contextmanager
def _importable(model: nn.Module) -> Iterator[None]:
    """Dynamo imports a function's module by name, which fails for a file that was run by path."""
    added = []
    for module in model.modules():
        names = getattr(inspect.unwrap(type(module).forward), "__globals__", {})
        if (name := names.get("__name__")) and name not in sys.modules:
            sys.modules[name] = types.ModuleType(name)
            vars(sys.modules[name]).update(names)
            added.append(name)
    try:
        yield
    finally:
        for name in added:
            del sys.modules[name]
        # Dynamo also remembers what it imported, and the next file may go by the same name.
        if added and (cached := getattr(torch._dynamo.symbolic_convert, "_import_module", None)):
            getattr(cached, "cache_clear", lambda: None)()


def _stop(*_: Any) -> None:
    raise _Captured


def _loss_of(output: Any) -> Any:
    if isinstance(output, dict):
        return output.get("loss")
    return getattr(output, "loss", output)


class _Fakes:
    """Fake CPU stand-ins. Tracing on the meta device would bake that device into the graph."""

    def __init__(self, compute_dtype: torch.dtype | None, cast: Collection[str]) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._dtype, self._cast = compute_dtype, cast
        self._names: dict[int, tuple[str, str]] = {}

    def _like(self, tensor: torch.Tensor, shape: tuple[int, ...], cast: bool) -> torch.Tensor:
        dtype = self._dtype if cast and self._dtype and tensor.is_floating_point() else tensor.dtype
        with self._mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def input(self, name: str, tensor: torch.Tensor, whole: bool) -> torch.Tensor:
        # Dynamo takes a size of 1 for a constant.
        shape = tuple(tensor.shape) if whole else (max(len(tensor), 2), *tensor.shape[1:])
        fake = self._like(tensor, shape, name in self._cast)
        if not whole:
            torch._dynamo.mark_dynamic(fake, 0)
        self._names[id(fake)] = ("input", name)
        return fake

    @contextlib.contextmanager
    def inside(self, model: nn.Module) -> Iterator[None]:
        """Swap the model's parameters and buffers for stand-ins, keeping ties."""
        stand_ins: dict[int, torch.Tensor] = {}
        for name, parameter in model.named_parameters():
            if isinstance(parameter, nn.UninitializedParameter):
                raise InputError(f"Parameter {name} has no shape yet. Run the model once first.")
            fake = self._like(parameter, tuple(parameter.shape), cast=True)
            stand_ins[id(parameter)] = nn.Parameter(fake, parameter.requires_grad)
            self._names[id(parameter)] = ("parameter", name)
        for name, buffer in model.named_buffers():
            stand_ins[id(buffer)] = self._like(
                buffer, tuple(buffer.shape), _role(name) in self._cast
            )
            self._names[id(buffer)] = ("buffer", name)
        self._names.update({id(fake): self._names[real] for real, fake in stand_ins.items()})
        tables: list[dict[str, Any]] = [
            table for module in model.modules() for table in (module._parameters, module._buffers)
        ]
        originals = [dict(table) for table in tables]
        try:
            for table in tables:
                table.update({key: stand_ins.get(id(real)) for key, real in table.items()})
            yield
        finally:
            for table, original in zip(tables, originals, strict=True):
                table.update(original)

    def named(self, module: fx.GraphModule, examples: list[Any]) -> Trace:
        sources: dict[fx.Node, tuple[str, str]] = {}
        literals: dict[str, torch.Tensor] = {}
        for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
            if id(example) in self._names:
                sources[node] = self._names[id(example)]
            elif isinstance(example, torch.Tensor):
                _check_literal(node, example)
                name = f"<tensor {len(literals)}>"
                literals[name] = example.detach().cpu()
                sources[node] = ("buffer", name)
        return Trace(module, sources, literals)


def _check_literal(node: fx.Node, tensor: torch.Tensor) -> None:
    if "random_value" in node.name:
        raise InputError("The model draws from Python's random module, which a captured graph "
                         "would freeze. Draw with torch.rand instead.")  # fmt: skip
    if tensor.requires_grad or tensor.is_meta:
        raise InputError(f"The model uses a tensor that it does not register ({node.name}). Make "
                         "it an nn.Parameter, or pass it to register_buffer.")  # fmt: skip
