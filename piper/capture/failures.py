"""Say where in the user's source a capture failed, and why."""

import contextlib
import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping

import torch
from torch import fx

from piper.errors import InputError, PiperError, cause_of

# Names of Python functions: this check comes before they are turned into ATen ops.
_MATMUL_CALLS = re.compile(r"linear|matmul|b?mm|addmm|baddbmm|conv(_transpose)?[123]d")
_CASTS = ("to", "type_as")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn Dynamo's long reports into one message."""
    # Fake tensors log a traceback of their own before they raise.
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch._dynamo.config.patch(suppress_errors=False):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        inner = getattr(error, "inner_exception", error)
        if isinstance(inner, PiperError):
            raise inner from None
        raise InputError(_explanation(error)) from error
    finally:
        logging.disable(disabled)


def _explanation(error: Exception) -> str:
    text = str(error).strip() or type(error).__name__
    first = text.splitlines()[0]
    place = _place(getattr(error, "real_stack", None) or [])
    if type(error).__name__ == "ConstraintViolationError":
        return ("The model works for one batch size only, so it cannot be split into microbatches. "
                "Take the size from the input (x.shape[0]) instead of fixing it.")  # fmt: skip
    raised = re.search(r"raised exception (.*)|: got (\w+\(.*)", text)
    if raised:
        cause = raised[1] or raised[2]
        return (
            f"The model fails on this batch{place}\n  {cause[:400]}\n"
            "Check that it runs in plain PyTorch."
        )
    return (
        f"The model has a graph break{place}\n  {first[:400]}\n"
        "Piper needs the forward pass as one graph: remove that call or branch, until "
        "torch.compile(model, fullgraph=True) accepts it."
    )


def _place(stack: list[traceback.FrameSummary]) -> str:
    own = re.compile(r"[/\\](torch|piper[/\\](capture|subject))\b")
    frames = [frame for frame in stack if not own.search(frame.filename)]
    if not frames:
        return ":"
    return f" at {frames[-1].filename}, line {frames[-1].lineno}:\n  {frames[-1].line}"


def check_types(graph: fx.Graph) -> None:
    """Refuse autocast, and matmuls of mixed types, which only fake tensors let through."""
    for node in graph.nodes:
        name = getattr(node.target, "__name__", str(node.target))
        if name == "_enter_autocast" and (len(node.args) < 3 or node.args[2]):
            raise InputError(
                f"The model uses torch.autocast ({place_of(node)}). Remove it and pass "
                'compute_dtype=torch.bfloat16, or set dtype = "bf16" in the job file.'
            )
        if _MATMUL_CALLS.fullmatch(name):
            operands = [source.meta.get("example_value") for source in node.all_input_nodes]
            types = {
                t.dtype for t in operands if isinstance(t, torch.Tensor) and t.is_floating_point()
            }
            if len(types) > 1:
                raise InputError(
                    f"The model multiplies {' with '.join(sorted(map(str, types)))} at "
                    f"{place_of(node)}. Give the batch the type of the model's weights."
                )


def refuse_rounded_angles(
    buffer: fx.Node, name: str, sources: Mapping[fx.Node, tuple[str, str]]
) -> None:
    """A position multiplies a frequency's rounding error, until the angle means nothing."""
    reached = {buffer}
    # What comes from weights or from numbers in the batch is no position, and is rounded anyway.
    features = {
        node
        for node, (kind, _) in sources.items()
        if kind != "buffer" and node.meta["example_value"].is_floating_point()
    }
    for node in buffer.graph.nodes:
        operands = node.all_input_nodes
        is_tensor = isinstance(node.meta.get("example_value"), torch.Tensor)
        if is_tensor and not features.isdisjoint(
            operands[:1] if node.target in _CASTS else operands
        ):
            features.add(node)
        if reached.isdisjoint(operands) or node in features:
            continue
        reached.add(node)
        if getattr(node.target, "__name__", node.target) in ("sin", "cos", "polar"):
            raise InputError(
                f"In a narrower type the model runs only if {name} is rounded too, which would "
                f"spoil the angles at {place_of(node)}. Cast their sines and cosines with "
                ".to(x.dtype)."
            )


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Whatever fails inside is an `InputError`, and leaves PyTorch's dispatcher as it was."""
    functorch = torch._C._functorch
    depth = functorch.get_dynamic_layer_stack_depth()
    try:
        with torch._C._PreserveDispatchKeyGuard(), torch.set_grad_enabled(torch.is_grad_enabled()):
            try:
                yield
            finally:
                functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
    except PiperError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot capture the model: {cause_of(error)[:400]}. Write the part that does this "
            "with plain, out-of-place tensor ops."
        ) from error


def place_of(node: fx.Node) -> str:
    """Where the model's source made `node`, for messages."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]", frame[0])]
    return f"{frames[-1][0]}, line {frames[-1][1]}" if frames else node.name
