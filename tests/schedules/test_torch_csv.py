"""The exported schedule CSV, and PyTorch's pipeline runtime on it."""

import subprocess
import sys
from pathlib import Path

import pytest

from piper import Strategy
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.schedules import backward, forward
from piper.schedules.torch_csv import schedule_csv
from tests.oracle import MOE, subject_of


def exported(shape=None, **fields):
    strategy = Strategy(**{"pp": 2, "microbatches": 4, **fields})
    return schedule_csv(compile_subject(subject_of(**shape or {}), strategy))


def test_rows_are_ranks_and_cells_are_actions():
    assert exported(schedule="zerobubble", microbatches=2, recompute="full").split() == [
        "0F0,0F1,0I0,0W0,0I1,0W1",
        "1F0,1I0,1F1,1I1,1W0,1W1",
    ]


def test_pytorch_runs_the_orders_and_gets_the_gradients(tmp_path):
    texts = [
        exported(schedule="auto", virtual_stages=1, in_flight=4),
        exported(schedule="auto", virtual_stages=2, stage_layers=[0, 2, 2, 0]),
        exported(schedule="zb_v"),
        exported(MOE, schedule="dualpipev", dp=2, ep=2),
    ]
    assert "W" in texts[0] and ")OVERLAP_F_B" in texts[-1]
    files = [tmp_path / f"{number}.csv" for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    script = Path(__file__).with_name("torch_pipeline.py")
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), tmp_path / "store", *files])
        for rank in range(2)
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def backwards_in_time(rank, ranks, microbatches):
    for mb in reversed(range(microbatches)):
        yield from (forward(rank, mb), backward(rank, mb))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"pp": 1}, "no pipeline"),
        ({"schedule": "dualpipe"}, "runs on two ranks"),
        ({"schedule": backwards_in_time}, "out of turn"),
    ],
)
def test_what_pytorch_cannot_express_is_refused(fields, words):
    with pytest.raises(InputError, match=words):
        exported(**fields)


def test_an_order_within_a_stage_is_refused():
    directives = compile_subject(subject_of(), Strategy(pp=2, microbatches=2)).directives
    slots = [[{"LAYER": layer, "MB": mb, "PASS": "F"}] for layer in (0, 1) for mb in (0, 1)]
    finer = [*(d for d in directives if d["op"] != "order"), {"op": "order", "filters": slots}]
    with pytest.raises(InputError, match="parts of a stage, by LAYER"):
        schedule_csv(compile_subject(subject_of(), finer))
