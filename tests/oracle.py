"""Small models and batches, and the comparison of a strategy with one process."""

import copy
import functools
import os

import pytest
import torch

from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.models import Transformer, preset
from piper.training.reference import accumulate_gradients
from piper.training.training import Training

SMALL = {"layers": 4, "hidden": 16, "heads": 4, "ffn": 24, "vocab": 32, "seq_len": 8}
MOE = {"experts": 4, "top_k": 2, "expert_ffn": 8}


def sgd(parameters):
    """Adam would hide a gradient that is off by a factor."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def shaken(model):
    """Zero biases and unit norms would hide a part that lands in the wrong place."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model


@functools.cache
def transformer(**shape):
    torch.manual_seed(0)
    return shaken(Transformer(preset("tiny", **SMALL | shape)).double())


@functools.cache
def subject_of(samples=8, **shape):
    return capture_subject(transformer(**shape), tokens(0, samples))


def tokens(seed, samples=8, length=8, vocab=32):
    """Rows have from none to all of their targets, so that microbatches weigh differently."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(vocab, (samples, length), generator=generator)
    kept = torch.randint(length + 1, (samples, 1), generator=generator)
    kept[0], kept[-1] = 0, length
    return ids, ids.masked_fill(torch.arange(length) >= kept, -100)


def assert_trains_like_one_process(
    workers,
    subject,
    strategy,
    batches,
    *,
    tolerance=1e-9,
    optimizer=sgd,
    clip_norm=0.5,
    per_microbatch=False,
    **options,
):
    program = compile_subject(subject, strategy)
    if os.environ.get("PIPER_COMPILE"):
        program = compile_subject(subject, [*program.directives, {"op": "compile", "filter": {}}])
    pieces = program.replicas * program.microbatches if per_microbatch else 1
    twin = copy.deepcopy(subject.module)
    plain = optimizer([(n, p) for n, p in twin.named_parameters() if p.requires_grad])
    pool = workers(program.devices)
    with Training(
        subject, program, pool, optimizer=optimizer, clip_norm=clip_norm, **options
    ) as run:
        for batch in batches:
            plain.zero_grad()
            loss = accumulate_gradients(subject, twin, batch, pieces)
            norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), clip_norm or torch.inf)
            plain.step()
            result = run.step(batch)
            assert result.loss == pytest.approx(loss, rel=tolerance)
            assert result.grad_norm == pytest.approx(norm.item(), rel=tolerance)
        weights = run.state_dict()
    torch.testing.assert_close(weights, twin.state_dict(), rtol=tolerance, atol=tolerance)
    return program
