"""A pool's contract, on spawn's processes and on Ray's actors."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import piper
from piper.cluster import pool as pool_module
from piper.cluster import start_pool
from piper.errors import InputError, RunError
from tests.cluster.launch_hosts import (
    CHECKOUT,
    Member,
    Runner,
    be_patient,
    everywhere,
    start_the_clock_when,
    survivors,
)

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
LAUNCHERS = ["spawn", pytest.param("ray", marks=needs_ray)]


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    be_patient(monkeypatch.setattr)


@pytest.fixture(scope="module", params=LAUNCHERS)
def group(request):
    with start(Member, launcher=request.param) as pool:
        yield pool


def start(factory=Runner, size=2, launcher="spawn"):
    return start_pool(factory, size, launcher=launcher, device="cpu")


def test_ranks_meet_in_a_collective(group):
    def total(host, value):
        dist.all_reduce(value)
        return host.placement.rank, value.item()

    results = group.call("run", [(total, torch.tensor(3.0)), (total, torch.tensor(4.0))])
    assert results == [(0, 7.0), (1, 7.0)]


def test_workers_have_their_seat_and_our_piper(group):
    seen = everywhere(group, lambda host: (host.placement, torch.get_num_threads(), piper.__file__))
    for rank, (placement, threads, source) in enumerate(seen):
        assert (placement.rank, placement.world, placement.device, placement.backend) == (
            rank,
            2,
            "cpu",
            "gloo",
        )
        assert (threads, source) == (placement.threads, piper.__file__)
    assert (group.size, group.device_type, group.alive) == (2, "cpu", True)


def test_tensors_arrive_writable_and_leave_the_original_alone(group):
    small, large = torch.ones(3, 2).bfloat16().t(), torch.arange(2.0**20)
    doubled = everywhere(group, lambda host, *both: [t.mul_(2) for t in both], small, large)
    for tensors in doubled:
        assert torch.equal(tensors[0].div_(2), small)
        assert torch.equal(tensors[1].div_(2), large)


def test_a_refusal_leaves_the_pool_alive(group):
    def refuse(host):
        if host.placement.rank == 1:
            raise InputError("no such file")

    with pytest.raises(InputError, match="^no such file$"):
        everywhere(group, refuse)
    assert group.call("echo", [(1,), (2,)]) == [1, 2]


def test_bad_arguments_leave_the_pool_alive(group):
    with pytest.raises(InputError, match="cannot be sent.*lock"):
        group.call("echo", [(1,), (threading.Lock(),)])
    with pytest.raises(InputError, match="one tuple per rank"):
        group.call("echo", [(1,)])
    assert group.call("echo", [(1,), (2,)]) == [1, 2]


def test_an_exception_ends_the_call_while_others_wait():
    def divide(host):
        time.sleep(600 * (host.placement.rank == 0))
        return 1 / 0

    with start() as pool:
        with pytest.raises(RunError, match="(?s)Device 1 failed.*ZeroDivisionError.*in divide"):
            everywhere(pool, divide)
        assert not pool.alive
        with pytest.raises(RunError, match="stopped"):
            pool.call("echo", [(1,), (2,)])


def test_a_refusal_that_strands_the_others_is_a_failed_run(monkeypatch):
    def refuse(placement):
        time.sleep(600 * (placement.rank == 0))
        raise InputError("no such file")

    monkeypatch.setattr(pool_module, "_REFUSAL_SECONDS", 0.2)
    with pytest.raises(RunError, match="Device 1 failed while starting.*no such file"):
        start(refuse)


def test_a_death_is_blamed_rather_than_the_error_that_it_causes():
    def die(host):
        if host.placement.rank == 0:
            with contextlib.suppress(psutil.NoSuchProcess):
                while psutil.Process(pids[1]).status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.001)
            raise RuntimeError("Connection closed by peer")
        os.kill(os.getpid(), signal.SIGKILL)

    with start() as pool:
        pids = everywhere(pool, lambda host: os.getpid())
        with pytest.raises(RunError, match="^Device 1 died in 'run'"):
            everywhere(pool, die)


def test_close_asks_first_and_then_kills(tmp_path, monkeypatch):
    def prepare(host):
        def on_close():
            (tmp_path / str(host.placement.rank)).touch()
            time.sleep(600 * (host.placement.rank == 0))

        host.on_close = on_close
        return os.getpid(), host.placement.store_place

    monkeypatch.setattr(pool_module, "_CLOSE_SECONDS", 0.1)
    pool = start(size=3)
    pids, stores = zip(*everywhere(pool, prepare), strict=True)
    workers = [psutil.Process(pid) for pid in pids]
    start_the_clock_when(pool, lambda: len([*tmp_path.iterdir()]) == 3)
    pool.close()
    pool.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]
    assert not survivors(workers)
    assert not Path(stores[0]).parent.exists()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_workers_have_our_piper_and_are_heard_to_the_end(
    launcher, tmp_path, monkeypatch, capfd
):
    def speak(host):
        print("from rank", host.placement.rank)
        return os.getpid(), piper.__file__, Path.cwd()

    def die(host):
        time.sleep(600 * (host.placement.rank == 0))
        print("last words", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / "piper.py").write_text("raise SystemExit('the wrong piper')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with start(launcher=launcher) as pool:
        pids, sources, folders = zip(*everywhere(pool, speak), strict=True)
        assert ({*sources}, {*folders}) == ({piper.__file__}, {tmp_path})
        workers = [*map(psutil.Process, pids)]
        with pytest.raises(RunError, match="(?s)Device 1 died in 'run'.*last words"):
            everywhere(pool, die)
        assert not pool.alive
        assert not survivors(workers)
    out, err = capfd.readouterr()
    assert not out and "from rank 0\n" in err and "from rank 1\n" in err


def test_ranks_share_gpus_only_when_asked_to(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(InputError, match="needs 3 GPU.*sees 2"):
        start_pool(Runner, 3, launcher="spawn")
    with start_pool(Runner, 3, share_gpus=True) as pool:
        placements = everywhere(pool, lambda host: host.placement)
    assert [placement.device for placement in placements] == ["cuda:0", "cuda:1", "cuda:0"]
    assert {placement.backend for placement in placements} == {"staged"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"launcher": "spwan"}, "Did you mean 'spawn'"),
        ({"device": "gpu"}, "Unknown device 'gpu'"),
        ({"launcher": "ray", "share_gpus": True}, "use the launcher 'spawn'"),
        ({"device": "cuda", "share_gpus": True}, "torch sees 0"),
    ],
)
def test_bad_options_are_refused(options, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(InputError, match=message):
        start_pool(Runner, 2, **options)


def test_a_script_needs_neither_ray_nor_a_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "sys.modules['ray'] = None\n"
        "from piper.cluster import start_pool\n"
        "class Ranked:\n"
        "    def __init__(self, placement): self.rank = placement.rank\n"
        "    def plus(self, number): return self.rank + number\n"
        "print(start_pool(Ranked, 2, device='cpu').call('plus', [(10,), (20,)]))\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[10, 21]\n", "")
