"""Any loss gives one process's gradients on an unevenly padded batch, or is refused."""

import os
from collections import Counter

import pytest
import torch

from piper import Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.training.training import Training
from tests.capture.random_losses import drawn, padded_batch

LOSSES, PARTS = int(os.environ.get("PIPER_LOSSES", "200")), 4
STRATEGIES = [
    Strategy(microbatches=4),
    Strategy(dp=2),
    Strategy(microbatches=8),
    Strategy(pp=2, dp=2, microbatches=2, schedule="zerobubble"),
]


def outcome(workers, seed):
    (model, source, plain), batch = drawn(seed), padded_batch(seed)
    try:
        subject = capture_subject(model, batch, broadcast=[3])
        program = compile_subject(subject, STRATEGIES[seed // PARTS % len(STRATEGIES)])
    except InputError as error:
        assert not plain, f"{source}\n{error}"
        return "refused"
    with Training(subject, program, workers(), optimizer=torch.optim.SGD) as training:
        result, gradients = training.step(batch), training.gradients()
    (loss := model(*batch)).backward()
    assert result.loss == pytest.approx(loss.item(), rel=1e-9, abs=1e-11), source
    for name, parameter in model.named_parameters():
        expected = torch.zeros(()) if parameter.grad is None else parameter.grad
        assert (gradients.get(name, 0) - expected).norm() <= 1e-9 * result.grad_norm, source
    return "equal"


@pytest.mark.timeout(600 + LOSSES)
@pytest.mark.parametrize("part", range(PARTS))
def test_a_random_loss_equals_one_process_or_is_refused(workers, part):
    outcomes = Counter(outcome(workers, seed) for seed in range(part, LOSSES, PARTS))
    print(dict(outcomes))
    assert outcomes["equal"] > outcomes["refused"] > 0
