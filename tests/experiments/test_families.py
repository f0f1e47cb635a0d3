"""The command that writes the table of docs/models.md."""

# ruff: noqa: E402
import re
from pathlib import Path
from unittest import mock

import pytest

transformers = pytest.importorskip("transformers")

from experiments.families import trials
from experiments.families.table import write_table
from experiments.families.tiny import KINDS
from piper.training.training import Training

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def test_a_wrong_gradient_is_a_crash_in_the_table(workers, tmp_path):
    true = Training.gradients

    def gradients(training):
        factor = 1.001 if training.program.tp > 1 else 1
        return {name: factor * gradient for name, gradient in true(training).items()}

    with mock.patch.object(Training, "gradients", gradients):
        outcomes = {kind: trials.try_family(kind, workers) for kind in ("llama", "bert")}
    page = tmp_path / "models.md"
    page.write_text(PAGE.read_text())
    write_table(page, outcomes)
    text = page.read_text()
    assert "| `llama` | exact | crash | no experts | exact | TP: RunError: The strategy" in text
    assert re.search(r"\| not decoder-only: an encoder.* \| `bert` \|", text)
    assert text.startswith("# Models") and "| `mixtral` |" not in text


def test_the_table_lists_every_family():
    text = PAGE.read_text()
    if f"transformers {transformers.__version__} lists" not in text:
        pytest.skip("the table is of another release")
    table = text.partition("writes from here")[2]
    assert [kind for kind in KINDS if f"`{kind}`" not in table] == []
