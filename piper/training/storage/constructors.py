"""What can be told of a constructor that ran on the meta device, where its values are lost."""

import inspect
import itertools
import warnings
from collections.abc import Container, Iterator

from torch import nn

from piper.capture.huggingface import pretrained_modules

# The methods by which a module can do its initialisation again.
RULES = ("reset_parameters", "_reset_parameters")


def never_initialised(pretrained: nn.Module) -> list[nn.Parameter]:
    """A model that is built on the meta device skips its initialisation, even of parameters that
    `torch.FloatTensor` put elsewhere. If any of PyTorch's own layers is real, somebody loaded
    it."""
    layers = [module for module in pretrained.modules() if module.__module__.startswith("torch.")]
    usual = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    if not usual or not all(weight.is_meta for weight in usual):
        return []
    own = (m for m in pretrained.modules() if m.__module__.startswith("transformers."))
    return [p for module in own for p in module.parameters(recurse=False) if not p._version]


def warn_of_defaults(model: nn.Module, blank: Container[str]) -> None:
    """Not all that a constructor does to weights on the meta device leaves a trace."""
    for name in itertools.islice(filter(blank.__contains__, _changed_since_built(model)), 1):
        message = f"{name} was changed on the meta device, where that has no effect."
        warnings.warn(f"{message} It starts as transformers initialises it.", stacklevel=2)
    for path, module in model.named_modules():
        if has_rule(module) or module.__module__.startswith("transformers."):
            if not path:
                return
        elif is_users(module) and any(name in blank for name, _ in module.named_parameters(path)):
            warnings.warn(
                f"{type(module).__name__} is on the meta device and has no reset_parameters, so "
                "its layers start from their own defaults, whatever its constructor did to them.",
                stacklevel=2,
            )
            return


def _changed_since_built(model: nn.Module) -> Iterator[str]:
    """A Hugging Face model's matrix is written once as it is built, and its padding row again."""
    inner = {module for outer in pretrained_modules(model) for module in outer.modules()}
    owners = {id(p): m for m in reversed([*model.modules()]) for p in m.parameters(recurse=False)}
    for name, weight in model.named_parameters():
        writes = 1 + (getattr(owner := owners[id(weight)], "padding_idx", None) is not None)
        if owner in inner and weight.dim() == 2 and weight._version > writes:
            yield name


def is_users(module: nn.Module) -> bool:
    return not module.__module__.startswith(("torch.", "transformers.", "piper."))


def has_rule(module: nn.Module) -> bool:
    """One that it has not merely inherited from a layer of PyTorch's."""
    rules = (getattr(module, name, None) for name in RULES)
    return any(rule and not rule.__module__.startswith("torch.") for rule in rules)


def constructor_initialises(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).__init__), "__code__", None)
    names = {*code.co_names} if code else set()
    in_place = {name for name in vars(nn.init) if name.endswith("_") and name[0] != "_"}
    return bool(names & in_place or any("init_weights" in name for name in names))
