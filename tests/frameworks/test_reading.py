"""What each framework's settings mean."""

import csv
import json

import pytest

from piper.cli.run import app as run_app
from piper.cli.sim import app as sim_app
from piper.errors import InputError
from piper.job.launches.limits import broken_rules, faults_of
from piper.job.launches.readout import shape_data
from piper.schedules.strategy import Strategy
from tests.frameworks.launching import (
    BATCH,
    MODEL,
    TORCHRUN,
    command,
    job_in,
    megatron,
    predicted,
    saved,
)

PIPELINE = "--pipeline-model-parallel-size"
EXPERTS = "--num-experts 8 --moe-grouped-gemm --moe-token-dispatcher-type alltoall"


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (
            "--recompute-granularity selective",
            {"recompute": "none", "recompute_modules": ("core_attention",)},
        ),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 3",
            {"recompute": "full", "recompute_layers": 3},
        ),
        (
            f"{EXPERTS} --recompute-granularity selective --recompute-modules moe layernorm",
            {"recompute_modules": ("norm", "mlp")},
        ),
        (
            f"{PIPELINE} 2 --num-layers-per-virtual-pipeline-stage 1",
            {"virtual_stages": 4, "microbatches": 8},
        ),
        (
            f"{PIPELINE} 4 --decoder-first-pipeline-num-layers 1 "
            "--decoder-last-pipeline-num-layers 1",
            {"stage_layers": (1, 3, 3, 1)},
        ),
        (
            f"{PIPELINE} 2 --account-for-embedding-in-pipeline-split "
            "--account-for-loss-in-pipeline-split",
            {"stage_layers": (4, 4)},
        ),
        (
            f"{PIPELINE} 2 --mtp-num-layers 1 --pipeline-model-parallel-layout 'Et*3|(tt|)*2,tmL'",
            {"stage_layers": (3, 2, 2, 2)},
        ),
        (
            f"{EXPERTS} --tensor-model-parallel-size 2 --expert-model-parallel-size 2",
            {"ep": 2, "etp": 2},
        ),
        (
            "--use-distributed-optimizer --num-distributed-optimizer-instances 2",
            {"zero": 1, "dp_shard": 4},
        ),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", {"zero": 2}),
        (
            "--context-parallel-size=2 --cp-comm-type a2a",
            {"cp": 2, "dp": 4, "cp_exchange": "all_to_all"},
        ),
        (
            "--context-parallel-size 2 --cp-comm-type a2a --recompute-granularity selective",
            {"recompute_modules": ("core_attention",)},
        ),
    ],
)
def test_megatrons_flags(tmp_path, flags, fields):
    strategy = megatron(tmp_path, flags).fixed_strategy()
    assert {name: getattr(strategy, name) for name in fields} == fields


def test_flags_that_have_no_effect_there_have_none_here(tmp_path):
    job = megatron(tmp_path, "--num-query-groups 2 --fp8-amax-history-len 16 --moe-router-topk 4")
    assert (job.source.shape.kv_heads, job.dtype, job.source.shape.experts) == (8, "bf16", 0)
    assert (
        "--group-query-attention" in job.reading.remarks[0]
        and "--fp8-format" in job.reading.remarks[1]
    )


def test_what_is_not_modelled_is_named_and_another_kind_of_model_refused(tmp_path):
    job = megatron(tmp_path, "--lr 1 --squared-relu --our-forks-kernel 2")
    assert [*job.reading.unmodelled.values()] == ["--squared-relu", "--our-forks-kernel 2"]
    with pytest.raises(
        InputError, match="--hybrid-override-pattern is for a model that is no plain"
    ):
        megatron(tmp_path, "--hybrid-override-pattern M*M*")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{EXPERTS} --tensor-model-parallel-size 2", "needs sequence_parallel"),
        ("--overlap-grad-reduce --overlap-param-gather", "needs --use-distributed-optimizer"),
        ("--recompute-granularity full", "needs --recompute-method"),
        (f"{PIPELINE} 8 --num-layers 12", "12 layers do not divide"),
    ],
)
def test_a_file_that_cannot_run_is_told_so(tmp_path, flags, cause):
    job = megatron(tmp_path, flags)
    assert cause in " ".join(faults_of(job, job.fixed_strategy()))


def test_flags_override_the_file_and_keep_its_microbatch(tmp_path):
    with pytest.raises(
        InputError, match="cannot run as it stands: it launches 8 GPUs.*multiple of 16"
    ):
        megatron(tmp_path, flags := f"{PIPELINE} 4 --tensor-model-parallel-size 4")
    strategy = megatron(tmp_path, flags, cluster__devices=16, strategy__pp=2).fixed_strategy()
    assert (strategy.dp, strategy.microbatches, strategy.stage_layers) == (2, 16, (4, 4))


def test_the_vocabulary_is_the_tokenizers_or_the_nearest_presets(tmp_path):
    path = saved(
        tmp_path,
        f"{TORCHRUN} {MODEL.replace('--vocab-size 512', '--vocab-file vocab.json')} {BATCH}",
    )
    job = job_in(path)
    assert job.source.vocab == 128_256 and "nearest preset, llama3-8b" in job.reading.remarks[0]
    saved(tmp_path, json.dumps({str(number): number for number in range(300)}), "vocab.json")
    assert job_in(path).source.vocab == 384


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_alike(tmp_path, encoding):
    text = (
        f"#!/bin/bash\nTP=2 # für uns\n{TORCHRUN} \\\n {MODEL} \\\n {BATCH} "
        "--tensor-model-parallel-size $TP\n"
    )
    other = job_in(saved(tmp_path, text.replace("\n", "\r\n").encode(encoding), "other.sh"))
    assert other.strategy == job_in(saved(tmp_path, text)).strategy


def test_fp16_is_simulated_and_not_run(tmp_path):
    path = saved(tmp_path, f"{TORCHRUN} {MODEL.replace('bf16', 'fp16')} {BATCH}")
    shape = predicted("--from", path)["shape"]
    assert [shape[key] for key in ("layers", "hidden", "heads", "experts", "seq_len", "dtype")] == [
        8,
        256,
        8,
        0,
        256,
        "fp16",
    ]
    refused = command(run_app, "--model", "tiny", "--dtype", "fp16")
    assert refused.exit_code == 2 and "--dtype bf16" in refused.output


def log(prefix="", **changes):
    arguments = {
        "add_bias_linear": False,
        "bf16": True,
        "global_batch_size": 32,
        "group_query_attention": False,
        "hidden_dropout": 0.0,
        "hidden_size": 256,
        "img_h": 224,
        "micro_batch_size": 1,
        "moe_router_topk": 2,
        "num_attention_heads": 8,
        "num_experts": None,
        "num_layers": 8,
        "num_query_groups": 1,
        "seq_length": 256,
        "attention_dropout": 0.0,
        "tensor_model_parallel_size": 2,
        "vocab_size": 512,
        "world_size": 8,
    }
    lines = ["-" * 24 + " arguments " + "-" * 24]
    lines += [
        f"  {name} {'.' * (48 - len(name))} {value}"
        for name, value in (arguments | changes).items()
    ]
    lines += ["-" * 20 + " end of arguments " + "-" * 21]
    for step, ms in enumerate((9000.0, 700.0, 900.0, 800.0), 1):
        lines.append(
            f" iteration {step}/ 9 | elapsed time per iteration (ms): {ms} | global batch size: "
            "32 |"
        )
    lines.append(
        "[Rank 0] (after 1 iterations) memory (MB) | allocated: 9.0 | max allocated: 2048.0 | "
        "reserved: 1"
    )
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize("prefix", ["", " 0: ", "[default0]:", "2026-01-02 10:00:01,5 "])
def test_a_log_gives_the_job_and_what_was_measured(tmp_path, prefix):
    job = job_in(saved(tmp_path, log(prefix), "train.log"))
    assert (job.strategy["tp"], job.source.shape.kv_heads, job.reading.unmodelled) == (2, 8, {})
    assert job.reading.launch.measured[:2] == ((0.7, 0.9, 0.8), 2**31)


def test_a_line_that_srun_broke_anywhere_is_joined(tmp_path):
    text = log("0: ")
    start = text.index("  hidden_size")
    for at in range(start + 1, text.index("\n", start)):
        broken = f"{text[:at]}\n3: NCCL INFO comm 0x1\n0: {text[at:]}"
        assert job_in(saved(tmp_path, broken, "train.log")).model.shape["hidden"] == 256, at - start


def test_a_restart_is_one_run_and_another_layout_is_not(tmp_path):
    assert job_in(saved(tmp_path, log() + log(), "train.log")).strategy["tp"] == 2
    path = saved(tmp_path, log() + log(tensor_model_parallel_size=4), "train.log")
    with pytest.raises(InputError, match="2 different runs"):
        job_in(path)
    assert job_in(f"{path}#2").strategy["tp"] == 4
    with pytest.raises(InputError, match="these arguments have no end"):
        job_in(saved(tmp_path, log()[:500], "train.log"))


TITAN = """
[model]
name = "llama3"
flavor = "debugmodel"
[training]
local_batch_size = 4
seq_len = 256
[parallelism]
pipeline_parallel_schedule = "Interleaved1F1B"  # inert without a pipeline
[activation_checkpoint]
mode = "selective"
selective_ac_option = "op"
[quantize.linear.float8]
recipe_name = "rowwise"
"""


def test_torchtitans_file_and_the_flags_that_override_it(tmp_path):
    job = job_in(saved(tmp_path, TITAN, "job.toml"), cluster__devices=4)
    assert (
        str(job.fixed_strategy())
        == "dp=4 zero=3 recompute=selective recompute_modules=every_other_matmul"
    )
    assert (job.dtype, job.global_batch) == ("bf16", 16)
    flags = (
        "--parallelism.pipeline-parallel-degree 2 --model.converters=float8 "
        "--activation_checkpoint.mode none"
    )
    job = job_in(saved(tmp_path, f"NGPU=4 CONFIG_FILE=job.toml ./run_train.sh {flags}"))
    assert (job.dtype, job.global_batch, job.fixed_strategy().recompute) == ("fp8_row", 8, "none")
    assert job.fixed_strategy().stage_layers == (1, 2, 2, 1)


def test_torchtitans_python_configurations_are_known_or_refused(tmp_path):
    text = (
        "torchrun --nproc_per_node 8 -m torchtitan.train --module llama3 --config llama3_70b "
        "activation-checkpoint:none"
    )
    job = job_in(saved(tmp_path, text))
    assert (job.name, job.strategy["tp"], job.fixed_strategy().recompute) == (
        "llama3-70b",
        8,
        "none",
    )
    with pytest.raises(InputError, match="is Python, which Piper does not run"):
        job_in(saved(tmp_path, text.replace("llama3_70b", "ours")))


def test_deepspeeds_json_leaves_the_rest_to_flags_or_the_trainer(tmp_path):
    text = (
        '{\n\t// ours\n\t"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": true},\n'
        '\t"zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8}, '
        '"activation_checkpointing": {"partition_activations": true}\n}'
    )
    path = saved(tmp_path, text, "ds.json")
    with pytest.raises(
        InputError, match="names no model. Give --model, --seq-len, --devices, --global-batch"
    ):
        job_in(path)
    job = job_in(
        path,
        model__name="tiny",
        cluster__devices=2,
        train__global_batch=8,
        strategy__microbatches=2,
    )
    assert (job.train.framework, job.strategy["zero"], job.fixed_strategy().recompute) == (
        "deepspeed",
        2,
        "none",
    )
    flags = (
        "--deepspeed ds.json --model_name_or_path tiny --per_device_train_batch_size 4 "
        "--gradient_checkpointing True"
    )
    job = job_in(saved(tmp_path, f"deepspeed --num_gpus 2 sft.py {flags}"))
    assert (job.global_batch, job.strategy["recompute"]) == (8, "full")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"zero_optimization": {"stage": 2', "line 1: this is not valid JSON"),
        ("a.json", '{"zero_optimization": {"stage": 2, "stage": 3}}', "set twice"),
        ("a.json", '{"model_type": "llama"}', "with --model"),
        (
            "a.yaml",
            "a: &a [1, 1]\n"
            + "".join(
                f"{chr(98 + n)}: &{chr(98 + n)} [*{chr(97 + n)}, *{chr(97 + n)}, *{chr(97 + n)}]\n"
                for n in range(20)
            ),
            "entries at most",
        ),
        ("a.yaml", "base_model: tiny\nadapter: qlora\n", "line 2: with adapter"),
        ("a.toml", '[model]\nname = "tiny"\n', "without --from"),
        ("a.toml", '[model]\nflavor = "9B"\n', "line 2: Piper does not know the shape"),
        ("a.sh", "ls\n", "no script with a launch"),
        (
            "a.sh",
            f"{TORCHRUN} {MODEL} {BATCH} --tensor-model-parallel-size 2.5",
            "must be a whole number",
        ),
        ("a.py", "", "Piper does not run"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, text, cause):
    result = command(sim_app, "--from", saved(tmp_path, text, name))
    assert result.exit_code == 2 and name in result.output and cause in result.output


_NEEDS = {"deepseek-v3-proxy.yaml": 64, "titan-llama3-8b.toml": 64, "titan-llama4-128e.toml": 32}


def test_published_configurations_are_read_as_labelled(shared_data):
    folder = shared_data / "launch-configs"
    rows = [
        row
        for row in csv.DictReader((folder / "expected.csv").read_text().splitlines())
        if row["file"]
    ]
    for row in rows:
        keys = {} if row["n_gpus"] else {"cluster__devices": _NEEDS.get(row["file"], 8)}
        keys |= {} if row["layers"] else {"model__name": "llama3-8b"}
        keys |= {} if row["micro_batch"] else {"train__global_batch": 8}
        job = job_in(folder / row["file"], **keys)
        s, shape = job.fixed_strategy(), shape_data(job)
        found = (
            dict(s)
            | shape
            | {"ffn_hidden": shape["ffn"], "global_batch": job.global_batch, "n_gpus": s.devices}
        )
        found["micro_batch"] = job.global_batch // (s.dp * s.microbatches)
        found["virtual_stages"] = s.virtual_stages or 1
        found["recompute"] = "selective" if s.recompute_modules else s.recompute
        stated = {key: value for key, value in row.items() if value and key in found}
        assert {key: str(found[key]) for key in stated} == stated, row["file"]
    assert len(rows) == 9


def test_a_log_with_a_clock_or_several_ranks_reads_alike(tmp_path):
    lines = log("").splitlines()
    texts = [
        "".join(f"{1726343059 + at} {line}\n" for at, line in enumerate(lines)),
        "".join(f"[{at * 0.7:8.2f}] {line}\n" for at, line in enumerate(lines)),
        "".join(f"0: {line}\n1: {line}\n" for line in lines),
    ]
    clean = job_in(saved(tmp_path, log(""), "train.log"))
    for job in (job_in(saved(tmp_path, text, "train.log")) for text in texts):
        assert (job.model, job.strategy) == (clean.model, clean.strategy)


TRAINER = "torchrun --nproc_per_node 2 sft.py --model_name_or_path tiny --bf16"


def test_the_trainers_other_files_and_defaults(tmp_path):
    saved(tmp_path, '{"activation_checkpointing": true}', "fsdp.json")
    saved(tmp_path, '{"gradient_accumulation_steps": "auto", "zero_optimization": {}}', "ds.json")
    start = f"{TRAINER} --per_device_train_batch_size 2"
    job = job_in(saved(tmp_path, f"{start} --fsdp full_shard --fsdp_config fsdp.json"))
    assert job.strategy["recompute"] == "full" and not job.reading.unmodelled
    assert job_in(saved(tmp_path, f"{start} --deepspeed ds.json")).global_batch == 4
    path = saved(tmp_path, "base_model: tiny\nbatch_size: 16\nmicro_batch_size: 2\n", "a.yml")
    assert job_in(path, cluster__devices=2).strategy["microbatches"] == 8


def test_a_batch_that_is_ramped_up_limits_the_layout(tmp_path):
    job = megatron(tmp_path, "--rampup-batch-size 8 8 1000")
    assert not broken_rules(job, job.fixed_strategy())
    assert "multiples of 8" in broken_rules(job, Strategy(dp=8, microbatches=2))[0]
