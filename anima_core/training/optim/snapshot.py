"""All that an optimizer of any class remembers, as JSON and tensors.

`state_dict` is not enough: classes also keep counters in attributes, and `load_state_dict` casts their tensors.
"""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .updater import Updater, group_name

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_NOT_IN_SAFETENSORS = (torch.uint16, torch.uint32, torch.uint64)
_NOT_STATE = ("state", "param_groups", "defaults", "initialized", "mng", "page_mng")
"""PyTorch's own attributes, and those that tie bitsandbytes' optimizers to their process."""


class Unstorable(TypeError):
    """A value has no form in a state file."""


def _chunks(updater: Updater, names: Mapping[Any, str]) -> Iterator[tuple[Any, dict[str, Any], dict[str, Any]]]:
    """Yield each optimizer, its parameters by name, and by name all that a stored value may only refer to."""
    for optimizer, chunk in updater.chunks:
        parameters = {names[master.parameter]: master.tensor for master in chunk}
        live = {"optimizer": optimizer, "state": optimizer.state, "groups": optimizer.param_groups}
        live |= {f"group {group_name(group)}": group for group in optimizer.param_groups}
        yield optimizer, parameters, live | {f"parameter {name}": tensor for name, tensor in parameters.items()}


def _is_from(cls: Any, package: str) -> bool:
    is_helper = inspect.isclass(cls) and not issubclass(cls, torch.optim.Optimizer)
    return is_helper and f"{cls.__module__}.".startswith(f"{package}.")


class _Writer:
    """A plain value stays as it is, and any other becomes a list that starts with its kind."""

    def __init__(self, package: str, device: torch.device) -> None:
        self.package = package
        self.device = device
        self.live: dict[int, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[int, str] = {}

    def write(self, value: Any, path: str) -> Any:
        cls = type(value)
        if id(value) in self.live:
            return ["live", self.live[id(value)]]
        if cls is int and value in self.live:  # some classes index by `id(parameter)`
            return ["id", self.live[value]]
        if value is None or cls in (bool, int, float, str):
            return value
        if cls is Tensor and value.layout == torch.strided:
            return self._tensor(value, path)
        if cls is dict:
            return ["dict", [[self.write(k, path), self.write(v, f"{path}/{_label(k)}")] for k, v in value.items()]]
        if cls is deque or cls in _SEQUENCES.values():
            return [cls.__name__, [self.write(item, path) for item in value], getattr(value, "maxlen", None)]
        if cls is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if isinstance(value, np.floating | np.integer):
            return ["numpy", value.dtype.name, value.item()]
        if _is_from(cls, self.package) and hasattr(value, "__dict__") and not isinstance(value, Tensor):
            content = value.value if isinstance(value, Enum) else vars(value)
            return ["object", cls.__module__, cls.__name__, self.write(content, path)]
        raise Unstorable(f"its state holds a {cls.__name__}")

    def write_data(self, values: Mapping[str, Any], path: str) -> dict[str, Any]:
        """Leave out what is not data, such as a function. The resumed optimizer's constructor makes that again."""
        written = {}
        for name, value in values.items():
            with suppress(Unstorable):
                written[name] = self.write(value, f"{path}/{name}")
        return written

    def _tensor(self, tensor: Tensor, path: str) -> list[Any]:
        if tensor.is_complex() or tensor.dtype in _NOT_IN_SAFETENSORS:
            raise Unstorable(f"its state holds a tensor of {tensor.dtype}")
        key = self._keys.setdefault(id(tensor), f"{path}/{len(self.tensors)}")
        self.tensors[key] = tensor
        # A run on the CPU may go on on a GPU, where PyTorch still counts steps on the CPU.
        stays_on_cpu = tensor.is_cpu and (tensor.device != self.device or path.endswith("/step"))
        strides = None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        return ["tensor", key, stays_on_cpu, strides]  # a matmul's last bits depend on the strides


def _label(key: Any) -> str:
    return key if isinstance(key, str) else "item"


class _Reader:
    """State files get shared, so it imports nothing, and makes objects only of the optimizer's own package."""

    def __init__(
        self, package: str, device: torch.device, live: Mapping[str, Any], tensor_at: Callable[[str], Tensor]
    ) -> None:
        self.package = package
        self.device = device
        self.live = live
        self.tensor_at = tensor_at
        self._tensors: dict[str, Tensor] = {}

    def read(self, written: Any) -> Any:
        match written:
            case ["live", name]:
                return self.live[name]
            case ["id", name]:
                return id(self.live[name])
            case ["tensor", key, stays_on_cpu, strides]:
                return self._tensor(key, "cpu" if stays_on_cpu else self.device, strides)
            case ["dict", items]:
                return {self.read(key): self.read(value) for key, value in items}
            case ["deque", items, length]:
                return deque(map(self.read, items), length)
            case ["dtype", name] if isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            case ["numpy", name, value]:
                return np.dtype(name).type(value)
            case ["object", module, name, content]:
                return self._object(vars(sys.modules[module])[name], self.read(content))
            case [kind, items, None]:
                return _SEQUENCES[kind](map(self.read, items))
            case list() | dict():
                raise ValueError(str(written)[:60])
        return written

    def read_data(self, written: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.read(value) for name, value in written.items()}

    def _tensor(self, key: str, device: Any, strides: list[int] | None) -> Tensor:
        if key not in self._tensors:
            stored = self.tensor_at(key)
            tensor = torch.empty_strided(stored.shape, strides or stored.stride(), dtype=stored.dtype, device=device)
            self._tensors[key] = tensor.copy_(stored)
        return self._tensors[key]

    def _object(self, cls: Any, content: Any) -> Any:
        if not _is_from(cls, self.package):
            raise ValueError(f"an object that is not from {self.package}")
        if issubclass(cls, Enum):
            return cls(content)
        made = object.__new__(cls)
        vars(made).update(content)
        return made


def take_snapshot(updater: Updater, names: Mapping[Any, str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the live tensors by key, and the rest as JSON. `names` has each parameter's.

    Only an optimizer whose parameters are independent is stepped in chunks, so one chunk's counters serve for all.
    """
    writer = _Writer(updater.kind.module, updater.device)
    snapshot: dict[str, Any] = {"parameters": {}, "groups": {}}
    for optimizer, parameters, live in _chunks(updater, names):
        writer.live = {id(value): name for name, value in live.items()}
        for name, tensor in parameters.items():
            if state := optimizer.state.get(tensor):
                snapshot["parameters"][name] = writer.write(state, f"optimizer/{name}")
        for group in (group for group in optimizer.param_groups if group_name(group) not in snapshot["groups"]):
            entries = {key: value for key, value in group.items() if key != "params"}
            snapshot["groups"][group_name(group)] = writer.write_data(entries, "optimizer/group")
        if "attributes" not in snapshot:
            own = {k: v for k, v in vars(optimizer).items() if k not in _NOT_STATE and not k.startswith("_optimizer_")}
            shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
            snapshot["attributes"] = writer.write_data(own, "optimizer/attribute")
            snapshot["shared"] = writer.write(shared, "optimizer/shared")
    return writer.tensors, snapshot


def restore_snapshot(
    updater: Updater, names: Mapping[Any, str], tensor_at: Callable[[str], Tensor], snapshot: Mapping[str, Any]
) -> None:
    for optimizer, parameters, live in _chunks(updater, names):
        reader = _Reader(updater.kind.module, updater.device, live, tensor_at)
        for name in (name for name in parameters if name in snapshot["parameters"]):
            optimizer.state[parameters[name]] = reader.read(snapshot["parameters"][name])
        for group in optimizer.param_groups:
            group.update(reader.read_data(snapshot["groups"][group_name(group)]))
        vars(optimizer).update(reader.read_data(snapshot["attributes"]))
        optimizer.state.update(reader.read(snapshot["shared"]))
