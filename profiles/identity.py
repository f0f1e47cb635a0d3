"""What this machine's times depend on. A cached profile serves only while all of it is the same."""

import functools
import hashlib
import json
import os
import platform
import re
import shutil
import socket
import subprocess
from pathlib import Path
from typing import Any

import torch

from piper.cluster.pool import Pool
from piper.machine import usable_cores
from piper.runtime.backends import current_backends
from profiles.measure import device

# These only change what NCCL prints.
_LOGGING = ("NCCL_DEBUG",)


def identity(kind: str) -> str:
    """A hash of the hardware, the ranks' link, and the code that runs a step and that times it."""
    gpus = range(torch.cuda.device_count() if kind == "cuda" else 0)
    hardware = [platform.node(), device.processor_name(), usable_cores()]
    hardware += map(torch.cuda.get_device_name, gpus)
    link = _nccl_settings() if kind == "cuda" else _gloo_link()
    software = [torch.__version__, platform.python_version(), _code(), current_backends()]
    return _hashed([hardware, link, software])


def cluster_identity(pool: Pool) -> str | None:
    """As `identity` for all nodes of `pool`, or None if it is all on this host."""
    if {(placement.node, placement.host) for placement in pool.placements} == {
        (0, socket.gethostname())
    }:
        return None
    nodes = [placement.node for placement in pool.placements]
    return _hashed([nodes, pool.call("apply", [(_worker_identity,)] * pool.size)])


def _worker_identity(worker: Any) -> str:
    return identity(worker.device.type)


def _hashed(facts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:20]


def _nccl_settings() -> list[str]:
    names = [name for name in os.environ if name.startswith("NCCL_")]
    return sorted(f"{name}={os.environ[name]}" for name in names if not name.startswith(_LOGGING))


def _gloo_link() -> list[str]:
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "lo").split(",")
    return [f"{name} {_shaping(name)}" for name in interfaces]


def _shaping(interface: str) -> str:
    """Any rate limit or delay that Linux puts on `interface`."""
    tool = shutil.which("tc") or shutil.which("tc", path="/usr/sbin:/sbin")
    if tool is None:
        return ""
    line = [tool, "qdisc", "show", "dev", interface]
    shown = subprocess.run(line, capture_output=True, text=True, check=False).stdout
    # These differ each time that the same rule is set.
    return re.sub(r"\b([0-9a-f]+:[0-9a-f]*|refcnt \d+|seed \d+)", "", shown)


@functools.cache
def _code() -> str:
    code, root = hashlib.sha256(), Path(__file__).parents[1]
    for name in ("piper/ops", "piper/codegen", "piper/runtime", "profiles/measure"):
        for path in sorted((root / name).rglob("*.py")):
            code.update(path.read_bytes())
    return code.hexdigest()
