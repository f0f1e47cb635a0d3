"""What users stored with the first release opens whole. `v1/record.sh` made the files."""

import json
import shutil
from pathlib import Path

import optuna
import pytest
import torch
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from safetensors.torch import load_file

import profiles
from piper.cli import profile, run, sim, tune
from piper.job import load_job
from piper.training.storage.manifest import read_manifest
from tests.cli.test_commands import answer

V1 = Path(__file__).with_name("v1")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))


def stored(name):
    return json.loads((V1 / name).read_text())


def key_paths(data, prefix=""):
    """Such as "best.predicted.step_seconds". The items of a list share their list's path."""
    if isinstance(data, list):
        return {path for item in data for path in key_paths(item, prefix)}
    pairs = data.items() if isinstance(data, dict) else ()
    return {
        path
        for key, inner in pairs
        # A strategy has only the fields that it sets.
        for path in (prefix + key, *key_paths(key != "strategy" and inner, f"{prefix}{key}."))
    }


def missing_keys(name, today):
    return key_paths(stored(name)) - key_paths(today)


def contains(today, then):
    if isinstance(then, dict):
        return all(key in today and contains(today[key], then[key]) for key in then)
    if isinstance(then, list):
        return len(today) == len(then) and all(map(contains, today, then))
    return today == then


@pytest.mark.parametrize("name", ["profile.json", "measured.json"])
def test_a_profile_keeps_every_figure(name):
    assert contains(profiles.load_profile(name).model_dump(mode="json"), stored(name))


def test_a_checkpoint_goes_on_to_the_losses_of_that_release_under_another_strategy():
    result = answer(
        run.app, None, "job.toml --pp 2 --steps 4 --launcher spawn --no-report --out run"
    )
    assert result["first_step"] == 3
    assert result["losses"] == pytest.approx(stored("printed/resumed.json")["losses"], rel=1e-5)
    assert not missing_keys("run/result.json", result)
    metrics = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    assert metrics[0].keys() <= metrics[-1].keys()


def test_an_export_and_its_checkpoint_give_the_same_weights():
    folder, exported = Path("run/checkpoints/step-00000002"), load_file("run/model.safetensors")
    job = load_job("job.toml", {"model.weights": "run"})
    _, found = job.source.starting_point()
    assert found.keys() == exported.keys() == read_manifest(folder).model.keys()
    for name, entry in read_manifest(folder).model.items():
        assert torch.equal(entry.stored(folder).whole(), exported[name])
        assert torch.equal(found[name].whole(), exported[name])


def test_a_prediction_has_the_same_keys_and_directives():
    result = answer(sim.app, None, "job.toml --pp 2 --schedule zerobubble --out again")
    assert not missing_keys("sim/prediction.json", result)
    assert json.loads(Path("again/directives.json").read_text()) == stored("sim/directives.json")


def test_a_winner_and_its_directives_give_one_prediction():
    from_job = answer(sim.app, None, "search/best.toml")
    from_file = answer(sim.app, None, "job.toml --directives search/best.directives.json")
    assert contains(from_job["strategy"], stored("search/result.json")["best"]["strategy"])
    assert from_file["step_seconds"] == from_job["step_seconds"]


def test_a_study_is_resumed_with_all_its_trials():
    result = answer(tune.app, None, "job.toml --trials 6 --validate 0 --cores 1 --out search")
    assert not missing_keys("search/result.json", result)
    strategies = [candidate["strategy"] for candidate in result["candidates"]]
    for earlier in stored("search/result.json")["candidates"]:
        assert any(contains(strategy, earlier["strategy"]) for strategy in strategies)
    storage = JournalStorage(JournalFileBackend("search/study.log"))
    first = optuna.load_study(study_name=optuna.get_all_study_names(storage)[0], storage=storage)
    assert first.best_value == stored("search/result.json")["best"]["predicted"]["step_seconds"]


def test_a_result_refines_a_profile():
    result = answer(profile.app, None, "refine job.toml --result run --base measured.json")
    assert not missing_keys("printed/refine.json", result)
    [step] = result["steps"]
    assert step["measured_seconds"] == stored("run/result.json")["step_seconds"]


def test_an_import_gives_the_same_result():
    result = answer(profile.app, None, "import times.csv --base h100 --out profile.json")
    assert contains(result, stored("printed/import.json"))


def test_a_measurement_has_the_same_keys(monkeypatch):
    monkeypatch.setattr(
        "profiles.local.LocalProfile.covering", lambda *_: profiles.load_profile("measured.json")
    )
    assert not missing_keys("printed/measure.json", answer(profile.app, None, "measure"))
