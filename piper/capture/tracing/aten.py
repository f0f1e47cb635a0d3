"""Turn the nodes of one chunk into a functional graph of ATen ops, symbolic in the batch size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.printers import PythonPrinter

from piper.capture.failures import place_of
from piper.capture.patterns import recognised
from piper.capture.recorder import Recorder
from piper.capture.tracing import substitutes
from piper.capture.tracing.cutting import example, is_number
from piper.capture.tracing.functions import TracedFunction
from piper.capture.tracing.tidying import call, changes_in_place
from piper.errors import InputError, cause_of
from piper.ir.kernels.graph import Graph, Op, Spec, Sym, ancestors

_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_SAMPLES = sympy.Symbol("b", integer=True, positive=True)


@dataclass(frozen=True)
class Lowered:
    """After its own outputs, `graph` returns the new contents of the inputs in `mutated`."""

    graph: Graph
    mutated: tuple[int, ...]


def abstract(number: Any) -> Any:
    """A symbolic number as an expression in `b`: every free size is the batch size."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return expression(number.node.expr)
    return number


def expression(expr: Any) -> Any:
    sym = Sym(PythonPrinter().doprint(expr.xreplace(dict.fromkeys(expr.free_symbols, _SAMPLES))))
    return sym if expr.free_symbols else sym.bind()


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(map(abstract, tensor.shape)), tensor.dtype)


def lower(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node], fuses: bool
) -> Lowered:
    """The ATen graph of one chunk. With `fuses`, known patterns become Piper's fused ops."""
    if not inputs and not outputs:
        return Lowered(Graph((), (), (), {}), ())

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        values = dict(zip(inputs, tensors, strict=True))
        for node in nodes:
            values[node] = _run(node, values)
            if not all(size.node.expr.free_symbols for size in symbolic):
                raise InputError(
                    f"The op at {place_of(node)} works for one batch size only. Use another."
                )
        return [values[node] for node in outputs]

    recorder = _ForwardRecorder(len(inputs))
    tensors = [example(n) for n in (*inputs, *nodes) if isinstance(example(n), torch.Tensor)]
    sizes = [size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)]
    symbolic = [size for size in sizes if size.node.expr.free_symbols][:2]
    # Only the Python dispatcher's shape rules keep the batch size symbolic.
    with tensors[0].fake_mode, torch.no_grad(), enable_python_dispatcher():
        fresh = [torch.empty(example(node).shape, dtype=example(node).dtype) for node in inputs]
        given = tuple(map(recorder.add, fresh))
        with recorder:
            results = torch.func.functionalize(run)(*fresh)
    values = (*map(recorder.value_of, results), *recorder.mutated.values())
    graph = Graph(given, _seeded(ancestors(recorder.ops, values)), values, recorder.specs)
    learnt = (v for v, node in zip(given, inputs, strict=True) if example(node).requires_grad)
    return Lowered(
        recognised(graph, frozenset(learnt)) if fuses else graph, tuple(recorder.mutated)
    )


def _run(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = _arguments(node, values)
    try:
        if node.meta["frozen"] and getattr(changes_in_place(node), "requires_grad", False):
            raise InputError("under no_grad, it changes a tensor that has a gradient")
        if isinstance(node.target, TracedFunction):
            result = node.target.apply(args, _run_half)
        elif node.target is F.multi_head_attention_forward:
            with substitutes.inside_functional(_learns(node.kwargs.get("attn_mask"))):
                result = call(node, node.target, args, kwargs)
        else:
            result = call(node, _target(node), args, kwargs)
    except Exception as error:
        cause = cause_of(error)
        raise InputError(f"Cannot capture the model at {place_of(node)}: {cause}.") from error
    # The graph is differentiated later, and must then stop where the model's own gradient does.
    if node.meta["frozen"] or "_get_data_attr" in str(node.target):
        return tree_map_only(torch.Tensor, torch.Tensor.detach, result)
    return result


def _run_half(graph: fx.Graph, arguments: Sequence[Any]) -> Any:
    values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in graph.nodes:
        switches = getattr(node.target, "__name__", "") in _SWITCHES
        if node.op not in ("placeholder", "output") and not is_number(node) and not switches:
            values[node] = _run(node, values)
    return _arguments(graph.output_node(), values)[0][0]


def _arguments(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    return fx.node.map_arg(
        (node.args, node.kwargs), lambda n: example(n) if is_number(n) else values[n]
    )


def _target(node: fx.Node) -> Any:
    if node.target is F.scaled_dot_product_attention:
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        if _learns(mask) or example(node).dim() > 4:
            return substitutes.plain_attention
    return substitutes.SUBSTITUTES.get(node.target, node.target)


def _learns(mask: Any) -> bool:
    return isinstance(mask, fx.Node) and bool(example(mask).requires_grad)


class _ForwardRecorder(Recorder):
    """Functionalization ends by copying new contents into the inputs that were changed."""

    def __init__(self, inputs: int) -> None:
        super().__init__(abstract)
        self._inputs = inputs
        self.mutated: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and self.value_of(args[0]) < self._inputs:
            self.mutated[self.value_of(args[0])] = self.value_of(args[1])
            return args[0]
        if func is torch.ops.aten.copy.default:  # it has no derivative
            spread = self.record(torch.ops.aten.expand.default, (args[1], args[0].shape), {})
            options = {"dtype": args[0].dtype, "memory_format": torch.contiguous_format}
            return self.record(torch.ops.aten._to_copy.default, (spread,), options)
        return super().__torch_dispatch__(func, types, args, kwargs)


def _seeded(ops: list[Op]) -> tuple[Op, ...]:
    return tuple(replace(op, seed=at) if op.traits.random else op for at, op in enumerate(ops))
