"""Models, batches and splits that cannot be trained exactly are refused by name."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import piper
from piper import PiperError, Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.errors import InputError, cause_of
from piper.training.storage.initial import initial_tensors
from piper.training.training import Training
from tests.odd_models import DATA, PIPED, Stack, Wrapped
from tests.oracle import sgd, subject_of, tokens


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def autocast(self, layer, x, first):
    with torch.autocast("cpu"):
        return layer(x)


def hooked(self, layer, x, first):
    y = layer(x)
    y.register_hook(lambda grad: 2 * grad)
    return y


def counting(self, layer, x, first):
    self.seen += 1
    return layer(x)


REFUSED = {
    "graph break at .*test_refused_models.py, line": lambda self, layer, x, first: (
        layer(x) if x.sum() > 0 else x
    ),
    "depends on a tensor's values": lambda self, layer, x, first: layer(x) * x[x > 0].mean(),
    "buffer seen": counting,
    "autocast": autocast,
    "hook": hooked,
    "random": lambda self, layer, x, first: layer(x) * random.random(),
    "changes its input in place": lambda self, layer, x, first: Doubled.apply(layer(x)),
    "mixes the samples": lambda self, layer, x, first: layer(x - x.mean(0)),
    "mixes the samples of": lambda self, layer, x, first: layer((x @ x.T).softmax(1) @ x),
    "mixes the samples of a": lambda self, layer, x, first: layer(x.softmax(0)),
    "mixes the samples of a batch": lambda self, layer, x, first: layer(x) + x.roll(1, 0),
    "aten.sub": lambda self, layer, x, first: layer(x) - (first.detach() - first.detach().mean()),
    "batch_norm": lambda self, layer, x, first: F.batch_norm(layer(x), None, None, training=True),
    "aten.slice": lambda self, layer, x, first: torch.cat([layer(x)[1:], x[:1]]),
    "piper.attention": lambda self, layer, x, first: F.scaled_dot_product_attention(layer(x), x, x),
    "one batch size only": lambda self, layer, x, first: layer(x.view(8, 6)),
    "branches on its batch size": lambda self, layer, x, first: layer(x) if len(x) > 4 else x,
    "fails on this batch": lambda self, layer, x, first: layer(x[:, :3]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_run_correctly_is_refused(message):
    model = Stack(REFUSED[message])
    before = dict(model.named_parameters())
    with pytest.raises(PiperError, match=message):
        piper.compile(model, DATA[0], PIPED)
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        (Wrapped(nn.Linear(6, 6), lambda out, y: out - y), DATA[0], "its loss as a scalar"),
        (Stack().requires_grad_(False), DATA[0], "no trainable parameter"),
        (Stack().float(), DATA[0], "multiplies torch.float32 with torch.float64"),
        (Stack(), DATA[0][:1], "does not fit Stack.forward"),
        (Stack(), DATA[0][0], "tuple or a dict"),
        (Stack(), (DATA[0][0], 3), "not a tensor"),
    ],
)
def test_bad_models_and_batches(model, batch, message):
    with pytest.raises(PiperError, match=message):
        piper.compile(model, batch, Strategy())


def test_heads_that_do_not_divide_are_refused_by_name():
    with pytest.raises(PiperError, match=r"layers\.0\.attn .* among 8 devices: its heads"):
        compile_subject(subject_of(), Strategy(tp=8))
    with pytest.raises(PiperError, match="sequences of 6 do not divide"):
        ids = torch.zeros(2, 6, dtype=torch.long)
        piper.compile(subject_of().module, (ids, ids), Strategy(tp=4, sequence_parallel=True))


def test_ids_and_labels_outside_the_vocabulary_are_refused(workers):
    subject, (ids, labels) = subject_of(), tokens(0)
    program = compile_subject(subject, Strategy(tp=2))
    with Training(subject, program, workers(), optimizer=sgd) as training:
        with pytest.raises(PiperError, match="input 0 holds 32, but the model takes 0 to 31"):
            training.step((ids.clamp(min=32), labels))
        with pytest.raises(PiperError, match=r"input 1 holds -1, .* or -100 to ignore"):
            training.step((ids, labels.clamp(min=-1)))
        assert training.step((ids, labels)).loss > 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: F.mse_loss(out, y).sqrt(),
        lambda out, y: F.mse_loss(out - out.mean(), y),
        lambda out, y: (out * y).sum() / (out + y).sum(),
    ],
    ids=["root", "centred", "dice"],
)
def test_a_loss_that_is_no_mean_over_samples_is_not_split(loss):
    subject = capture_subject(Wrapped(nn.Linear(6, 6), loss), DATA[0])
    assert compile_subject(subject, Strategy()).devices == 1
    with pytest.raises(PiperError, match="mixes the samples"):
        compile_subject(subject, Strategy(microbatches=2))


def test_an_op_without_a_derivative_is_refused():
    model = Wrapped(nn.Linear(6, 6), lambda out, y: torch.special.zeta(out.exp(), y.exp()).mean())
    with pytest.raises(InputError, match=r"Cannot differentiate .*'zeta'[^.]*\. Write it"):
        compile_subject(capture_subject(model, DATA[0]), Strategy())


@pytest.mark.parametrize(
    ("text", "cause"), [("", "RuntimeError"), (" \n", "RuntimeError"), ("\nNo.\nSee x.", "No")]
)
def test_any_error_has_a_cause_to_quote(text, cause):
    assert cause_of(RuntimeError(text)) == cause


def test_a_meta_buffer_that_nothing_initialises_is_refused():
    with torch.device("meta"):
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.ones(2, dtype=torch.bool))
    with pytest.raises(PiperError, match="mask is on the meta device"):
        dict(initial_tensors(model, 0))


def test_a_capture_that_fails_inside_pytorch_leaves_it_as_it_was(monkeypatch):
    def broken(function):
        torch._C._functorch._func_increment_nesting(True)
        torch._enable_functionalization(reapply_views=True)
        raise AssertionError("an internal fault")

    def state():
        keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        return str(keys), torch._C._functorch.peek_interpreter_stack(), torch.is_grad_enabled()

    before, model = state(), Wrapped(nn.Linear(6, 6), F.mse_loss)
    monkeypatch.setattr(torch.func, "functionalize", broken)
    with pytest.raises(InputError, match="Cannot capture the model: an internal fault"):
        capture_subject(model, DATA[0])
    assert state() == before
    model(*DATA[0]).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_vmap_is_refused_by_name():
    model = Wrapped(nn.Linear(6, 6), lambda out, y: torch.vmap(torch.dot)(out, y).mean())
    with pytest.raises(InputError, match=r"torch\.vmap"):
        capture_subject(model, DATA[0])
