"""Seeded draws of models and strategies. `PIPER_DRAWS=300` runs more of them."""

import dataclasses
import os
import random
from typing import get_args

import pytest

from piper import Strategy
from piper.capture.batch import BatchForm
from piper.ir.choices import RemadeOps
from piper.schedules.families import FAMILIES, stage_count
from tests.oracle import MOE, assert_trains_like_one_process, subject_of, tokens

DRAWS = int(os.environ.get("PIPER_DRAWS", "30"))
# Capture is the slow part, so each model serves several strategies.
DRAWS_PER_MODEL = 5


def draw_shape(rng):
    shape = {
        "layers": rng.choice([4, 5, 8]),
        "kv_heads": rng.choice([1, 2, 4]),
        "norm": rng.choice(["rms", "layer"]),
        "positions": rng.choice(["rope", "learned"]),
        "attention": rng.choice(["fused", "unfused"]),
        "vocab": rng.choice([32, 32, 35]),
    }
    for switch in ("bias", "qk_norm", "gated_mlp", "tied_embeddings"):
        shape[switch] = rng.random() < 0.5
    if rng.random() < 0.6:
        shape |= MOE | {
            "experts": 8,
            "top_k": rng.choice([1, 2]),
            "router": rng.choice(["softmax", "sigmoid"]),
            "shared_expert_ffn": rng.choice([0, 8]),
            "dense_layers": rng.choice([0, 2]),
            "balance_loss": rng.choice([0.0, 0.3]),
            "bias_update_rate": rng.choice([0.0, 0.05]),
            "experts_every": rng.choice([1, 1, 2]),
            "expert_biases": rng.random() < 0.3,
        }
    if window := rng.choice([0, 0, 3]):
        shape |= {"window": window, "full_attention_every": rng.choice([0, 2])}
    shape["mtp_layers"] = rng.choice([0, 0, 1, 2])
    if rng.random() < 0.2:
        latent = {"kv_heads": 4, "kv_rank": 8, "q_rank": rng.choice([0, 12]), "rope_dim": 4}
        shape |= latent | {"positions": "rope", "qk_norm": False}
    else:
        shape["fused_qkv"] = rng.random() < 0.3
    return shape


def draw_strategy(rng, shape):
    while True:
        pp, dp, tp, cp = (
            rng.choice([1, 1, 2, 2, 3, 4]),
            rng.choice([1, 2, 2, 3, 4]),
            rng.choice([1, 1, 2, 4]),
            rng.choice([1, 1, 2, 2, 4]),
        )
        schedule = rng.choice(list(FAMILIES))
        virtual = rng.choice([1, 2, 3]) if schedule in ("gpipe", "interleaved_1f1b") else None
        if not 1 < pp * dp * cp * tp <= 8 or (schedule == "dualpipe" and pp % 2):
            continue
        # One weight for queries, keys and values divides only between groups of heads.
        if shape.get("fused_qkv") and shape["kv_heads"] % tp:
            continue
        stages = stage_count(schedule, pp, virtual)
        if stages <= shape["layers"]:
            break
    names = ["compute", "one", "two"]
    modes = ["none", "selective", "full"]
    axes = ["tp", "dp", "pp", "cp"][: rng.choice([3, 4])]
    ep = etp = None
    if "experts" in shape:
        ep = rng.choice([n for n in (1, 2, 4, 8) if dp * cp * tp % n == 0])
        etp = rng.choice([None, *(n for n in (1, 2, 4) if dp * cp * tp % (ep * n) == 0)])
        etp = 1 if shape["expert_biases"] else etp  # a bias after the last matmul is not divided
    recompute = rng.choice([*modes, [rng.choice(modes) for _ in range(stages)]])
    modules = ["attention", "mlp", *get_args(RemadeOps), *["experts"] * bool(ep)]
    offload = rng.sample(["optimizer", "activations"], rng.choice([0, 0, 1, 2]))
    return Strategy(
        pp=pp,
        dp=dp,
        tp=tp,
        cp=cp,
        cp_exchange=rng.choice(["ring", "all_gather", "all_to_all"][: 2 + (cp * tp <= 4)]),
        ep=ep or 1,
        etp=etp,
        ep_per_node=rng.choice([None, etp or 1, 2 * (etp or 1)]),
        dp_shard=rng.choice([None, *(n for n in (1, 2, 3) if dp % n == 0)]),
        schedule=schedule,
        virtual_stages=virtual,
        microbatches=rng.randint(1, 5),
        zero=rng.randint(0, 3),
        recompute=recompute,
        recompute_layers=None if recompute == "none" else rng.choice([None, None, 0, 1, 2]),
        recompute_every=1 if recompute == "none" else rng.choice([1, 1, 2]),
        recompute_modules=[
            name
            for name in rng.sample(modules, rng.choice([0, 0, 1, 3]))
            if cp == 1 or name not in ("core_attention", "up_projection")
        ],
        offload=offload,
        offload_layers=rng.choice([None, 1, 2]) if "activations" in offload else None,
        reserved_sms=rng.choice([0, 8]),
        sequence_parallel=rng.random() < 0.5,
        bucket_mib=rng.choice([None, 0.001, 0.02, 25]),
        streams={
            kind: rng.choice(names)
            for kind in ("pp", "reduce", "gather", "ep", "tp", "cp", "offload")
            if rng.random() < 0.5
        },
        mesh_order=rng.sample(axes, len(axes)),
        prefetch=rng.randint(0, 2),
        reshard=rng.choice(["pass", "pass", "microbatch", "step"]),
    )


@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_random_strategy_trains_like_one_process(workers, seed):
    shape = draw_shape(random.Random(f"model {seed // DRAWS_PER_MODEL}"))
    rng = random.Random(seed)
    strategy = draw_strategy(rng, shape)
    samples = max(2, strategy.dp * strategy.microbatches * rng.randint(1, 2))
    batches = [tokens(seed + step, samples, vocab=shape["vocab"]) for step in range(2)]
    subject = dataclasses.replace(subject_of(**shape), form=BatchForm.of(batches[0]))
    print(shape, strategy)
    per_microbatch = bool(shape.get("balance_loss"))
    for delay in (0.0, 0.001):
        assert_trains_like_one_process(
            workers,
            subject,
            strategy,
            batches,
            per_microbatch=per_microbatch,
            max_delay_seconds=delay,
        )
