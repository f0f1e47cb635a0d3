"""Hold `piper-run` on pretrained models to plain transformers.

python -m experiments.fine_tune export TEXT     # the export's loss, on distilgpt2
python -m experiments.fine_tune loop            # each step's loss, on SmolLM2
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from piper.cli.running.train import RunOptions, train
from piper.job import Job, load_job

EXAMPLES = Path(__file__).parents[1] / "examples"
_EVAL_BATCHES = 3


def _run(job: Job, out: Path | None) -> Any:
    options = RunOptions(out, None, "cpu", "spawn", None, report=False, kernels=False)
    return train(job, job.fixed_strategy(), options).data


def _samples(job: Job, tokenizer: str) -> torch.Tensor:
    text = Path(str(job.train.data)).read_text(encoding="utf-8-sig").lstrip("\n").rstrip()
    encode, seq_len = AutoTokenizer.from_pretrained(tokenizer), job.model.seq_len or 1
    ids = encode(text, add_special_tokens=False, verbose=False)["input_ids"]
    return torch.tensor(ids[: len(ids) // seq_len * seq_len]).view(-1, seq_len)


def export(text: Path) -> dict[str, Any]:
    keys = {"train.data": text, "train.eval_data": text, "train.eval_batches": _EVAL_BATCHES}
    job = load_job(EXAMPLES / "distilgpt2.toml", keys)
    with tempfile.TemporaryDirectory() as out:
        result = _run(job, Path(out))
        batch = _samples(job, out)[: _EVAL_BATCHES * (job.global_batch or 1)]
        with torch.no_grad():
            before, after = (
                AutoModelForCausalLM.from_pretrained(name)(batch, labels=batch).loss.item()
                for name in (job.model.name, out)
            )
    ours = result["evaluations"][-1]["loss"]
    return {"losses": result["losses"], "pretrained": before, "piper": ours, "export": after}


def loop() -> dict[str, Any]:
    job = load_job(EXAMPLES / "smollm2.toml")
    ours, plain = _run(job, None)["losses"], []
    samples, steps, size = _samples(job, job.model.name), job.train.steps, job.global_batch or 1
    epochs = [
        torch.Generator().manual_seed(job.train.seed + epoch) for epoch in range(steps * size)
    ]
    order = torch.cat([torch.randperm(len(samples), generator=epoch) for epoch in epochs])
    model = AutoModelForCausalLM.from_pretrained(job.model.name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=job.train.base_lr)
    for batch in samples[order[: steps * size]].split(size):
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.train.clip_norm or torch.inf)
        optimizer.step()
        plain.append(loss.item())
    worst = max(abs(a / b - 1) for a, b in zip(ours, plain, strict=True))
    return {"piper": ours, "plain": plain, "worst relative difference": worst}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["export", "loop"])
    parser.add_argument("text", type=Path, nargs="?", default=EXAMPLES / "bakery.txt")
    options = parser.parse_args()
    print(json.dumps(export(options.text) if options.check == "export" else loop(), indent=1))
