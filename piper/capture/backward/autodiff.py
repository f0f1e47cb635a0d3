"""Differentiate a graph: run it under autograd on the meta device, and record both passes."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from piper.capture.backward.narrow import NARROW_MM, narrow_mm
from piper.capture.backward.replay import Values, replay
from piper.capture.recorder import VIEW, Recorder
from piper.errors import InputError
from piper.ir.kernels.graph import CONTEXT_RANK, RANK, Graph, Op, Spec, Sym, ancestors
from piper.ir.kernels.traits import overload

# Numbers that the worker binds are traced as primes that no real size is a multiple of.
STAND_IN_ROWS = 1_000_003
STAND_IN_CONTEXT_RANK = 1_000_037
_STAND_IN_RANKS = {1_000_033: RANK, STAND_IN_CONTEXT_RANK: CONTEXT_RANK}
_SYMBOLS = {"n": STAND_IN_ROWS} | {sym.expr: prime for prime, sym in _STAND_IN_RANKS.items()}


@dataclass(frozen=True)
class Joint:
    """Forward and backward as one list of ops. A gradient that does not exist is None."""

    ops: tuple[Op, ...]
    specs: dict[int, Spec]
    bases: dict[int, int]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    output_grads: tuple[int | None, ...]
    input_grads: tuple[int | None, ...]


def differentiate(
    graph: Graph, wanted: tuple[bool, ...], given: tuple[bool, ...], borrowed: frozenset[int]
) -> Joint:
    """The gradients of the `wanted` inputs, from those of the `given` outputs.

    No output is a view of an input whose position is in `borrowed`: that memory may be taken away.
    """
    recorder = _JointRecorder()
    with torch.enable_grad(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        tensors = _inputs(graph, wanted)
        inputs = tuple(map(recorder.add, tensors))
        with recorder:
            results = replay(graph, tensors, recorder.call)
            results = [t.clone() if recorder.root_of(t) in borrowed else t for t in results]
        seeds = [
            torch.empty(result.shape, dtype=result.dtype, device="meta") if give else None
            for result, give in zip(results, given, strict=True)
        ]
        output_grads = tuple(None if seed is None else recorder.add(seed) for seed in seeds)
        with recorder:
            grads = _gradients(tensors, results, seeds)
    input_grads = tuple(None if grad is None else recorder.value_of(grad) for grad in grads)
    outputs = tuple(map(recorder.value_of, results))
    ops = tuple(recorder.ops)
    return Joint(ops, recorder.specs, recorder.bases, inputs, outputs, output_grads, input_grads)


@functools.lru_cache(maxsize=2048)
def with_gradients(graph: Graph, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
    """Which outputs have a gradient, if the `wanted` inputs do."""
    with torch.enable_grad(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        recorder, tensors = _JointRecorder(), _inputs(graph, wanted)
        for tensor in tensors:
            recorder.add(tensor)
        with recorder:
            return tuple(result.requires_grad for result in replay(graph, tensors, recorder.call))


@functools.lru_cache(maxsize=4096)
def recorded(function: Callable[..., Any], specs: tuple[Spec, ...], *options: Hashable) -> Graph:
    """The graph of `function(*options, *tensors)`, which returns one tensor or several."""
    recorder, tensors = _JointRecorder(), [spec.on_meta(STAND_IN_ROWS) for spec in specs]
    inputs = tuple(map(recorder.add, tensors))
    with recorder:
        made = function(*options, *tensors)
    outputs = tuple(map(recorder.value_of, [made] if torch.is_tensor(made) else made))
    return Graph(inputs, tuple(ancestors(recorder.ops, outputs)), outputs, recorder.specs)


def _inputs(graph: Graph, wanted: tuple[bool, ...]) -> list[torch.Tensor]:
    pairs = zip(graph.inputs, wanted, strict=True)
    return [graph.specs[v].on_meta(STAND_IN_ROWS).requires_grad_(want) for v, want in pairs]


def _gradients(
    inputs: list[torch.Tensor], results: list[torch.Tensor], seeds: list[torch.Tensor | None]
) -> list[torch.Tensor | None]:
    pairs = [(r, s) for r, s in zip(results, seeds, strict=True) if s is not None]
    if not all(result.requires_grad for result, _ in pairs):
        raise InputError("a gradient that the model has is lost once it is captured")
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    roots, cotangents = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, leaves, cotangents, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


class _JointRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__(self._symbolic)

    def _symbolic(self, number: Any) -> Any:
        if type(number) is not int or number < STAND_IN_ROWS:
            return number
        if number in _STAND_IN_RANKS:
            return _STAND_IN_RANKS[number]
        factor, rest = divmod(number, STAND_IN_ROWS)
        return number if rest else Sym("n" if factor == 1 else f"{factor}*n")

    def root_of(self, tensor: torch.Tensor) -> int:
        value = self.value_of(tensor)
        return self.bases.get(value, value)

    def record(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        # Autograd detaches what it saves. Past this point, that is the same tensor.
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            result = func(*args)
            self.bind(result, self.value_of(args[0]))
            return result
        return super().record(func, args, kwargs)

    def call(self, op: Op, values: Values) -> Any:
        # Inputs may be laid out otherwise than when they were captured.
        target = "aten.reshape.default" if op.target == VIEW else op.target
        func = narrow_mm if target == NARROW_MM else overload(target)
        args, kwargs = op.arguments(values, "meta", **_SYMBOLS)
        result = func(*args, **kwargs)
        if op.seed is not None:
            self._carry_seed(op)
        return result

    def _carry_seed(self, op: Op) -> None:
        if self.ops[-1].target != op.target:
            raise InputError(f"the random op {op.name} cannot be seeded")
        self.ops[-1] = replace(self.ops[-1], seed=op.seed, seed_by=op.seed_by)
