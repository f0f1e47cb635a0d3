"""What a driver does to the host: its network traffic, its GPUs and what it leaves behind."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.cluster.launch_hosts import LOOPBACK_ONLY, can_isolate, clean_environment, survivors

DRIVER = [sys.executable, str(Path(__file__).with_name("launch_drivers.py"))]
STRACE = [
    "strace",
    "--follow-forks",
    "--seccomp-bpf",
    "-e",
    "trace=connect,sendto,sendmsg,sendmmsg",
]

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")


def report_of(command, environment):
    done = subprocess.run(
        [*LOOPBACK_ONLY, *command], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)  # which fails if anything else was printed


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@needs_ray
def test_the_private_ray_keeps_to_itself(tmp_path):
    if not can_isolate(*STRACE, "true"):
        pytest.skip("needs ip, strace and the right to make a network namespace")
    home, temp, trace = tmp_path / "home", tmp_path / ("long" * 30), tmp_path / "trace"
    command = [*STRACE, "-o", trace, *DRIVER, "private_ray"]
    report = report_of(command, clean_environment(home, temp))

    calls = trace.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses
    assert all(map(is_loopback, addresses)), addresses
    assert "htons(53)" not in calls
    assert len(report["listeners"]) > 1
    assert all(map(is_loopback, report["listeners"])), report["listeners"]

    assert report["placements"] == [["cuda:0", "nccl", "3,1"], ["cuda:1", "nccl", "3,1"]]
    assert report["unchanged"]
    assert not report["decoy_called"]
    assert not report["ray_running"]
    assert report["left"] == []
    assert [*home.iterdir(), *temp.iterdir()] == []


@needs_ray
def test_the_programs_ray_is_used_and_left_running(tmp_path):
    if not can_isolate("true"):
        pytest.skip("needs ip and the right to make a network namespace")
    environment = clean_environment(tmp_path / "home", tmp_path / "temp")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        report = report_of([*DRIVER, "programs_ray", short], environment)

    devices, backends, visible = zip(*report["placements"], strict=True)
    assert (devices, backends) == (("cuda:0", "cuda:1"), ("nccl", "nccl"))
    assert set(visible) in ({"0,1"}, {"0,2"}, {"1,2"})
    assert "needs 4 GPUs, but Ray has 3" in report["too_many"]
    assert "of Ray's 3 only 1 are free" in report["taken"]
    assert report["freed"]
    assert report["ray_running"]


@pytest.mark.parametrize(
    ("launcher", "ending"),
    [
        *(("spawn", ending) for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)),
        *(pytest.param("ray", e, marks=needs_ray) for e in (signal.SIGINT, signal.SIGKILL)),
    ],
    ids=str,
)
def test_nothing_outlives_the_driver(launcher, ending, tmp_path):
    with subprocess.Popen(
        [*(LOOPBACK_ONLY if can_isolate("true") else []), *DRIVER, "stuck", launcher],
        env=clean_environment(tmp_path / "home", tmp_path / "temp"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as driver:
        try:
            folder = Path(driver.stdout.readline().strip())
            assert folder.is_dir()
            assert driver.stderr.readline() == "asleep\n"
            processes = psutil.Process(driver.pid).children(recursive=True)
            # A terminal sends Ctrl-C to the whole process group.
            (os.killpg if ending == signal.SIGINT else os.kill)(driver.pid, ending)
            assert driver.communicate(timeout=200) == ("", "")
        finally:
            driver.kill()
    assert driver.returncode == (130 if ending == signal.SIGINT else -ending)
    assert not survivors(processes, seconds=120)
    assert not folder.exists()
