"""A deep reference model is captured from its first layers, to the same chunks."""

import functools

import pytest
import torch

from piper.capture import huggingface, repeating
from piper.capture.subject import capture_subject
from piper.job.models.lora import add_adapters
from piper.job.tables import LoraTable
from piper.models import Transformer, preset
from tests import hub_models

TOKENS = torch.zeros(2, 16, dtype=torch.long)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


class TracedWhole(Transformer):
    pass


def described(model):
    numbers = {}

    def name(value):
        return numbers.setdefault(value, len(numbers)) if value.startswith("%") else value

    chunks = [
        (c.tags, c.module, c.graph.ops, [*map(name, c.inputs)], [*map(name, c.outputs)])
        for c in model.chunks
    ]
    updates = [(u.buffer, name(u.counts), u.rate) for u in model.bias_updates]
    flowing = {name(v) for v in model.differentiable if v in numbers or v in model.sources}
    return chunks, dict(model.sources), updates, flowing, name(model.loss)


def captured(kind, config, change=lambda model: None):
    with torch.device("meta"):
        model = kind(config)
    change(model)
    return capture_subject(model, BATCH).model


@pytest.mark.parametrize(
    "config",
    [
        preset("gpt3-175b", layers=5, seq_len=16, dropout=0.1, attention="unfused"),
        preset("deepseek-v3", layers=6, dense_layers=1, seq_len=16),
    ],
    ids=["dense", "experts"],
)
def test_repeated_layers_are_those_that_tracing_gives(config):
    repeated = captured(Transformer, config)
    assert any("+" in name for chunk in repeated.chunks for name in chunk.outputs)
    assert described(repeated) == described(captured(TracedWhole, config))


def test_windows_that_alternate_are_not_repeated_as_one():
    config = preset("tiny", layers=6, seq_len=16, window=4, full_attention_every=2)
    assert described(captured(Transformer, config)) == described(captured(TracedWhole, config))


def test_a_layer_that_differs_is_traced():
    def freeze(model):
        model.layers[4].mlp.requires_grad_(False)

    model = captured(Transformer, preset("tiny", layers=5), freeze)
    assert not any(name.startswith("layers.4.mlp.") for name in model.differentiable)
    assert any(name.startswith("layers.4.attn.") for name in model.differentiable)


class Scaled(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = torch.tensor([factor])

    def forward(self, x):
        return x * self.factor


def test_each_layer_keeps_the_tensors_that_it_does_not_register():
    def scale(model):
        for at, layer in enumerate(model.layers):
            layer.mlp_norm = Scaled(at + 2.0)

    model = captured(Transformer, preset("tiny", layers=4), scale)
    read = [model.literals.get(name) for chunk in model.chunks for name in chunk.inputs]
    assert [factor.item() for factor in read if factor is not None] == [2, 3, 4, 5]


def test_a_penalty_on_the_weights_covers_every_layer():
    def penalised(model, _, loss):
        return loss + sum(layer.mlp.up.weight.square().sum() for layer in model.layers)

    config = preset("tiny", layers=4)
    model = captured(Transformer, config, lambda model: model.register_forward_hook(penalised))
    outside = {name for c in model.chunks if c.tag("LAYER") is None for name in c.inputs}
    assert outside >= {f"layers.{at}.mlp.up.weight" for at in range(4)}


def test_a_late_layer_stays_tied_to_what_follows_the_stack():
    def tie(model):
        model.norm.weight = model.layers[3].mlp_norm.weight

    assert "norm.weight" not in captured(Transformer, preset("tiny", layers=4), tie).sources


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 4}),
        ("mixtral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 8}),
        ("deepseek_v3", hub_models.LATENT),
    ],
)
def test_the_layers_of_transformers_repeat_as_tracing_gives_them(monkeypatch, kind, settings):
    model = hub_models.made(kind, **hub_models.SHAPE | settings | {"num_hidden_layers": 5})
    repeated = capture_subject(model, BATCH).model
    assert any("+" in name for chunk in repeated.chunks for name in chunk.outputs)
    monkeypatch.setattr(huggingface, "has_plain_stack", lambda model: False)
    assert described(repeated) == described(capture_subject(model, BATCH).model)


def test_layers_with_adapters_repeat_as_tracing_gives_them(monkeypatch):
    config = preset("tiny", layers=5, seq_len=16)
    adapt = functools.partial(add_adapters, lora=LoraTable(rank=2))
    whole = captured(TracedWhole, config, adapt)
    depths, shortened = [], repeating._shortened
    monkeypatch.setattr(repeating, "_shortened", lambda *a: depths.append(a[1]) or shortened(*a))
    assert described(captured(Transformer, config, adapt)) == described(whole) and depths == [3]
