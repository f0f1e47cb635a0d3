"""Simulate Hugging Face models from their configurations, beside the presets of the same shapes.

    python -m experiments.huggingface_parity [--models NAME ...] [--layers N]

Both should get the same kernels, and so the same time and memory.
"""

import argparse
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import transformers

import sim
from piper.compiler.compile import compile_subject
from piper.job import load_job
from piper.models import preset
from piper.schedules.strategy import Strategy
from profiles import Cluster, load_profile


class Case(NamedTuple):
    """`settings` are those of the published config.json that differ from its class's defaults."""

    kind: str
    settings: dict[str, Any]
    seq_len: int
    global_batch: int
    strategies: tuple[dict[str, Any], ...]


CASES = {
    "llama3-70b": Case(
        "llama",
        {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64,
         "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192},
        8192,
        1024,
        ({"tp": 8, "pp": 8, "dp": 16, "microbatches": 64, "zero": 1},
         {"dp": 256, "microbatches": 4, "zero": 3, "recompute": "full"}),
    ),
    "qwen3-30b-a3b": Case(
        "qwen3_moe",
        {"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4,
         "vocab_size": 151936},
        4096,
        1024,
        ({"pp": 4, "dp": 8, "ep": 8, "microbatches": 128, "zero": 1},
         {"tp": 2, "dp": 32, "ep": 8, "microbatches": 16, "zero": 1, "sequence_parallel": True}),
    ),
    "deepseek-v3": Case(
        "deepseek_v3",
        {},
        4096,
        4096,
        ({"pp": 16, "dp": 64, "ep": 64, "microbatches": 64, "zero": 1},
         {"tp": 2, "pp": 8, "dp": 64, "ep": 32, "microbatches": 64, "zero": 1,
          "sequence_parallel": True, "recompute": "selective"}),
    ),
}  # fmt: skip


def predictions(
    name: str, layers: int | None = None
) -> list[tuple[Strategy, list[sim.Prediction]]]:
    """For each strategy, the preset's prediction and the Hugging Face model's on H100s.

    With fewer `layers` than the model has, there is no pipeline.
    """
    case, cluster = CASES[name], Cluster(load_profile("h100"))
    depth = layers or preset(name).layers
    common: dict[str, Any] = {
        "model.seq_len": case.seq_len,
        "train.global_batch": case.global_batch,
    }
    common |= {"model.dtype": "bf16", "cluster.profile": "h100"}
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model(
            case.kind, num_hidden_layers=depth, **case.settings
        )
        config.save_pretrained(folder)
        models = ({"model.name": name, "model.layers": depth}, {"model.name": folder})
        subjects = [load_job(None, common | m).subject(real_weights=False) for m in models]
    strategies = (Strategy(**fields | ({"pp": 1} if layers else {})) for fields in case.strategies)
    return [
        (strategy, [sim.simulate(compile_subject(s, strategy), cluster) for s in subjects])
        for strategy in strategies
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Hugging Face models beside their presets.")
    parser.add_argument("--models", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--layers", type=int, help="fewer layers, which capture sooner")
    options = parser.parse_args(arguments)
    print("| model | tp × pp × dp, ep | preset | from config.json | time | memory |")
    print("|---|---|---|---|---|---|")
    for name in options.models:
        for s, (ours, theirs) in predictions(name, options.layers):
            figures = (
                f"{p.step_seconds:.2f} s, {p.peak_memory_bytes / 2**30:.1f} GiB"
                for p in (ours, theirs)
            )
            time = theirs.step_seconds / ours.step_seconds - 1
            memory = theirs.peak_memory_bytes / ours.peak_memory_bytes - 1
            layout = f"{s.tp} × {s.pp} × {s.dp}, {s.ep}"
            print(f"| {name} | {layout} | {' | '.join(figures)} | {time:+.1%} | {memory:+.1%} |")


if __name__ == "__main__":
    main()
