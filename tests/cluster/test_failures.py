"""Dead, hung and starved workers: who is blamed, and where it was."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, answer_challenge

import psutil
import pytest
import torch
import torch.distributed as dist

from piper import Strategy
from piper.cluster import pool as pool_module
from piper.cluster import spawn, start_pool, start_workers, torchrun
from piper.cluster.server import is_out_of_memory
from piper.cluster.watch import is_waiting
from piper.compiler.compile import compile_subject
from piper.errors import InputError, OutOfMemoryError, WorkerError
from piper.ir.analysis.listing import describe
from piper.runtime.beacon import position_word
from piper.training.training import Training
from tests.cluster.launch_hosts import (
    Runner,
    be_patient,
    everywhere,
    start_the_clock_when,
    survivors,
)
from tests.oracle import subject_of, tokens


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    be_patient(monkeypatch.setattr)


def start(size=2, **options):
    return start_pool(Runner, size, launcher="spawn", device="cpu", **options)


def step(pool, function, *args):
    return pool.call("run", [(function, *args)] * pool.size, step=lambda rank, at: f"F{rank}.{at}")


def processes(pool):
    """The workers, and then their node agent."""
    workers = [psutil.Process(pid) for pid in everywhere(pool, lambda host: os.getpid())]
    return [*workers, workers[0].parent()]


def test_a_killed_worker_is_named_with_its_instruction_and_takes_its_children_along(tmp_path):
    def work(host):
        position_word()[0] = 10 + host.placement.rank
        if host.placement.rank == 1:
            (tmp_path / "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            signal.raise_signal(signal.SIGKILL)
        time.sleep(600)

    with start() as pool:
        ours = processes(pool)
        with pytest.raises(WorkerError, match=r"^Device 1 died at instruction 11, F1.11: .*9") as e:
            step(pool, work)
    assert e.value.device == 1
    assert not isinstance(e.value, OutOfMemoryError)
    assert not survivors(ours)
    with contextlib.suppress(psutil.NoSuchProcess):
        assert not survivors([psutil.Process(int((tmp_path / "child").read_text()))], seconds=60)


def test_a_spinning_worker_is_blamed_and_not_the_peer_that_waits_in_its_plan(tmp_path):
    waiting, spinning = tmp_path / "waiting", tmp_path / "spinning"

    def spin(*_):
        while not waiting.exists():  # so that its peer has stood still for longer
            time.sleep(0.02)
        position_word()[0] = 1
        spinning.touch()
        sum(range(10**15))  # which never lets go of the interpreter's lock

    def report_waiting():
        main, looks = threading.main_thread().ident, 0
        while looks < 10:
            stack = traceback.extract_stack(sys._current_frames()[main])
            looks = looks + 1 if is_waiting(frame.filename for frame in reversed(stack)) else 0
            time.sleep(0.02)
        waiting.touch()

    def sabotage(worker):
        if worker.placement.rank == 1:
            worker.step = spin
        else:
            threading.Thread(target=report_waiting, daemon=True).start()

    subject = subject_of(layers=2)
    program = compile_subject(subject, Strategy(pp=2))
    with start_workers(2, launcher="spawn", device="cpu", timeout=0.5) as pool:
        training = Training(subject, program, pool, optimizer=torch.optim.SGD)
        pool.call("apply", [(sabotage,)] * 2)
        start_the_clock_when(pool, spinning.exists)
        with pytest.raises(WorkerError) as failure:
            training.step(tokens(0))
    message = str(failure.value)
    instruction = describe(*program.plans[1].entries[1])
    assert message.startswith(f"Device 1 hung at instruction 1, {instruction}: no answer in 0.5 s")
    assert "in spin" in message
    assert "Meanwhile:\n  device 0 is at instruction" in message


@pytest.mark.parametrize("is_step", [True, False])
def test_a_stopped_worker_is_blamed_even_with_a_large_request_on_its_way(is_step, monkeypatch):
    monkeypatch.setattr(spawn, "_LEAST_STALL_SECONDS", 2)
    with start(timeout=0.5) as pool:
        ours = processes(pool)
        ours[1].suspend()
        start_the_clock_when(pool, lambda: ours[1].status() == psutil.STATUS_STOPPED)
        calls = [(lambda host, data: time.sleep(600), bytes(2**23))] * 2
        with pytest.raises(WorkerError, match="^Device 1 hung.*0.5 s. Its process is stopped"):
            pool.call("run", calls, step=(lambda rank, at: "") if is_step else None)
    assert not survivors(ours)


def test_only_steps_are_held_to_the_timeout():
    with start(timeout=0.1) as pool:
        assert everywhere(pool, lambda host: time.sleep(0.6) or host.placement.rank) == [0, 1]


def test_a_killed_node_agent_takes_its_workers_along():
    with start() as pool:
        ours = processes(pool)
        ours[-1].kill()
        assert not survivors(ours, seconds=60)
        with pytest.raises(WorkerError, match="died in 'echo': its node agent"):
            pool.call("echo", [(1,), (2,)])


def test_signalled_workers_can_still_save_but_not_train_on(monkeypatch):
    monkeypatch.setattr(pool_module, "_TERMINATION_SECONDS", 0.0)
    with start() as pool:
        ours = processes(pool)
        for process in ours:
            process.send_signal(signal.SIGINT)
        assert step(pool, lambda host: 1) == step(pool, lambda host: 1)
        for process in ours[1:]:
            process.terminate()
        assert everywhere(pool, lambda host: "saved") == everywhere(pool, lambda host: "saved")
        with pytest.raises(WorkerError, match="^Device 1 was told to end"):
            step(pool, lambda host: 1)


def test_running_out_of_memory_is_its_own_error_and_outranks_what_it_causes(monkeypatch):
    def allocate(host):
        if host.placement.rank == 0:
            raise RuntimeError("Connection closed by peer")
        position_word()[0] = 3
        return bytearray(2**60)

    monkeypatch.setattr(pool_module, "_FAULT_SECONDS", 120.0)
    with start() as pool, pytest.raises(OutOfMemoryError, match="^Device 1 ran out of mem.*F1.3"):
        step(pool, allocate)


def test_a_kill_is_put_down_to_memory_if_the_kernel_has_just_counted_one(tmp_path, monkeypatch):
    """The node agent reads a stand-in for the kernel's counter."""
    counter = tmp_path / "counter"
    counter.write_text("oom_kill 4\n")
    (tmp_path / "sitecustomize.py").write_text(
        "from pathlib import Path\n"
        "read, names = Path.read_text, ('vmstat',)\n"
        f"Path.read_text = lambda p: read(Path({str(counter)!r}) if p.name in names else p)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def starve(host):
        counter.write_text("oom_kill 5\n")
        signal.raise_signal(signal.SIGKILL)

    with start(size=1) as pool, pytest.raises(OutOfMemoryError, match="the kernel killed it"):
        step(pool, starve)


def test_torchs_ways_to_run_out_of_memory_are_known():
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(on_cpu.value)
    assert is_out_of_memory(torch.OutOfMemoryError("Tried to allocate 2.00 GiB"))
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))


def test_rank_zero_admits_only_those_with_the_token(monkeypatch):
    store = dist.HashStore()
    variables = {"RANK": 1, "GROUP_RANK": 0, "LOCAL_RANK": 1, "PIPER_TOKEN": "right"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torchrun, "_store", lambda: store)
    monkeypatch.setattr(torchrun.atexit, "register", lambda function: None)
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(torchrun._RankZero)
        address, nonce = json.loads(store.get("piper/driver"))
        with Client(address) as caller, pytest.raises(AuthenticationError):
            answer_challenge(caller, torchrun._key(nonce, "rank").replace(b"right", b"wrong"))
        assert not starting.done()
        with torchrun._dial(address, nonce):
            assert len(starting.result().members) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeout": 0}, "positive number of seconds"),
        ({"timeout": float("nan")}, "positive number of seconds"),
        ({"devices_per_node": 1.5}, "positive integer"),
        ({"address": "auto", "launcher": "spawn"}, "Leave out one"),
        ({"launcher": "torchrun"}, "not started by torchrun"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        start_pool(Runner, 2, **options)
