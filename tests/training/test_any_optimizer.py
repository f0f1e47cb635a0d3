"""Optimizers of the user's own: which ones work on parts of a model, and which are refused."""

import pytest
import torch
from torch import nn

import piper
from piper import PiperError, Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.training.training import Training
from tests.odd_models import DATA, PIPED, Stack
from tests.oracle import assert_trains_like_one_process, sgd


def test_an_optimizer_that_is_not_element_wise_is_refused_on_shards(workers):
    def adafactor(named):
        return torch.optim.Adafactor([p for _, p in named], lr=0.1)

    subject = capture_subject(Stack(), DATA[0])
    with pytest.raises(PiperError, match="not element-wise"):
        Training(subject, compile_subject(subject, PIPED), workers(), optimizer=adafactor)
    assert_trains_like_one_process(
        workers, subject, Strategy(pp=2, dp=2), DATA, optimizer=adafactor
    )
    with pytest.raises(PiperError, match="must be a function"):
        piper.Trainer(Stack(), DATA[0], PIPED, optimizer=sgd(Stack().parameters()))


class ByAssignment(torch.optim.Optimizer):
    def __init__(self, named):
        super().__init__([p for name, p in named if "layers.3" in name], {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad


def test_an_optimizer_that_picks_parameters_and_assigns_to_them(workers):
    subject = capture_subject(Stack(), DATA[0])
    assert_trains_like_one_process(workers, subject, PIPED, DATA[:1], optimizer=ByAssignment)


def test_an_optimizer_that_couples_parameters_is_refused_across_stages():
    def clipping(named):
        optimizer = torch.optim.SGD(named, lr=1e-7)
        parameters = [p for _, p in named]
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(parameters, 1) and None
        )
        return optimizer

    with pytest.raises(PiperError, match="depends on others"):
        piper.Trainer(Stack(), DATA[0], Strategy(pp=2), optimizer=clipping)
