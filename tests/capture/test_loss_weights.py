"""A microbatch weighs its share of the targets, and `check` tells when it does not."""

import pytest
import torch
import torch.nn.functional as F

import piper
from piper import PiperError, Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.training.checking import check_program
from tests.odd_models import DATA, PIPED, Stack
from tests.oracle import assert_trains_like_one_process


class Masked(Stack):
    def __init__(self, mean):
        super().__init__()
        self.mean = mean

    def forward(self, x, mask, scale):
        for layer in self.layers:
            x = layer(x * scale)
        return self.mean(x, mask)


def masked_batch():
    mask = (torch.rand(8, 6, generator=torch.Generator().manual_seed(0)) < 0.5).double()
    mask[:2] = 0
    return {"x": DATA[0][0], "mask": mask, "scale": torch.linspace(1, 2, 6).double()}


def some_targets(mask):
    return torch.where(mask[:, 0] > 0, mask.sum(1).long() % 6, -7)


MEANS = {
    "mask": lambda x, mask: (x.square() * mask).sum() / mask.sum(),
    "guarded": lambda x, mask: -2 * ((x * mask).sum() / mask.sum().clamp(min=1)),
    "cross_entropy": lambda x, mask: F.cross_entropy(x, some_targets(mask), ignore_index=-7),
    "nll_loss": lambda x, mask: F.nll_loss(x.log_softmax(1), some_targets(mask), ignore_index=-7),
}


@pytest.mark.parametrize("name", MEANS)
def test_the_count_of_targets_is_read_from_the_graph(workers, name):
    subject = capture_subject(Masked(MEANS[name]), masked_batch(), broadcast=["scale"])
    assert_trains_like_one_process(workers, subject, PIPED, [masked_batch()])


def test_loss_weight_and_broadcast(workers):
    model = Masked(lambda x, mask: (x.square() * (mask / mask.sum())).sum())
    batch = masked_batch()
    with pytest.raises(PiperError, match="broadcast="):
        piper.compile(model, batch, PIPED)
    options = {"broadcast": ["scale"], "loss_weight": lambda b: b["mask"].sum()}
    counted = capture_subject(model, batch, **options)
    program = assert_trains_like_one_process(workers, counted, PIPED, [batch])
    assert check_program(counted, program, batch, workers()).gradient_error < 1e-12
    batch["mask"][:2] = 1
    miscounted = capture_subject(model, batch, broadcast=["scale"], loss_weight=lambda b: 1)
    with pytest.raises(PiperError, match="Correct loss_weight"):
        check_program(miscounted, compile_subject(miscounted, PIPED), batch, workers())


def test_check_starts_its_own_workers():
    result = piper.check(Stack(), DATA[0], Strategy(microbatches=2), launcher="spawn", device="cpu")
    assert result
    assert result.loss == pytest.approx(result.reference_loss, rel=1e-12)
