"""Two hosts on this machine, joined by one link and with no route out.

Each has its own network, processes, host name and private folder, and all of it goes when the
host's first process does.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import psutil

from tests.cluster.launch_hosts import CHECKOUT, survivors

ADDRESSES = ("192.0.2.1", "192.0.2.2")
RAY_ADDRESS = f"{ADDRESSES[0]}:6379"
_RAY_TOKEN = secrets.token_hex(32)
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
_FURNISH = """
mount -t tmpfs tmpfs "$1" && cd "$1" && hostname "$2" && ip link set lo up || exit
printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n' "$2" > hosts && mount --bind hosts /etc/hosts || exit
echo 'nameserver 127.0.0.1' > resolv.conf && mount --bind resolv.conf /etc/resolv.conf || exit
echo 'cluster_name: local' > ray_bootstrap_config.yaml  # else Ray asks the metadata addresses
echo ready && exec cat
"""
# Only `ray start` itself may know that there are other hosts, and it is told its own address. Else
# it and each of Ray's processes would look for a route to a public DNS server.
_RAY = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = "--head" not in sys.argv
services.node_ip_address_from_perspective = lambda *_: sys.argv[-1].partition("=")[2]
main()
"""


@cache
def can_make_hosts():
    veth = (
        "ip link add name one type veth peer name two && test -e /etc/resolv.conf -a -e /etc/hosts"
    )
    return all(map(shutil.which, ("unshare", "nsenter", "ip", "hostname"))) and (
        subprocess.run([*_UNSHARE, "sh", "-c", veth], capture_output=True).returncode == 0
    )


class Host:
    """`folder` is where its commands run. From outside, its files are under `files`."""

    def __init__(self, name, folder, cleanup):
        command = [*_UNSHARE, "sh", "-c", _FURNISH, "sh", folder, name]
        first = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cleanup.enter_context(first)
        assert first.stdout.readline() == b"ready\n"
        (init,) = psutil.Process(first.pid).children()
        self.pid, self.folder = init.pid, folder
        self.files = Path(f"/proc/{self.pid}/root{folder}")
        self._network = Path(f"/proc/{self.pid}/ns/net").readlink()
        self._started = []

    def start(self, *words, **variables):
        """Start a command. Its standard error goes to the file that its `log` names."""
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": self.folder,
            "TMPDIR": self.folder,
            "PYTHONPATH": str(CHECKOUT),
            "RAY_AUTH_TOKEN": _RAY_TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            **variables,
        }
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--pid", "--mount", "--wd"]
        log = self.files / f"log{len(self._started)}"
        with log.open("w") as errors:
            process = subprocess.Popen(
                [*enter, *map(str, words)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        process.log = log
        self._started.append(process)
        return process

    def run(self, *words, **variables):
        return finish(self.start(*words, **variables))

    def processes(self, word):
        """Give those of its running processes that have an argument that begins with `word`."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                here = Path(f"/proc/{process.pid}/ns/net").readlink() == self._network
                if here and any(each.startswith(word) for each in process.cmdline()):
                    found.append(process)
        return survivors(found)


def finish(process, status=0):
    """Give the output of a command that `Host.start` began, which must end with `status`."""
    output = process.communicate(timeout=250)[0]
    assert process.returncode == status, process.log.read_text()
    return output


def await_line(process, text):
    deadline = time.monotonic() + 200
    while text not in process.log.read_text():
        assert process.poll() is None and time.monotonic() < deadline, process.log.read_text()
        time.sleep(0.05)


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as cleanup:
        # Ray's socket paths must be short.
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        hosts = [Host(name, folder, cleanup) for name in ("first", "second")]
        ends = f"name wire netns {hosts[0].pid} type veth peer name wire netns {hosts[1].pid}"
        subprocess.run(["unshare", "--net", "ip", "link", "add", *ends.split()], check=True)
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.run("sh", "-c", f"ip address add {address}/24 dev wire && ip link set wire up")
        yield hosts


def start_ray(hosts, cpus, gpus):
    """Make the hosts a cluster. Ray's GPUs are only a count, so none need exist."""
    common = [f"--num-cpus={cpus}", f"--object-store-memory={80 * 2**20}"]
    # Left to choose these, Ray's agents must report them sooner than a loaded machine allows.
    agents = (
        "metrics-export",
        "dashboard-agent-grpc",
        "dashboard-agent-listen",
        "runtime-env-agent",
    )
    common += [f"--{agent}-port={port}" for port, agent in enumerate(agents, start=7000)]
    head = ["--head", "--include-dashboard=false", f"--temp-dir={hosts[0].folder}/ray"]
    roles = [head, [f"--address={RAY_ADDRESS}", f"--num-gpus={gpus}"]]
    for host, address, role in zip(hosts, ADDRESSES, roles, strict=True):
        words = ["start", *role, *common, f"--node-ip-address={address}"]
        started = host.start(sys.executable, "-c", _RAY, *words, RAY_enable_worker_prestart="0")
        assert started.wait(200) == 0, started.log.read_text()


def torchrun(hosts, port, *words, per_node=1, **variables):
    """Start torchrun on each of the hosts."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={per_node}"]
    command += [f"--nnodes={len(hosts)}", f"--master-addr={ADDRESSES[0]}", f"--master-port={port}"]
    return [
        host.start(*command, f"--node-rank={node}", *words, **variables)
        for node, host in enumerate(hosts)
    ]
