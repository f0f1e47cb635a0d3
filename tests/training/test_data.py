"""The data of a job: its kinds of file, its order, and its reading by the workers."""

import dataclasses
import functools
import gzip
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from piper import Strategy
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.job import load_job
from piper.job.data.batches import job_data
from piper.runtime.worker import StepRequest
from piper.training.data import documents, order, tokenizing
from piper.training.data.feeder import Feeder
from piper.training.training import Training
from tests.oracle import sgd

ROOT = Path(__file__).parents[2]
MODEL = {"name": "tiny", "layers": 2, "hidden": 16, "ffn": 24, "vocab": 200, "dtype": "fp64"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def job_of(**train):
    keys = {f"model.{key}": value for key, value in (MODEL | {"seq_len": 4}).items()}
    train = {"global_batch": 4, "shuffle": False} | train
    return load_job(None, keys | {f"train.{key}": value for key, value in train.items()})


@functools.cache
def subject():
    return job_of().subject(real_weights=True)


def samples(count=4, **train):
    batches = job_data(job_of(**train).source, subject()).batches()
    rows = (row for batch in batches for row in batch["input_ids"].tolist())
    return [bytes(row) for row in itertools.islice(rows, count)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_is_cut_in_order_and_wraps_round(encoding):
    Path("a.txt").write_text("\n \nabcd\n\néfghijk\n\n\n", encoding=encoding, newline="\r\n")
    assert samples(data="a.txt") == [b"abcd", "\n\né".encode(), b"fghi", b"abcd"]


def test_json_lines_and_several_files():
    lines = '\ufeff{"text": "ab"}\r\n\r\n \r\n{"text": ""}\r\n\ufeff{"id": 1, "text": "cdefg"}'
    Path("1.jsonl").write_bytes(lines.encode())
    Path("2.jsonl.gz").write_bytes(gzip.compress(b'{"text": "hi"}\n'))
    Path("3.txt").write_text("jkl\n")
    expected = [b"ab\nc", b"defg", b"\nhi\n", b"jkl\n"]
    assert samples(data=["*.jsonl*", "3.txt"]) == expected
    Path("other.jsonl").write_text('{"body": "abc"}')
    assert samples(1, data="other.jsonl", text_key="body") == [b"abc\n"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b'id,text\n1,"a,""b"\n2,\n3,"c\nd"\n'),
        ("a.csv", '\r\ntext;id\r\n"a,""b";1\r\n\r\n"c\r\nd";3\r\n'.encode("utf-16")),
        ("a.csv", b'sep=,\nID, Text\n1, "a,""b"\n3, "c\nd"\n'),
        ("a.tsv.gz", gzip.compress(b'id\ttext\n1\ta,"b\nid\ttext\n3\t"c\nd"')),
        ("a.txt", b'id,text\n1,"a,""b"\n3,"c\nd"\n'),
        ("a.txt", gzip.compress(b'{"text": "a,\\"b"}\n{"text": "c\\nd"}')),
        (
            "a.bin",
            np.array([20240520, 1, 8] + [0] * 253, "<i4").tobytes()
            + 'a,"b\nc\nd'.encode("utf-16-le"),
        ),
        (
            "a.dat",
            np.array([20240801, 7, 8] + [0] * 253, "<i4").tobytes()
            + 'a,"b\nc\nd'.encode("utf-32-le"),
        ),
    ],
    ids=range(8),
)
def test_a_file_is_read_as_what_it_holds(name, content):
    Path(name).write_bytes(content)
    assert samples(2, data=name) == [b'a,"b', b"\nc\nd"]


@pytest.mark.parametrize("text", ["Dear John,\nAll is well,\nBest,\n", "int a;\nint b;\nint c;\n"])
def test_lines_that_end_alike_are_no_table(text):
    Path("a.txt").write_text(text)
    assert samples(1, data="a.txt") == [text[:4].encode()]


def test_a_key_that_the_data_has_no_use_for_is_named(capsys):
    Path("a.txt").write_text("Well, then\nOne, two\nThree, four\n")
    assert samples(1, data="a.txt", text_key="body") == [b"Well"]
    assert "text_key has no effect" in capsys.readouterr().err


def test_files_of_tokens():
    np.arange(1, 10, dtype="<u2").tofile("a.bin")
    np.save("b.npy", np.arange(20, 28).astype(">i4").reshape(2, 4))
    starts = [row[0] for row in samples(5, data=["a.bin", "b.npy"])]
    assert starts == [1, 5, 20, 24, 1]
    np.arange(1, 10, dtype="<u4").tofile("wide.bin")
    with pytest.raises(InputError, match="Set token_dtype"):
        samples(data="wide.bin")
    assert samples(1, data="wide.bin", token_dtype="uint32") == [bytes([1, 2, 3, 4])]


def test_a_file_of_tokens_that_changes_under_a_run_is_refused():
    np.arange(1, 17, dtype="<u2").tofile("a.bin")
    data = job_data(job_of(data="a.bin").source, subject()).data
    np.arange(2, 18, dtype="<u2").tofile("a.bin")
    with pytest.raises(InputError, match=r"a\.bin has changed since the run started"):
        data.rows(0, 1)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "has 0 tokens"),
        ("a.txt", b"abc", "has 3 tokens, but one sample takes 4"),
        ("a.txt", b"one\ntw\xf6" * 9, "line 2: the data file is not UTF-8"),
        ("a.txt", b"binary\0" * 9, "binary data"),
        ("a.txt", "€".encode() * 32, "vocabulary has 200"),
        ("a.txt.gz", gzip.compress(b"plain" * 9)[:-9], "cannot read"),
        (
            "a.parquet",
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "git lfs pull",
        ),
        ("a.bin", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("a.bin", b"PK\3\4" + bytes(60), "zip archive"),
        ("a.bin", b"Plain words, under the wrong name." * 2, "holds text, not tokens"),
        ("a.bin", gzip.compress(bytes(64)), "gunzip"),
        ("a.bin", np.array([20240520, 1, 99] + [0] * 260, "<i4").tobytes(), "not the 99 tokens"),
        ("a.txt", b"PAR1\x15\x04", "is cut short, or is no Parquet file"),
        ("a.txt", b"<!DOCTYPE html>\n<html>Not found", "a web page"),
        ("a.txt", b"id,body\n1,abcd\n2,efgh\n", "the header has no column 'text'"),
        ("a.tsv", b'id\ttext\n1\t"one\n2\ttwo"\n', "runs on over the next rows"),
        ("a.txt", b'[\n  {"text": "a"},\n  {"text": }]', "line 3: this is not JSON"),
        ("a.csv", b"id,text\n1,one, two\n", "line 2: it has 3 cells"),
        ("a.csv", b'id,text\n1,"one\n', "line 2: unexpected end"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: this is not JSON"),
        ("a.jsonl", b'{"txt": "a"}', "Did you mean 'txt'?"),
        ("a.jsonl", b'{"text": null}', "'text' is null"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.json", b'[{"text": "a"}, 7]', "item 2: this is no JSON object"),
        ("a.bin", b"", "has 0 tokens"),
        ("a.bin", b"\1" * 9, "no multiple"),
        ("a.bin", b"\1" * 8, "holds 257, but the model takes 0 to 199"),
        ("a.npy", b"\x80\x04K\x01.", "no NumPy array"),
    ],
    ids=range(28),
)
def test_data_that_cannot_be_trained_on(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(InputError) as caught:
        samples(data=name)
    assert cause in str(caught.value)


@pytest.mark.parametrize("marks_starts", [False, True])
def test_a_long_text_has_the_tokens_of_the_whole(monkeypatch, marks_starts):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    path = ROOT / "examples/bakery.txt"
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    if marks_starts:
        inner.normalizer = tokenizers.normalizers.Prepend("^")
    inner.train([str(path)], tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    monkeypatch.setattr(documents, "_PIECE_CHARACTERS", 100)
    monkeypatch.setattr("piper.training.data.tokenizer._BATCH_CHARACTERS", 450)
    monkeypatch.setattr(tokenizing, "_MOST_BYTES_IN_MEMORY", 0)
    assert len([*documents.text_pieces(path)]) > 10
    file = tokenizing.tokenized(
        [path], tokenizing.Tokenizer.of_transformers(tokenizer), "", None
    ).tokens
    whole = tokenizer(path.read_text().rstrip(), add_special_tokens=False)["input_ids"]
    assert np.fromfile(file.path, file.dtype).tolist() == whole


def test_each_epoch_has_an_order_of_its_own_which_follows_from_the_seed(monkeypatch):
    np.arange(1, 41, dtype="<u2").tofile("a.bin")
    found = [(row[0] - 1) // 4 for row in samples(20, data="a.bin", shuffle=True, seed=7)]
    generators = [torch.Generator().manual_seed(7 + epoch) for epoch in range(2)]
    assert found == torch.cat([torch.randperm(10, generator=g) for g in generators]).tolist()
    assert samples() == samples(global_batch=2) != samples(seed=1)
    monkeypatch.setattr(order, "_MOST_TABLED", 0)
    first, second = ([order.permuted(at, 1000, seed) for at in range(1000)] for seed in (0, 1))
    assert sorted(first) == [*range(1000)] and abs(np.corrcoef(first, second)[0, 1]) < 0.15


OWN = """
import torch

def sample(index):
    ids = torch.randint(200, (4,))
    labels = ids.masked_fill(torch.arange(4) >= index % 5, -100)
    return {"input_ids": ids, "labels": labels, "note": "not for the model"}

class Samples:
    def __len__(self):
        return 30
    def __getitem__(self, index):
        if index == 21:
            raise OSError("unreadable")
        return sample(index)

def data_set():
    return Samples()

def stream():
    return map(Samples().__getitem__, range(30))

def loader(rows):
    return torch.utils.data.DataLoader(torch.arange(28).view(7, 4), rows, shuffle=True)

def unseeded():
    import numpy
    return numpy.random.default_rng().integers(200, size=(30, 4))

def ragged():
    yield [1, 2, 3]
"""


def test_a_loader_is_cut_into_samples_and_can_go_back():
    Path("own_loader.py").write_text(OWN)
    data = job_data(job_of(data="own_loader.py:loader", data_args={"rows": 3}).source, subject())
    rows = data.data.rows(0, 14)["input input_ids"]
    epochs = (rows[:, 0] // 4).view(2, 7).tolist()
    assert epochs[0] != epochs[1] and [*map(sorted, epochs)] == [[*range(7)]] * 2
    assert data.data.rows(5, 4)["input input_ids"].equal(rows[5:9])
    assert [batch["labels"].ne(-100).sum() for batch in data.once()] == [16, 12]
    with pytest.raises(InputError, match=r"item 0 of .*\[3\], but the model takes .* \[4\]"):
        samples(data="own_loader.py:ragged")


def test_workers_that_find_other_samples_leave_the_reading_to_the_driver(workers):
    Path("own_unseeded.py").write_text(OWN)
    data = job_data(job_of(data="own_unseeded.py:unseeded").source, subject())
    program = compile_subject(subject(), Strategy(pp=2))
    with Training(subject(), program, workers(), optimizer=sgd) as training:
        (result,) = Feeder(training, data.data, data.whole, 0).steps([StepRequest(0)], ahead=0)
    assert result.loss == pytest.approx(subject().module(**next(data.batches())).item(), rel=1e-9)


@pytest.mark.parametrize("kind", ["data_set", "stream"])
def test_steps_equal_those_on_batches_that_the_driver_sends(workers, kind):
    """Microbatches have from none to all of their targets, and the sixth batch is bad."""
    Path(f"own_{kind}.py").write_text(OWN)
    data = job_data(job_of(data=f"own_{kind}.py:{kind}").source, subject())
    with Training(
        subject(), compile_subject(subject(), Strategy()), workers(), optimizer=sgd
    ) as one:
        expected = [one.step(batch).loss for batch in itertools.islice(data.batches(), 5)]
    # Unlike the model's own count, this makes a microbatch without targets run on another's data.
    counting = dataclasses.replace(subject(), loss_weight=lambda b: b["labels"][:, 1:].ge(0).sum())
    program = compile_subject(counting, Strategy(pp=2, dp=2, microbatches=2))
    with Training(counting, program, workers(), optimizer=sgd) as training:
        feeder = Feeder(training, data.data, data.whole, 0)
        assert feeder.by_workers == (kind == "data_set")
        results = [*feeder.steps([StepRequest(0), StepRequest(1)], ahead=2)]
        with pytest.raises(InputError, match="line 14, in __getitem__: OSError: unreadable"):
            for result in feeder.steps([StepRequest(number) for number in range(2, 7)], ahead=2):
                results.append(result)
        assert (training.steps, feeder.position) == (5, 20)
    assert [result.loss for result in results] == pytest.approx(expected, rel=1e-9)
