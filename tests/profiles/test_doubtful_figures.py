"""Figures that would mislead if they were taken as they stand."""

import json

import pytest

from piper import Strategy
from piper.errors import InputError
from piper.job import load_job
from profiles import Cluster, Profile, load_profile, save_profile
from profiles.borrowing import as_stated
from profiles.importers.findings import Findings, TimedTransfer
from profiles.importers.merge import merge
from sim import simulate


def datasheet(path, flops, bandwidth, **device):
    def figure(value):
        return {"value": value, "origin": {"kind": "datasheet"}}

    figures = {"memory_bytes": 85520809984, "memory_bytes_per_second": bandwidth, **device}
    device = {key: figure(value) for key, value in figures.items()}
    device |= {"kind": "cuda", "name": "Mine", "peak_flops": {"bf16": figure(flops)}}
    network = {"devices_per_node": 8, "intra_node": {"bytes_per_second": figure(450e9)}}
    path.write_text(
        json.dumps({"version": 1, "name": "mine", "device": device, "network": network})
    )
    return path


def test_an_h100s_datasheet_predicts_what_its_measurements_do(tmp_path):
    with pytest.warns(UserWarning, match="borrows these from h100"):
        profile = load_profile(datasheet(tmp_path / "mine.json", 989e12, 3.35e12))
    keys = {"model.name": "llama3-8b", "model.layers": 2, "model.dtype": "bf16"}
    job = load_job(None, keys)
    program = job.compile(job.subject(real_weights=False), Strategy(dp=8, zero=1))
    ours, measured = (simulate(program, Cluster(p)) for p in (profile, load_profile("h100")))
    assert ours.step_seconds == pytest.approx(measured.step_seconds, rel=0.05)
    assert ours.usable_memory_bytes == measured.usable_memory_bytes
    assert not profile.curves["matmul"].origin.observed
    assert as_stated(profile) == Profile.model_validate_json((tmp_path / "mine.json").read_text())
    save_profile(profile, tmp_path / "again.json")
    assert load_profile(tmp_path / "again.json") == profile


def test_what_a_profile_states_is_not_borrowed(tmp_path):
    with pytest.warns(UserWarning, match="from a100"):
        profile = load_profile(datasheet(tmp_path / "mine.json", 300e12, 800e9, context_bytes=5))
    assert profile.device.context_bytes.value == 5 < profile.device.workspace_bytes.value


def runs(*factors):
    sizes = (2**20, 2**30)
    timed = [TimedTransfer("all_reduce", 16, n, f * n / 1e11, 2) for f in factors for n in sizes]
    return merge(load_profile("h100"), [Findings("run.log", timed)])


def test_runs_that_disagree_are_not_averaged():
    assert runs(1, 1.1).notes == []
    assert runs(1).untimed == ["all_gather", "reduce_scatter", "all_to_all", "p2p"]
    with pytest.raises(InputError, match=r"run\.log: runs of all_reduce on 16 ranks disagree"):
        runs(1, 150)
    outlier = runs(1, 1, 150)
    assert "median is used" in outlier.notes[0]
    assert outlier.profile.tables.collectives[-1].points[-1] == (2**30, 2**30 / 1e11)
