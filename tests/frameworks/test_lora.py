"""LoRA and Muon in other frameworks' launches."""

import pytest

from piper.cli.sim import app as sim_app
from piper.errors import InputError
from tests.frameworks.launching import command, job_in, megatron, saved
from tests.frameworks.test_reading import TRAINER

START = f"{TRAINER} --per_device_train_batch_size 2"
AXOLOTL = "base_model: tiny\nmicro_batch_size: 2\nadapter: lora\nlora_r: 4\n"
MUON = '[train]\noptimizer = "muon"\n'
TINY = ("--model", "tiny", "--dtype", "bf16", "--dp", 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{START} --lora_r 16", {"rank": 16}),
        (f"{START} --use_peft false --lora_r 16 --lora_alpha 8", None),
        (
            f"{START} --use_peft --lora_r 4 --lora_alpha 8 --lora_target_modules wq wv",
            {"rank": 4, "alpha": 8, "targets": ["wq", "wv"]},
        ),
        (
            f"{START} --finetuning_type lora --lora_rank 2 --lora_target wq,wv",
            {"rank": 2, "targets": ["wq", "wv"]},
        ),
        (f"{AXOLOTL}lora_target_modules:\n- wq\n- wv\n", {"rank": 4, "targets": ["wq", "wv"]}),
        (f"{AXOLOTL}lora_target_modules: [wq]\nlora_target_linear: true\n", {"rank": 4}),
    ],
    ids=range(6),
)
def test_lora_is_read_under_each_of_its_names(tmp_path, text, expected):
    job = job_in(
        saved(tmp_path, text, "a.yml" if "base_model" in text else "a.sh"), cluster__devices=2
    )
    assert (job.model.lora and job.model.lora.model_dump(exclude_unset=True)) == expected
    assert not job.reading.unmodelled


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--bits 4", "quantised"),
        ("--finetuning_type freeze", "others than LoRA's"),
        ("--lora_r 4 --lora_modules_to_save lm_head", "others than LoRA's"),
        ("--use_peft", "Give --lora-rank"),
    ],
)
def test_what_is_no_plain_lora_is_refused(tmp_path, flags, cause):
    with pytest.raises(InputError, match=cause):
        job_in(saved(tmp_path, f"{START} {flags}"))


@pytest.mark.parametrize(
    "text",
    [None, START, f"{START} --lora_r 4", AXOLOTL, AXOLOTL.partition("adapter")[0]],
    ids=range(5),
)
def test_a_written_launch_keeps_the_rank(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    start = ("--framework", "fsdp", *TINY)
    if text:
        start = ("--from", saved(tmp_path, text, "a.yml" if "base_model" in text else "a.sh"))
    result = command(sim_app, *start, "--devices", 2, "--lora-rank", 2, "--out", "out")
    assert result.exit_code == 0, result.output
    assert job_in(tmp_path / "out").model.lora.rank == 2


def test_a_launch_that_would_train_otherwise_is_not_written(tmp_path):
    for flags, cause in (
        (("megatron", "--lora-rank", 2), "with LoRA"),
        (("torchtitan", saved(tmp_path, MUON, "a.toml")), "optimizer muon"),
        (("megatron", saved(tmp_path, "[train]\npacking = true", "b.toml")), "with packing"),
    ):
        result = command(sim_app, *TINY, "--framework", *flags, "--out", tmp_path)
        assert result.exit_code == 2 and cause in " ".join(result.output.split())


def test_megatrons_muon_is_read_and_written(tmp_path):
    job = megatron(tmp_path, "--optimizer dist_muon")
    assert (job.train.optimizer, job.strategy["zero"]) == ("muon", 1)
    file = saved(tmp_path, MUON, "a.toml")
    command(sim_app, file, *TINY, "--framework", "megatron", "--out", tmp_path)
    assert job_in(tmp_path / "launch").train.optimizer == "muon"
