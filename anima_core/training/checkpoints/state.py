"""Training state: all that a run needs to go on as if it had never stopped.

The schedule, the data's order and every random draw follow from the seed and the step, so the step stands for them.
Tensors are stored whole and by name, so the number of processes may change.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...base.errors import AnimaError, require
from ...base.files import Proof
from ...weights.lazy import Entry, Weights
from ...weights.metadata import STEPS_KEY
from ...weights.tensor_file import open_weights, write_weights
from ..distributed.context import DistributedContext
from ..distributed.shards import gathered, is_sharded, local, own_rows
from ..optim.step import Stepper

FORMAT_KEY, FORMAT_VERSION = "anima_state", "1"
_COUNTERS_KEY = "anima_counters"

Named = Mapping[str, nn.Parameter]


@dataclass
class TrainingState:
    """How validation has gone so far."""

    pictures: str = ""
    """A hash of what was validated, since losses of other images cannot be compared."""
    last_step: int = -1
    last_loss: float | None = None
    best_step: int = 0
    best_loss: float | None = None
    best_file: str = ""


def _own_tensors(stepper: Stepper, name: str, parameter: nn.Parameter) -> dict[str, Tensor]:
    """This process's rows of all but the optimizer's, in their own memory."""
    updater = stepper.updater
    parts = {
        "weights": local(parameter),
        "remainder": updater.masters[parameter].remainder,
        "average": updater.averages.get(parameter),
    }
    return {f"{part}/{name}": tensor for part, tensor in parts.items() if tensor is not None}


def _is_split(stepper: Stepper, parameter: nn.Parameter, tensor: Tensor) -> bool:
    """Whether one of the optimizer's tensors has only this process's rows."""
    return is_sharded(parameter) and not stepper.updater.masters[parameter].whole and tensor.ndim > 0


def _whole(key: str, rows: Tensor, like: nn.Parameter) -> Tensor:
    """Only the weights are checked, since an optimizer that is not finite soon makes them so."""
    if rows.dtype == torch.int16 and is_sharded(like):  # no backend sends this type
        return gathered(rows.int(), like).short()
    tensor = gathered(rows, like)
    is_sound = not key.startswith("weights/") or bool(tensor.isfinite().all())
    require(is_sound, f"{key} has become NaN or infinite, so the state that was saved before is kept.")
    return tensor


def save_state(
    path: Path,
    stepper: Stepper,
    named: Named,
    standing: TrainingState,
    marks: Mapping[str, str],
    team: DistributedContext,
    is_own: Proof,
) -> None:
    readers: dict[str, Callable[[], Tensor]] = {}
    entries: dict[str, Entry] = {}
    plain: dict[str, dict[str, Any]] = {}
    for name, parameter in named.items():
        split, kept = _own_tensors(stepper, name, parameter), stepper.updater.state_of(parameter)
        plain[name] = {key: value for key, value in kept.items() if not isinstance(value, Tensor)}
        for key, value in ((f"optimizer/{name}/{key}", kept[key]) for key in kept if key not in plain[name]):
            if _is_split(stepper, parameter, value):
                split[key] = value
            else:
                entries[key], readers[key] = Entry(tuple(value.shape), value.dtype), value.detach
        for key, rows in split.items():
            entries[key], readers[key] = (
                Entry(tuple(parameter.shape), rows.dtype),
                partial(_whole, key, rows, parameter),
            )
    counters = {
        "updates": stepper.updater.updates,
        "loss_scale": [stepper.scale, stepper.steps_at_scale],
        "groups": stepper.updater.group_counters(),
        "parameters": {name: values for name, values in plain.items() if values},
        "validation": asdict(standing),
    }
    metadata = {**marks, FORMAT_KEY: FORMAT_VERSION, STEPS_KEY: str(stepper.steps), _COUNTERS_KEY: json.dumps(counters)}
    weights = Weights(path.name, entries, lambda key: readers[key]())
    team.write(weights, lambda whole: write_weights(path, whole, metadata, overwrite=is_own))


def _restore(stored: Weights, stepper: Stepper, named: Named) -> TrainingState:
    counters, updater = json.loads(stored.metadata[_COUNTERS_KEY]), stepper.updater
    for name, parameter in named.items():
        for key, rows in _own_tensors(stepper, name, parameter).items():
            if stored.entries[key] != (tuple(parameter.shape), rows.dtype):
                raise ValueError(key)
            rows.copy_(own_rows(stored.read(key), parameter))
        updater.state_of(parameter).update(counters["parameters"].get(name, {}))
    for key in stored.entries:
        if key.startswith("optimizer/"):
            _, name, part = key.split("/")
            parameter, tensor = named[name], stored.read(key)
            tensor = own_rows(tensor, parameter).clone() if _is_split(stepper, parameter, tensor) else tensor
            counts_on_cpu = part == "step" and not updater.is_fused
            updater.state_of(parameter)[part] = tensor if counts_on_cpu else tensor.to(parameter.device)
    updater.set_group_counters(counters["groups"])
    updater.updates, stepper.steps = counters["updates"], int(stored.metadata[STEPS_KEY])
    stepper.scale, stepper.steps_at_scale = counters["loss_scale"]
    return TrainingState(**counters["validation"])


def load_state(path: Path, stepper: Stepper, named: Named) -> TrainingState:
    stored = stepper.team.broadcast_weights(lambda: open_weights(path))
    version = stored.metadata.get(FORMAT_KEY)
    require(
        version == FORMAT_VERSION, f"{path} is training state of version {version}, which needs a newer Anima Nodes."
    )
    try:
        return _restore(stored, stepper, named)
    except (KeyError, ValueError, TypeError) as error:
        raise AnimaError(f"{path} is damaged, at {error}. Delete it to start this run anew.") from error
