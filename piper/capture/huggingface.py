"""What an unmodified Hugging Face model needs while it is captured."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import nn

from piper.capture.hub.experts import IMPLEMENTATION, experts_forward, register_experts
from piper.capture.hub.rope import rope_forward
from piper.capture.hub.scans import associative_scan
from piper.releases import check_transformers

_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "DeepseekV3")
_STACKS = tuple(f"{family}ForCausalLM" for family in _FAMILIES)
_RECURRENT = re.compile(
    r".*(Mixer|MambaLayer|DeltaNet|(Delta|Lightning|RwkvSelf)Attention|Rglru|xLSTMLayer)"
)
_GATHERED = ("router_logits", "hidden_states", "attentions")


def pretrained_modules(model: nn.Module) -> list[Any]:
    """The Hugging Face models inside `model`. There are none unless transformers is loaded."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return [m for m in model.modules() if modeling and isinstance(m, modeling.PreTrainedModel)]


def has_plain_stack(model: nn.Module) -> bool:
    """Whether it is one of transformers' own models that treat all of `model.layers` alike."""
    if not _is_the_librarys(model) or type(model).__name__ not in _STACKS:
        return False
    config: Any = model.config
    gathers = any(getattr(config, f"output_{what}", False) for what in _GATHERED)
    return not gathers and len({*(getattr(config, "layer_types", None) or ())}) <= 1


def is_causal_lm(model: nn.Module) -> bool:
    names = [kind.__name__ for kind in type(model).__mro__]
    causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    return causal and model in pretrained_modules(model)


def fallback_layers(model: nn.Module) -> tuple[str, ...]:
    """The classes of its Mamba, linear attention and other recurrent layers. People run those as
    fused kernels from other packages, and capture finds the library's fallback."""
    names = {type(module).__name__ for module in model.modules() if _is_the_librarys(module)}
    return tuple(sorted(filter(_RECURRENT.fullmatch, names)))


@contextlib.contextmanager
def without_cache(model: nn.Module) -> Iterator[None]:
    """As models are trained. With a cache, they do not keep packed documents apart."""
    with contextlib.ExitStack() as stack:
        for module in pretrained_modules(model):
            stack.enter_context(mock.patch.object(module.config, "use_cache", False, create=True))
        yield


@contextlib.contextmanager
def adapted(model: nn.Module) -> Iterator[None]:
    """Switch off the key-value cache and route experts through Piper's ops, for a while."""
    with without_cache(model), contextlib.ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        for module in pretrained_modules(model):
            check_transformers()
            if getattr(module.config, "output_router_logits", False):
                _install_output_hooks(module)
            # Otherwise GPT-2 logs a warning, which breaks the graph.
            if is_causal_lm(module) and getattr(module, "loss_type", None) is None:
                replace(module, "loss_type", "ForCausalLM")
        for path, module in model.named_modules():
            # What is recomputed is the strategy's business.
            if getattr(module, "gradient_checkpointing", False) and pretrained_modules(model):
                replace(module, "gradient_checkpointing", False)
            if hasattr(module, "use_associative_scan") and pretrained_modules(model):
                replace(module, "use_associative_scan", True)
                # Releases differ in whether they import it at the top or where they use it.
                for source in (type(module).__module__, "torch._higher_order_ops.associative_scan"):
                    replace(sys.modules[source], "associative_scan", associative_scan)
            if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):
                register_experts(path, module)
                replace(module, "piper_path", path)
                replace(module.config, "_experts_implementation_internal", IMPLEMENTATION)
            if _is_the_librarys(module) and (
                forward := rope_forward(module) or experts_forward(path, module)
            ):
                replace(module, "forward", forward)
        yield


def _is_the_librarys(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def _install_output_hooks(module: Any) -> None:
    """The model would do this itself on its first call, under a lock that breaks the graph."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    if capturing and module.base_model is module:
        capturing.maybe_install_capturing_hooks(module)
