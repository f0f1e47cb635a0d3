"""Pretrained safetensors load shard by shard, and exports open in plain transformers."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from piper import PiperError, Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.models import Transformer, preset
from piper.training.storage import conversions, export, weights
from piper.training.storage.blocks import Stored
from piper.training.storage.initial import initial_tensors
from piper.training.storage.pretrained import find_weights
from piper.training.training import Training
from tests.oracle import SMALL, sgd, tokens, transformer

MIXTRAL = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
}
GPT2 = {"vocab_size": 32, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 8}


def blank(**shape):
    with torch.device("meta"):
        return Transformer(preset("tiny", **SMALL | shape)).double()


def started(workers, model, batch, strategy, **options):
    subject = capture_subject(model, batch)
    return Training(
        subject, compile_subject(subject, strategy), workers(), optimizer=sgd, **options
    )


def saved_and_blank(kind, settings, folder):
    transformers = pytest.importorskip("transformers")
    models = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, **settings, bos_token_id=1, eos_token_id=2)
    saved = models.from_config(config).eval()
    # GPT-2's files on the hub have the keys of the model without its head.
    (saved.base_model if kind == "gpt2" else saved).save_pretrained(folder, max_shard_size=9000)
    with torch.device("meta"):
        return models, saved, models.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "settings", "strategy"),
    [
        ("gpt2", GPT2, Strategy(tp=2, dp=2, zero=3)),
        ("mixtral", MIXTRAL, Strategy(pp=2, dp=2, ep=2, zero=1)),
    ],
)
def test_from_files_to_workers_and_back(workers, tmp_path, monkeypatch, kind, settings, strategy):
    models, saved, model = saved_and_blank(kind, settings, tmp_path / "in")
    found = find_weights(model, tmp_path / "in")
    assert all(isinstance(tensor, Stored) for tensor in found.values())
    ids = tokens(0)[0]
    batch, out = {"input_ids": ids, "labels": ids}, tmp_path / "out"
    with started(workers, model, batch, strategy, pretrained=found) as training:
        torch.testing.assert_close(training.state_dict(), saved.state_dict(), rtol=0, atol=0)
        assert training.step(batch).loss == pytest.approx(saved(**batch).loss.item(), rel=1e-5)
        training.export(out)
        monkeypatch.setattr(export, "SHARD_BYTES", 9000)
        training.export(out)
        trained, loss = training.state_dict(), training.step(batch).loss
    assert not (out / "model.safetensors").exists() and len([*out.glob("model-*")]) > 2
    opened, report = models.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(opened.state_dict(), trained, rtol=0, atol=0)
    assert opened(**batch).loss.item() == pytest.approx(loss, rel=1e-5)
    if kind == "mixtral":
        indexes = [f / "model.safetensors.index.json" for f in (tmp_path / "in", out)]
        first, last = (json.loads(path.read_text())["weight_map"].keys() for path in indexes)
        assert first == last and any("experts.3.w1" in key for key in last)


def test_any_other_conversion_is_left_to_transformers(tmp_path, monkeypatch):
    _, saved, model = saved_and_blank("mixtral", MIXTRAL, tmp_path)
    monkeypatch.setattr(conversions, "_as_blocks", lambda *_: None)
    found = find_weights(model, tmp_path)
    assert any(isinstance(tensor, conversions.Converted) for tensor in found.values())
    read = {name: tensor.whole() for name, tensor in found.items()}
    torch.testing.assert_close(read, saved.state_dict(), rtol=0, atol=0)


def test_workers_initialise_a_large_meta_model_themselves(workers, tmp_path, monkeypatch):
    model = blank(layers=2, tied_embeddings=True)
    expected = dict(initial_tensors(model, 3))
    monkeypatch.setattr(weights, "_LOAD_BYTES", 0)
    monkeypatch.setattr(
        weights.Weights, "_initial", lambda _, names: [pytest.fail() for _ in names]
    )
    with started(workers, model, tokens(0), Strategy(pp=2, tp=2), seed=3) as training:
        training.export(tmp_path)
        training.save(tmp_path / "checkpoint")
    exported = load_file(tmp_path / "model.safetensors")
    assert exported.keys() == model.state_dict().keys()
    for path in (tmp_path, tmp_path / "checkpoint"):
        assert all(t.whole().equal(expected[n]) for n, t in find_weights(model, path).items())


def test_an_export_that_is_cut_off_leaves_no_mixture_of_shards(tmp_path, monkeypatch):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for age in ("old", "new"):
        (tmp_path / age).mkdir()
        for name in (*names, "model.safetensors.index.json"):
            (tmp_path / age / name).write_text(age)
    replace = Path.replace

    def once(path, target):
        replace(path, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", once)
    with pytest.raises(KeyboardInterrupt):
        export._publish(tmp_path / "new", tmp_path / "old")
    assert [path.read_text() for path in (tmp_path / "old").iterdir()] == ["new"]


def test_files_that_do_not_fit_are_refused(tmp_path):
    path, tensors = tmp_path / "model.safetensors", transformer().state_dict()
    with pytest.raises(PiperError, match=r"no \.safetensors file"):
        find_weights(blank(), tmp_path)
    save_file(tensors, path)
    with pytest.raises(PiperError, match=r"is \[32, 16\], but the model's is \[64, 16\]"):
        find_weights(blank(vocab=64), path)
    with pytest.raises(PiperError, match=r"has no layers\.4\."):
        find_weights(blank(layers=5), path)
    adapted = copy.deepcopy(transformer())
    adapted.extra = torch.nn.Linear(1, 1)
    with pytest.warns(UserWarning, match=r"has no extra\.weight"):
        assert find_weights(adapted, path).keys() == tensors.keys()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(PiperError, match="cut short"):
        find_weights(blank(), path)


def test_every_tensor_on_both_sides_is_accounted_for(tmp_path):
    path, tensors = tmp_path / "a.safetensors", transformer().state_dict()
    save_file(tensors, path)
    with pytest.raises(PiperError, match=r"embed\.weight and lm_head\.weight differ"):
        find_weights(blank(tied_embeddings=True), path)
    with pytest.warns(UserWarning, match=r"has layers\.3\..* the model has no place"):
        find_weights(blank(layers=3), path)
    counting = blank()
    counting.register_buffer("count", torch.zeros(1))
    with pytest.warns(UserWarning, match="has no count"):
        find_weights(counting, path)
    save_file(tensors | {"lm_head.weight": tensors["embed.weight"].clone()}, path)
    assert "lm_head.weight" not in find_weights(blank(tied_embeddings=True), path)
    save_file(tensors, tmp_path / "b.safetensors")
    with pytest.raises(PiperError, match="both have"):
        find_weights(blank(), tmp_path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(PiperError, match="git lfs pull"):
        find_weights(blank(), path)
