"""Each format gives the tokens of its own tools. Answers are found, and documents kept apart."""

import csv
import json
import struct
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch

from piper.errors import InputError
from piper.job import load_job
from piper.job.data.reading import read_data
from piper.training.data import tokenizing
from piper.training.data.answers import encoded_conversation
from piper.training.data.records import Conversation
from piper.training.data.tokenizer import Tokenizer
from tests.chat_models import CONVERSATIONS, OPENING, TURN, chat_tokenizer, saved_chat_model

TEXTS = ['Rye; "dark", and\tdense.', "Crème brûlée,\nand 麵包.", "Spelt"] * 3
ROWS = [{"messages": messages} for messages in CONVERSATIONS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def read(model, seq_len=128, **train):
    keys = {f"train.{key}": value for key, value in train.items()}
    job = load_job(None, keys | {"model.name": model, "model.seq_len": seq_len})
    found = read_data(job.source, "data")
    rows = found.data.samples.take(range(found.samples), 0)
    return {name.removeprefix("input "): tensor.tolist() for name, tensor in rows.items()}


def json_lines(rows, name="a.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def table(rows, delimiter, encoding, end):
    with Path("a.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter, lineterminator=end)
        writer.writeheader()
        cells = (
            {k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows
        )
        writer.writerows(cells)
    return "a.csv"


def array(rows, encoding, end):
    text = json.dumps(rows, indent=2, ensure_ascii=False)
    Path("a.json").write_text(text, encoding=encoding, newline=end)
    return "a.json"


def by_datasets(rows, method, name, given=None):
    Path(name).parent.mkdir(exist_ok=True)
    getattr(datasets.Dataset.from_list(rows), method)(name)
    return given or name


def feather(rows):
    with pa.ipc.new_file("a.feather", (found := pa.Table.from_pylist(rows)).schema) as file:
        file.write_table(found)
    return "a.feather"


WRITERS = {
    "parquet": lambda rows: by_datasets(rows, "to_parquet", "a.parquet"),
    "arrow": lambda rows: by_datasets(rows, "save_to_disk", "saved", "saved/*.arrow"),
    "feather": feather,
    "saved folder": lambda rows: by_datasets(rows, "save_to_disk", "saved"),
    "repository": lambda rows: by_datasets(rows, "to_parquet", "set/train.parquet", "set"),
    "array": lambda rows: array(rows, "utf-8", "\n"),
    "array from Windows": lambda rows: array(rows, "utf-16", "\r\n"),
    "csv": lambda rows: table(rows, ",", "utf-8", "\n"),
    "csv from Excel": lambda rows: table(rows, ";", "utf-8-sig", "\r\n"),
    "tabs": lambda rows: table(rows, "\t", "utf-16", "\r\n"),
}


def answers_by_hand(tokenizer, messages):
    def tokens(count, **options):
        return tokenizer.apply_chat_template(messages[:count], **options)["input_ids"]

    ids = tokens(len(messages))
    labels = [-100] * len(ids)
    for at in range(1, len(messages), 2):
        start, stop = len(tokens(at, add_generation_prompt=True)), len(tokens(at + 1))
        labels[start:stop] = ids[start:stop]
    return ids, labels


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_each_format_has_the_tokens_of_the_tokenizer(model, writer, monkeypatch, tmp_path):
    tokenizer = chat_tokenizer()
    ids = [t for text in TEXTS for t in (*tokenizer.encode(text), tokenizer.eos_token_id)]
    found = read(model, 4, data=writer([{"id": at, "text": t} for at, t in enumerate(TEXTS)]))
    assert np.ravel(found["input_ids"]).tolist() == ids[: len(ids) // 4 * 4]
    (tmp_path / "second").mkdir()
    monkeypatch.chdir(tmp_path / "second")
    found = read(model, data=writer(ROWS))
    for messages, ids, labels in zip(CONVERSATIONS, *found.values(), strict=True):
        expected, targets = answers_by_hand(tokenizer, messages)
        assert ids[: len(expected)] == expected
        assert labels == targets + [-100] * (128 - len(targets))


def test_a_data_set_by_name_gets_its_arguments(model, monkeypatch):
    calls = []

    def load(path, **options):
        calls.append((path, options))
        return datasets.DatasetDict(test=[], train=datasets.Dataset.from_list(ROWS))

    monkeypatch.setattr(datasets, "load_dataset", load)
    found = read(model, data="owner/chat-v1.5", data_args={"name": "bread"})
    assert calls == [("owner/chat-v1.5", {"name": "bread"})]
    assert found == read(model, data=json_lines(ROWS))


def test_other_spellings_of_a_conversation_and_the_cache_give_the_same(model, monkeypatch):
    expected = read(model, data=json_lines(ROWS), packing=True)
    roles = {"user": "human", "assistant": "gpt"}
    shared = [[{"from": roles[m["role"]], "value": m["content"]} for m in c] for c in CONVERSATIONS]
    monkeypatch.setattr(tokenizing, "_MOST_BYTES_IN_MEMORY", 0)
    for rows, keys in (
        ([{"conversations": turns} for turns in shared], {}),
        ([{"chat": turns} for turns in CONVERSATIONS], {"text_key": "chat"}),
        (
            [
                dict(
                    zip(("input_ids", "labels"), answers_by_hand(chat_tokenizer(), c), strict=True)
                )
                for c in CONVERSATIONS
            ],
            {},
        ),
    ):
        assert read(model, data=json_lines(rows), packing=True, **keys) == expected


def learned(labels, tokenizer):
    return tokenizer.decode([label for label in labels if label != -100])


def test_the_loss_is_on_completions_alone(model):
    turns = CONVERSATIONS[0]
    rows = [
        {"prompt": "We open at ", "completion": "seven"},
        {"prompt": turns[:3], "completion": turns[3:]},
        {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]},
    ]
    found = [learned(row, chat_tokenizer()) for row in read(model, data=json_lines(rows))["labels"]]
    assert found == [" seven<|im_end|>", *["From eight until noon.<|im_end|>\n"] * 2]
    named = read("tiny", 8, data=json_lines([{"q": "ab", "a": "c"}]), text_key=["q", "a"])
    assert named["labels"] == [[-100, -100, *b"c\n", *[-100] * 4]]


@pytest.mark.parametrize(
    ("turn", "after", "expected"),
    [
        (
            TURN.replace(
                "{{ m.content }}",
                "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
                "{% else %}{{ m.content }}{% endif %}",
            ),
            OPENING,
            "B.D.",
        ),
        (
            TURN,
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}<|pad|>{% endif %}",
            "B.<|im_end|>\nD.<|im_end|>\n<|pad|>",
        ),
        (
            TURN.replace(
                "{{ m.content }}",
                "{{ '<think></think>' * (loop.last and m.role == 'assistant') }}{{ m.content }}",
            ),
            OPENING,
            "B.<|im_end|>\n<think></think>D.<|im_end|>\n",
        ),
    ],
    ids=["marked", "an end token after the last turn", "thoughts in the last turn"],
)
def test_answers_under_templates_that_treat_turns_unalike(turn, after, expected):
    tokenizer = chat_tokenizer("{% for m in messages %}" + turn + "{% endfor %}" + after)
    roles = ["user", "assistant"] * 2
    turns = [{"role": role, "content": f"{c}."} for role, c in zip(roles, "ABCD", strict=True)]
    encode = Tokenizer.of_transformers(tokenizer).encode
    tokens, targets = encoded_conversation(Conversation(turns), tokenizer, encode)
    assert learned(np.where(targets, tokens, -100), tokenizer) == expected


CALLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think></think>' * (loop.last and m.role == 'assistant') }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.arguments | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}" + OPENING
)


def calling(arguments):
    call = {"role": "assistant", "content": "", "tool_calls": [{"arguments": arguments}]}
    rest = [{"role": "tool", "content": "C."}, {"role": "assistant", "content": "D."}]
    return {"messages": [{"role": "user", "content": "A."}, call, *rest]}


def test_calls_of_tools_are_learned_as_they_were_written(model):
    (tokenizer := chat_tokenizer(CALLS)).save_pretrained("tools")
    rows = [calling({"city": "Rome"}), calling({"x": 1})]
    found = read(model, data=by_datasets(rows, "to_parquet", "a.parquet"), tokenizer="tools")
    assert found == read(model, data=json_lines(rows), tokenizer="tools")
    expected = '{"city": "Rome"}<|im_end|>\n<think></think>D.<|im_end|>\n'
    assert learned(found["labels"][0], tokenizer) == expected
    with pytest.raises(InputError, match="leaves out tool_calls"):
        read(model, data="a.jsonl")


def test_messages_in_any_cell_and_a_system_prompt_beside_them(model):
    turns = CONVERSATIONS[0][-2:]
    expected = read(
        model, data=json_lines([{"messages": [{"role": "system", "content": "S."}, *turns]}])
    )
    pair = {"system": "S.", "prompt": turns[:1], "completion": turns[1:]}
    assert read(model, data=table([pair], ",", "utf-8", "\n")) == expected
    chat = table([{"system": "S.", "chat": turns}], ";", "utf-8", "\n")
    assert read(model, data=chat, text_key="chat") == expected
    both = {"system": "T.", "messages": [{"role": "system", "content": "S."}, *turns]}
    with pytest.raises(InputError, match="line 1: it has a 'system' prompt, and another"):
        read(model, data=json_lines([both]))


def test_a_suffix_says_that_what_looks_like_a_table_is_text():
    Path("a.text").write_text("id,body\n1,a\n2,b\n3,c\n")
    assert read("tiny", 4, data="a.text")["input_ids"][0] == [*b"id,b"]


def test_packing_keeps_every_conversation_whole_and_counts_what_it_cuts(model, capsys):
    tokenizer, found = chat_tokenizer(), read(model, 160, data=json_lines(ROWS), packing=True)
    starts = np.flatnonzero(np.ravel(found["position_ids"]) == 0)[1:]
    pieces = zip(
        *(np.split(np.ravel(found[k]), starts) for k in ("input_ids", "labels")), strict=True
    )
    documents = [(ids.tolist(), labels.tolist()) for ids, labels in pieces if labels.max() > 0]
    assert sorted(documents) == sorted(answers_by_hand(tokenizer, each) for each in CONVERSATIONS)
    assert len(found["labels"]) < len(ROWS) * 2 / 3
    read(model, 48, data=json_lines([*ROWS, {"messages": CONVERSATIONS[0][:1]}]))
    said = " ".join(capsys.readouterr().err.split())
    assert "1 of the 13 conversations are left out" in said and "cut off at seq_len = 48" in said


def megatron(documents, dtype="<i4", code=4):
    sequences = [np.array(each, dtype) for document in documents for each in document]
    Path("set.bin").write_bytes(b"".join(each.tobytes() for each in sequences))
    arrays = (
        np.array([*map(len, sequences)], "<i4"),
        np.cumsum([0, *(each.nbytes for each in sequences)])[:-1],
        np.cumsum([0, *map(len, documents)]),
    )
    header = struct.pack("<QBQQ", 1, code, len(sequences), len(documents) + 1)
    Path("set.idx").write_bytes(b"MMIDIDX\0\0" + header + b"".join(a.tobytes() for a in arrays))


@pytest.mark.parametrize("name", ["set", "set.bin", "set.idx", "set.*"])
def test_megatron_s_files_have_their_type_and_documents_in_the_index(name):
    megatron([[[1, 2], [3]], [[4, 5, 6]], [[7], [8, 9]]])
    assert read("tiny", 4, data=name, packing=True) == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 7, 8]],
        "labels": [[-100, 2, 3, -100], [-100, 6, -100, 8]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 0, 1]],
    }
    Path("set.bin").write_bytes(Path("set.bin").read_bytes()[:-4])
    with pytest.raises(InputError, match="has 32 bytes, but set.idx counts 36"):
        read("tiny", 4, data=name)


def test_packed_texts_and_tokens_start_again_at_each_document(model):
    texts = read("tiny", 6, data=json_lines([{"text": "a\nb"}, {"text": "cdefghi"}]), packing=True)
    assert texts["position_ids"] == [[0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 4, 5]]
    np.array([5, 6, 2, 7], "<u2").tofile("a.bin")
    assert read(model, 4, data="a.bin", packing=True)["position_ids"] == [[0, 1, 2, 0]]
    with pytest.raises(InputError, match="packing needs the token that ends a document"):
        read("tiny", 4, data="a.bin", packing=True)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (
            [ROWS[0], {"messages": [{"role": "asistant", "content": "a"}]}],
            "line 2: message 1 of 'messages' has the role 'asistant'. Did you mean 'assistant'?",
        ),
        ([{"messages": [{"role": "user"}]}], "must be like"),
        (
            [{"messages": [{"role": "user", "content": [{"type": "image"}]}]}],
            "a part that is not text",
        ),
        ([{"messages": "Hello"}], "not a list"),
        ([{"messages": CONVERSATIONS[0][:1]}], "each has no answer"),
        ([ROWS[0], {"text": "a"}], "line 2: it has both texts and answers"),
        ([{"question": "a", "answer": "b"}], "a list of a prompt's and an answer's"),
        ([{"input_ids": [1, 2], "labels": [2, 3]}], "Do not shift them"),
    ],
    ids=range(8),
)
def test_rows_that_cannot_be_learned_from(model, rows, cause):
    with pytest.raises(InputError) as caught:
        read(model, data=json_lines(rows))
    assert cause in str(caught.value)


def test_a_conversation_needs_a_template():
    with pytest.raises(InputError, match="needs a chat template"):
        read("tiny", data=json_lines(ROWS))


@pytest.mark.parametrize("shape", [{}, {"positions": "learned", "window": 3}])
def test_a_packed_sample_has_the_loss_of_its_documents_apart(shape):
    keys = {f"model.{key}": value for key, value in (shape | {"layers": 1, "seq_len": 8}).items()}
    data = {"train.data": json_lines([{"text": "ab"}, {"text": "cdef"}]), "train.packing": True}
    job = load_job(None, keys | data | {"model.name": "tiny", "model.dtype": "fp64"})
    subject = job.subject(real_weights=True)
    apart = [subject.module(ids := torch.tensor([[*text]]), ids) for text in (b"ab\n", b"cdef\n")]
    packed = subject.module(**next(job.batches(subject)))
    assert packed.item() == pytest.approx((2 * apart[0] + 4 * apart[1]).item() / 6, rel=1e-6)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mpt", "n_layers": 1, "n_heads": 2}, "no attention that position_ids"),
        (
            {
                "model_type": "lfm2",
                "num_hidden_layers": 1,
                "layer_types": ["conv"],
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "intermediate_size": 8,
            },
            "has a convolution",
        ),
    ],
    ids=["mpt", "lfm2"],
)
def test_a_model_that_would_look_across_documents_is_refused(config, cause):
    Path("config.json").write_text(json.dumps(config | {"hidden_size": 8, "vocab_size": 16}))
    job = load_job(None, {"model.name": "config.json", "model.seq_len": 4, "train.packing": True})
    with pytest.raises(InputError, match=cause):
        job.subject(real_weights=False)
