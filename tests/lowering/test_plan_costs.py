"""Compiled plans against closed forms for their memory, and against measured memory."""

import functools

import pytest
import torch

from piper import Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.ir import instructions as ir
from piper.ir.analysis.memory import peak_bytes
from piper.models import Transformer, preset
from piper.training.training import Training
from tests.oracle import subject_of, tokens

# No other size is a multiple of its half.
VOCAB = 2 * 101


def capture_like(subject, samples):
    return type(subject)(subject.module, subject.model, subject.form.of(tokens(0, samples)), None)


def even(pp, stages, layers=8, **fields):
    return Strategy(pp=pp, stage_layers=[layers // stages] * stages, **fields)


def test_peak_activations_follow_the_closed_forms():
    def peak(schedule, m, v=1):
        subject = capture_like(subject_of(layers=8), m)
        plan = compile_subject(subject, even(4, 4 * v, schedule=schedule, microbatches=m)).plans[0]
        return peak_bytes(plan) - m * sum(feed.nbytes() for feed in plan.feeds)

    one = (peak("gpipe", 16) - peak("gpipe", 8)) / 8
    assert (peak("gpipe", 16) - peak("1f1b", 16)) / one == pytest.approx(16 - 4, abs=0.2)
    assert peak("1f1b", 16) == peak("1f1b", 8)
    extra = (peak("interleaved_1f1b", 16, v=2) - peak("1f1b", 16)) / one
    assert extra == pytest.approx(3 / 2, abs=0.2)


@functools.cache
def heavy(experts=0):
    """Large enough for tensors to outweigh what the allocator holds besides."""
    torch.manual_seed(0)
    shape = {"experts": experts, "top_k": experts, "expert_ffn": 64} if experts else {}
    model = Transformer(preset("tiny", layers=8, hidden=128, **shape))
    return capture_subject(model, tokens(0, 8, 32))


def measured_and_planned(workers, subject, strategy):
    program = compile_subject(subject, strategy)
    with Training(subject, program, workers(), optimizer=torch.optim.AdamW) as training:
        training.step(tokens(0, 8, 32))
        measured = training.step(tokens(1, 8, 32), measure_memory=True).peak_memory_bytes
    planned = max(map(peak_bytes, program.plans))
    print(f"measured {measured}, planned {planned}")
    return measured, planned


@pytest.mark.parametrize("experts", [0, 4])
def test_measured_memory_falls_with_each_zero_level_as_planned(workers, experts):
    """Each token goes to every expert, so routing is exactly balanced."""
    peaks = []
    for zero in range(4):
        # With prefetch, ZeRO-3 holds two of a stage's four layers whole, and saves almost nothing.
        fields = {"ep": 2, "prefetch": 0} if experts else {}
        strategy = Strategy(pp=2, dp=2, microbatches=4, zero=zero, **fields)
        measured, planned = measured_and_planned(workers, heavy(experts), strategy)
        assert measured == pytest.approx(planned, rel=0.05)
        peaks.append(measured)
    assert peaks == sorted(set(peaks), reverse=True)


def test_recomputation_saves_memory_as_planned(workers):
    peaks = []
    for mode in ("none", "selective", "full"):
        measured, planned = measured_and_planned(workers, heavy(), Strategy(pp=2, recompute=mode))
        assert measured == pytest.approx(planned, rel=0.05)
        peaks.append(measured)
    assert peaks == sorted(set(peaks), reverse=True)


class Shifted(torch.nn.Module):
    """The loss as many write it: widened first, then cut, with the classes second."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(VOCAB, 16), torch.nn.Linear(16, VOCAB)

    def forward(self, ids, labels):
        logits = self.head(self.embed(ids)).float()[:, :-1].contiguous()
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:])


def hugging_face_llama():
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, num_hidden_layers=1, **shape)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    ("make", "degrees"),
    [
        (lambda: Transformer(preset("tiny", layers=1, vocab=VOCAB)), (1, 2)),
        (hugging_face_llama, (1, 2)),
        (Shifted, (1,)),
    ],
    ids=["reference", "hugging face", "shifted"],
)
def test_half_precision_logits_are_never_widened_whole(make, degrees):
    ids, labels = tokens(0, 2, 11)
    batch = (ids, labels) if make is Shifted else {"input_ids": ids, "labels": labels}
    subject = capture_subject(make(), batch, compute_dtype=torch.bfloat16)
    for tp in degrees:
        (plan,) = compile_subject(subject, Strategy(tp=tp)).plans
        blocks = [block for block, _ in plan.entries if isinstance(block, ir.Block)]
        computes = [i for block in blocks for i in block.instructions if isinstance(i, ir.Compute)]
        graphs = [compute.kernel.graph for compute in computes]
        made = [graph.specs[v] for graph in graphs for op in graph.ops for v in op.results]
        logits = [s for s in made if s.numel() in (20 * VOCAB // tp, 22 * VOCAB // tp)]
        assert {spec.dtype for spec in logits} == {torch.bfloat16}
