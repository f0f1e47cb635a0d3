"""Hold `piper-run` on pretrained models to plain transformers.

python -m experiments.fine_tune export TEXT     # the export's loss, on distilgpt2
python -m experiments.fine_tune loop            # each step's loss, on SmolLM2
python -m experiments.fine_tune lora            # the same with LoRA and packing, and resumed
"""

import argparse
import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from piper.cli.running.train import RunOptions, train
from piper.job import Job, load_job
from piper.job.tables import LoraTable
from piper.training.storage.adapters import ADAPTER_FILE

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


def _conversations(job: Job) -> list[dict[str, torch.Tensor]]:
    """Each alone, with labels on its answers."""
    tokenizer, found = AutoTokenizer.from_pretrained(job.model.name), []
    for line in Path(str(job.train.data)).read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        labels = torch.full_like(ids, -100)
        for at in (at for at, each in enumerate(messages) if each["role"] == "assistant"):
            asked = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)
            answered = tokenizer.apply_chat_template(messages[: at + 1])
            span = slice(len(asked["input_ids"]), len(answered["input_ids"]))
            labels[span] = ids[span]
        found.append({"input_ids": ids[None], "labels": labels[None]})
    return found


def plain_lora_loop(job: Job) -> tuple[list[float], Any]:
    """The losses and the model. It runs each conversation by itself, and packs none."""
    train, size, lora = job.train, job.global_batch or 1, job.model.lora or LoraTable()
    samples: list[list[dict[str, torch.Tensor]]] = []

    def length(sample: list[dict[str, torch.Tensor]]) -> int:
        return sum(each["labels"].numel() for each in sample)

    for each in _conversations(job):
        roomy = [
            sample for sample in samples if length([*sample, each]) <= (job.model.seq_len or 0)
        ]
        samples += [[]] * (not roomy)
        max(roomy or samples[-1:], key=length).append(each)
    steps = math.ceil((train.epochs or 1) * len(samples) / size)
    epochs = [torch.Generator().manual_seed(train.seed + epoch) for epoch in range(steps * size)]
    order = torch.cat([torch.randperm(len(samples), generator=epoch) for epoch in epochs])
    base = AutoModelForCausalLM.from_pretrained(job.model.name, dtype=torch.float32)
    targets, alpha = lora.targets or "all-linear", lora.alpha or 2 * lora.rank
    torch.manual_seed(train.seed)
    model = get_peft_model(base, LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=targets))
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=train.base_lr), []
    for numbers in order[: steps * size].split(size):
        batch = [each for number in numbers for each in samples[number]]
        count = sum(each["labels"].ne(-100).sum() for each in batch)
        optimizer.zero_grad()
        loss: Any = sum(model(**each, num_items_in_batch=count).loss for each in batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm or torch.inf)
        optimizer.step()
        losses.append(loss.item())
    return losses, model


def lora() -> dict[str, Any]:
    file, other = EXAMPLES / "smollm2-lora.toml", {"strategy.pp": 2, "strategy.microbatches": 2}
    job = load_job(file)
    with tempfile.TemporaryDirectory() as out:
        ours = _run(job, Path(out))["losses"]
        base = AutoModelForCausalLM.from_pretrained(job.model.name, dtype=torch.float32)
        opened, nbytes = (
            PeftModel.from_pretrained(base, out),
            Path(out, ADAPTER_FILE).stat().st_size,
        )
        shutil.rmtree(max(Path(out, "checkpoints").iterdir()))
        resumed = _run(load_job(file, other), Path(out))["losses"]
    plain, tuned = plain_lora_loop(job)
    with torch.no_grad():
        ends = [model(**_conversations(job)[0]).loss.item() for model in (opened, tuned)]
    return {
        "piper": ours,
        "plain": plain,
        "worst difference": max(abs(a - b) for a, b in zip(ours, plain, strict=True)),
        "resumed under a pipeline": resumed,
        "its worst difference": max(map(lambda a, b: abs(a - b), resumed[::-1], ours[::-1])),
        "the adapter's bytes": nbytes,
        "a conversation's loss with it, and after the plain loop": ends,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["export", "loop", "lora"])
    parser.add_argument("text", type=Path, nargs="?", default=EXAMPLES / "bakery.txt")
    options = parser.parse_args()
    checks = {"export": lambda: export(options.text), "loop": loop, "lora": lora}
    print(json.dumps(checks[options.check](), indent=1))
