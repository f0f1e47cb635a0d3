"""A tiny chat model with its tokenizer, and conversations for it."""

import json
from pathlib import Path

import tokenizers
import torch

from tests.hub_models import SHAPE, made, transformers

FILE = Path(__file__).parents[1] / "examples/bakery-chat.jsonl"
CONVERSATIONS = [json.loads(line)["messages"] for line in FILE.read_text().splitlines()]
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATE = "{% for m in messages %}" + TURN + "{% endfor %}" + OPENING
VOCAB = 512


def chat_tokenizer(template=TEMPLATE):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        show_progress=False,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    inner.train([str(FILE)], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", chat_template=template
    )


def saved_chat_model(folder, dtype=torch.bfloat16):
    shape = SHAPE | {"vocab_size": VOCAB, "tie_word_embeddings": True}
    made("llama", dtype, **shape).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return str(folder)
