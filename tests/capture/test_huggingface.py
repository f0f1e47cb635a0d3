"""Unmodified Hugging Face models. They do some sums in fp32, hence the wider tolerance."""

import pytest
import torch

from piper import PiperError, Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from profiles import Cluster, load_profile
from sim import simulate
from tests.hub_models import LATENT, SHAPE, made, transformers
from tests.oracle import assert_trains_like_one_process, tokens


def batches(padded=False):
    found = []
    for seed in range(2):
        ids, labels = tokens(seed)
        mask = {"attention_mask": (torch.arange(8) >= torch.arange(8)[:, None] // 2).long()}
        found.append({"input_ids": ids, "labels": labels} | (mask if padded else {}))
    return found


def trains(workers, model, strategies, data, **options):
    subject = capture_subject(model, data[0])
    for strategy in strategies:
        program = assert_trains_like_one_process(
            workers, subject, strategy, data, tolerance=1e-5, **options
        )
    return subject, {m.name: m for p in program.plans for b in p.buckets for m in b.members}


def attentions(subject):
    ops = (op for chunk in subject.model.chunks for op in chunk.graph.ops)
    return [op for op in ops if op.name == "piper.attention"]


@pytest.mark.parametrize("padded", [False, True])
def test_llama_with_tied_weights(workers, padded):
    strategies = [
        Strategy(pp=2, dp=2, microbatches=4, zero=3),
        Strategy(pp=2, tp=2, microbatches=2, sequence_parallel=True),
    ]
    model = made("llama", **SHAPE, tie_word_embeddings=True)
    subject, members = trains(workers, model, strategies, batches(padded))
    rules = {(op.argument("causal"), bool(op.argument("mask"))) for op in attentions(subject)}
    assert rules == {(True, padded)}
    assert members["model.embed_tokens.weight"].shape == (16, 16)
    assert model.config.use_cache


def test_gpt2_whose_projections_are_fused(workers):
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = made("gpt2", vocab_size=32, n_embd=16, n_layer=2, n_head=4, n_positions=8, **quiet)
    strategies = [Strategy(pp=2, dp=2, microbatches=2), Strategy(tp=4, sequence_parallel=True)]
    _, members = trains(workers, model, strategies, batches())
    assert members["transformer.h.0.attn.c_attn.weight"].cut.outer == 3


def test_a_sliding_window_is_not_taken_for_a_causal_mask(workers):
    model = made("mistral", **SHAPE, sliding_window=3)
    subject, _ = trains(workers, model, [Strategy(pp=2, tp=2, microbatches=2)], batches())
    assert {op.argument("window") for op in attentions(subject)} == {3}


def test_packed_documents_under_a_sliding_window(workers):
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2], [5, 6, 0, 1, 2, 3, 4, 0]]).repeat(4, 1)
    data = [batch | {"position_ids": positions} for batch in batches()]
    model = made("mistral", **SHAPE, sliding_window=3)
    subject, _ = trains(workers, model, [Strategy(pp=2, tp=2, microbatches=2)], data)
    assert all(op.argument("query_ids") and not op.argument("mask") for op in attentions(subject))


def test_key_heads_that_do_not_divide_among_the_ranks(workers):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4, "hidden_size": 12}
    _, members = trains(workers, made("llama", **SHAPE | heads), [Strategy(tp=2)], batches())
    assert members["model.layers.0.self_attn.q_proj.weight"].shape == (12, 12)


def test_deepseek_v3(workers):
    model = made("deepseek_v3", **SHAPE | LATENT)
    model.set_experts_implementation("eager")
    strategies = [Strategy(tp=2, dp=2, ep=4, sequence_parallel=True), Strategy(pp=2, zero=1, dp=2)]
    trains(workers, model, strategies, batches(padded=True))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 8, "num_experts_per_tok": 2}),
    ],
)
@pytest.mark.parametrize("balanced", [False, True])
def test_mixtures_of_experts(workers, kind, settings, balanced):
    model = made(kind, **SHAPE, **settings, output_router_logits=balanced, router_aux_loss_coef=0.3)
    # The default implementation has no fp64.
    model.set_experts_implementation("eager")
    strategies = [
        Strategy(tp=2, pp=2),
        Strategy(tp=2, dp=2, ep=4, sequence_parallel=True),
        Strategy(pp=2, dp=2, ep=2, microbatches=2, zero=3, recompute="full"),
    ]
    _, members = trains(workers, model, strategies, batches(), per_microbatch=balanced)
    assert members["model.layers.0.mlp.experts.down_proj"].shape[0] == 2


def test_phi3_whose_fused_projection_has_unequal_parts(workers):
    model = made("phi3", **SHAPE)
    _, members = trains(workers, model, [Strategy(tp=2, sequence_parallel=True)], batches())
    assert members["model.layers.0.self_attn.o_proj.weight"].shape == (16, 8)
    assert members["model.layers.0.mlp.gate_up_proj.weight"].cut.outer == 2


def test_a_microbatch_of_padding_alone_and_the_models_own_checkpointing(workers):
    model = made("mixtral", **SHAPE, num_local_experts=4, output_router_logits=True)
    model.set_experts_implementation("eager")
    model.gradient_checkpointing_enable()
    data = batches(padded=True)[:1]
    data[0]["attention_mask"][:2], data[0]["labels"][:2] = 0, -100
    trains(workers, model, [Strategy(pp=2, microbatches=4)], data, per_microbatch=True)


def test_jamba(workers):
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "output_router_logits": True}
    model = made("jamba", **SHAPE | layers, num_experts=4, mamba_d_state=2)
    model.set_experts_implementation("eager")
    # An odd length, so that the scan has a token left over.
    data = [{name: x[:, 1:] for name, x in batches(padded=True)[0].items()}]
    strategy = Strategy(pp=2, dp=2, ep=2, microbatches=2)
    subject, _ = trains(workers, model, [strategy], data, per_microbatch=True)
    cluster = Cluster(load_profile("h100"), 4)
    cautions = simulate(compile_subject(subject, strategy), cluster).confidence.cautions
    assert cautions[0].startswith("JambaMambaMixer is priced as transformers' slow fallback")


def test_mambas_scan_is_not_captured_token_by_token():
    model = made("mamba", vocab_size=32, hidden_size=4, state_size=2, num_hidden_layers=1)
    ids = torch.zeros(2, 512, dtype=torch.long)
    chunks = capture_subject(model, {"input_ids": ids, "labels": ids}).model.chunks
    assert sum(len(chunk.graph.ops) for chunk in chunks) < 512


def with_experts(kind, **settings):
    model = made(kind, **SHAPE | {"num_hidden_layers": 1}, head_dim=4, **settings)
    model.set_experts_implementation("eager")
    return model


def test_gpt_oss_whose_experts_have_biases_and_interleaved_gates(workers):
    model = with_experts("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    strategies = [Strategy(tp=2, sequence_parallel=True), Strategy(dp=4, ep=2, etp=2)]
    _, members = trains(workers, model, strategies, batches()[:1])
    assert members["model.layers.0.mlp.experts.gate_up_proj_bias"].shape == (2, 24)
    assert members["model.layers.0.mlp.experts.down_proj_bias"].shape == (2, 16)


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama_4_whose_gates_scale_the_experts_inputs(workers, top_k):
    settings = {"num_local_experts": 4, "num_experts_per_tok": top_k, "attention_chunk_size": 4}
    model = with_experts("llama4_text", **settings)
    strategy = Strategy(tp=2, dp=2, ep=4, microbatches=2, sequence_parallel=True)
    _, members = trains(workers, model, [strategy], batches()[:1])
    assert members["model.layers.0.feed_forward.experts.down_proj"].shape == (1, 24, 16)


def test_dbrx_whose_experts_lie_in_one_matrix(workers):
    attention = {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}
    experts = {"ffn_hidden_size": 6, "moe_num_experts": 4, "moe_top_k": 2, "moe_jitter_eps": None}
    shape = {"d_model": 16, "n_heads": 4, "n_layers": 1, "vocab_size": 32}
    model = made("dbrx", **shape, attn_config=attention, ffn_config=experts)
    for strategy in (Strategy(tp=2), Strategy(dp=2, ep=2)):
        subject, members = trains(workers, model, [strategy], batches()[:1])
        assert members["transformer.blocks.0.ffn.experts.mlp.w1"].shape == (12, 16)
    with pytest.raises(PiperError, match=r"all experts lie in one matrix\. Change etp"):
        compile_subject(subject, Strategy(dp=4, ep=2, etp=2))


def test_a_norm_after_each_expert_is_not_left_out(workers):
    if "ergo" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no such experts")
    from experiments.families.tiny import tiny_batch, tiny_model

    trains(workers, tiny_model("ergo"), [Strategy(dp=2, ep=2)], [tiny_batch("ergo")])


def test_bitnet_whose_norms_span_all_heads_and_the_whole_mlp(workers):
    model = made("bitnet", **SHAPE | {"num_hidden_layers": 1})
    split = Strategy(tp=2, cp=2, sequence_parallel=True, recompute="full")
    _, members = trains(workers, model, [split, Strategy(tp=2, microbatches=2)], batches()[:1])
    assert members["model.layers.0.mlp.up_proj.weight"].shape == (12, 16)
    assert members["model.layers.0.mlp.down_proj.weight"].shape == (8, 24)
    assert members["model.layers.0.self_attn.q_proj.weight"].shape == (8, 16)


def test_experts_with_a_part_that_piper_does_not_know_are_refused():
    model = with_experts("mixtral", num_local_experts=4)
    model.model.layers[0].mlp.experts.has_novelty = True
    with pytest.raises(PiperError, match=r"layers\.0\.mlp\.experts has experts with has_novelty"):
        capture_subject(model, batches()[0])


LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0]}
SCALED = {
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 10},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}},
}


@pytest.mark.parametrize("kind", SCALED)
def test_rotary_frequencies_that_follow_the_length(workers, kind):
    """The second batch passes the original length in one sample, which decides for all."""
    longest = {"max_position_embeddings": 40 if kind == "phi3" else 10}
    model = made(kind, **SHAPE | {"num_hidden_layers": 1}, **SCALED[kind], **longest)
    short, long = (b | {"position_ids": torch.arange(8).repeat(8, 1)} for b in batches())
    long["position_ids"][5] += 3
    trains(workers, model, [Strategy(dp=2, microbatches=2)], [short, long])
    ids, labels = tokens(0, length=12)
    trains(workers, model, [Strategy(cp=2, microbatches=2)], [{"input_ids": ids, "labels": labels}])
