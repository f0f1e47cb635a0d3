"""Evaluation: the eager model's loss in eval mode, under the weights being trained."""

import copy

import pytest
import torch

from piper import Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.training.evaluation import Evaluation
from piper.training.training import Training
from tests.oracle import MOE, sgd, subject_of, tokens


@pytest.mark.parametrize(
    ("shape", "strategies"),
    [
        (
            {"dropout": 0.3, "tied_embeddings": True},
            [Strategy(pp=2, dp=2, microbatches=2, zero=3), Strategy(tp=2, dp=2, zero=1)],
        ),
        ({**MOE, "bias_update_rate": 0.1}, [Strategy(pp=2, dp=2, ep=2, recompute="full")]),
    ],
    ids=["dropout", "experts"],
)
def test_it_gives_the_eager_loss_and_changes_nothing(workers, shape, strategies):
    subject = subject_of(layers=2, **shape)
    model, twin = subject.module, copy.deepcopy(subject.module).eval()
    for strategy in strategies:
        program = compile_subject(subject, strategy)
        evaluation = Evaluation.of(subject, program, lambda: capture_subject(model, tokens(0)))
        assert model.training
        with Training(subject, program, workers(), optimizer=sgd) as training:
            expected = [training.step(tokens(step)).loss for step in range(2)]
        with Training(subject, program, workers(), optimizer=sgd) as training:
            for step in range(2):
                assert training.step(tokens(step)).loss == expected[step]
                loss, targets = evaluation.run(training, tokens(9))
                twin.load_state_dict(training.state_dict())
                with torch.no_grad():
                    assert loss == pytest.approx(twin(*tokens(9)).item(), rel=1e-9)
        assert targets == tokens(9)[1][:, 1:].ne(-100).sum()
