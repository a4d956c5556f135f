"""Importing an optimizer's class from its installed package."""

from __future__ import annotations

import difflib
import importlib
import inspect
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import torch

from ...base.errors import AnimaError, MissingPackage, first_line
from ...base.installing import install_command


class _InstalledOnly:
    """An import finder that hides the working directory from one thread. Others in a host keep their `sys.path`."""

    def __init__(self) -> None:
        self.thread, self.here = threading.get_ident(), Path.cwd().resolve()
        own = [*site.getsitepackages(), *sysconfig.get_paths().values(), sys.prefix]
        self.is_pythons_own = self.here in {Path(folder).resolve() for folder in own}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        is_watched = path is None and threading.get_ident() == self.thread and not self.is_pythons_own
        if not is_watched or not PathFinder.find_spec(name, [str(self.here)]):
            return None
        if spec := PathFinder.find_spec(name, [entry for entry in sys.path if Path(entry).resolve() != self.here]):
            return spec
        raise ModuleNotFoundError(f"No module named {name!r}, except in the working directory", name=name)


@contextmanager
def installed_only() -> Iterator[None]:
    """Meanwhile, nothing is imported from the working directory, where a downloaded config may have brought code."""
    finder: Any = _InstalledOnly()
    place = sys.meta_path.index(PathFinder)
    sys.meta_path = [*sys.meta_path[:place], finder, *sys.meta_path[place:]]  # another thread may be reading the list
    try:
        yield
    finally:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]


def load_class(title: str, module: str, name: str, requirement: str) -> Any:
    """Find an `Optimizer` subclass in any letter case. `module` must be one of the known packages'."""
    if module not in sys.modules:
        importlib.invalidate_caches()  # it may have been installed while a host was running
    try:
        with installed_only():
            members = vars(importlib.import_module(module))
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]
        state = "is not installed" if is_absent else f"cannot be imported ({first_line(error)})"
        command = install_command(requirement, *["--upgrade"] * (not is_absent))
        raise MissingPackage(
            f"The optimizer {title} needs the package {requirement}, which {state}. Install it with: {command}"
        ) from error
    classes = {
        key.lower(): value
        for key, value in members.items()
        if inspect.isclass(value) and issubclass(value, torch.optim.Optimizer) and value is not torch.optim.Optimizer
    }
    if name.lower() in classes:
        return classes[name.lower()]
    close = difflib.get_close_matches(name.lower(), classes, n=1, cutoff=0.8)
    advice = f" Did you mean {module}.{classes[close[0]].__name__}?" if close else ""
    if requirement != "torch":
        advice += f" If a later version has it, install that with: {install_command(requirement, '--upgrade')}"
    raise AnimaError(f"The installed {module} has no optimizer named {name}.{advice}")
