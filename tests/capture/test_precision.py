"""Under a narrower type, only what must be rounded is."""

import pytest
import torch
from torch import nn

from piper import Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.training.checking import check_program


class Rotating(nn.Module):
    def __init__(self, casts_angles=True):
        super().__init__()
        self.first, self.last, self.casts_angles = (
            nn.Linear(16, 16),
            nn.Linear(16, 16),
            casts_angles,
        )
        self.register_buffer("offset", torch.zeros(16))
        self.register_buffer("inv_freq", 10000 ** -(torch.arange(16) / 16), persistent=False)

    def forward(self, x, y):
        cosines = (torch.arange(x.shape[1]).type_as(self.inv_freq)[:, None] * self.inv_freq).cos()
        h = self.first(x) + self.offset
        h = self.last(h * (cosines.to(h.dtype) if self.casts_angles else cosines))
        return (h.float() - y).square().mean()


def test_each_buffer_and_input_is_cast_on_its_own(workers):
    torch.manual_seed(0)
    batch = torch.randn(2, 2, 2048, 16).unbind()
    subject = capture_subject(Rotating(), batch, compute_dtype=torch.bfloat16)
    wide = {n for n, source in subject.model.sources.items() if source.spec.dtype == torch.float32}
    assert wide == {"inv_freq", "input 1"}
    program = compile_subject(subject, Strategy(microbatches=2))
    assert check_program(subject, program, batch, workers()).gradient_error < 0.02


def test_frequencies_are_never_rounded():
    with pytest.raises(InputError, match="only if inv_freq is rounded too"):
        capture_subject(
            Rotating(False), torch.randn(2, 2, 8, 16).unbind(), compute_dtype=torch.bfloat16
        )
