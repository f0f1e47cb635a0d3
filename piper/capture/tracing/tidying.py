"""Rewrites and refusals on Dynamo's graph, before it is cut."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from piper.capture.failures import check_types, place_of
from piper.capture.tracing.cutting import example
from piper.capture.tracing.functions import TracedFunction
from piper.errors import InputError


def tidy(module: fx.GraphModule) -> None:
    while nodes := [n for n in module.graph.nodes if str(n.target) == "tag_activation_checkpoint"]:
        for node in nodes:
            _inline_checkpoint(module, node)
    for node in module.graph.nodes:
        # torch 2.11 turns a gradient hook into such a function.
        is_hook = "register_hook" in (node.meta.get("stack_trace") or "")
        if str(node.target) == "autograd_function_apply" and not is_hook:
            _take_halves(module, node)
        _refuse_unsupported(node)


def _take_halves(module: fx.GraphModule, node: fx.Node) -> None:
    """Give the node of a `torch.autograd.Function` a target that holds both its graphs."""
    arguments: Any = node.args
    halves = [half.meta.get("body") or getattr(module, half.target) for half in arguments[:2]]
    if node.kwargs.get("dirty_idx"):
        raise InputError(
            f"The model's torch.autograd.Function changes its input in place ({place_of(node)}). "
            "Let it return a new tensor, without mark_dirty."
        )
    for half in halves:
        check_types(half.graph)
        tidy(half)
        for inner in half.graph.nodes:
            inner.meta["frozen"] = False
    made, _ = halves[0].graph.output_node().args[0]
    results = fx.node.map_arg(made if isinstance(made, tuple | list) else (made,), example)
    fixed: Any = node.kwargs["non_differentiable_idx"]
    inputs = fx.node.map_arg(arguments[2:], example)
    node.target = TracedFunction(  # type: ignore[assignment]
        halves[0].graph,
        halves[1].graph,
        tuple(at for at, x in enumerate(inputs) if getattr(x, "requires_grad", False)),
        tuple(at for at, x in enumerate(results) if _is_real(x) and at not in fixed),
    )
    node.args, node.kwargs = arguments[2:], {}
    for half in arguments[:2]:
        if not half.users:
            module.graph.erase_node(half)


def _is_real(value: Any) -> bool:
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def _inline_checkpoint(module: fx.GraphModule, node: fx.Node) -> None:
    """Undo `torch.utils.checkpoint`: the strategy decides what is recomputed."""
    arguments: Any = node.args
    body_node = arguments[0]
    body = body_node.meta.get("body") or getattr(module, body_node.target)
    placeholders = body.graph.find_nodes(op="placeholder")
    for inner in body.graph.find_nodes(op="get_attr"):
        inner.meta["body"] = getattr(body, inner.target)
    with module.graph.inserting_before(node):
        results: Any = module.graph.graph_copy(
            body.graph, dict(zip(placeholders, arguments[1:], strict=True))
        )
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])
        module.graph.erase_node(user)
    module.graph.erase_node(node)
    if not body_node.users:
        module.graph.erase_node(body_node)


def _refuse_unsupported(node: fx.Node) -> None:
    target = str(node.target)
    if "autograd_function_apply" in target.lower() or "AutogradFunctionApply" in target:
        what, fix = "a gradient hook", "Write it as a torch.autograd.Function."
    elif isinstance(node.target, torch._ops.HigherOrderOperator):
        what, fix = f"the higher-order op {target}", "Write it with plain tensor ops."
    elif "_vmap_increment_nesting" in target or "_grad_increment_nesting" in target:
        what, fix = "a transform such as torch.vmap", "Write it with plain tensor ops."
    elif target == "register_hook" or "register_hook" in getattr(node.target, "__name__", ""):
        what, fix = "a gradient hook", "Write it as a torch.autograd.Function."
    elif node.op != "output" and _depends_on_data(example(node)):
        what = "a size or number that depends on a tensor's values"
        fix = "Keep shapes fixed, for example by masking with torch.where."
    else:
        return
    raise InputError(f"The model uses {what} ({place_of(node)}), which Piper cannot capture. {fix}")


def _depends_on_data(value: Any) -> bool:
    symbolic = isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return symbolic and bool(free_unbacked_symbols(value))


_AUGMENTED = {
    getattr(operator, f"i{name}") for name in ["add", "sub", "mul", "truediv", "pow", "and", "or"]
}


def _mutates(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    in_place = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    return in_place or node.target in _AUGMENTED or node.target is operator.setitem


def changes_in_place(node: fx.Node) -> Any:
    """The example of the tensor that `node` changes in place, if any."""
    first = node.args[0] if node.args else None
    return example(first) if _mutates(node) and isinstance(first, fx.Node) else None


def call(node: fx.Node, target: Any, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)
