"""The main job on the CUDA path: search, validate through Ray and NCCL, train and save."""

import json
import tomllib

import pytest
from safetensors import safe_open

from experiments.dry_run import main_job


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def tuned(folder):
    return main_job.tune(folder)


@pytest.fixture(scope="module")
def trained(folder, tuned):
    return main_job.train(folder)


def devices_with(finished, kind):
    """For each process that made such calls, the devices that it made them on."""
    used = ({call.device for call in calls if call.kind == kind} for calls in finished.others)
    return sorted(sorted(devices) for devices in used if devices)


def test_three_candidates_are_validated_through_nccl_on_two_devices(tuned):
    candidates = tuned.result["candidates"]
    assert sum(candidate["measured"] is not None for candidate in candidates) >= 3
    assert [candidate["failure"] for candidate in candidates if candidate["failure"]] == []
    assert devices_with(tuned, "nccl") == devices_with(tuned, "kernel") == [[0], [1]]


def test_the_winner_trains_for_three_steps_and_is_saved(folder, trained):
    winner = tomllib.loads((folder / "tuned/best.toml").read_text())["strategy"]
    winner.pop("directives", None)  # a path, which the run makes absolute
    result = trained.result
    assert {key: result["strategy"][key] for key in winner} == winner
    assert (result["device"], len(result["losses"]), result["skipped_steps"]) == ("cuda", 3, [])
    assert devices_with(trained, "nccl") == [[0], [1]]
    config = json.loads((folder / "config.json").read_text())
    (weights,) = (folder / "run").rglob("model.safetensors")
    with safe_open(weights, "pt") as saved:
        shape = saved.get_slice("model.embed_tokens.weight").get_shape()
    assert shape == [config["vocab_size"], config["hidden_size"]]


@pytest.mark.parametrize("command", ["tuned", "trained"])
def test_only_workers_open_a_context_and_each_on_its_own_device(command, request):
    finished = request.getfixturevalue(command)
    assert finished.driver == []
    assert devices_with(finished, "context") == [[0], [1]]
    assert devices_with(finished, "refused") == []
