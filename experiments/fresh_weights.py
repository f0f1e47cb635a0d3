"""Do the weights of a model on the meta device have the distribution that transformers gives them?

    python -m experiments.fresh_weights [KIND ...]

By default it tries every causal language model of the installed release, at a small size. Each is
initialised whole, and again one module at a time, as a large one is.
"""

import contextlib
import copy
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from scipy import stats
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from piper.errors import InputError
from piper.training.storage import initial

_MOST_PARAMETERS = 150_000_000
LAYERS = 4
# Of one comparison in about 50,000, so that none fails by chance.
_SIGNIFICANCE = 1e-8
_COMPARED = 20_000
_SIZES = {
    256: "hidden_size d_model n_embd embed_dim emb_dim embedding_dim dim word_embed_proj_dim",
    64: "intermediate_size ffn_dim ffn_hidden_size d_ff dff n_inner d_inner lru_width",
    8: "num_attention_heads n_head n_heads num_heads num_key_value_heads num_experts top_k",
}
# What some configurations leave unset, or must have at this size.
_UNSET = {
    "head_dim": 32,
    "num_key_value_heads": 8,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "index_n_heads": 2,
    "index_kv_heads": 2,
    "index_head_dim": 32,
}
SETTINGS: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "d_model": 256},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "reformer": {"is_decoder": True},
    "zamba": {"tie_word_embeddings": False},
}


def shrink(config: Any, narrow: bool) -> None:
    """Cut the depth, the vocabulary and the experts, and if `narrow` the widths too."""
    names = {name: size for size, some in _SIZES.items() for name in some.split()}
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, narrow)
        elif isinstance(value, list) and len(value) == depth:
            vars(config)[key] = value[:LAYERS]
        elif value is None and key in _UNSET and narrow:
            vars(config)[key] = _UNSET[key]
        elif type(value) is int:
            most = names.get(key, value) if narrow else value
            most = 300 if "vocab" in key else most
            if key.endswith(("layers", "n_layer", "depth", "num_blocks")):
                most = LAYERS
            elif key.endswith(("intermediate_size", "ffn_hidden_size", "ffn_dim")):
                most = 64
            elif key.endswith(("experts", "experts_per_tok")):
                most = 8
            elif key.endswith(("_token_id", "_index")):
                most = 3
            elif "position" in key:
                most = 512
            vars(config)[key] = min(value, most)


def small_model(kind: str) -> nn.Module | None:
    """On the meta device."""
    for narrow in (True, False):
        with contextlib.suppress(Exception), torch.device("meta"):
            config = transformers.AutoConfig.for_model(kind, **SETTINGS.get(kind, {}))
            shrink(config, narrow)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            if sum(p.numel() for p in model.parameters()) <= _MOST_PARAMETERS:
                return model
    return None


def differing(model: Any) -> Iterator[str]:
    """The tensors that are not as the library makes them."""

    def built(seed: int) -> dict[str, Tensor]:
        torch.manual_seed(seed)
        real = type(model)(copy.deepcopy(model.config))
        return dict((*real.named_parameters(), *real.named_buffers()))

    theirs, again = built(0), built(1)
    for part_bytes in (2**40, 0):
        with mock.patch.object(initial, "_PART_BYTES", part_bytes):
            for name, ours in initial.initial_tensors(model, 0):
                if not _is_alike(ours, theirs[name].detach(), again[name].detach()):
                    yield name


def _is_alike(ours: Tensor, theirs: Tensor, again: Tensor) -> bool:
    if theirs.equal(again):
        return torch.allclose(ours.double(), theirs.double(), rtol=1e-5, atol=0)
    # A padding token's row is set, and the others are drawn.
    if ours.dim() == 2 and not (ours == 0).all(1).equal((theirs == 0).all(1)):
        return False
    samples = (t.flatten()[:: t.numel() // _COMPARED + 1].double() for t in (ours, theirs))
    return bool(stats.ks_2samp(*samples, method="asymp").pvalue > _SIGNIFICANCE) or ours.numel() < 2


def main(kinds: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    tally = Counter[str]()
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = small_model(kind)
            names = sorted({*differing(model)}) if model else []
            verdict, detail = "differs" if names else "same" if model else "not built", names[:3]
        except InputError as error:
            verdict, detail = "refused", [str(error)]
        except Exception as error:  # the library's own constructor, at this size
            verdict, detail = "not built", [repr(error)]
        tally[verdict] += 1
        if verdict != "same":
            print(f"{kind}: {verdict} {' '.join(detail)[:200]}", flush=True)
    print(dict(tally))
    return int(tally["differs"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
