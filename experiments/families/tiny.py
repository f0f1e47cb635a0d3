"""Each decoder-only language model of transformers, at a size that is checked in seconds."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from experiments.fresh_weights import LAYERS, SETTINGS, shrink

KINDS = tuple(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_SAMPLES, _LENGTH = 4, 8
_OTHERS = {
    "an encoder, which can be given a causal mask": "bert-generation xlnet",
    "the decoder of an encoder-decoder model": "musicgen musicgen_melody trocr",
    "a draft model, which reads another model's keys and values": (
        "gemma4_assistant gemma4_unified_assistant"
    ),
}
# The most that a setting may be. Windows and chunks are shorter than the sequence, so they count.
_MOST = {
    r"hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_dim|dim|word_embed_proj_dim": 64,
    r"(num_attention|num_key_value|num|n)_heads?": 4,
    r"(.*_lora_rank|lru_width|hidden_size_per_layer_input)": 32,
    r"(swa_|global_|v_|swa_v_|linear_(key_|value_)?)?head_dim|kv_channels": 16,
    r"(swa_)?qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(mamba_|ssm_)?(d_state|state_size)|(mamba_)?chunk_size|attention_chunk_size": 4,
    r"sliding_window(_size)?|(attention_)?window_size|local_attention|index_topk": 4,
    r"linear_num_(key_|value_)?heads": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k(_experts)?|moe_k|n_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
}
# The library's own forward pass fails in fp64.
_NO_FP64 = ("inkling2_loop_text", "inkling2_text", "xglm")
# Their layers count twice, or read those of earlier layers.
_NOT_SHALLOWER = ("kolibri1_1", "longcat_flash")
_RANDOM = re.compile(r"drop|jitter|noise")
# What does not follow from the rules above: sizes that must agree, and layers that come late.
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
# Released models have layers that the default configuration lacks.
_GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 64, "split_ngram_parts": 2, "eos_token_id": 3}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32}
_OWN: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"n_group": 2},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "blt": {
        "global_config.encoder_cross_output_size": 128,
        "encoder_config.hidden_size_global": 64,
        "decoder_config.hidden_size_global": 64,
    },
    "hrm_text": {"num_layers_per_stack": 2, "H_cycles": 2, "L_cycles": 2},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2},
    "longcat_flash": {"num_layers": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROPE}},
    "flex_olmo": {"num_experts": 8},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
    },
    "qwen4_exp": _INDEXER | _NGRAMS,
    "qwen4_exp_text": _INDEXER | _NGRAMS,
    "qwen4_moe": _NGRAMS,
    "qwen4_moe_text": _NGRAMS,
    "gemma4": _GEMMA_EXPERTS,
    "gemma4_text": _GEMMA_EXPERTS,
    "granitemoe_swa": {"shared_intermediate_size": 64},
    "granitemoeshared": {"shared_intermediate_size": 64},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_block_size": 2,
        "index_topk_blocks": 2,
    },
    "dbrx": {"attn_config.clip_qkv": 8.0},
    "git": {"vision_config.image_size": 16},
    "granitemoehybrid": _MAMBA2 | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"head_dim": 32, "n_groups": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (2, 4)},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"mamba_headdim": 16, "kv_channels": 16, "hybrid_layer_ids": [1]},
}


def why_not_decoder_only(kind: str) -> str | None:
    """transformers also lists as causal language models some that are not decoder-only."""
    encoder, decoder, _ = _OTHERS
    if named := next((why for why, kinds in _OTHERS.items() if kind in kinds.split()), None):
        return named
    if transformers.AutoConfig.for_model(kind).is_encoder_decoder:
        return decoder
    is_masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return encoder if is_masked and kind != "reformer" else None


def tiny_model(kind: str, **settings: Any) -> Any:
    """In fp64 and in training mode, without dropout. It has each kind of layer of the full one."""
    config = transformers.AutoConfig.for_model(kind, **SETTINGS.get(kind, {}))
    for part in _parts(config):
        _put_kinds_first(part)
    shrink(config, narrow=True)
    for part in _parts(config):
        _narrow(part)
    for key, value in (_OWN.get(kind, {}) | settings).items():
        *path, name = key.split(".")
        setattr(getattr(config, *path) if path else config.get_text_config(), name, value)
    torch.manual_seed(0)
    model = _built(config if kind in _NOT_SHALLOWER else _shallowest(config))
    with torch.no_grad():
        # Zero biases and unit norms would hide a part that lands in the wrong place.
        for name, parameter in model.named_parameters():
            # A state that decays within a token would hide the recurrence.
            if name.endswith("A_log"):
                parameter.fill_(-1.0)
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    # The library's grouped matmul has no fp64.
    model.set_experts_implementation("eager")
    return model.train() if kind in _NO_FP64 else model.double().train()


def tiny_batch(kind: str) -> dict[str, Tensor]:
    """The samples have different numbers of targets, so that microbatches weigh differently."""
    torch.manual_seed(0)
    ids = torch.randint(4, 64, (_SAMPLES, _LENGTH))
    ignored = torch.arange(_LENGTH) >= _LENGTH - torch.arange(_SAMPLES)[:, None]
    batch = {"input_ids": ids, "labels": ids.masked_fill(ignored, -100)}
    if kind == "git":  # it has no loss without an image
        batch["pixel_values"] = torch.randn(_SAMPLES, 3, 16, 16, dtype=torch.float64)
    return batch


def has_experts(model: nn.Module) -> bool:
    return any(re.search("Expert|Mo[Ee]$", type(module).__name__) for module in model.modules())


def _built(config: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _parts(value)


def _by_layer(config: Any) -> dict[str, list[Any]]:
    depth = getattr(config, "num_hidden_layers", None)
    return {k: v for k, v in vars(config).items() if isinstance(v, list) and len(v) == depth}


def _layer_kinds(config: Any) -> list[str]:
    return [*map(repr, zip(*_by_layer(config).values(), strict=True))]


def _put_kinds_first(config: Any) -> None:
    """Reorder the layers, so that the few which are kept are of all kinds."""
    kinds = _layer_kinds(config)
    order = sorted(range(len(kinds)), key=lambda at: kinds.index(kinds[at]) < at)
    for key, values in _by_layer(config).items():
        vars(config)[key] = [values[at] for at in order]


def _narrow(config: Any) -> None:
    for key, value in vars(config).items():
        if type(value) is int:
            limits = (most for names, most in _MOST.items() if re.fullmatch(names, key))
            vars(config)[key] = min([value, *limits])
        elif type(value) is float and _RANDOM.search(key):
            vars(config)[key] = 0.0
    if "qk_head_dim" in vars(config):
        config.qk_head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    if "qk_rope_head_dim" in vars(config) and "head_dim" in vars(config):
        config.head_dim = config.qk_rope_head_dim or config.head_dim


def _shallowest(config: Any) -> Any:
    """Capture takes time for each layer, so those go that only repeat an earlier one."""

    def contents(config: Any) -> set[str]:
        with torch.device("meta"):
            weights = {re.sub(r"\d+", "", name) for name, _ in _built(config).named_parameters()}
        return weights | {*_layer_kinds(config.get_text_config())}

    whole = contents(config)
    for depth in range(2, LAYERS):
        shallow = copy.deepcopy(config)
        text = shallow.get_text_config()
        vars(text).update({key: values[:depth] for key, values in _by_layer(text).items()})
        try:
            text.num_hidden_layers = depth
            if contents(shallow) == whole:
                return shallow
        except Exception:  # this family cannot be so shallow
            continue
    return config
