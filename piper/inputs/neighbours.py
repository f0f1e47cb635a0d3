"""Importing a user's file, whose folder may have its own `tune.py`, `sim.py` or `profiles.py`.

The folder goes last on the search path, so it hides nothing. Those of its modules whose names are
taken are imported under a private package, and import statements in the user's files go there.
"""

import builtins
import functools
import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_OURS = ("profiles", "sim", "tune")
_ROOT = Path(__file__).parents[2]


class _OurPackages:
    """Finds our packages beside `piper`, whatever comes first on the search path."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_ROOT)]) if name in _OURS else None


def pin_our_packages() -> None:
    if _OurPackages not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.insert(0, _OurPackages)


def import_file(path: Path) -> ModuleType:
    """Import the Python file at the absolute `path`, as if from its own folder."""
    importlib.invalidate_caches()
    folder = _folder(path.parent)
    if path.stem in folder.plain:
        return importlib.import_module(path.stem)
    name = f"{folder.package}.{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class _Folder:
    """A user's modules: `plain` ones go by their own names, and `taken` ones by `package`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.package = f"_piper_user_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
        sys.modules[self.package] = self._empty_package()
        if str(path) not in sys.path:
            sys.path.append(str(path))
        names = {module.name for module in pkgutil.iter_modules([str(path)])} - {"piper"}
        self.plain = {name for name in names if self._is_found_here(name)}
        self.taken = names - self.plain
        self._next_import = builtins.__import__
        if self.taken:
            builtins.__import__ = self._import  # type: ignore[assignment]

    def _empty_package(self) -> ModuleType:
        package = importlib.util.module_from_spec(ModuleSpec(self.package, None, is_package=True))
        package.__path__ = [str(self.path)]
        # With a source that workers cannot import, its classes travel to them by value.
        package.__file__ = str(self.path / "__init__.py")
        return package

    def _is_found_here(self, name: str) -> bool:
        if name in _OURS:
            return self.path == _ROOT
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:  # a module without a spec, such as __main__
            return False
        origin = Path(spec.origin).resolve() if spec and spec.origin else None
        ours = (self.path / f"{name}.py", self.path / name / "__init__.py")
        return origin in [path.resolve() for path in ours]

    def _owns(self, importer: Mapping[str, Any]) -> bool:
        top = str(importer.get("__name__")).partition(".")[0]
        if top == self.package or top in self.plain:
            return True
        # A folder without __init__.py is a package too.
        return Path(str(importer.get("__file__"))).is_relative_to(self.path / top)

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self.taken or not globals or not self._owns(globals):
            return self._next_import(name, globals, locals, fromlist, level)
        module = self._next_import(f"{self.package}.{name}", globals, locals, fromlist, 0)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]


_folder = functools.cache(_Folder)
