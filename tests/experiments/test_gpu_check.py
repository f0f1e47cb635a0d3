"""The GPU checks, run on the CPU: they pass, they can fail, and one cannot stop the others."""

import importlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from experiments.gpu_check import cases, command, traffic, training
from experiments.gpu_check.bench import Bench, default_ranks
from experiments.gpu_check.catalogue import checks
from experiments.gpu_check.comparing import worst_error
from experiments.gpu_check.ops import fused_ops
from experiments.gpu_check.outcome import Check, Mismatch, Outcome
from experiments.gpu_check.supervisor import run_checks
from piper import Strategy
from piper.runtime import links
from piper.runtime.streams import CpuStreams
from piper.schedules.families import FAMILIES

CPU = Bench("cpu", 2)


def passes(bench):
    return {"ranks": bench.ranks}


def differs(bench):
    return {"error": worst_error({"x": 1.5}, {"x": 1.0}, 0.1)}


def lacks_a_package(bench):
    importlib.import_module("a_package_that_is_absent.part")


def dies(bench):
    os._exit(3)


def hangs(bench):
    threading.Event().wait()


class NcclCalls(links.GroupLink):
    """The calls that are made on NCCL, made on Gloo: it has the same interface."""

    connect, close = links.GlooLink.connect, links.GlooLink.close


def use_links(worker, backend):
    worker.links.open([])
    links._KINDS["nccl-calls"] = NcclCalls
    worker.links._backend = backend


def test_a_subset_passes_without_the_packages_that_a_gpu_host_may_lack(tmp_path):
    absent = ["ray", "transformers", "pytest", "optuna", "simpy"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({absent}))"
    )
    names = ["ops/", "streams/", "links/one-rank", "time/one-device", "ray/"]
    options = ["--device", "cpu", "--out", tmp_path / "out.json"]
    done = subprocess.run(
        [sys.executable, "-m", "experiments.gpu_check", *names, *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "24 passed, 0 failed, 2 skipped" in done.stdout
    written = json.loads((tmp_path / "out.json").read_text())
    assert (written["version"], written["host"]["gpus"]) == (1, [])
    assert {c["name"]: c["reason"] for c in written["checks"] if c["status"] == "skipped"} == {
        "time/one-device": "needs the package simpy",
        "ray/search": "needs the package ray",
    }


@pytest.mark.parametrize("backend", ["gloo", "staged", "nccl-calls"])
def test_each_kind_of_link_moves_the_right_data(workers, backend):
    pool = workers(4)
    bench = Bench("cpu", 4, pool)
    pool.call("apply", [(use_links, backend)] * 4)
    try:
        assert traffic.links(bench)["operations"] > 20
        assert training.equal(bench, "zero-3")["error"] < 1e-9
    finally:
        if pool.alive:
            pool.call("apply", [(use_links, "gloo")] * 4)


def test_no_check_stops_those_after_it():
    listed = [Check(f.__name__, f) for f in (differs, lacks_a_package, dies)]
    listed += [Check("hangs", hangs, 0.25), Check("long", passes, 1e6), Check("passes", passes)]
    outcomes = list(run_checks(listed, CPU, 200))
    assert [(outcome.status, outcome.reason) for outcome in outcomes] == [
        ("failed", "x is off by 0.5 (tolerance 0.1)"),
        ("skipped", "needs the package a_package_that_is_absent"),
        ("failed", "its process died with status 3"),
        ("failed", "hung for 1 s"),
        ("skipped", "it would overrun the time budget"),
        ("passed", ""),
    ]
    assert outcomes[-1].figures == {"ranks": 2}


def test_a_wrong_kernel_and_a_missing_wait_are_caught(monkeypatch):
    right = fused_ops.ops.grouped_mm
    monkeypatch.setattr(fused_ops.ops, "grouped_mm", lambda x, w, n: right(x, w, n.flip(0)))
    with pytest.raises(Mismatch, match="is off by"):
        fused_ops.grouped_mm(CPU, torch.bfloat16)
    monkeypatch.setattr(CpuStreams, "launch", lambda self, stream, action: None)
    with pytest.raises(Mismatch, match="across two streams"):
        traffic.stream_order(CPU)
    with pytest.raises(Mismatch, match="x is off by inf"):
        worst_error({"x": torch.nan, "y": 1.0}, {"y": 1.0, "x": 1.0}, 0.1)


@pytest.mark.parametrize(
    ("statuses", "status"),
    [(["passed", "skipped"], 0), (["passed", "failed"], 1), (["skipped"], 1)],
)
def test_exit_status(monkeypatch, tmp_path, statuses, status):
    monkeypatch.setattr(command, "run_checks", lambda *_: [Outcome("x", s) for s in statuses])
    assert command.main(["--device", "cpu", "--out", str(tmp_path / "out.json")]) == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "sees no GPU"),
        (["opps"], "no check starts with 'opps'"),
        (["--budget", "0"], "positive"),
    ],
)
def test_refusals(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_every_family_is_checked_and_several_gpus_are_never_shared():
    assert {f"equal/{name}" for name in FAMILIES} <= {check.name for check in checks()}
    for gpus in range(2, 9):
        ranks = default_ranks(gpus)
        for case in (*cases.CASES.values(), *cases.MIXED_CASES.values()):
            assert Strategy(**case.fields_for(ranks)).devices == ranks <= gpus
