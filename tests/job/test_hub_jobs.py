"""Jobs with Hugging Face models: all that the folder and the data hold is used, or named."""

from pathlib import Path

import pytest
import torch

from piper import Strategy
from piper.cli import run
from piper.errors import InputError
from piper.training.training import Training
from tests.cli.test_commands import invoke
from tests.cli.test_run_command import in_own_folder_on_shared_workers  # noqa: F401
from tests.hub_models import SHAPE, made, transformers
from tests.job.test_job_models import job_of
from tests.oracle import sgd

DATA = """
import torch

def load(key, values):
    ids = torch.randint(32, (4, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, key: values, "source": "web"} for row in ids]
"""
FUNCTION = """
import torch, transformers

def build():
    ids = torch.zeros(4, 8, dtype=torch.long)
    model = transformers.AutoModelForCausalLM.from_pretrained("llama")
    return model.train(), {"input_ids": ids, "labels": ids}
"""
WITHOUT_POSITIONS = """
import torch

class Net(torch.nn.Embedding):
    def forward(self, input_ids, labels):
        return torch.nn.functional.cross_entropy(super().forward(input_ids).mT, labels)

def build():
    ids = torch.zeros(4, 8, dtype=torch.long)
    return Net(32, 32), {"input_ids": ids, "labels": ids}
"""
PACKED, LEFT_PADDED = [0, 1, 2, 0, 1, 2, 3, 4], [0, 0, 0, 1, 1, 1, 1, 1]


@pytest.fixture
def llama():
    model = made("llama", torch.float32, **SHAPE, use_cache=False)
    model.save_pretrained("llama", max_shard_size=9000)
    Path("data.py").write_text(DATA)
    Path("net.py").write_text(FUNCTION)
    return model


def with_data(name, key, values, **keys):
    data = {"train__data": "data.py:load", "train__data_args": {"key": key, "values": values}}
    return job_of(name, train__global_batch=4, train__shuffle=False, **data, **keys)


@pytest.mark.parametrize(
    ("name", "key", "values"),
    [
        ("llama", "position_ids", PACKED),
        ("llama", "attention_mask", LEFT_PADDED),
        ("llama", "shift_labels", PACKED),
        ("net.py:build", "position_ids", PACKED),
    ],
)
def test_a_data_functions_masks_and_positions_reach_the_model(workers, llama, name, key, values):
    job = with_data(name, key, values, **({"model__seq_len": 8} if name == "llama" else {}))
    subject, found = job.source.starting_point()
    with pytest.warns(UserWarning, match="'source' is left out"):
        batch = next(job.batches(subject))
    ids = batch["input_ids"]
    labels = ids.masked_fill(torch.tensor(values) == 0, -100) if key == "attention_mask" else ids
    expected = llama(input_ids=ids, labels=labels, **{key: torch.tensor([values] * 4)}).loss.item()
    assert expected != pytest.approx(llama(input_ids=ids, labels=ids).loss.item(), rel=1e-3)
    program = job.compile(subject, Strategy(dp=2))
    with Training(subject, program, workers(), optimizer=sgd, pretrained=found) as training:
        assert training.step(batch).loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:The data's 'source'")
def test_positions_that_a_model_cannot_take_are_refused_if_they_matter(llama):
    Path("plain.py").write_text(WITHOUT_POSITIONS)
    job = with_data("plain.py:build", "position_ids", [*range(8)])
    subject = job.subject(real_weights=False)
    assert next(job.batches(subject)).keys() == {"input_ids", "labels"}
    with pytest.raises(InputError, match="position_ids matters"):
        with_data("plain.py:build", "position_ids", PACKED).batches(subject)


def test_a_functions_model_brings_its_tokenizer(llama):
    assert job_of("net.py:build").tokenizer == "llama"
    assert job_of("net.py:build", train__tokenizer="bytes").tokenizer == "bytes"


def test_a_run_says_what_it_begins_with_and_takes_no_half_download(llama):
    def said():
        return invoke(run.app, '[model]\nname = "llama"\nseq_len = 8\n[train]\nsteps = 1').stderr

    assert "begins with the weights of llama" in said()
    for shard in Path("llama").glob("*.safetensors"):
        shard.unlink()
    assert "are missing, such as model-00001" in said()
    Path("llama/model.safetensors.index.json").rename("llama/model.gguf")
    assert "model.gguf looks like weights" in said()
    Path("llama/model.gguf").unlink()
    assert "begins with fresh weights" in said()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_reads_the_same_however_it_was_saved(llama, encoding):
    clean, file = job_of("llama").source.cache_key, Path("llama/config.json")
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert job_of("llama").source.cache_key == clean


def test_a_table_keeps_the_keys_that_it_does_not_name(llama):
    config = job_of("llama", model__rope_parameters={"rope_theta": 5e5}).source.config
    assert config.rope_parameters == llama.config.rope_parameters | {"rope_theta": 5e5}


def test_a_table_changes_keys_of_an_inner_configuration():
    transformers.Gemma3Config(text_config=SHAPE).save_pretrained("gemma")
    text = job_of("gemma", model__text_config={"attention_dropout": 0.1}).source.config.text_config
    assert (text.attention_dropout, text.hidden_size) == (0.1, 16)
    for keys, cause in [
        ({"model__text_config": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
        ({"model__text_config": {"layers": 8}}, "calls it num_hidden_layers"),
        ({"model__text_config": {"num_hidden_layers": 10**7}}, "at most 1,024"),
        ({"model__text_config": 3}, "is a table"),
        ({"model__hidden_size": 8}, "has hidden_size under text_config"),
    ]:
        with pytest.raises(InputError, match=cause):
            job_of("gemma", **keys).subject(real_weights=False)
