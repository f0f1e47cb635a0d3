"""Python imports this as it starts. So a worker gets supplied values, whoever launches it."""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


class _Supplying(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        from experiments.dry_run import supplied

        supplied.install()


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "piper.runtime.worker":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Supplying(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
