"""The losses that people use have the whole batch's gradients, however unevenly it is padded."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from piper import PiperError, Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.training.checking import check_program
from piper.training.evaluation import Evaluation
from piper.training.training import Training
from tests.oracle import MOE, assert_trains_like_one_process, sgd, tokens, transformer


class Scored(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.loss = nn.Sequential(nn.Embedding(32, 6), nn.Linear(6, 32)).double(), loss

    def forward(self, ids, labels, *count):
        return self.loss(self.layers(ids), labels, *count)


def entropy(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def z_loss(z, y):
    return entropy(z, y) + 0.1 * (z.logsumexp(-1).square() * (y >= 0)).sum() / (y >= 0).sum()


def pairs(z, y):
    scores = -entropy(z, y, reduction="none").view_as(y).sum(1)
    return -F.logsigmoid(scores[::2] - scores[1::2]).mean()


def dice(z, y):
    p, t = z.max(-1).values.sigmoid(), (y > 9).double()
    return 1 - 2 * (p * t).sum() / (p.sum() + t.sum())


LOSSES = {
    "smoothed": lambda z, y: entropy(z, y, label_smoothing=0.1),
    "z-loss": z_loss,
    "second token": lambda z, y: entropy(z, y) + 0.3 * entropy(z[:, :-2], y[:, 2:]),
    "summed": lambda z, y: entropy(z, y, reduction="sum"),
    "pairs": pairs,
    "taken along": lambda z, y: (
        z.take_along_dim(y.clamp(min=0)[..., None], 2)[..., 0] * (y >= 0)
    ).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_term_has_its_own_divisor(workers, name):
    subject = capture_subject(Scored(LOSSES[name]), tokens(0))
    assert_trains_like_one_process(
        workers, subject, Strategy(dp=2, microbatches=2), [tokens(0), tokens(1)]
    )


def test_a_divisor_that_the_batch_brings(workers):
    model = Scored(lambda z, y, count: entropy(z, y, reduction="sum") / count)
    batch = (*tokens(0), (tokens(0)[1] >= 0).sum())
    subject = capture_subject(model, batch, broadcast=[2])
    assert_trains_like_one_process(workers, subject, Strategy(microbatches=4), [batch])


def test_evaluation_takes_the_totals_of_its_own_batch(workers):
    subject = capture_subject(model := Scored(z_loss).eval(), tokens(0))
    program = compile_subject(subject, Strategy(dp=2, microbatches=2))
    with Training(subject, program, workers(), optimizer=sgd) as training:
        loss = Evaluation.of(subject, program, lambda: subject).run(training, tokens(1)).loss
    assert loss == pytest.approx(model(*tokens(1)).item(), rel=1e-9)


@pytest.mark.parametrize("half", [lambda x: x.chunk(2)[0], lambda x: x[: len(x) // 2]])
def test_half_of_the_batch_is_not_half_of_each_microbatch(half):
    subject = capture_subject(Scored(lambda z, y: half(z).square().mean()), tokens(0))
    assert "works across samples" in subject.model.mixes_samples


def test_a_pair_is_not_cut_in_two():
    with pytest.raises(PiperError, match="groups of 2, but microbatches have 1"):
        compile_subject(capture_subject(Scored(pairs), tokens(0)), Strategy(microbatches=8))


def test_a_loss_over_the_whole_batch_trains_unsplit_and_is_refused_otherwise(workers):
    subject = capture_subject(Scored(dice), tokens(0))
    assert_trains_like_one_process(workers, subject, Strategy(), [tokens(0)])
    with pytest.raises(PiperError, match=r"aten\.div .* is not linear in a sum"):
        compile_subject(subject, Strategy(microbatches=2))


def test_check_does_not_take_the_captures_word(workers):
    subject = capture_subject(Scored(dice), tokens(0))
    blind = dataclasses.replace(subject.model, mixes_samples=None, grain=1, has_balance_loss=True)
    subject = dataclasses.replace(subject, model=blind)
    program = compile_subject(subject, Strategy(microbatches=2))
    with pytest.raises(PiperError, match="depends on how the batch is split"):
        check_program(subject, program, tokens(0), workers())


class TwoHeads(Scored):
    def __init__(self, second):
        super().__init__(second)
        self.other = nn.Linear(6, 32).double()

    def forward(self, ids, labels):
        z, other = self.layers(ids), self.other(self.layers[0](ids))
        return dice(z, labels) + self.loss(z, other, labels)


@pytest.mark.parametrize(
    "second",
    [
        lambda z, other, y: (other[..., 0] * (z.argmax(-1) == y)).mean(),
        lambda z, other, y: (other * (z > 0)).mean(),
        lambda z, other, y: F.mse_loss(other[..., 0], z.argmax(-1).double()),
        lambda z, other, y: entropy(other, z.argmax(-1)),
    ],
    ids=["accuracy", "threshold", "regression", "pseudo-labels"],
)
def test_a_head_that_gives_another_its_targets_is_no_router(second):
    assert "not linear" in capture_subject(TwoHeads(second), tokens(0)).model.mixes_samples


class Routed(nn.Module):
    def __init__(self, loss):
        super().__init__()
        inner = transformer(layers=1, **MOE, balance_loss=0.3)
        self.embed, self.mlp, self.head, self.loss = (
            inner.embed,
            inner.layers[0].mlp,
            inner.lm_head,
            loss,
        )

    def forward(self, ids, labels):
        x, balance = self.mlp(self.embed(ids))
        return self.loss(F.linear(x, self.head.weight), labels) + balance


def test_a_router_excuses_only_its_own_balance_loss(workers):
    assert "not linear" in capture_subject(Routed(dice), tokens(0)).model.mixes_samples
    subject = capture_subject(model := Routed(z_loss), tokens(0))
    ids, labels = tokens(0)
    whole = model(ids, labels) - model.mlp(model.embed(ids))[1]
    balance = sum(model.mlp(model.embed(half))[1] for half in ids.chunk(2)) / 2
    program = compile_subject(subject, Strategy(microbatches=2))
    with Training(subject, program, workers(), optimizer=sgd) as training:
        assert training.step(tokens(0)).loss == pytest.approx((whole + balance).item(), rel=1e-9)
