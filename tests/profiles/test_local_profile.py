"""The profile `local`, measured for real on two workers. No time is asserted."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sim
from experiments.slow_link import on_slow_link, unavailable
from piper.capture.subject import capture_subject
from piper.cli.profile import app
from piper.cli.profiling.measuring import laid_over
from piper.cluster import start_workers
from piper.codegen.functions import runnable
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.ir.kernels.graph import Graph, Op, Ref, Spec
from piper.ir.kernels.kernel import Kernel
from piper.models import Transformer, preset
from piper.schedules.strategy import Strategy
from profiles import Cluster, kernel_key, load_profile, local
from profiles.format import Figure
from profiles.identity import identity
from profiles.local import LocalProfile
from profiles.measure import kernels, network, pace
from profiles.measure.inputs import synthetic_inputs

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def subject():
    tokens = torch.zeros(8, 32, dtype=torch.long)
    return capture_subject(Transformer(preset("tiny-moe", layers=2)), (tokens, tokens))


@pytest.fixture(scope="module")
def programs(subject):
    strategies = (Strategy(pp=2, microbatches=2, schedule="zerobubble"), Strategy(dp=2, ep=2))
    return [compile_subject(subject, strategy) for strategy in strategies]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPER_CACHE", str(folder))
        yield folder / "profiles"


@pytest.fixture(scope="module")
def pool():
    with start_workers(2, launcher="spawn", device="cpu") as workers:
        yield workers


@pytest.fixture(scope="module")
def profile(cache, pool, programs):
    return LocalProfile("cpu").covering(programs, pool)


def test_made_up_inputs_are_valid_and_give_finite_results(programs):
    seen = set()
    for kernel, rows in kernels.cases_of(programs).values():
        inputs = synthetic_inputs(kernel, rows, CPU)
        with torch.no_grad():
            outputs = runnable(kernel, CPU)(rows, (0,), *inputs)
        finite = all(tensor.isfinite().all() for tensor in (*inputs, *outputs))
        assert finite, [op.name for op in kernel.graph.ops]
        given = dict(zip(kernel.graph.inputs, inputs, strict=True))
        for op in kernel.graph.ops:
            if op.name == "piper.combine" and op.argument("order").value in given:
                order = given[op.argument("order").value]
                assert order.sort().values.tolist() == list(range(len(order)))
                seen.add(op.name)
            if op.name == "piper.grouped_mm" and op.argument("counts").value in given:
                counts = given[op.argument("counts").value]
                assert counts.min() >= max(1, counts.max() - 1)
                seen.add(op.name)
    assert seen == {"piper.combine", "piper.grouped_mm"}


def test_every_kernel_and_operation_is_measured(profile, programs):
    assert profile.tables.kernels.keys() - {pace.KEY} == kernels.cases_of(programs).keys()
    assert {time.origin.kind for time in profile.tables.kernels.values()} == {"measured"}
    assert [(table.op, table.ranks) for table in profile.tables.collectives] == [
        (op, 2) for op in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "p2p")
    ]
    assert all(figure.origin.kind == "measured" for _, figure in profile.host)
    assert sim.simulate(programs[0], Cluster(profile)).fits


def test_a_cached_profile_starts_no_workers(profile, programs, monkeypatch):
    monkeypatch.setattr(local, "start_workers", None)
    again = LocalProfile("cpu")
    assert again.covering(programs) == profile
    assert again.covering(programs) is again.covering(programs[:1])


def test_only_what_is_missing_is_measured(profile, subject, pool):
    program = compile_subject(subject, Strategy(pp=2, microbatches=8))
    said = []
    wider = LocalProfile("cpu").covering([program], pool, said.append)
    assert {words.split()[0] for words in said} == {"kernel"}
    assert wider.tables.kernels.items() > profile.tables.kernels.items()


def test_more_ranks_than_were_timed_are_extrapolated(profile, subject, pool):
    program = compile_subject(subject, Strategy(dp=8))
    wider = LocalProfile("cpu").covering([program], pool)
    assert {table.ranks for table in wider.tables.collectives} == {2}
    assert wider.device.memory_bytes.value == profile.device.memory_bytes.value // 4
    assert sim.simulate(program, Cluster(wider)).extrapolated > 0


def one_op(target, shape, dtype=torch.float32):
    op = Op(target, (Ref(0), Ref(1)), outputs=(2,))
    graph = Graph((0, 1), (op,), (2,), dict.fromkeys(range(3), Spec(shape, dtype)))
    return kernels.Case(Kernel(graph, {}), 0)


def test_kernels_that_are_too_large_or_too_slow_are_not_run():
    cases = {
        "small": one_op("aten.mm.default", (8, 8)),
        "large": one_op("aten.add.Tensor", (2**34,)),
        "slow": one_op("aten.bmm.default", (1, 56_000, 56_000)),
    }
    assert list(kernels.affordable(cases, load_profile("a100"))) == ["small"]


def test_a_kernel_that_fails_keeps_its_estimate_and_the_workers(profile, pool):
    cases = {
        "by zero": one_op("aten.remainder.Tensor", (4,), torch.long),
        "fine": one_op("aten.add.Tensor", (4,)),
    }
    times = kernels.time_batch(pool, 2, cases, profile)
    assert [time.origin.kind for time in times.values()] == ["assumed", "measured"]
    assert times["by zero"].value == cases["by zero"].estimate_seconds(profile)
    assert pool.alive


def test_compiled_kernels_are_timed_as_such_and_apart(profile):
    class Recorder:
        size = 1

        def call(self, method, calls):
            self.cases = calls[0][1]
            return [[1.0]]

    plain, pool = one_op("aten.add.Tensor", (4,)), Recorder()
    fused = kernels.Case(dataclasses.replace(plain.kernel, compiled=True), 0)
    kernels.time_batch(pool, 1, {"fused": fused}, profile)
    assert pool.cases[0].kernel.compiled
    assert kernel_key(*fused) != kernel_key(*plain)


def test_later_kernels_are_timed_against_the_first_yardstick(profile, pool):
    if not pace.applies(pool.placements[0]):
        pytest.skip("ranks have several threads here")
    times = {"a": Figure.of(3, "measured"), "b": Figure.of(5, "assumed")}
    seconds, usual = kernels.in_seconds(pool, 2, times, profile), profile.tables.kernels[pace.KEY]
    assert seconds == {**times, pace.KEY: usual, "a": Figure.of(3 * usual.value, "measured")}


def test_stalls_are_spread_over_all_sizes():
    samples = {("all_reduce", size): [size * 1.0] * 32 for size in range(1, 9)}
    samples["all_reduce", 1][:3] = [128.0, 128.0, 1e9]
    samples["all_reduce", 2][0] = 1e9
    assert network._points([samples]) == {"all_reduce": [(n, n + 1) for n in range(1, 9)]}


def test_another_link_has_another_cache(monkeypatch):
    plain = identity("cpu"), identity("cuda")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "other")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert len({*plain, identity("cpu"), identity("cuda")}) == 4


@pytest.mark.skipif(unavailable() is not None, reason="this machine cannot limit a link's rate")
def test_a_link_is_known_by_its_rate():
    show = [sys.executable, "-c", "from profiles.identity import _gloo_link; print(*_gloo_link())"]
    link = subprocess.check_output(on_slow_link(400, show), cwd=ROOT, text=True)
    assert link.split()[:6] == ["lo", "qdisc", "tbf", "root", "rate", "400Mbit"]


def test_a_base_keeps_what_was_not_measured(profile):
    h100 = load_profile("h100")
    mixed = laid_over(h100, profile)
    assert (mixed.curves, mixed.network) == (h100.curves, h100.network)
    assert mixed.device.peak_flops == h100.device.peak_flops
    assert (mixed.tables, mixed.host) == (profile.tables, profile.host)
    rate = mixed.device.memory_bytes_per_second.value * mixed.device.memory_efficiency.value
    assert rate == pytest.approx(profile.device.memory_bytes_per_second.value)


def test_a_damaged_cache_is_measured_again(profile, cache, pool):
    [path] = cache.iterdir()
    path.write_text(path.read_text()[:500])
    again = LocalProfile("cpu").covering([], pool)
    assert again.tables.collectives and not again.tables.kernels
    assert load_profile(path) == again


def test_an_unknown_device_is_refused():
    with pytest.raises(InputError, match="Did you mean 'cuda'"):
        LocalProfile("cuda0")


@pytest.mark.skipif(local.local_kind() != "cpu", reason="a GPU may take a shipped base")
def test_measure_refuses_a_base_of_other_hardware(capfd):
    with pytest.raises(SystemExit, match="2"):
        app(["measure", "--base", "h100"], standalone_mode=False)
    assert "leave --base out" in capfd.readouterr().err


def test_measure_writes_a_profile_with_the_kernels_of_the_job(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PIPER_CACHE", str(tmp_path))
    out = tmp_path / "mine.json"
    job = ["--model", "tiny", "--devices", "1", "--global-batch", "2"]
    app(["measure", *job, "--out", str(out), "--json"], standalone_mode=False)
    result, written = json.loads(capfd.readouterr().out), load_profile(out)
    assert (
        result["kernels"]
        == result["kernels_timed"]
        == len(written.tables.kernels.keys() - {pace.KEY})
        > 0
    )
    assert (written.name, written.device.kind) == ("mine", local.local_kind())
