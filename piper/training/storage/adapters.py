"""A model with peft's layers: its adapter, the model beneath, and the two merged."""

import contextlib
import copy
import json
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from piper.errors import InputError

CONFIG_FILE, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
# Beside the shapes, these decide what an adapter's weights mean.
_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern")

Reader = Callable[[Collection[str]], dict[str, Tensor]]
"""From the first names of a model's tensors to their present values."""


@dataclass(frozen=True)
class Adapter:
    """`keys` leads from each key in peft's file to the first name of its tensor in `module`."""

    module: nn.Module
    base: nn.Module
    name: str
    config: Any
    keys: Mapping[str, str]

    @property
    def settings(self) -> str:
        """The text of peft's configuration file."""
        settings = self.config.to_dict() | {"inference_mode": True}
        return json.dumps(settings, indent=2, sort_keys=True, default=sorted)

    def check_scaling(self, folder: Path) -> None:
        """Also warns if the stored adapter names another base model."""
        try:
            stored = json.loads((folder / CONFIG_FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {folder / CONFIG_FILE}: {error}.") from None
        for key in _SCALING:
            if (stored.get(key) or None) != (own := getattr(self.config, key, None) or None):
                raise InputError(
                    f"The adapter in {folder} has {key} = {stored.get(key)}, and this one {own}. "
                    "Make them equal."
                )
        theirs, own = stored.get("base_model_name_or_path"), self.config.base_model_name_or_path
        if theirs and own and Path(theirs).name != Path(own).name:
            message = f"The adapter in {folder} was trained on {theirs}, and is put on {own}."
            warnings.warn(message, stacklevel=2)

    @contextlib.contextmanager
    def taken_out(self) -> Iterator[nn.Module]:
        """The model as it was before peft changed it, for a while. Its tensors are the same."""
        with contextlib.ExitStack() as stack:
            for path, layer in self._layers().items():
                stack.callback(self.base.set_submodule, path, layer)
                self.base.set_submodule(path, _beneath(layer))
            yield self.base

    def merged(self, names: Collection[str], read: Reader) -> dict[str, Tensor]:
        """Tensors of the model beneath, by its own `names`, with the adapter merged into them."""
        firsts = _firsts(self.module)
        with self.taken_out() as plain:
            entries = plain.state_dict(keep_vars=True)
        found = read({firsts[id(entries[name])] for name in names})
        tensors = {name: found[firsts[id(entries[name])]] for name in names}
        for path, layer in self._layers().items():
            if not any(name.startswith(f"{path}.") for name in names):
                continue
            own = {key: firsts[id(t)] for key, t in layer.state_dict(keep_vars=True).items()}
            values = found | read({*own.values()} - found.keys())
            twin = copy.deepcopy(layer, {id(t): _blank(t) for t in layer.parameters()})
            twin.load_state_dict({key: values[name] for key, name in own.items()}, assign=True)
            if hasattr(twin, "original_module"):  # a module that is trained whole
                result = twin.unload_and_optionally_merge_module(True, False, [self.name])
            else:
                twin.merge()
                result = twin.get_base_layer()
            tensors |= {f"{path}.{key}": t for key, t in result.state_dict().items()}
        return {name: tensors[name] for name in names}

    def check_merges(self) -> None:
        with self.taken_out() as plain:
            every = [id(weight) for _, weight in plain.named_parameters(remove_duplicate=False)]
        for path, layer in self._layers().items():
            if any(every.count(id(weight)) > 1 for weight in _beneath(layer).parameters()):
                raise InputError(
                    f"{path} shares its weight with another layer, which merging would change "
                    "too. Keep the adapter apart, or leave that layer out of it."
                )

    def _layers(self) -> dict[str, Any]:
        """The outermost of peft's."""
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        found: dict[str, Any] = {}
        latest = None
        for path, module in self.base.named_modules():
            is_pefts = isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
            if is_pefts and not (latest and path.startswith(f"{latest}.")):
                found[latest := path] = module
        return found


def adapter_of(module: nn.Module) -> Adapter | None:
    """The model's one adapter, unless it trains anything besides."""
    peft = sys.modules.get("peft")
    roots = (
        m
        for m in module.modules()
        if peft and (isinstance(m, peft.PeftModel) or "peft_config" in vars(m))
    )
    root: Any = next(roots, None)
    if peft is None or root is None or len(root.peft_config) != 1:
        return None
    ((name, config),), firsts = root.peft_config.items(), _firsts(module)
    if config.is_prompt_learning:
        return None
    is_wrapped, entries = isinstance(root, peft.PeftModel), root.state_dict(keep_vars=True)
    resized = is_wrapped and _is_resized(root.get_base_model())
    own = peft.get_peft_model_state_dict(root, entries, name, save_embedding_layers=resized)
    keys = {_PREFIX * (not is_wrapped) + key: firsts.get(id(t), "") for key, t in own.items()}
    trained = {name for name, weight in module.named_parameters() if weight.requires_grad}
    if "" in keys.values() or not trained <= {*keys.values()}:
        return None
    return Adapter(module, root.get_base_model() if is_wrapped else root, name, config, keys)


def holds_adapter(folder: Path) -> bool:
    return all((folder / name).is_file() for name in (CONFIG_FILE, ADAPTER_FILE))


def _is_resized(model: Any) -> bool:
    """Whether its vocabulary is not that of its files, so that the adapter must hold its own."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it need not have any files
        stored = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
        return bool(model.name_or_path) and stored.vocab_size != model.config.vocab_size
    return False


def _firsts(module: nn.Module) -> dict[int, str]:
    return {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}


def _beneath(layer: Any) -> nn.Module:
    return layer.original_module if hasattr(layer, "original_module") else layer.get_base_layer()


def _blank(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.new_empty(weight.shape, device="meta"), weight.requires_grad)
