"""A fine-tune with LoRA, against a plain loop of transformers and peft."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments.fine_tune import plain_lora_loop
from piper import Strategy
from piper.capture.subject import capture_subject
from piper.cli import plans, run, sim
from piper.errors import InputError
from piper.job import load_job
from piper.training.storage.adapters import adapter_of
from piper.training.storage.pretrained import find_weights
from piper.training.training import Training
from tests.chat_models import FILE, VOCAB, chat_tokenizer, saved_chat_model
from tests.cli.test_commands import answer, refusal
from tests.cli.test_run_command import in_own_folder_on_shared_workers, metrics  # noqa: F401
from tests.hub_models import SHAPE, made, transformers
from tests.oracle import assert_trains_like_one_process, sgd, shaken, tokens

JOB = """
[model]
name = "{model}"
seq_len = 160
[model.lora]
rank = 4
[train]
data = "{data}"
packing = true
epochs = 2
global_batch = 2
lr = 0.01
clip_norm = 1.0
seed = 5
checkpoint_every = 2
"""
PROBE = torch.arange(VOCAB)[None, 3:40]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(model):
    Path("job.toml").write_text(JOB.format(model=model, data=FILE))
    return "job.toml --out out --no-report"


def loaded(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def test_a_fine_tune_is_a_plain_loop_s_and_goes_on_under_another_strategy(model, job):
    losses, tuned = plain_lora_loop(load_job("job.toml"))
    first = answer(run.app, None, f"{job} --dp 2 --zero 3 --steps 2")
    second = answer(run.app, None, f"{job} --pp 2 --tp 2 --microbatches 2 --sequence-parallel")
    assert [*first["losses"], *second["losses"]] == pytest.approx(losses, rel=1e-5)
    assert metrics()[-1]["tokens_seen"] == 4 * 2 * 160 and metrics()[-1]["epoch"] >= 2
    times = [line["elapsed_seconds"] for line in metrics()]
    assert times == sorted(times) and second["data_samples"] == 4
    expected, last = tuned(PROBE).logits, max(Path("out/checkpoints").iterdir())
    for folder in ("out", last):
        opened = peft.PeftModel.from_pretrained(loaded(model), folder)
        torch.testing.assert_close(opened(PROBE).logits, expected, rtol=1e-3, atol=1e-4)
    stored = json.loads((last / "piper.json").read_text())["model"]
    assert all("lora_" in name for name in stored) and not Path("out/model.safetensors").exists()

    answer(run.app, None, f"{job} --merge")
    assert {t.dtype for t in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert loaded("out", "auto").dtype == torch.bfloat16 and Path("out/adapter").is_dir()
    answer(run.app, None, f"{job} --merge --export-dtype fp32")
    torch.testing.assert_close(loaded("out")(PROBE).logits, expected, rtol=1e-3, atol=1e-4)

    text = Path("job.toml").read_text().replace("seq_len", 'weights = "out/adapter"\nseq_len')
    Path("job.toml").write_text(text)
    assert "holds the model's own files" in refusal(run.app, None, f"{job} --merge")
    again = answer(run.app, None, "job.toml --steps 1 --out again --no-report")
    assert again["losses"][0] < losses[0] - 0.01
    Path("job.toml").write_text(text.replace("rank = 4", "rank = 4\nalpha = 4"))
    assert "has lora_alpha = 8, and this one 4" in refusal(run.app, None, "job.toml --out third")


def test_an_adapter_stays_with_its_base_and_epochs_with_their_samples(model, job):
    with torch.no_grad():
        (other := loaded(model)).model.norm.weight.mul_(2)
    other.save_pretrained("other")
    text = Path("job.toml").read_text()
    Path("job.toml").write_text(text.replace("seq_len", 'weights = "other"\nseq_len'))
    assert answer(run.app, None, f"{job} --epochs 1 --merge")["losses"]
    longer = answer(run.app, None, f"{job} --epochs 3 --global-batch 4")
    assert len(longer["losses"]) == 2 and metrics()[-1]["epoch"] == 3
    assert not any(Path("out", name).exists() for name in ("config.json", "adapter"))
    base = json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"]
    assert Path(base) == Path("other").resolve()

    Path("job.toml").write_text(text)
    assert "other frozen weights" in refusal(run.app, None, "job.toml --resume out --out new")
    assert "holds a LoRA adapter" in refusal(run.app, None, "job.toml --model out --out new")


def test_the_export_stops_at_the_end_token_that_it_was_taught(model):
    shutil.copytree(model, "base")
    transformers.GenerationConfig(eos_token_id=0).save_pretrained("base")
    keys = {"model.name": "base", "model.seq_len": 16, "train.tokenizer": str(model)}
    subject, _ = load_job(None, keys).source.starting_point()
    assert subject.module.generation_config.eos_token_id == [0, chat_tokenizer().eos_token_id]


def test_an_adapter_holds_embeddings_that_were_resized(model):
    def held(base):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"])
        return any("embed" in key for key in adapter_of(peft.get_peft_model(base, config)).keys)

    (resized := loaded(model)).resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    assert held(resized) and not held(loaded(model))


def test_the_dashboards_get_the_prediction_beside_each_step(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    profile = Path(__file__).parents[1] / "release/v1/profile.json"
    command = f"--model tiny --profile {profile} --out out --no-report --checkpoint-every 2"
    answer(run.app, None, f"{command} --steps 2 --log-to tensorboard")
    answer(run.app, None, f"{command} --steps 3 --log-to tensorboard,wandb")
    pytest.importorskip("wandb").teardown()
    events = EventAccumulator("out/tensorboard").Reload()
    for key, tag in {
        "loss": "train/loss",
        "tokens_seen": "train/tokens_seen",
        "step_seconds": "time/step_seconds",
        "predicted_step_seconds": "time/predicted_step_seconds",
    }.items():
        expected = [(line["step"], pytest.approx(line[key])) for line in metrics()]
        assert [(each.step, each.value) for each in events.Scalars(tag)] == expected
    (log,) = Path("out/wandb").glob("offline-run-*/*.wandb")
    assert repr(metrics()[-1]["loss"]).encode() in log.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            "rank = 4",
            "r = 4",
            "line 6: [model.lora] cannot have r = 4. Piper's key for that is rank",
        ),
        ("rank = 4", 'targets = ["qproj"]', "Did you mean 'q_proj'?"),
        ("rank = 4", 'targets = ["lm_head"]\nmerge = true', "shares its weight"),
        ("epochs = 2", "epochs = 2\nsteps = 3", "both say how long the run is"),
        ("epochs = 2", 'log_to = "mlflow"', "'tensorboard' or 'wandb'"),
    ],
    ids=range(5),
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_fine_tune_that_cannot_be_right_is_refused(job, old, new, cause):
    Path("job.toml").write_text(Path("job.toml").read_text().replace(old, new))
    assert cause in refusal(run.app, None, job)


def test_bad_data_is_reported_before_the_model_is_compiled(job, monkeypatch):
    monkeypatch.setattr(plans, "compiled", None)
    Path("bad.jsonl").write_text(FILE.read_text() + "{")
    assert "line 13: this is not JSON" in refusal(run.app, None, f"{job} --data bad.jsonl")


def test_the_simulator_counts_no_state_and_no_gradient_for_frozen_weights():
    Path("a.toml").write_text('[model]\nname = "llama3-8b"\nlayers = 4\nseq_len = 1024\n')
    command = "a.toml --profile h100 --devices 2 --tp 2 --global-batch 1"
    whole, adapted = (
        answer(sim.app, None, command),
        answer(sim.app, None, f"{command} --lora-rank 16"),
    )
    assert adapted["peak_memory_bytes"] < whole["peak_memory_bytes"] / 5
    assert adapted["step_seconds"] < whole["step_seconds"] * 0.8


@pytest.mark.parametrize(
    ("kind", "options", "strategy"),
    [
        ("llama", {"target_modules": "all-linear"}, Strategy(tp=2, cp=2, recompute="full")),
        (
            "gpt2",
            {
                "target_modules": ["c_attn", "c_proj"],
                "fan_in_fan_out": True,
                "modules_to_save": ["ln_f"],
            },
            Strategy(tp=2, dp=2, zero=1),
        ),
        (
            "mixtral",
            {"target_modules": ["q_proj", "o_proj"]},
            Strategy(pp=2, dp=2, ep=2, microbatches=2, schedule="zerobubble"),
        ),
    ],
    ids=["llama", "gpt2", "mixtral"],
)
def test_a_peft_model_trains_exports_and_merges(workers, kind, options, strategy):
    shape = SHAPE | {"num_local_experts": 4, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
    made(kind, **shape).save_pretrained("base")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options)
    base = transformers.AutoModelForCausalLM.from_pretrained("base", experts_implementation="eager")
    model = peft.get_peft_model(base, config).train()
    shaken(torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    batch = dict(zip(("input_ids", "labels"), tokens(0), strict=True))
    subject = capture_subject(model, batch)
    program = assert_trains_like_one_process(workers, subject, strategy, [batch], tolerance=1e-5)
    found = find_weights(model, Path("base"))
    with Training(subject, program, workers(), optimizer=sgd, pretrained=found) as training:
        training.step(batch)
        training.export("adapter")
        training.export("merged", merge=True)
        model.load_state_dict(training.state_dict())
        with pytest.raises(InputError, match="dtype must be"):
            training.export("merged", "int8")
    base = transformers.AutoModelForCausalLM.from_pretrained("base", experts_implementation="eager")
    merged = transformers.AutoModelForCausalLM.from_pretrained(
        "merged", experts_implementation="eager"
    )
    for opened in (peft.PeftModel.from_pretrained(base, "adapter"), merged):
        torch.testing.assert_close(
            opened(**batch).logits, model(**batch).logits, rtol=1e-5, atol=1e-5
        )
