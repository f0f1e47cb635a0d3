"""The values of the Triton kernels, under Triton's interpreter. `make cuda-dry-run` runs this.

The interpreter computes in NumPy, which has no bf16, so fp16 stands for the 16-bit types.
"""

import math
import os

import pytest
import torch

from experiments.gpu_check.bench import Bench
from experiments.gpu_check.ops import added_ops
from piper import ops
from piper.ops import fused
from tests.ops import op_cases
from tests.ops.op_cases import strided

if os.environ.get("TRITON_INTERPRET") != "1":
    pytest.skip("needs Triton, and TRITON_INTERPRET=1", allow_module_level=True)

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
piper = torch.ops.piper


@pytest.fixture(autouse=True)
def _runs_triton(monkeypatch):
    """A test that fell back on PyTorch's ops would prove nothing."""
    from triton.runtime.interpreter import InterpretedFunction

    run, launched = InterpretedFunction.run, []
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda *a, **k: launched.append(1) or run(*a, **k)
    )
    torch.manual_seed(0)
    yield
    assert launched


@every_dtype
@pytest.mark.parametrize("rule", op_cases.RULES)
def test_attention(dtype, rule):
    op_cases.check_attention_rule(rule, dtype, 150)


@pytest.mark.parametrize(("queries", "keys"), [(70, 20), (20, 70), (1, 1)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_of_unequal_lengths(queries, keys, causal):
    op_cases.assert_same(
        lambda *x: ops.attention(*x, None, None, 0.0, causal, None)[0],
        lambda *x: op_cases.plain_attention(*x, causal=causal),
        *(strided(1, 2, seq, 8, dtype=torch.float32) for seq in (queries, keys, keys)),
    )


def test_attention_skips_the_tiles_of_other_documents():
    """A tile that was visited would spread its NaN, even where its weights are zero."""
    q, k, v = torch.randn(3, 1, 1, 256, 8)
    ids = (torch.arange(256) // 128)[None, None]
    v[:, :, :128] = math.nan
    out, _ = ops.attention(q, k, v, None, None, 0.0, True, None, None, ids[..., None], ids[None])
    assert out[:, :, 128:].isfinite().all()


def test_attention_drops_the_same_scores_in_both_passes():
    """With the identity as values, the result shows which scores were kept."""
    q, k, v = torch.randn(3, 2, 2, 48, 48)
    seed, eye = ops.draw_seed(), torch.eye(48).expand_as(v)
    kept = ops.attention(q, k, eye, None, seed, 0.3, False, None)[0] != 0
    other = ops.attention(q, k, eye, None, ops.draw_seed(), 0.3, False, None)[0] != 0
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.02)
    for shifted in (other, *(kept.roll(1, dim) for dim in range(4))):
        assert (kept & shifted).float().mean().item() == pytest.approx(0.49, abs=0.025)
    op_cases.assert_same(
        lambda *x: ops.attention(*x, None, seed, 0.3, False, 0.2)[0],
        lambda q, k, v: (0.2 * q @ k.mT).softmax(-1) * kept / 0.7 @ v,
        *(q, k, v),
    )


@every_dtype
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (37, 24), (3, 2500)])
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(dtype, rows, width, weighted, monkeypatch):
    monkeypatch.setattr(fused.norm, "_SUM_PROGRAMS", 2)
    op_cases.check_rms_norm(dtype, rows, width, weighted)


@every_dtype
@pytest.mark.parametrize("activation", op_cases.ACTIVATIONS)
def test_gated(dtype, activation):
    op_cases.check_gated(activation, dtype, 3, 600)


@every_dtype
@pytest.mark.parametrize("rotation", op_cases.ROTATIONS)
def test_rotary(dtype, rotation):
    op_cases.check_rotary(*rotation, dtype, 50)


@every_dtype
@pytest.mark.parametrize(("tokens", "vocab", "parts"), [(7, 12, 2), (3, 9000, 1)])
def test_loss(dtype, tokens, vocab, parts):
    op_cases.check_loss(dtype, tokens, vocab, parts)


def test_a_part_of_the_vocabulary_that_is_ruled_out_adds_nothing():
    logits = torch.full((2, 8), -math.inf, requires_grad=True)
    lse, picked = ops.token_scores(logits, torch.tensor([0, 1]), 1)
    torch.logaddexp(lse, torch.zeros(2)).sum().backward()
    assert (lse.tolist(), picked.tolist()) == ([-math.inf] * 2, [0, 0])
    assert not logits.grad.any()


@every_dtype
@pytest.mark.parametrize(("tokens", "width"), [(7, 600), (2100, 3)])
def test_dispatch_then_combine(dtype, tokens, width):
    op_cases.check_routing(dtype, tokens, width)


def test_dispatch_sorts_stably():
    choice = torch.randint(5, (2100, 2))
    _, counts, order = ops.dispatch(torch.zeros(2100, 1), choice, 7)
    assert torch.equal(order, choice.flatten().argsort(stable=True))
    assert torch.equal(counts, choice.flatten().bincount(minlength=7))
    assert torch.equal(fused.routing.offsets(counts), counts.cumsum(0).int())


def test_regrouping_sorts_rows_by_expert_and_then_by_sender():
    counts = torch.tensor([[2, 0, 600], [0, 0, 1], [3, 0, 4]])
    owners = torch.arange(3).repeat(3).repeat_interleave(counts.flatten())
    order, inverse, totals = piper.regroup(counts, len(owners))
    assert torch.equal(order, owners.argsort(stable=True))
    assert torch.equal(inverse, order.argsort())
    assert totals.tolist() == [5, 0, 605]
    rows = torch.randn(len(owners), 5)
    assert torch.equal(piper.permute_rows(rows, order, inverse), rows[order])
    assert torch.equal(piper.permute_sum(rows, rows.exp(), order), (rows + rows.exp())[order])


def test_a_part_of_an_embedding_and_its_gradient():
    table, ids = torch.randn(12, 5, requires_grad=True), torch.randint(12, (4, 9))
    whole, grad = torch.nn.functional.embedding(ids, table, padding_idx=5), torch.randn(4, 9, 5)
    whole.backward(grad)
    parts = [piper.embedding_part(x, ids, at, 5) for at, x in enumerate(table.detach().chunk(3))]
    assert torch.equal(sum(parts), whole)
    total = torch.ones(12, 5)
    for at, part in enumerate(total.chunk(3)):
        piper.accumulate_rows(part, grad, ids, at, 5)
    torch.testing.assert_close(total, 1 + table.grad)


def test_narrow_gradients_add_up_in_fp32_and_idle_experts_add_nothing():
    total, value = torch.randn(3, 200, 170), torch.randn(3, 200, 170).half()
    expected = total + value * torch.tensor([1, 0, 1])[:, None, None]
    value[1] = math.nan
    fused.sums.clear_idle(value, torch.tensor([4, 0, 1]))
    piper.accumulate(total, value)
    assert torch.equal(total, expected)


def test_blocks_of_attention_and_their_merging():
    assert added_ops.attention_blocks(Bench("cpu", 1), torch.float32, seq=72)["error"] < 1e-5


def test_tokens_whose_slots_go_nowhere():
    choice, x = torch.randint(4, (300, 3)), torch.randn(300, 70)
    counts, order = piper.sort_slots(choice, 3)
    assert torch.equal(counts, choice.flatten().bincount()[:3])
    rows = piper.take_tokens(x, order, 3, int(counts.sum()))
    assert torch.equal(rows, x[order[: len(rows)] // 3])
    torch.testing.assert_close(piper.sum_tokens(rows, order, 3), x * (choice < 3).sum(1)[:, None])


@pytest.mark.parametrize("recipe", ["fp8", "fp8_row"])
@pytest.mark.parametrize("shape", [(70, 150), (3, 20, 40)])
def test_casts_to_fp8(recipe, shape):
    """The interpreter rounds to FP8 otherwise than a GPU, so these numbers need no rounding."""
    x = (torch.randint(1, 8, shape) * 2.0 ** torch.randint(-3, 1, shape)).half()
    by_rows, row_scales, by_columns, column_scales = piper.quantize(
        x, None, recipe, "input", True, True
    )
    assert torch.equal(by_rows.float() * row_scales, x.float())
    assert torch.equal(by_columns.float() * column_scales, x.float())
    assert by_columns.mT.is_contiguous() and 224 < by_rows.float().max() <= 448
    assert torch.equal(piper.by_columns(by_rows).float(), by_rows.float())
