"""Tune and train a Hugging Face model with Piper's own commands, through Ray and NCCL."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.dry_run.log import Call, read_logs
from experiments.dry_run.machine import Machine

# Narrow, because the host really initialises and saves these weights.
_CONFIG = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "intermediate_size": 1024,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "vocab_size": 4096,
    "max_position_embeddings": 4096,
}
_JOB = """\
[model]
name = "config.json"
seq_len = 1024

[cluster]
profile = "h100"
devices = 2

[train]
global_batch = 8

[search]
compile = [false]
"""


@dataclass(frozen=True)
class Finished:
    """A command's `--json` output, and the calls of its own process and of each other one."""

    result: dict[str, Any]
    driver: list[Call]
    others: list[list[Call]]


def tune(folder: Path) -> Finished:
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    (folder / "job.toml").write_text(_JOB)
    options = ("--trials", "12", "--validate", "3", "--cores", "1", "--out", "tuned")
    return _command(folder, "piper-tune", "job.toml", *options)


def train(folder: Path) -> Finished:
    """Train what `tune` found, and save it in `folder / "run"`."""
    return _command(folder, "piper-run", "tuned/best.toml", "--steps", "3", "--out", "run")


def _command(folder: Path, name: str, *arguments: str) -> Finished:
    logs = folder / f"{name}-logs"
    logs.mkdir()
    with subprocess.Popen(
        [Path(sys.executable).with_name(name), *arguments, "--launcher", "ray", "--json"],
        cwd=folder,
        env=Machine(devices=2, logs=logs).environment(),
        stdout=subprocess.PIPE,
    ) as process:
        output, _ = process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    calls = read_logs(logs)
    return Finished(json.loads(output), calls.pop(process.pid, []), list(calls.values()))
