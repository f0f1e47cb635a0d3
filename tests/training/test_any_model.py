"""Models that are not the reference transformer train exactly."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import piper
from piper import PiperError, Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from tests.odd_models import DATA, PIPED, Stack, Wrapped
from tests.oracle import assert_trains_like_one_process, shaken, subject_of, tokens


def slice_in_place(self, layer, x, first):
    x = layer(x)
    x[:, :2] *= x[:, 2:4].clone()
    x[:, 5] = 0
    return x


def residual_in_place(self, layer, x, first):
    y = x * 1
    with piper.annotate("INNER"):
        y.add_(layer(x)).relu_()
    return y


def without_gradient(self, layer, x, first):
    with torch.no_grad():
        scale = layer(x).abs().amax(1, keepdim=True) + 1
    return layer(x) / scale + x.detach() + x.data


def straight_through(self, layer, x, first):
    y = layer(x)
    return y + (y.round() - y).detach()


TRAINABLE = {
    "skips stages": lambda self, layer, x, first: layer(x).tanh() + first,
    "slice in place": slice_in_place,
    "in place across a scope": residual_in_place,
    "no_grad and detach": without_gradient,
    "straight through": straight_through,
    "checkpoint": lambda self, layer, x, first: checkpoint(layer, x, use_reentrant=False),
    "constants": lambda self, layer, x, first: (
        layer(x) * self.loose * self.seen * self.scalar + torch.tensor([1.0, 2, 3, 4, 5, 6])
    ),
    "squeeze": lambda self, layer, x, first: layer(x)[:, None].squeeze(1).view(x.shape[0], -1),
    "one layer twice": lambda self, layer, x, first: self.layers[0](layer(x).sin()),
}


@pytest.mark.parametrize("name", TRAINABLE)
def test_unusual_forward_passes(workers, name):
    subject = capture_subject(Stack(TRAINABLE[name]), DATA[0])
    assert_trains_like_one_process(workers, subject, PIPED, DATA)
    assert_trains_like_one_process(workers, subject, Strategy(pp=4, microbatches=8), DATA)


class Staged(nn.Module):
    """Annotated by hand, with routing of its own and PyTorch's grouped matmul."""

    def __init__(self):
        super().__init__()
        self.routers = nn.ModuleList(nn.Linear(6, 4) for _ in range(2))
        self.weights = nn.ParameterList(torch.randn(4, 6, 6) for _ in range(2))
        self.biases = nn.ParameterList(torch.randn(4, 6) for _ in range(2))
        self.gain = nn.Parameter(torch.randn(6))

    def forward(self, x, y):
        for router, weight, bias in zip(self.routers, self.weights, self.biases):  # noqa: B905
            with piper.annotate("PP"):
                gate, choice = router(x).softmax(1).max(1)
                order = choice.argsort(stable=True)
                counts = choice.new_zeros(4).scatter_add(0, choice, torch.ones_like(choice))
                rows = x[order]
                with piper.annotate("EP"):
                    shift = bias.repeat_interleave(counts, 0, output_size=rows.shape[0])
                    rows = (piper.grouped_mm(rows, weight, counts) + shift).tanh() * self.gain
                x = x + rows[order.argsort()] * gate[:, None]
        return F.mse_loss(x, y)


def test_an_annotated_model_with_its_own_routing(workers):
    subject = capture_subject(Staged().double(), DATA[0])
    tags = [dict(chunk.tags) for chunk in subject.model.chunks if chunk.tag("EP") is not None]
    assert tags == [{"PP": 0, "EP": 0}, {"PP": 1, "EP": 1}]
    assert_trains_like_one_process(
        workers, subject, Strategy(pp=2, dp=2, ep=2, microbatches=2), DATA
    )
    with pytest.raises(PiperError, match="2 PP scopes, too few for 4 stages"):
        compile_subject(subject, Strategy(pp=2, schedule="zb_v"))


def test_pytorchs_own_transformer_layers(workers):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = shaken(Wrapped(nn.TransformerEncoder(layer, 2)))
    data = [(torch.randn(8, 3, 8).double(), torch.randn(8, 3, 8).double())]
    subject = capture_subject(model, data[0])
    assert not any("cpu" in op.name for chunk in subject.model.chunks for op in chunk.graph.ops)
    assert_trains_like_one_process(workers, subject, PIPED, data)
    assert_trains_like_one_process(workers, subject, Strategy(pp=2, microbatches=8), data)


def test_convolutions_and_batch_norm(workers):
    def block(channels):
        return nn.Sequential(
            nn.Conv2d(channels, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
        )

    body = nn.Sequential(block(3), block(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))
    model, data = (
        Wrapped(body, F.cross_entropy),
        [(torch.randn(8, 3, 8, 8).double(), torch.arange(8) % 5)],
    )
    with pytest.raises(PiperError, match="body.0.1 is a BatchNorm2d"):
        piper.compile(model, data[0], PIPED)
    assert_trains_like_one_process(workers, capture_subject(model.eval(), data[0]), PIPED, data)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_vision_encoder_feeding_a_decoder(workers, frozen):
    build = runpy.run_path(Path(__file__).parents[2] / "examples/captioner.py")["build"]
    model, batch = build(frozen=frozen, width=8)
    batch["images"] = batch["images"].double()
    subject = capture_subject(model.double(), batch)
    for stage_layers in ([2, 4], [4, 2]):
        strategy = Strategy(pp=2, dp=2, zero=3, microbatches=2, stage_layers=stage_layers)
        assert_trains_like_one_process(workers, subject, strategy, [batch, batch])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.narrow = nn.Linear(base.in_features, 2, bias=False)
        self.widen = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.widen(self.narrow(x)) * 2


def test_low_rank_adapters_on_a_frozen_model_under_tensor_parallelism(workers):
    model = copy.deepcopy(subject_of().module).requires_grad_(False)
    for part in (part for layer in model.layers for part in (layer.attn, layer.mlp)):
        for name, child in list(part.named_children()):
            setattr(part, name, Adapted(child).double())
    subject = capture_subject(model, tokens(0))
    program = assert_trains_like_one_process(workers, subject, Strategy(tp=2, pp=2), [tokens(0)])
    members = [m for bucket in program.plans[0].buckets for m in bucket.members]
    assert all(member.cut for member in members if ".base." in member.name)


def test_a_compute_type_rounds_only_the_inputs_that_need_it():
    model = Wrapped(nn.Linear(6, 6), lambda out, y: F.mse_loss(out.double(), y))
    sources = capture_subject(model, DATA[0], compute_dtype=torch.bfloat16).model.sources
    assert [sources[f"input {at}"].spec.dtype for at in (0, 1)] == [torch.bfloat16, torch.float64]
