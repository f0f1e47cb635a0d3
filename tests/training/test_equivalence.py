"""Any strategy trains the same model as one process does."""

import copy

import pytest
import torch

import piper
from piper import Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.ir import instructions as ir
from piper.models import Transformer, preset
from piper.schedules import backward, backward_input, backward_weight, forward
from piper.schedules.families import FAMILIES
from piper.training.training import Training
from tests.oracle import (
    MOE,
    SMALL,
    assert_trains_like_one_process,
    sgd,
    subject_of,
    tokens,
    transformer,
)

BATCHES = [tokens(seed) for seed in range(3)]
TIED = {"tied_embeddings": True}
DEEPSEEK = MOE | {
    "router": "sigmoid",
    "bias_update_rate": 0.05,
    "shared_expert_ffn": 8,
    "dense_layers": 1,
    "kv_heads": 4,
    "q_rank": 12,
    "kv_rank": 8,
    "rope_dim": 4,
}


def collectives(program, purpose):
    flat = (instruction for plan in program.plans for instruction, _ in plan.flat())
    return [i for i in flat if isinstance(i, ir.Collective) and i.purpose == purpose]


def shapes(program):
    return {m.name: m.shape for plan in program.plans for b in plan.buckets for m in b.members}


@pytest.mark.parametrize("schedule", FAMILIES)
def test_each_family_with_a_tied_embedding(workers, schedule):
    strategy = Strategy(pp=2, dp=2, schedule=schedule, microbatches=4)
    assert_trains_like_one_process(workers, subject_of(**TIED), strategy, BATCHES)


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize("schedule", ["zb_v", "dualpipe"])
def test_zero_counts_sharded_and_tied_parameters_once(workers, zero, schedule):
    strategy = Strategy(pp=2, dp=2, schedule=schedule, microbatches=2, zero=zero)
    assert_trains_like_one_process(workers, subject_of(**TIED), strategy, BATCHES)


def test_weight_decay_rules_see_names_and_dimensions_on_shards(workers):
    def adamw(named):
        matrices = [p for name, p in named if p.ndim > 1 and "embed" not in name]
        others = [p for name, p in named if p.ndim < 2 or "embed" in name]
        groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
        return torch.optim.AdamW(groups, lr=0.01)

    strategy = Strategy(dp=4, zero=3, bucket_mib=0.001)
    assert_trains_like_one_process(workers, subject_of(**TIED), strategy, BATCHES, optimizer=adamw)


def test_thirty_layers_on_four_stages_with_two_microbatches(workers):
    subject = subject_of(layers=30)
    strategy = Strategy(pp=4, microbatches=2)
    program = assert_trains_like_one_process(workers, subject, strategy, BATCHES[:1])
    assert sorted(program.directives[0]["layers"]) == [7, 7, 8, 8]


def test_stages_may_hold_only_the_embedding_or_the_head(workers):
    strategy = Strategy(pp=4, microbatches=2, stage_layers=[0, 3, 1, 0], recompute="full")
    assert_trains_like_one_process(workers, subject_of(**TIED), strategy, BATCHES[:2])


def test_microbatches_weigh_their_targets_and_padding_is_masked(workers):
    ids, _ = tokens(0, samples=2, length=10)
    mask = torch.tensor([[0] * 8 + [1] * 2, [1] * 10])
    labels = ids.clone()
    labels[0, :9] = -100
    batch = {"input_ids": ids, "labels": labels, "attention_mask": mask}
    subject = capture_subject(transformer(seq_len=10), batch)
    assert [subject.loss_weight({"labels": row[None]}) for row in labels] == [1, 9]
    assert_trains_like_one_process(workers, subject, Strategy(pp=2, microbatches=2), [batch])


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        {"bias": True, "qk_norm": True, "tied_embeddings": True},
        {"norm": "layer", "positions": "learned", "gated_mlp": False, "attention": "unfused"},
        {"kv_heads": 1, "vocab": 33},
        DEEPSEEK,
    ],
    ids=["qwen", "gpt", "one-kv-head", "deepseek"],
)
def test_tensor_parallelism(workers, shape, sequence_parallel):
    strategy = Strategy(tp=2, pp=2, microbatches=2, sequence_parallel=sequence_parallel)
    program = assert_trains_like_one_process(workers, subject_of(**shape), strategy, BATCHES[:2])
    whole, held = dict(transformer(**shape).named_parameters()), shapes(program)
    for name in ("layers.0.attn.q.weight", "layers.0.attn.o.weight", "layers.0.mlp.up.weight"):
        assert 2 * torch.Size(held[name]).numel() == whole[name].numel()
    assert held["embed.weight"][0] == (33 if "vocab" in shape else 16)
    kinds = {collective.kind for collective in collectives(program, "tp")}
    assert ("reduce_scatter" in kinds) if sequence_parallel else ("all_reduce" in kinds)


@pytest.mark.parametrize(
    "fields",
    [
        {"dp": 4, "ep": 2, "zero": 3},
        {"dp": 4, "ep": 4, "zero": 1},
        {"dp": 2, "pp": 2, "ep": 2, "schedule": "dualpipev", "microbatches": 4, "zero": 2},
        {"dp": 2, "tp": 2, "ep": 4, "sequence_parallel": True},
        {"dp": 2, "tp": 2, "ep": 2, "recompute": "full"},
    ],
    ids=str,
)
def test_experts_with_a_router_bias_that_moves_once_a_step(workers, fields):
    subject = subject_of(**DEEPSEEK)
    program = assert_trains_like_one_process(workers, subject, Strategy(**fields), BATCHES)
    assert shapes(program)["layers.1.mlp.experts.up"] == (4 // fields["ep"], 16, 8)


def test_a_device_whose_experts_get_no_token(workers):
    model = copy.deepcopy(transformer(**DEEPSEEK))
    for layer in model.layers[1:]:
        layer.mlp.router.expert_bias[:2] = 100
    subject = capture_subject(model, BATCHES[0])
    strategy = Strategy(dp=2, ep=2, pp=2, microbatches=2, schedule="zerobubble")
    assert_trains_like_one_process(workers, subject, strategy, BATCHES[:2])


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_a_balance_loss_on_an_early_stage_counts_once(workers, recompute):
    subject = subject_of(**MOE, balance_loss=0.5)
    strategy = Strategy(pp=2, dp=2, ep=2, microbatches=2, recompute=recompute)
    assert_trains_like_one_process(workers, subject, strategy, BATCHES[:2], per_microbatch=True)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_ranks_route_their_own_tokens_under_a_balance_loss(workers, recompute):
    subject = subject_of(**MOE, balance_loss=0.5, bias_update_rate=0.05)
    strategy = Strategy(tp=2, dp=2, ep=2, sequence_parallel=True, recompute=recompute)
    program = assert_trains_like_one_process(
        workers, subject, strategy, BATCHES[:2], per_microbatch=True
    )
    routings = {getattr(i, "routing", None) for i, _ in program.plans[0].flat()} - {None}
    assert {routing.even_rows for routing in routings} == {program.samples * 8 // 2 * MOE["top_k"]}


def test_a_users_own_builder(workers):
    def weights_last(rank, ranks, microbatches):
        yield from (forward(rank, mb) for mb in range(microbatches))
        yield backward(rank, 0)
        yield from (backward_input(rank, mb) for mb in range(1, microbatches))
        yield from (backward_weight(rank, mb) for mb in range(1, microbatches))

    strategy = Strategy(pp=4, microbatches=4, schedule=weights_last)
    assert_trains_like_one_process(workers, subject_of(**TIED), strategy, BATCHES[:2])


def test_devices_may_be_listed_in_any_order(workers):
    directives = [{"op": "split", "filter": {}, "dim_name": "MB", "num_microbatches": 2}]
    for stage, devices in enumerate([[3, 0], [1, 2]]):
        where = {"filter": {"PP": stage}, "devices": devices}
        directives += [
            {"op": "place", **where},
            {"op": "replicate", **where, "shard_params": True},
            {"op": "shard", **where, "filter": {"PP": stage, "EP": "*"}},
        ]
    assert_trains_like_one_process(workers, subject_of(**MOE, **TIED), directives, BATCHES[:2])


def losses(workers, subject, strategy, seed=0, batches=BATCHES):
    program = compile_subject(subject, strategy)
    with Training(subject, program, workers(), optimizer=sgd, seed=seed) as training:
        return [training.step(batch).loss for batch in batches]


@pytest.mark.parametrize("attention", ["fused", "unfused"])
@pytest.mark.parametrize("fields", [{"dp": 2}, {"tp": 2, "sequence_parallel": True}], ids=str)
def test_recomputation_replays_dropout(workers, attention, fields):
    subject = subject_of(layers=2, dropout=0.3, attention=attention)
    saved = losses(workers, subject, Strategy(microbatches=2, **fields))
    for mode in ("selective", "full"):
        strategy = Strategy(pp=2, microbatches=2, recompute=mode, schedule="zerobubble", **fields)
        assert losses(workers, subject, strategy) == pytest.approx(saved, rel=1e-12)
    assert losses(workers, subject, Strategy(microbatches=2, **fields), seed=1)[0] != saved[0]


def test_dropout_differs_between_steps_microbatches_and_replicas(workers):
    subject = subject_of(layers=2, dropout=0.3, attention="fused")
    ids, _ = tokens(0, samples=1)
    batch = (ids.expand(8, -1),) * 2
    seen = []
    for fields in ({"microbatches": 2}, {"dp": 2}):
        program = compile_subject(subject, Strategy(**fields))
        for half in (slice(0, 4), slice(4, 8)):
            labels = batch[1].clone()
            labels[half] = -100
            still = lambda p: torch.optim.SGD(p, lr=0.0)  # noqa: E731
            with Training(subject, program, workers(), optimizer=still) as training:
                seen += [training.step((batch[0], labels)).loss for _ in range(2)]
    # The first microbatch of the first replica is the same in both programs.
    assert len(set(seen)) == 6


@pytest.mark.parametrize("zero", [0, 3])
def test_bf16_compute_keeps_fp32_weights_and_sums(workers, zero):
    model = copy.deepcopy(transformer(**TIED)).float()
    subject = capture_subject(model, BATCHES[0], compute_dtype=torch.bfloat16)
    program = compile_subject(subject, Strategy(pp=2, dp=2, microbatches=2, zero=zero))
    for bucket in program.plans[0].buckets:
        types = [part.spec.dtype for part in (bucket.weights, bucket.master, bucket.gradients)]
        assert types == [torch.bfloat16, torch.float32, torch.float32]
    model(*BATCHES[0]).backward()
    tiny_steps = lambda p: torch.optim.SGD(p, lr=1e-3)  # noqa: E731
    with Training(subject, program, workers(), optimizer=tiny_steps) as training:
        training.step(BATCHES[0])
        weights = training.state_dict()
    # Steps of this size would be lost in bf16 weights.
    moved = torch.cat([(p - weights[name]).flatten() for name, p in model.named_parameters()])
    expected = torch.cat([1e-3 * p.grad.flatten() for p in model.parameters()])
    assert (moved - expected).norm() < 0.1 * expected.norm()


def test_a_meta_model_starts_from_the_same_weights_under_any_strategy(workers):
    with torch.device("meta"):
        model = Transformer(preset("tiny", **SMALL, **TIED)).double()
    subject = capture_subject(model, BATCHES[0])
    alone = losses(workers, subject, Strategy())
    assert losses(workers, subject, Strategy(pp=2, tp=2, zero=3)) == pytest.approx(alone, rel=1e-9)
    assert losses(workers, subject, Strategy(), seed=1)[0] != alone[0]


def test_the_trainer_on_ray_as_the_readme_shows_it():
    model = copy.deepcopy(transformer(**TIED))
    strategy = piper.Strategy(pp=2, microbatches=4)
    with piper.Trainer(model, BATCHES[0], strategy, optimizer=sgd, device="cpu") as trainer:
        result = trainer.step(BATCHES[0])
        with pytest.raises(piper.PiperError, match="compiled for"):
            trainer.step(tokens(0, samples=4))
        with pytest.raises(piper.PiperError, match="no target"):
            trainer.step((BATCHES[0][0], torch.full_like(BATCHES[0][1], -100)))
        weights = trainer.state_dict()
    loss = model(*BATCHES[0])
    loss.backward()
    sgd(model.parameters()).step()
    assert result.loss == pytest.approx(loss.item(), rel=1e-9)
    assert result.seconds > 0
    torch.testing.assert_close(weights, model.state_dict(), rtol=1e-9, atol=1e-9)
    with pytest.raises(piper.PiperError, match="closed"):
        trainer.step(BATCHES[0])


def test_the_authors_schedule_files(workers, shared_data):
    subject = subject_of(**MOE)
    files = sorted((shared_data / "schedules").glob("*.json"))
    assert len(files) >= 9
    for path in files:
        if "dp8" in path.name:
            wide = subject_of(samples=32, **MOE | {"experts": 8})
            assert compile_subject(wide, path).devices == 16
            assert compile_subject(wide, Strategy(directives=path, microbatches=4)).devices == 16
            continue
        assert_trains_like_one_process(workers, subject, path, BATCHES[:2])
        strategy = Strategy(directives=path, microbatches=2)
        assert_trains_like_one_process(workers, subject, strategy, BATCHES[:2])
