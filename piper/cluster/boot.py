"""Start a keeper or a worker, and make it import what the driver imports.

This file is loaded by its path, before `import piper` can be trusted. So its top imports from the
standard library only.
"""

import json
import os
import signal
import subprocess
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, TypedDict

# The folder that holds `piper` and the packages installed beside it.
ROOT = Path(__file__).parents[2]


class Settings(TypedDict):
    """A worker's surroundings, as plain data."""

    search_path: list[str]
    pinned: list[str]
    working_folder: str


def current_search_path() -> tuple[str, ...]:
    """Give `sys.path` in a form that does not depend on the working folder."""
    return tuple(str(Path(entry).absolute()) for entry in sys.path)


def is_pinned(package: str) -> bool:
    """Tell whether this process took `package` from beside `piper`, as a worker then must."""
    source = getattr(sys.modules.get(package), "__file__", None)
    return source == str(ROOT / package / "__init__.py")


def driver_settings() -> Settings:
    """Describe this process to a worker."""
    return Settings(
        search_path=list(current_search_path()),
        pinned=[name for name in list(sys.modules) if "." not in name and is_pinned(name)],
        working_folder=str(Path.cwd()),
    )


def start(words: list[str], brief: dict[str, Any], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a process whose role is `words[0]`; the other words only label it for `ps`.

    The brief may hold a secret, so it goes through standard input.
    """
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", __file__, *words],
        stdin=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the driver alone
        **options,
    )
    if process.stdin is not None:
        process.stdin.write(json.dumps(brief).encode() + b"\n")
        process.stdin.flush()
    return process


def start_keeper(invitation: dict[str, Any]) -> "subprocess.Popen[bytes]":
    """Start a keeper, which ends with this process at the latest."""
    brief = {**invitation, "parent": os.getpid(), "search_path": current_search_path()}
    return start(["piper-keeper"], brief, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def await_keeper(keeper: "subprocess.Popen[bytes]") -> str:
    """Wait for a keeper's end, and give its complaint if it has one."""
    with keeper:
        lines = keeper.stderr.read().decode(errors="replace").splitlines() if keeper.stderr else []
    return lines[-1] if lines else ""


class _PinnedFinder:
    """Finds packages beside `piper` even if a user's `sim.py` or `tune.py` is first on the path."""

    def __init__(self, names: list[str]) -> None:
        self._names = set(names)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(ROOT)]) if name in self._names else None


def _main(role: str) -> None:
    # A job scheduler signals every process at once, and the driver then needs us in order to save.
    endings = {signal.SIGINT, signal.SIGTERM}
    for ending in endings:
        signal.signal(ending, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, endings)
    brief = json.loads(sys.stdin.buffer.readline())
    sys.path[:] = brief["search_path"]
    sys.meta_path.insert(0, _PinnedFinder(["piper", *brief.get("pinned", [])]))
    if role == "piper-keeper":
        from piper.cluster.keeper import keep

        keep(brief)
    else:
        from piper.cluster.host import serve

        serve(brief)


if __name__ == "__main__":
    _main(sys.argv[1])
