"""What Piper's ops launch and allocate on a GPU, at real sizes."""

import sys
import types
from importlib.machinery import ModuleSpec

import pytest
import torch

import piper
from experiments.dry_run.log import recording
from piper import ops
from piper.codegen.functions import runnable
from piper.ir import instructions as ir
from piper.ops.attending import choice, flash

OPS = torch.ops.piper
MIB = 2**20
TOKENS, HIDDEN, VOCAB, ROWS = 4096, 2048, 151936, 32768


def bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda")


def fp32(*shape):
    return torch.empty(shape, device="cuda")


def ints(*shape):
    return torch.empty(shape, dtype=torch.int64, device="cuda")


def watched(op, *args):
    """The names of the op's launches, and the bytes that it holds beyond its results."""
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad(), recording() as calls:
        results = op(*args)
    assert not [call for call in calls if call.kind == "wait"]
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return [call.name for call in calls if call.is_launch], scratch, results


def hidden():
    return bf16(TOKENS, HIDDEN)


def rows():
    return bf16(ROWS, HIDDEN)


CALLS = {
    "dispatch": lambda: (hidden(), ints(TOKENS, 8), 128),
    "dispatch_backward": lambda: (rows(), ints(ROWS), 8),
    "regroup": lambda: (ints(8, 16), ROWS),
    "permute_rows": lambda: (rows(), ints(ROWS), ints(ROWS)),
    "combine": lambda: (rows(), ints(ROWS), fp32(TOKENS, 8)),
    "combine_backward": lambda: (hidden(), rows(), ints(ROWS), fp32(TOKENS, 8)),
    "token_scores": lambda: (bf16(TOKENS, VOCAB), ints(TOKENS), 0),
    "token_scores_backward": lambda: (
        *fp32(2, TOKENS),
        bf16(TOKENS, VOCAB),
        ints(TOKENS),
        fp32(TOKENS),
        0,
    ),
    "rms_norm": lambda: (hidden(), bf16(HIDDEN), 1e-6),
    "rms_norm_backward": lambda: (hidden(), hidden(), bf16(HIDDEN), fp32(TOKENS, 1)),
    "rms_norm_backward_weight": lambda: (hidden(), hidden(), fp32(TOKENS, 1)),
    "rotary": lambda: (
        bf16(1, TOKENS, 32, 192)[..., 128:],
        *bf16(2, TOKENS, 1, 32),
        True,
        False,
        -1,
    ),
    "gated": lambda: (*rows().chunk(2, 1), "silu"),
    "gated_backward_joined": lambda: (bf16(ROWS, HIDDEN // 2), *rows().chunk(2, 1), "silu"),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_op_is_one_or_two_launches_and_copies_no_operand(name):
    launches, scratch, _ = watched(getattr(OPS, name), *CALLS[name]())
    assert 1 <= len(launches) <= 2
    assert scratch < 2 * MIB


SEQ = 32768
RULES = {
    "window": lambda: (None, None, 0.0, True, None, 4096),
    "padding": lambda: (ints(1, 1, 1, SEQ).bool(), None, 0.0, True, None),
    "documents": lambda: (
        None,
        None,
        0.0,
        True,
        None,
        None,
        ints(1, 1, SEQ, 1),
        ints(1, 1, 1, SEQ),
    ),
    "dropout": lambda: (None, ops.draw_seed(), 0.1, True, None),
}


def heads(count):
    return bf16(1, SEQ, count, 128).transpose(1, 2)


@pytest.mark.parametrize("rule", RULES)
def test_attention_needs_no_dense_mask_and_no_second_forward(rule):
    """A dense mask of booleans would take 1,024 MiB."""
    qkv, options = (heads(4), heads(1), heads(1)), RULES[rule]()
    forward, scratch, (out, lse) = watched(ops.attention, *qkv, *options)
    backward, more, _ = watched(ops.attention_backward, heads(4), *qkv, out, lse, *options)
    assert len(forward) == 1
    assert ("flash_fwd" in forward[0]) if rule == "window" else forward == ["_attention"]
    assert forward[0] not in backward
    assert max(scratch, more) < 160 * MIB


def test_flash_attention_3_is_taken_if_it_is_installed(monkeypatch):
    """The package is a stand-in. Only the choice is checked, so PyTorch's own version 2 runs."""
    package, activated = types.ModuleType("flash_attn_interface"), []
    package.__spec__ = ModuleSpec(package.__name__, None)
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setattr(flash.registry, "activate_flash_attention_impl", activated.append)
    monkeypatch.setattr(flash, "newer_version", flash.newer_version.__wrapped__)
    monkeypatch.setattr(choice, "_libraries", {})
    launches, *_ = watched(ops.attention, heads(4), heads(1), heads(1), None, None, 0.0, True, None)
    assert activated == ["FA3"]
    assert "flash_fwd" in launches[0]


class Clipped(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y[y < 0] = 0.1
        return y.square().mean()


def test_assignment_through_a_mask_does_not_hold_the_host():
    program = piper.compile(Clipped(8, 8), (torch.zeros(4, 8),), piper.Strategy())
    kernels = {i.kernel for i, _ in program.plans[0].flat() if isinstance(i, ir.Compute)}
    assert any(op.name == "aten.where" for kernel in kernels for op in kernel.graph.ops)
    for kernel in kernels:
        specs = [kernel.graph.specs[value] for value in kernel.graph.inputs]
        inputs = [torch.empty(spec.sizes(), dtype=spec.dtype, device="cuda") for spec in specs]
        run = runnable(kernel, "cuda:0")
        run(0, (), *inputs)  # the first call uploads constants
        watched(run, 0, (), *inputs)
