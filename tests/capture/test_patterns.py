"""Computations that a model spells out become fused ops, and give the same gradients."""

import copy
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import piper
from experiments.huggingface_parity import CASES, predictions
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.ir import instructions as ir
from piper.ir.analysis.memory import peak_bytes
from piper.models import Transformer, preset
from piper.training.checking import check_program
from piper.training.training import Training
from tests.hub_models import LATENT, SHAPE, made
from tests.oracle import tokens

SEQ = 8
QUIET = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
# Rounding may swap two experts that score alike, so each token takes all of them.
ALL_OF_TWO = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
SPELT_OUT = {"aten.rsqrt", "aten.silu", "aten.neg", "aten.tanh", "aten.slice_scatter", "aten.stack"}


def op_names(subject):
    return Counter(op.name for chunk in subject.model.chunks for op in chunk.graph.ops)


def checked(workers, model, batch):
    subject = capture_subject(model, batch)
    check_program(subject, compile_subject(subject, piper.Strategy()), batch, workers(1))
    return subject


@pytest.mark.parametrize(
    ("kind", "settings", "norms", "rotations", "gates"),
    [
        ("llama", {}, 3, 2, 1),
        ("qwen3_moe", ALL_OF_TWO | {"num_experts": 2}, 5, 2, 1),
        (
            "deepseek_v3",
            LATENT | ALL_OF_TWO | {"first_k_dense_replace": 0, "n_routed_experts": 2, "n_group": 1},
            5,
            2,
            2,
        ),
        ("gemma3_text", {"head_dim": 4, "sliding_window": 3}, 7, 2, 1),
        ("glm4", {"head_dim": 8}, 5, 2, 1),
        ("gpt2", QUIET, 0, 0, 0),
    ],
)
def test_hugging_face_models_in_bf16_get_the_fused_ops(
    workers, kind, settings, norms, rotations, gates
):
    """Against transformers' own gradients in fp32, to within the rounding of bf16."""
    model = made(kind, torch.float32, **SHAPE | {"num_hidden_layers": 1} | settings)
    ids, _ = tokens(0)
    batch, twin = {"input_ids": ids, "labels": ids}, copy.deepcopy(model)
    twin(**batch).loss.backward()
    subject = capture_subject(model, batch, compute_dtype=torch.bfloat16)
    names = op_names(subject)
    assert [names[f"piper.{n}"] for n in ("rms_norm", "rotary", "gated")] == [
        norms,
        rotations,
        gates,
    ]
    assert not SPELT_OUT & names.keys()
    for chunk in subject.model.chunks:
        specs = [chunk.graph.specs[value] for op in chunk.graph.ops for value in op.results]
        wide = {s.shape[-1] for s in specs if s.dtype == torch.float32 and len(s.shape) > 1}
        assert not wide & {SHAPE["hidden_size"], SHAPE["vocab_size"]}
        for op in (op for op in chunk.graph.ops if op.name == "piper.attention"):
            heads = getattr(model.config, "num_key_value_heads", 4) if kind != "gpt2" else 4
            assert chunk.graph.specs[op.reads[1]].shape[1] == heads
    program = compile_subject(subject, piper.Strategy())
    with Training(subject, program, workers(1), optimizer=torch.optim.SGD) as training:
        training.step(batch)
        found = training.gradients()
    for name, parameter in twin.named_parameters():
        assert (found[name] - parameter.grad).norm() < 0.1 * parameter.grad.norm() + 1e-4, name


class Spelt(nn.Module):
    """`function` of a projection [batch, 2 heads, SEQ, 4], of two parameters and of `ids`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.project = function, nn.Linear(4, 8)
        self.weight, self.table = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(SEQ, 4))

    def forward(self, x, ids):
        heads = self.project(x).unflatten(2, (2, 4)).transpose(1, 2)
        return self.function(heads, self, ids).sin().mean()


def spelt(workers, function):
    torch.manual_seed(0)
    ids = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2], [1, 1, 1, 1, 0, 0, 3, 3]])
    return checked(workers, Spelt(function).double(), (torch.randn(2, SEQ, 4).double(), ids))


def angles():
    return torch.arange(SEQ * 4, dtype=torch.float64).view(SEQ, 4)


def half_turn(x):
    return torch.cat((-x[..., 2:], x[..., :2]), -1)


def assigned(x, where, value):
    x = x.clone()
    x[where] = value
    return x


# The op that a function must give, and the op that a near miss must not give.
HITS = {
    "norm": (
        "piper.rms_norm",
        lambda x, m, _: x * ((x * x).mean(-1, True) + 0.1) ** -0.5 * m.weight,
    ),
    "geglu": ("piper.gated", lambda x, *_: x.cos() * F.gelu(x)),
    "rotary": ("piper.rotary", lambda x, *_: half_turn(x) * angles().sin() + angles().cos() * x),
    "scalar through a mask": ("aten.where", lambda x, *_: assigned(x, x > 0, 0.5)),
    "row through a mask": (
        "aten.where",
        lambda x, m, ids: assigned(x.transpose(1, 2), ids > 0, m.weight),
    ),
    "mask of a later dimension": (
        "aten.where",
        lambda x, *_: assigned(x, (..., angles() > 9), 0.5),
    ),
}
MISSES = {
    "learnt complex angles": (
        "piper.rotary",
        lambda x, m, _: x * (m.table * 1j).exp().real + half_turn(x) * (m.table * 1j).exp().imag,
    ),
    "complex pairs": (
        "piper.rotary",
        lambda x, *_: (
            (lambda z, t: z * t + half_turn(z) * t)((x * 1j).exp(), (angles() * 1j).exp()).real
        ),
    ),
    "read by strides": (
        "piper.gated",
        lambda x, *_: torch.cat((F.silu(x) * x, x), -1).as_strided(
            (len(x), 2, 7, 16), (128, 64, 8, 1)
        ),
    ),
    "norm over positions": (
        "piper.rms_norm",
        lambda x, *_: x * (x.pow(2).mean(2, True) + 0.1).rsqrt(),
    ),
    "norm of another": (
        "piper.rms_norm",
        lambda x, *_: x * (x.cos().pow(2).mean(-1, True) + 0.1).rsqrt(),
    ),
    "gate that broadcasts": ("piper.gated", lambda x, m, _: F.silu(x) * m.weight),
    "learnt angles": (
        "piper.rotary",
        lambda x, m, _: x * m.table.cos() + half_turn(x) * m.table.sin(),
    ),
    "turn of another": ("piper.rotary", lambda x, *_: x * angles() + half_turn(x.cos()) * angles()),
    "unequal halves": (
        "piper.rotary",
        lambda x, *_: x * angles() + torch.cat((-x[..., 1:], x[..., :1]), -1) * angles(),
    ),
}


@pytest.mark.parametrize("name", [*HITS, *MISSES])
def test_a_pattern_is_found_only_where_it_is(workers, name):
    op, function = (HITS | MISSES)[name]
    names = op_names(spelt(workers, function))
    assert (op in names) == (name in HITS)
    assert "aten.index_put" not in names


def changed_later(q, k, ids):
    keep = (ids > 0)[:, None, None, :]
    mask = (k <= q) & keep
    keep.fill_(True)
    return mask


def changed_diagonal(q, k, ids):
    mask = (k < q) & (ids > 0)[:, None, None, :]
    mask.diagonal(dim1=-2, dim2=-1).fill_(True)
    return mask & (k > q - 3)


def changed_constant(*_):
    starts = torch.zeros(SEQ, dtype=torch.long)
    starts[4::4].fill_(1)
    documents = starts.cumsum(0)
    return documents[:, None] == documents[None, :]


# A mask from the queries' and keys' positions and from ids, and the rules that stand for it.
MASKS = {
    "tril": (
        lambda q, k, _: torch.ones(SEQ, SEQ, dtype=torch.bool).tril().triu(-2),
        {"causal": True, "window": 3},
    ),
    "both ways": (lambda q, k, _: (q - 2 < k) & (k <= q + 1), {"window": 2}),
    "padding": (
        lambda q, k, ids: (ids > 0)[:, None, None, :] & (q >= k),
        {"causal": True, "mask": "keys"},
    ),
    "documents": (
        lambda q, k, ids: (ids[:, None, None, :] == ids[:, None, :, None]) & (k <= q),
        {"causal": True, "query_ids": True},
    ),
    "padding sees itself": (
        lambda q, k, ids: ((k < q) & (ids > 0)[:, None, None]) | (k == q),
        {"causal": True, "mask": "keys", "sees_itself": True},
    ),
    "lopsided": (lambda q, k, _: (k > q - 3) & (k <= q + 1), {"mask": "dense"}),
    "strictly earlier": (lambda q, k, _: k < q, {"mask": "dense"}),
    "prefix": (lambda q, k, _: (k <= q) | (k < 3), {"mask": "dense"}),
    "every other": (
        lambda q, k, _: (k <= q) & ((q - k) % 2 == 0),
        {"causal": True, "mask": "dense"},
    ),
    "ordered ids": (
        lambda q, k, ids: ids[:, None, None, :] <= ids[:, None, :, None],
        {"mask": "dense"},
    ),
    "by keyword": (
        lambda q, k, ids: torch.logical_and(k <= q, other=(ids > 0)[:, None, None]),
        {"mask": "dense"},
    ),
    "changed through a view": (changed_diagonal, {"mask": "dense"}),
    "constant changed through a view": (changed_constant, {"query_ids": True}),
    "changed later": (changed_later, {"causal": True, "mask": "dense"}),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_rules_of_a_mask_take_its_place(workers, name):
    mask_of, rules = MASKS[name]

    def attend(x, _, ids):
        positions = torch.arange(SEQ)
        return F.scaled_dot_product_attention(x, x, x, mask_of(positions[:, None], positions, ids))

    chunks = spelt(workers, attend).model.chunks
    ((graph, op),) = [(c.graph, op) for c in chunks for op in c.graph.ops if "attention" in op.name]
    found = {name: op.argument(name) for name in ("causal", "window", "sees_itself")}
    found["query_ids"] = op.argument("query_ids") is not None
    if mask := op.argument("mask"):
        found["mask"] = "keys" if graph.specs[mask.value].shape[2] == 1 else "dense"
    assert {name: value for name, value in found.items() if value} == rules


def test_a_norm_over_the_batch_still_mixes_samples():
    def normed(x, *_):
        y = x.permute(1, 2, 3, 0)
        return y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    batch = (torch.randn(2, SEQ, 4), torch.zeros(2, SEQ, dtype=torch.long))
    assert "rms_norm" in capture_subject(Spelt(normed), batch).model.mixes_samples


def test_padding_costs_a_long_sequence_no_dense_mask():
    with torch.device("meta"):
        model = Transformer(preset("tiny", layers=1, seq_len=32768))
    ids = torch.zeros(1, 32768, dtype=torch.long)
    bare, padded = (
        peak_bytes(piper.compile(model, batch, piper.Strategy()).plans[0])
        for batch in [(ids, ids), (ids, ids, ids)]
    )
    assert padded - bare < 2**20


@pytest.mark.parametrize("shape", [{}, {"gated_mlp": False, "norm": "layer"}], ids=["llama", "gpt"])
@pytest.mark.parametrize("schedule", ["1f1b", "zerobubble"])
def test_compiled_kernels_save_less(shape, schedule):
    with torch.device("meta"):
        model = Transformer(preset("tiny", layers=4, ffn=256, seq_len=256, **shape))
    ids = torch.zeros(16, 256, dtype=torch.long)
    subject = capture_subject(model, (ids, ids))
    plain, compiled = (
        peak_bytes(compile_subject(subject, strategy).plans[0])
        for fuses in (False, True)
        for strategy in [piper.Strategy(pp=2, microbatches=4, schedule=schedule, compile=fuses)]
    )
    assert compiled < 0.95 * plain


def test_experts_kept_as_hugging_face_keeps_them_need_no_copy_of_a_gradient():
    model = made("mixtral", **SHAPE, num_local_experts=4)
    ids, _ = tokens(0)
    program = piper.compile(model, {"input_ids": ids, "labels": ids}, piper.Strategy())
    kernels = {i.kernel for i, _ in program.plans[0].flat() if isinstance(i, ir.Compute)}
    (experts,) = [k for k in kernels if any("grouped_mm_weight" in op.name for op in k.graph.ops)]
    names = [op.name for op in experts.graph.ops]
    assert "piper.gated_backward_joined" in names
    assert "aten.cat" not in names
    assert not any(op.reads[1] in experts.bases for op in experts.graph.ops if not op.results)


@pytest.mark.parametrize("name", CASES)
def test_a_hugging_face_configuration_costs_what_its_preset_costs(name):
    for _, (ours, theirs) in predictions(name, layers=4 if name == "deepseek-v3" else 2):
        assert math.isclose(theirs.step_seconds, ours.step_seconds, rel_tol=0.03)
        assert math.isclose(theirs.peak_memory_bytes, ours.peak_memory_bytes, rel_tol=0.03)
