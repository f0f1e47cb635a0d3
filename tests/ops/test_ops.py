"""Piper's ops against plain PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

from piper import ops
from piper.errors import InputError
from tests.ops import op_cases
from tests.ops.op_cases import TOLERANCES, assert_same, plain_attention, strided

every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def qkv(dtype=torch.float64, batch=2, kv_heads=2, value_size=8):
    shapes = (batch, 4, 6, 8), (batch, kv_heads, 6, 8), (batch, kv_heads, 6, value_size)
    return [strided(*shape, dtype=dtype) for shape in shapes]


@every_dtype
@pytest.mark.parametrize(("kv_heads", "value_size"), [(4, 8), (2, 8), (1, 4), (2, 12)])
def test_causal_attention(dtype, kv_heads, value_size):
    assert_same(
        lambda *x: ops.attention(*x, None, None, 0.0, True, None)[0],
        lambda *x: plain_attention(*x, causal=True),
        *qkv(dtype, 2, kv_heads, value_size),
    )


@pytest.mark.parametrize("shape", [(2, 1, 1, 6), (1, 4, 6, 6), (2, 1, 6, 1)])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_masked_attention_with_a_fully_masked_row(shape, additive, causal, dropout):
    allowed = strided(*shape) > -0.5
    allowed[0, 0, 0] = False
    bias = strided(*shape) if additive else torch.zeros(shape, dtype=torch.float64)
    bias.masked_fill_(~allowed, -math.inf)
    whole = bias + torch.full((6, 6), -math.inf if causal else 0.0).triu(1)
    mask, seed = bias if additive else allowed, ops.draw_seed()

    def plain(*x):
        torch.manual_seed(int(seed))
        return plain_attention(*x, whole, dropout, scale=0.4)

    assert_same(lambda *x: ops.attention(*x, mask, seed, dropout, causal, 0.4)[0], plain, *qkv())


def test_attention_dropout_follows_its_seed_and_spares_the_global_generator():
    q, k, v = (x.requires_grad_() for x in qkv())
    seeds = [ops.draw_seed(), ops.draw_seed()]
    state = torch.get_rng_state()
    a, b, c = (ops.attention(q, k, v, None, seeds[i], 0.5, True, None)[0] for i in (0, 0, 1))
    a.sum().backward()
    assert torch.equal(a, b)
    assert not torch.equal(a, c)
    assert torch.equal(state, torch.get_rng_state())


def test_attention_refuses_what_it_would_get_wrong():
    with pytest.raises(InputError, match="needs a seed"):
        ops.attention(*qkv(), None, None, 0.1, True, None)
    learned = strided(1, 1, 6, 6).requires_grad_()
    with pytest.raises(InputError, match="mask needs a gradient"):
        ops.attention(*qkv(), learned, None, 0.0, False, None)


@every_dtype
@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(dtype, rows, weighted):
    op_cases.check_rms_norm(dtype, rows, 16, weighted)


@pytest.mark.parametrize("rule", op_cases.RULES)
@pytest.mark.parametrize("seq", [9, 600])
def test_attention_under_windows_padding_and_documents(rule, seq):
    op_cases.check_attention_rule(rule, torch.float64, seq)


@every_dtype
@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("activation", op_cases.ACTIVATIONS)
def test_gated(dtype, rows, activation):
    op_cases.check_gated(activation, dtype, rows, 6)


@every_dtype
@pytest.mark.parametrize("rotation", op_cases.ROTATIONS)
def test_rotary(dtype, rotation):
    op_cases.check_rotary(*rotation, dtype, 5)


@every_dtype
@pytest.mark.parametrize(("tokens", "vocab"), [(0, 8), (7, 12), (67, 2048)])
@pytest.mark.parametrize("parts", [1, 2])
def test_token_scores_give_cross_entropy(dtype, tokens, vocab, parts):
    op_cases.check_loss(dtype, tokens, vocab, parts)


@every_dtype
@pytest.mark.parametrize("sizes", [[3, 0, 5], [0, 0, 0]])
def test_grouped_mm(dtype, sizes):
    assert_same(
        lambda rows, weight: ops.grouped_mm(rows, weight.mT, torch.tensor(sizes)),
        lambda rows, weight: torch.cat([*map(F.linear, rows.split(sizes), weight)]),
        strided(sum(sizes), 4, dtype=dtype),
        torch.randn(3, 6, 4, dtype=dtype),
    )


def test_grouped_mm_refuses_counts_that_miss_rows():
    with pytest.raises(InputError, match="add up to 3, but there are 4 rows"):
        ops.grouped_mm(strided(4, 2), strided(2, 2, 2), torch.tensor([1, 2]))


def test_dispatch_sorts_stably_by_expert():
    x, choice = torch.tensor([[0.0], [1.0], [2.0]]), torch.tensor([[2, 0], [0, 3], [2, 0]])
    rows, counts, order = ops.dispatch(x, choice, 5)
    assert rows.flatten().tolist() == [0, 1, 2, 0, 2, 1]
    assert counts.tolist() == [3, 0, 2, 1, 0]
    assert order.tolist() == [1, 2, 5, 0, 4, 3]


@every_dtype
@pytest.mark.parametrize("tokens", [0, 7])
def test_dispatch_then_combine(dtype, tokens):
    op_cases.check_routing(dtype, tokens, 5)


def test_balance_bias_moves_towards_idle_experts():
    bias = torch.zeros(3)
    ops.balance_bias(bias, torch.tensor([1, 2, 3]), 0.5)
    assert bias.tolist() == [0.5, 0.0, -0.5]


def test_deferred_bias_updates_apply_once_to_the_summed_counts():
    first, second = torch.zeros(2), torch.zeros(2)
    with ops.deferred_bias_updates():
        for counts in ([9, 0], [1, 2], [1, 2]):
            ops.balance_bias(first, torch.tensor(counts), 1.0)
        ops.balance_bias(second, torch.tensor([0, 1]), 2.0)
        assert not first.any()
    assert (first.tolist(), second.tolist()) == ([-1, 1], [2, -2])


def examples(rows):
    """Arguments for the forward ops, in bf16 and not contiguous."""

    def tensor(*shape):
        return strided(*shape, dtype=torch.bfloat16).requires_grad_()

    heads = [x.requires_grad_() for x in qkv(torch.bfloat16, rows, value_size=4)]
    return [
        (ops.attention, (*heads, None, None, 0.0, True, None)),
        (ops.attention, (*heads, None, ops.draw_seed(), 0.2, True, None)),
        (ops.rms_norm, (tensor(rows, 3, 8), tensor(8), 1e-5)),
        (ops.token_scores, (tensor(rows, 8), torch.arange(rows), 0)),
        (ops.grouped_mm, (tensor(rows, 4), tensor(2, 4, 3), torch.tensor([0, rows]))),
        (ops.dispatch, (tensor(rows, 4), torch.randint(3, (rows, 2)), 3)),
        (ops.combine, (tensor(2 * rows, 4), torch.randperm(2 * rows), tensor(rows, 2))),
        (ops.gated, (tensor(rows, 3, 4), tensor(rows, 3, 4), "silu")),
        (ops.rotary, (tensor(rows, 3, 2, 4), *torch.ones(2, 3, 1, 4).bfloat16(), False, True, 1)),
    ]


def layouts(result):
    tensors = result if isinstance(result, tuple) else (result,)
    return [(x.shape, x.dtype, x.stride() if x.numel() else None) for x in tensors]


class CompareWithMeta(torch.utils._python_dispatch.TorchDispatchMode):
    """Runs each of Piper's ops as a plain function and on meta tensors, and compares layouts."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "piper":
            return op(*args, **(kwargs or {}))
        with torch.no_grad():
            result = ops.IMPLEMENTATIONS[str(op)](*args)
            meta = op(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in args))
        assert layouts(result) == layouts(meta), op
        self.seen.append(op)
        return result


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("index", range(9))
def test_fake_kernels_promise_the_real_layouts(rows, index):
    op, args = examples(rows)[index]
    with CompareWithMeta() as mode:
        result = op(*args)
        out = result[0] if isinstance(result, tuple) else result
        out.backward(strided(*out.shape, dtype=out.dtype))
    assert len(mode.seen) >= 2


@pytest.mark.parametrize("index", [0, 2, 3, 5, 7, 8])
def test_opcheck(index):
    assert set(torch.library.opcheck(*examples(3)[index]).values()) == {"SUCCESS"}
