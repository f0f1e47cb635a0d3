"""Tags that a model gets from the names and shape of its modules."""

import contextlib
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from piper.capture.annotate import enter_scope, leave_scope

_ATTENTION = re.compile(r"(self_|cross_?|multihead_)?(attn|attention)")
_MLP = re.compile(r"mlp|ffn?|feed_?forward|moe|block_sparse_moe")
_EMBEDDING = re.compile(r"embed|embed_tokens|embed_in|wte|tok_embeddings|word_embeddings")
_HEAD = re.compile(r"lm_head|embed_out")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@contextlib.contextmanager
def tagged(model: nn.Module) -> Iterator[None]:
    """Wrap the modules that have a role, so that tracing marks their scopes."""
    layers = set(_layers(model) or filter(_has_parameters, model.children()))
    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            names = ("LAYER",) * (module in layers) + _roles(path.rpartition(".")[2], module)
            if names:
                stack.callback(_restore, module, vars(module).get("forward"))
                module.forward = functools.partial(_scoped, module.forward, names, path)
        yield


def _layers(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost containers of repeated blocks."""
    members = list(filter(_has_parameters, module.children()))
    if isinstance(module, _CONTAINERS) and members:
        repeats = max(Counter(map(type, members)).values()) > 1
        stacks = any(isinstance(member, nn.ModuleList | nn.ModuleDict) for member in members)
        if (repeats or isinstance(module, nn.ModuleList)) and not stacks:
            return members
    return [layer for member in members for layer in _layers(member)]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _roles(name: str, module: nn.Module) -> tuple[str, ...]:
    if _ATTENTION.fullmatch(name):
        return ("ATTN", "TP")
    if _MLP.fullmatch(name):
        return ("MLP",) if hasattr(module, "experts") else ("MLP", "TP")
    if name in ("shared_expert", "shared_experts"):
        return ("TP",)
    if name == "experts" and len(inspect.signature(module.forward).parameters) == 2:
        return ("EP", "TP")
    if _EMBEDDING.fullmatch(name) and isinstance(module, nn.Embedding):
        return ("EMBED", "TP")
    if _HEAD.fullmatch(name) and isinstance(module, nn.Linear):
        return ("HEAD", "TP")
    return ()


def _scoped(
    forward: Callable[..., Any], names: tuple[str, ...], path: str, /, *args: Any, **kwargs: Any
) -> Any:
    for name in names:
        enter_scope(name, path)
    result = forward(*args, **kwargs)
    for _ in names:
        leave_scope()
    return result


def _restore(module: nn.Module, own_forward: Callable[..., Any] | None) -> None:
    del module.forward
    if own_forward is not None:
        module.forward = own_forward
