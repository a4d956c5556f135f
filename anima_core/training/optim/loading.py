"""Importing an optimizer's class from its installed package, and reading which arguments it takes."""

from __future__ import annotations

import difflib
import importlib
import inspect
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from ...base.errors import AnimaError, MissingPackage, first_line
from ...base.installing import install_command


class _InstalledOnly:
    """An import finder that hides the working directory from one thread. Others in a host keep their `sys.path`."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.here = Path.cwd().resolve()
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
        command = install_command(requirement, *(["--upgrade"] if not is_absent else []))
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


@cache
def arguments_of(cls: type) -> dict[str, inspect.Parameter]:
    """List a class's arguments but for the parameters and the learning rate, with those that it hands to its base."""
    found: dict[str, inspect.Parameter] = {}
    for constructor in (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = list(inspect.signature(constructor).parameters.values())[2:]
        if any(one.name == "defaults" for one in parameters):
            break
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        found |= {one.name: one for one in named if one.name not in ("lr", *found)}
        if not any(one.kind is one.VAR_KEYWORD for one in parameters):
            break
    return found


def takes_any_keyword(cls: type) -> bool:
    return any(one.kind is one.VAR_KEYWORD for one in inspect.signature(cls).parameters.values())


def _texts(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts(constant)
        elif isinstance(constant, str):
            yield constant


def takes_argument(cls: type, name: str) -> bool:
    """Whether an argument can have an effect. One that goes into `**kwargs` counts if the class's code names it."""
    if name in arguments_of(cls):
        return True
    members = (
        member for base in cls.__mro__[: cls.__mro__.index(torch.optim.Optimizer)] for member in vars(base).values()
    )
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return takes_any_keyword(cls) and any(name in _texts(method.__code__) for method in methods)


def _default(cls: type, name: str) -> Any:
    return arguments_of(cls)[name].default if name in arguments_of(cls) else None


def mismatch(cls: type, name: str, value: Any) -> str:
    """What a value must be, if it is plainly something else. Python would take a misspelled `Flase` as true."""
    if name not in arguments_of(cls):
        return ""
    one = arguments_of(cls)[name]
    types = {type(one.default).__name__, *re.findall(r"\w+", str(one.annotation))}
    if types & {"str", "Literal", "dtype"}:
        return ""
    if types & {"int", "float"}:
        return "a number" if isinstance(value, str) else ""
    return "True or False" if "bool" in types and value not in (True, False, None) else ""


def with_dtypes(cls: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Turn text such as `torch.bfloat16` into the dtype, for which there is no literal."""

    def converted(name: str, value: Any) -> Any:
        if not isinstance(value, str) or not (
            value.startswith("torch.") or isinstance(_default(cls, name), torch.dtype)
        ):
            return value
        dtype = vars(torch).get(value.removeprefix("torch."))
        return dtype if isinstance(dtype, torch.dtype) else value

    return {name: converted(name, value) for name, value in arguments.items()}
