"""The same code on every host: the driver lends its user's modules, and versions must agree."""

import contextlib
import hashlib
import importlib.metadata
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from piper.cluster.boot import ROOT


@dataclass(frozen=True)
class Source:
    """A module's text. `path` is None for a folder without `__init__.py`."""

    path: str | None
    text: str
    is_package: bool


def is_installed(place: str) -> bool:
    """Tell whether a file or folder belongs to an installed package rather than to the user."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts)


def find_source(name: str) -> Source | None:
    """Give the driver's module of this name, if it is plain Python and not an installed package."""
    spec = getattr(sys.modules.get(name), "__spec__", None) or _find_spec(name)
    if spec is None or name.partition(".")[0] in sys.stdlib_module_names:
        return None
    folders = list(spec.submodule_search_locations or ())
    if any(map(is_installed, [spec.origin or "", *folders])):
        return None
    if spec.origin is None:
        return Source(None, "", True) if folders else None
    if isinstance(spec.loader, SourceFileLoader) or spec.origin.endswith(".py"):
        with contextlib.suppress(OSError, SyntaxError, UnicodeError):
            return Source(spec.origin, decode_source(Path(spec.origin).read_bytes()), bool(folders))
    return None


def _find_spec(name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this imports no parent package."""
    parent, _, last = name.rpartition(".")
    if not parent:
        return PathFinder.find_spec(name)
    package = getattr(sys.modules.get(parent), "__spec__", None) or _find_spec(parent)
    folders = package and package.submodule_search_locations
    return PathFinder.find_spec(last, list(folders)) if folders else None


class Borrower:
    """A worker's last resort for an import: it asks the driver for the source."""

    def __init__(self, ask: Callable[[str], Source | None]) -> None:
        self._ask = ask

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := self._ask(name)) is None:
            return None
        spec = ModuleSpec(name, self, origin=source.path, is_package=source.is_package)  # type: ignore[arg-type]
        spec.loader_state, spec.has_location = source, source.path is not None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = module.__spec__ and module.__spec__.loader_state
        if source and source.path:
            # With no time stamp, tracebacks keep these lines though the file is not here.
            lines = source.text.splitlines(keepends=True)
            linecache.cache[source.path] = (len(source.text), None, lines, source.path)
            exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))


@cache
def versions() -> dict[str, str]:
    """Describe what must be alike on all hosts, since plans and functions travel as pickles."""
    digest = hashlib.sha256()
    for path in sorted((ROOT / "piper").rglob("*.py")):
        digest.update(path.read_bytes())
    try:
        torch = importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        torch = "of no known version"
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "torch": torch,
        "Piper": f"with checksum {digest.hexdigest()[:8]}",
    }
