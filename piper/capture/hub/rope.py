"""Rotary embeddings whose frequencies follow the length of the sequence.

transformers picks them in Python and writes them to a buffer. Here they are picked by tensor ops
and handed to the module's own forward pass.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def rope_forward(module: Any) -> Callable[..., Any] | None:
    """A forward pass for `module`, if it is such an embedding."""
    kinds = getattr(module, "rope_type", None)
    kinds = kinds if isinstance(kinds, dict) else {None: kinds}
    if type(module).__name__ == "PhimoeRotaryEmbedding" and kinds[None] != "default":
        frequencies, _ = module.rope_init_fn(module.config)
        return functools.partial(_phimoe, module.config.rope_parameters, frequencies)
    pickers = {
        layer_type: (_longrope if kind == "longrope" else _dynamic)(module, layer_type, kind)
        for layer_type, kind in kinds.items()
        if isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind)
    }
    if not pickers or not hasattr(type(module).forward, "__wrapped__"):
        return None
    return functools.partial(_forward, module, inspect.unwrap(type(module).forward), pickers)


Picker = Callable[[Tensor], Tensor]


def _forward(
    module: Any,
    plain: Callable[..., Any],
    pickers: dict[str | None, Picker],
    x: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
) -> Any:
    if layer_type in pickers:
        frequencies = pickers[layer_type](position_ids.max() + 1)
        module = _Overlaid(module, _name("inv_freq", layer_type), frequencies)
    return plain(module, x, position_ids, *([layer_type] if layer_type else []))


class _Overlaid:
    """A module with one attribute replaced."""

    def __init__(self, module: Any, name: str, value: Tensor) -> None:
        self._module, self._name, self._value = module, name, value

    def __getattr__(self, name: str) -> Any:
        return self._value if name == self._name else getattr(self._module, name)


def _name(attribute: str, layer_type: str | None) -> str:
    return f"{layer_type}_{attribute}" if layer_type else attribute


def _frequencies(module: Any, layer_type: str | None, kind: str) -> Callable[..., Any]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return functools.partial(ROPE_INIT_FUNCTIONS[kind], module.config, layer_type=layer_type)


def _longrope(module: Any, layer_type: str | None, kind: str) -> Picker:
    """One set of frequencies up to the original length, and another beyond it."""
    settings = module.config.rope_parameters
    original = (settings[layer_type] if layer_type else settings)[
        "original_max_position_embeddings"
    ]
    long, _ = _frequencies(module, layer_type, kind)(seq_len=original + 1)

    def pick(length: Tensor) -> Tensor:
        short = getattr(module, _name("original_inv_freq", layer_type))
        return torch.where(length > original, long, short)

    return pick


def _dynamic(module: Any, layer_type: str | None, kind: str) -> Picker:
    """Beyond the longest sequence that the module has seen, the base grows with the length."""
    longest = getattr(module, _name("max_seq_len_cached", layer_type), module.max_seq_len_cached)
    longest, original = int(longest), module.original_max_seq_len
    frequencies = _frequencies(module, layer_type, kind)

    def pick(length: Tensor) -> Tensor:
        kept = getattr(module, _name("inv_freq", layer_type))
        if longest > original:
            first = getattr(module, _name("original_inv_freq", layer_type))
            kept = torch.where(length < original, first, kept)
        return torch.where(length > longest, frequencies(seq_len=length)[0], kept)

    return pick


def _phimoe(
    settings: dict[str, Any], frequencies: Tensor, x: Tensor, position_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Phi-MoE keeps its frequencies, and scales its tables by the length."""
    is_long = position_ids.max() >= settings["original_max_position_embeddings"]
    scale = torch.where(is_long, settings["long_mscale"], settings["short_mscale"])
    angles = (position_ids[..., None].float() * frequencies).tile(2)
    return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)
