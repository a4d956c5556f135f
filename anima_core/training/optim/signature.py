"""Which arguments an optimizer's class takes, read from the class itself."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from functools import cache
from types import CodeType
from typing import Any

import torch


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


def reads(cls: type, name: str) -> bool:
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
