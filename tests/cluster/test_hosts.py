"""Runs across two hosts, which are namespaces of this machine: on Ray, and under torchrun."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.cluster.launch_hosts import survivors
from tests.cluster.namespaces import (
    RAY_ADDRESS,
    await_line,
    can_make_hosts,
    finish,
    start_ray,
    torchrun,
    two_hosts,
)

DRIVERS = Path(__file__).with_name("host_drivers.py")
ACTOR = "ray::PiperActor"
MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()

def build():
    torch.manual_seed(5)
    return Net().double(), (torch.randn(4, 4).double(),)
"""
JOB = """
[model]
name = "net.py:build"
[cluster]
devices = 2
devices_per_node = 1
[train]
steps = 3
lr = 0.1
[strategy]
dp = 2
zero = 3
"""

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs root, ip and unshare")


@pytest.fixture(scope="module")
def hosts():
    """Only the first has the job's files."""
    with two_hosts() as both:
        (both[0].files / "net.py").write_text(MODEL)
        (both[0].files / "job.toml").write_text(JOB)
        yield both


@pytest.fixture(scope="module")
def cluster(hosts):
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    start_ray(hosts, cpus=4, gpus=2)
    return hosts


def plain_losses():
    scope = {}
    exec(MODEL, scope)
    model, batch = scope["build"]()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return pytest.approx(losses, abs=1e-9)


def ours(hosts):
    """The workers and node agents, under any launcher."""
    return [p for host in hosts for name in ("piper.cluster", ACTOR) for p in host.processes(name)]


def test_ranks_are_placed_on_nodes_and_die_with_their_driver(cluster):
    (cluster[0].files / "mine.py").write_text(
        "def answer(host):\n    from parts.late import BASE\n"
        "    return BASE + host.placement.rank\n"
    )
    (cluster[0].files / "parts").mkdir()
    (cluster[0].files / "parts/late.py").write_text("BASE = 40\n")
    driver = cluster[0].start(sys.executable, DRIVERS, "survey", RAY_ADDRESS)
    await_line(driver, "asleep")
    report = json.loads(driver.stdout.readline())

    first, second = [0, "first", "first", "wire"], [1, "second", "second", "wire"]
    assert report["whereabouts"] == [first, first, second, second]
    assert "hello from 3" in driver.log.read_text()
    assert report["borrowed"] == [40, 41, 42, 43]
    assert report["gpus"] == [["cuda:0", "nccl", "0,1"], ["cuda:1", "nccl", "0,1"]]
    assert "needs 9 CPUs, but Ray has 8, at most 4 on a node" in report["too_many"]
    assert "needs 5 CPUs on one node" in report["too_wide"]
    assert "No Ray cluster answers" in report["wrong_port"]

    assert [len(ours([host])) for host in cluster] == [3, 3]
    processes = ours(cluster)
    cluster[0].processes("survey")[-1].kill()
    assert not survivors(processes, seconds=120)


def test_a_job_trains_across_two_ray_nodes(cluster):
    flags = f"-m piper.run job.toml --address {RAY_ADDRESS} --device cpu --json"
    result = json.loads(cluster[0].run(sys.executable, *flags.split()))
    assert result["losses"] == plain_losses()
    assert not ours(cluster)


def test_a_job_trains_under_torchrun(hosts):
    first, second = torchrun(hosts, 29501, "-m", "piper.run", "job.toml", "--json", PIPER_TOKEN="x")
    assert json.loads(finish(first))["losses"] == plain_losses()
    assert finish(second) == ""
    assert not ours(hosts)


def test_torchrun_restarts_and_lets_the_driver_save(hosts):
    (agent,) = torchrun(hosts[:1], 29502, "--max-restarts=1", DRIVERS, "attempts", per_node=2)
    await_line(agent, "waiting")
    for process in hosts[0].processes("--max-restarts=1")[-1:] + ours(hosts):  # as Slurm does
        process.terminate()
    worker, rank, refusal, saved = agent.communicate(timeout=250)[0].splitlines()
    assert "Device 1 died in 'run', before its first instruction: it got signal 9" in worker
    assert "Device 1 died at instruction 7, name 7: the process that launched it" in rank
    assert "needs 3 devices, but torchrun started 2" in refusal
    assert saved == "saved [0, 1]"
    assert not ours(hosts)


def test_cutting_the_link_is_an_error(cluster):
    """It ruins the cluster, so it comes last. Both launchers share the wait."""
    on_ray = cluster[0].start(sys.executable, DRIVERS, "step_for_ever", RAY_ADDRESS)
    agents = torchrun(cluster, 29503, DRIVERS, "step_for_ever")
    drivers = on_ray, agents[0]
    for driver in drivers:
        await_line(driver, "stepping")
    processes = ours(cluster)
    cluster[1].run("ip", "link", "set", "wire", "down")
    for driver in drivers:
        device, message = json.loads(finish(driver, status=1))
        assert device == 1
        assert message.startswith("Device 1 (node 1, second) was cut off")
        assert "last seen at instruction 5, name 5" in message
    assert len(processes) == 8
    assert not survivors(processes, seconds=120)
