"""The trained weights and their optimizer's state, as named tensors.

They are stored whole and by name, so the number of processes may change. The listed kinds' state is flat, and may be
sharded. Any other's is a snapshot, and each process has all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...base.errors import require
from ...runtime.shards import gathered, is_sharded, local, own_rows
from ...weights.lazy import Entry, Weights
from .snapshot import restore_snapshot, take_snapshot
from .updater import Updater


def _own_tensors(updater: Updater, name: str, parameter: nn.Parameter) -> dict[str, Tensor]:
    """This process's rows of all but the optimizer's, in their own memory."""
    parts = {
        "weights": local(parameter),
        "remainder": updater.masters[parameter].remainder,
        "average": updater.averages.get(parameter),
    }
    return {f"{part}/{name}": tensor for part, tensor in parts.items() if tensor is not None}


def _is_split(updater: Updater, parameter: nn.Parameter, tensor: Tensor) -> bool:
    """Whether one of the optimizer's tensors has only this process's rows."""
    return is_sharded(parameter) and not updater.masters[parameter].whole and tensor.ndim > 0


def _whole(key: str, rows: Tensor, like: nn.Parameter) -> Tensor:
    """Only the weights are checked, since an optimizer that is not finite soon makes them so."""
    if rows.dtype == torch.int16 and is_sharded(like):  # no backend sends this type
        return gathered(rows.int(), like).short()
    tensor = gathered(rows, like)
    is_sound = not key.startswith("weights/") or bool(tensor.isfinite().all())
    require(is_sound, f"{key} has become NaN or infinite, so the state that was saved before is kept.")
    return tensor


def optimizer_state(updater: Updater, names: Iterable[str]) -> tuple[Weights, dict[str, Any]]:
    """The tensors, and the rest as JSON. `names` are those of the updater's parameters."""
    named = dict(zip(names, updater.masters, strict=True))
    readers: dict[str, Callable[[], Tensor]] = {}
    entries: dict[str, Entry] = {}
    plain: dict[str, dict[str, Any]] = {}
    for name, parameter in named.items():
        split = _own_tensors(updater, name, parameter)
        kept = updater.state_of(parameter) if updater.kind.is_listed else {}
        plain[name] = {key: value for key, value in kept.items() if not isinstance(value, Tensor)}
        for key, value in ((f"optimizer/{name}/{key}", kept[key]) for key in kept if key not in plain[name]):
            if _is_split(updater, parameter, value):
                split[key] = value
            else:
                entries[key] = Entry(tuple(value.shape), value.dtype)
                readers[key] = value.detach
        for key, rows in split.items():
            entries[key] = Entry(tuple(parameter.shape), rows.dtype)
            readers[key] = partial(_whole, key, rows, parameter)
    counters: dict[str, Any] = {"updates": updater.updates}
    if updater.kind.is_listed:
        counters["groups"] = updater.group_counters()
        counters["parameters"] = {name: values for name, values in plain.items() if values}
    else:
        tensors, counters["snapshot"] = take_snapshot(updater, {p: name for name, p in named.items()})
        for key, tensor in tensors.items():
            entries[key] = Entry(tuple(tensor.shape), tensor.dtype)
            readers[key] = tensor.detach
    return Weights("The training state", entries, lambda key: readers[key]()), counters


def load_optimizer_state(updater: Updater, names: Iterable[str], stored: Weights, counters: Mapping[str, Any]) -> None:
    named = dict(zip(names, updater.masters, strict=True))
    for name, parameter in named.items():
        for key, rows in _own_tensors(updater, name, parameter).items():
            if stored.entries[key] != (tuple(parameter.shape), rows.dtype):
                raise ValueError(key)
            rows.copy_(own_rows(stored.read(key), parameter))
    if updater.kind.is_listed:
        _load_flat_state(updater, named, stored, counters)
    else:
        restore_snapshot(updater, {p: name for name, p in named.items()}, stored.read, counters["snapshot"])
    updater.updates = counters["updates"]


def _load_flat_state(
    updater: Updater, named: Mapping[str, nn.Parameter], stored: Weights, counters: Mapping[str, Any]
) -> None:
    counts_on_cpu = not (updater.is_fused or updater.chunks[0][0].defaults.get("capturable"))
    for name, parameter in named.items():
        updater.state_of(parameter).update(counters["parameters"].get(name, {}))
    for key in stored.entries:
        if key.startswith("optimizer/"):
            _, name, part = key.split("/")
            parameter = named[name]
            tensor = stored.read(key)
            tensor = own_rows(tensor, parameter).clone() if _is_split(updater, parameter, tensor) else tensor
            updater.state_of(parameter)[part] = (
                tensor if counts_on_cpu and part == "step" else tensor.to(parameter.device)
            )
    updater.set_group_counters(counters["groups"])
