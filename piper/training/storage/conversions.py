"""Map the keys of a Hugging Face model's files to its own, by the library's own rules.

Renamed, stacked and joined tensors, such as experts, stay blocks that each worker reads for itself.
Any other conversion is run by the library, on the driver, for one tensor at a time.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from piper.releases import check_transformers
from piper.training.storage.blocks import Stored

# For each of a converter's source patterns, the keys that match it and their tensors.
_Sources = dict[str, dict[str, Stored]]


class Converted(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    whole: Callable[[], Tensor]


def converted(model: Any, tensors: Mapping[str, Stored]) -> dict[str, Stored | Converted]:
    check_transformers()
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    own, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, Stored | Converted] = {}
    groups: dict[str, _Sources] = defaultdict(lambda: defaultdict(dict))
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if pattern is None:
            found[name] = tensors[key]
        elif name in own:
            groups[name][pattern][key] = tensors[key]
        else:
            found[key] = tensors[key]
    for name, sources in groups.items():
        rule = next(rule for rule in converters if sources.keys() <= {*rule.source_patterns})
        if stored := _as_blocks(rule, sources):
            found[name] = stored
            continue
        run = functools.partial(_run, rule, name, sources, model)
        for target, blank in run(_blank).items():
            make = functools.partial(lambda run, target: run(Stored.whole)[target], run, target)
            found[target] = Converted(tuple(blank.shape), blank.dtype, make)
    return found


def reverted(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the keys, and in the forms, that `save_pretrained` would write."""
    check_transformers()
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def _as_blocks(rule: Any, sources: _Sources) -> Stored | None:
    lists = [[*sources[pattern].values()] for pattern in rule.source_patterns if pattern in sources]
    for operation in rule.operations:
        kind = type(operation).__name__
        if kind == "MergeModulelist" and operation.dim == 0:
            lists = [[_joined([*map(_unsqueezed, tensors)], 0)] for tensors in lists]
        elif kind == "Concatenate":
            lists = [[_joined([t for tensors in lists for t in tensors], operation.dim)]]
        else:
            return None
    return lists[0][0] if [*map(len, lists)] == [1] == [len(rule.target_patterns)] else None


def _unsqueezed(tensor: Stored) -> Stored:
    blocks = (b._replace(offsets=(0, *b.offsets), sizes=(1, *b.sizes)) for b in tensor.blocks)
    return Stored((1, *tensor.shape), tensor.dtype, tuple(blocks))


def _joined(tensors: Sequence[Stored], dim: int) -> Stored:
    whole = torch.cat([*map(_blank, tensors)], dim)
    dim, blocks, shift = dim % whole.dim(), [], 0
    for tensor in tensors:
        for block in tensor.blocks:
            offsets = (at + shift * (axis == dim) for axis, at in enumerate(block.offsets))
            blocks.append(block._replace(offsets=tuple(offsets)))
        shift += tensor.shape[dim]
    return Stored(tuple(whole.shape), whole.dtype, tuple(blocks))


def _blank(tensor: Stored) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _run(
    rule: Any, name: str, sources: _Sources, model: Any, read: Callable[[Stored], Tensor]
) -> dict[str, Tensor]:
    rule = copy.deepcopy(rule)
    for pattern, tensors in sources.items():
        for key, stored in tensors.items():
            rule.add_tensor(name, key, pattern, read(stored))
    results = rule.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
