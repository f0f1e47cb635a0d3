"""What it takes for a worker to import the same code as the driver, also on another host."""

import hashlib
import os
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

# The folder that holds `piper`.
ROOT = Path(__file__).parents[2]


def current_search_path() -> tuple[str, ...]:
    return tuple(str(Path(entry).absolute()) for entry in sys.path)


def is_missing(name: str, search_path: tuple[str, ...]) -> bool:
    """Tell whether a worker could not import this loaded module, or would get another file."""
    package = name.partition(".")[0]
    source = getattr(sys.modules.get(package, sys.modules.get(name)), "__file__", None) or ""
    is_python = name in sys.modules and source.endswith(".py")
    return is_python and not _can_import(package, source, search_path)


@cache
def _can_import(package: str, source: str, search_path: tuple[str, ...]) -> bool:
    if package == "piper" or package in sys.stdlib_module_names:
        return True
    for finder in sys.meta_path:
        path = search_path if finder is PathFinder else None  # type: ignore[comparison-overlap]
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(package, path)):
            # Another installed copy will do: `import ray` puts its own psutil first on the path.
            return spec.origin == source or all(map(_is_installed, [source, spec.origin or ""]))
    return False


def _is_installed(path: str) -> bool:
    is_standard = Path(path).is_relative_to(Path(os.__file__).parent)
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def user_sources() -> dict[Path, bytes]:
    """Read the user's own modules, by their paths below the folders of the search path."""
    sources: dict[Path, bytes] = {}
    for entry in (each for each in reversed(current_search_path()) if not _is_installed(each)):
        for folder, below, files in os.walk(entry, followlinks=True):
            place = Path(folder).relative_to(entry)
            names = [
                name
                for name in files
                if name.endswith(".py") and os.access(Path(folder, name), os.R_OK)
            ]
            sources |= {place / name: Path(folder, name).read_bytes() for name in names}
            # Two levels without any Python are taken for data, which may be vast.
            below[:] = filter(str.isidentifier, below if names or len(place.parts) < 2 else [])
    for name, module in [*sys.modules.items()]:  # these may lie deeper
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if file.suffix == ".py" and not _is_installed(str(file)) and os.access(file, os.R_OK):
            parts = file.parts[-len(name.split(".")) - (file.stem == "__init__") :]
            if parts[0].removesuffix(".py") == name.partition(".")[0]:
                sources.setdefault(Path(*parts), file.read_bytes())
    return {path: text for path, text in sources.items() if path.parts[0] != "piper"}


def versions() -> dict[str, str]:
    """Describe what must be alike on all hosts, since plans and functions travel as pickles."""
    from importlib.metadata import version  # slow to import, and a local run has no need of it

    sources = b"".join(path.read_bytes() for path in sorted((ROOT / "piper").rglob("*.py")))
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "torch": version("torch").partition("+")[0],
        "Piper": f"with checksum {hashlib.sha256(sources).hexdigest()[:8]}",
    }
