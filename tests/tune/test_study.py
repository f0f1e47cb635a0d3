"""The stored study: resuming it, copying it, and what may be in its folder already."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

import tune
from piper.errors import InputError
from piper.job import load_job
from tests.tune.test_command import JOB, gib_for
from tune.search import evaluate, loop
from tune.search.journal import journal_at


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(JOB)


def tuned(trials, out="out", job="job.toml", **options):
    return tune.tune_job(load_job(job), trials=trials, validate=0, out=out, **options)


def studies(out="out"):
    """As optuna-dashboard opens them."""
    storage = optuna.storages.JournalStorage(JournalFileBackend(f"{out}/study.log"))
    names = optuna.get_all_study_names(storage)
    return [optuna.load_study(study_name=name, storage=storage) for name in names]


def test_a_killed_search_goes_on_to_the_same_result(monkeypatch):
    log, on_disk, tell = Path("out/study.log"), [], loop.tell

    def watched(*args):
        tell(*args)
        on_disk.append(log.read_bytes())

    monkeypatch.setattr(loop, "tell", watched)
    whole = tuned(8)
    log.write_bytes(on_disk[5][:-90])  # as a kill leaves it, in the middle of the sixth trial
    on_disk.clear()
    resumed = tuned(8)
    (study,) = studies()
    assert resumed.candidates == whole.candidates
    assert len(on_disk) == whole.outcomes.total() - 5
    assert study.best_value == resumed.best.predicted.step_seconds
    assert study.user_attrs["job"]["version"] == 1


def test_a_copied_search_is_taken_up_without_a_new_trial():
    first = tuned(3)
    shutil.copytree("out", "elsewhere/out")
    shutil.copy("job.toml", "elsewhere")
    assert tuned(0, "elsewhere/out", "elsewhere/job.toml").candidates == first.candidates
    assert Path("elsewhere/out/study.log").read_bytes() == Path("out/study.log").read_bytes()
    with pytest.raises(InputError, match="differs in its seed"):
        tuned(0, "elsewhere/out", seed=1)


def test_a_study_of_the_first_release_whose_predictions_hold_goes_on():
    """Its profile lacks the later figures, and its trials their usable memory."""
    shutil.copytree(Path(__file__).parent / "released", "old")
    (before,) = studies("old")
    stored = tuned(0, "old", "old/job.toml")
    assert stored.best.predicted.step_seconds == pytest.approx(before.best_value, rel=0.005)
    assert len(tuned(5, "old", "old/job.toml").candidates) == 5 and len(studies("old")) == 1


def test_another_jobs_study_is_kept_and_not_mixed_in():
    first = tuned(2)
    Path("other.toml").write_text(JOB.replace("h100", "a100"))
    assert len(tuned(2, job="other.toml").candidates) == 2
    assert tuned(0).candidates == first.candidates
    assert len(studies()) == 2


def test_a_study_whose_predictions_no_longer_hold_is_kept_and_begun_anew(monkeypatch):
    first = tuned(4)
    before = first.best.predicted.step_seconds
    simulate = evaluate.simulate

    def slower(*args, **options):
        prediction = simulate(*args, **options)
        return replace(prediction, step_seconds=2 * prediction.step_seconds)

    monkeypatch.setattr(evaluate, "simulate", slower)
    again = tuned(0)
    assert [c.strategy for c in again.candidates] == [c.strategy for c in first.candidates]
    assert again.best.predicted.step_seconds == 2 * before
    assert [study.best_value for study in studies()] == [before, 2 * before]


@pytest.mark.parametrize("text", [b"my notes", b"a\nb\n", b"{}\n", b"[1]\n", b"\xff\xfe{\n\x00"])
def test_a_file_that_is_no_study_is_set_aside(text):
    Path("out").mkdir()
    Path("out/study.log").write_bytes(text)
    tuned(1)
    assert Path("out/study.log.damaged-1").read_bytes() == text
    assert len(studies()[0].trials) == 1
    assert json.loads(Path("out/result.json").read_text())["trials"] == 1


def test_two_searches_do_not_share_a_folder():
    Path("out").mkdir()
    with journal_at(Path("out/study.log")), pytest.raises(InputError, match="Another piper-tune"):
        tuned(1)


def test_a_search_in_which_nothing_fits_is_resumed_too():
    Path("job.toml").write_text(
        JOB.replace("devices = 2", f"devices = 2\nmemory_gib = {gib_for(0.1)}")
    )
    for _ in range(2):
        with pytest.raises(InputError, match="No strategy tried fits"):
            tuned(2)
    assert len(studies()) == 1
