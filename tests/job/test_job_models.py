"""The models and the batches that jobs describe."""

import sys
from pathlib import Path

import pytest
import torch

from piper.errors import InputError
from piper.job import load_job
from piper.models import Transformer, preset

LINEAR = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x, scale):
        return (super().forward(x) * scale).square().mean()

def build(rows=3):
    return Net(4, 2), (torch.randn(rows, 4), torch.ones(2))
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def job_of(name, **keys):
    return load_job(None, {"model.name": name} | {k.replace("__", "."): v for k, v in keys.items()})


def test_a_preset_has_no_weights_until_they_are_asked_for():
    job = job_of("tiny", model__layers=1, train__seed=5)
    assert all(weight.is_meta for weight in job.subject(real_weights=False).module.parameters())
    torch.manual_seed(5)
    expected = Transformer(preset("tiny", layers=1)).state_dict()
    subject = job.subject(real_weights=True)
    torch.testing.assert_close(subject.module.state_dict(), expected, rtol=0, atol=0)
    assert job.tokens_per_step(subject) == 8 * 32


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("llama3-8B", "Did you mean 'llama3-8b'?"),
        ("net.py", "net.py:function"),
        ("net.py:build", "there is no file net.py"),
        ("./absent", "neither a file nor a folder"),
    ],
)
def test_a_name_that_is_no_model(name, cause):
    with pytest.raises(InputError) as caught:
        job_of(name).subject(real_weights=False)
    assert cause in str(caught.value)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install transformers"):
        job_of("owner/model").subject(real_weights=False)


def test_a_hugging_face_folder():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, n_positions=16, vocab_size=256)
    saved = transformers.GPT2LMHeadModel(config)
    saved.save_pretrained("gpt")
    job = job_of("gpt", model__attn_pdrop=0.0, model__dtype="bf16")
    assert next(job.subject(real_weights=False).module.parameters()).is_meta
    module = job.subject(real_weights=True).module
    assert module.training and module.config.attn_pdrop == 0 and job.source.seq_len == 16
    torch.testing.assert_close(module.state_dict(), saved.state_dict())
    subject, found = job.source.starting_point()
    assert all(p.is_meta and name in found for name, p in subject.module.named_parameters())

    Path("gpt/model.safetensors").unlink()
    fresh = job_of("gpt/config.json").source.build(real_weights=True)
    assert not fresh.lm_head.weight.equal(saved.lm_head.weight)
    with pytest.raises(InputError, match="has 16 positions"):
        job_of("gpt", model__seq_len=17).subject(real_weights=False)
    Path("a.txt").write_text("a" * 16)
    job = job_of("gpt", train__data="a.txt")
    with pytest.raises(InputError, match="Set tokenizer"):
        job.batches(job.subject(real_weights=False))


def test_a_models_own_code_is_not_run():
    pytest.importorskip("transformers")
    Path("own").mkdir()
    Path("own/config.json").write_text('{"model_type": "x", "auto_map": {"AutoConfig": "x.X"}}')
    Path("own/x.py").write_text("open('ran', 'w').close()")
    with pytest.raises(InputError, match="code of its own"):
        job_of("own").subject(real_weights=False)
    assert not Path("ran").exists()


def test_a_functions_batch_is_seeded_converted_and_repeated():
    Path("net.py").write_text(LINEAR)
    job = job_of("net.py:build", model__broadcast=[1], model__dtype="fp64", train__global_batch=8)
    subject = job.subject(real_weights=False)
    x, scale = next(job.batches(subject))
    torch.manual_seed(0)
    weight, rows = torch.nn.Linear(4, 2).weight, torch.randn(3, 4)
    assert subject.module.weight.equal(weight.double())
    assert x.equal(rows.double()[[0, 1, 2, 0, 1, 2, 0, 1]]) and scale.shape == (2,)
    assert job.tokens_per_step(subject) is None


@pytest.mark.parametrize(
    ("code", "args", "cause"),
    [
        ("def build():\n    return 1 / 0\n", {}, "net.py, line 2, in build: ZeroDivisionError"),
        ("\nimport no_such_thing\n", {}, "net.py, line 2, in <module>: ModuleNotFoundError"),
        ("\ndef build(:\n", {}, "net.py, line 2: SyntaxError"),
        ("import sys\nsys.exit(0)\n", {}, "net.py, line 2, in <module>: SystemExit"),
        ("def builds(): ...\n", {}, "Did you mean 'builds'?"),
        ("def build(): ...\n", {}, "must return (model, example_batch)"),
        ("def build(width): ...\n", {}, "Give it under [model.args]"),
        (LINEAR, {"row": 2}, "Did you mean 'rows'?"),
        (LINEAR, {}, "broadcast"),
    ],
    ids=range(9),
)
def test_a_fault_in_the_users_code(code, args, cause):
    Path("net.py").write_text(code)
    with pytest.raises(InputError) as caught:
        job_of("net.py:build", model__args=args).subject(real_weights=False)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("train__epochs", 3, "no effect without data"),
        ("model__lora_rank", 8, r"write \[model.lora\]"),
        ("train__gradient_accumulation_steps", 4, r"microbatches, under \[strategy\]"),
        ("train__learning_rate", 0.1, r"lr, under \[train\]"),
        ("model__num_hidden_layers", 2, "calls it layers"),
        ("train__reps_total", 2, "Choose from"),
        ("model__layers", 10**7, "less than or equal to 1024"),
        ("model__hidden", 10**12, "less than or equal to 16777216"),
        ("strategy__microbatches", 64000, "less than or equal to 8192"),
    ],
)
def test_other_tools_keys_and_sizes_beyond_the_limits(key, value, advice):
    with pytest.raises(InputError, match=advice):
        job_of("tiny", **{key: value}).subject(real_weights=False)
