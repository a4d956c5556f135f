"""Keeps the import paths of earlier releases working, by the table in `moved.toml`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from .toml_file import tomllib

_ROOT = __name__.removesuffix(".base.moved")
_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
MODULES: dict[str, str] = _TABLE["modules"]
NAMES: dict[str, str] = _TABLE["names"]
_WITH_OLD_NAMES = {*MODULES, *(name.rpartition(".")[0] for name in NAMES)}
_OLD_PACKAGES = {name.rpartition(".")[0] for name in _WITH_OLD_NAMES}


def resolve(path: str) -> Any:
    """Import a name by its dotted path below this package."""
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"{_ROOT}.{module}"), name)


def _forward_old_names(module: ModuleType) -> None:
    old = module.__name__.removeprefix(f"{_ROOT}.")
    renamed = {path.rpartition(".")[2]: new for path, new in NAMES.items() if path.rpartition(".")[0] == old}

    def __getattr__(name: str) -> Any:
        if name in renamed:
            return resolve(renamed[name])
        is_submodule = PathFinder.find_spec(name, vars(module).get("__path__", [])) is not None
        if old in MODULES and not is_submodule and (name == "__all__" or not name.startswith("_")):
            moved = vars(import_module(f"{_ROOT}.{MODULES[old]}"))
            if name == "__all__":
                return [one for one in (*moved, *renamed) if not one.startswith("_")]
            if name in moved:
                return moved[name]
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = __getattr__


class _RemovedLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        _forward_old_names(module)


class _RemainingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward_old_names(module)


class OldPathFinder(MetaPathFinder):
    """Gives a module that has lost names a `__getattr__` for them, and stands in for one that is gone."""

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        old = fullname.removeprefix(f"{_ROOT}.")
        if old == fullname or not (old in _WITH_OLD_NAMES or old in _OLD_PACKAGES):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:
            spec.loader = _RemainingLoader(fullname, spec.origin)
            return spec
        return ModuleSpec(fullname, _RemovedLoader(), is_package=old in _OLD_PACKAGES)


def install() -> None:
    sys.meta_path.insert(0, OldPathFinder())
