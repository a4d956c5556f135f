"""The training state's file, `<result>.state`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from ...base.errors import AnimaError, require
from ...base.files import sweep
from ...runs.record import RunRecord
from ...weights.lazy import Weights
from ...weights.metadata import RECIPE_KEY
from ...weights.tensor_file import open_weights, write_weights
from ..distributed.context import DistributedContext
from ..trainer import Trainer

FORMAT_KEY, FORMAT_VERSION = "anima_state", "1"


def save_state(record: RunRecord, state: Weights, marks: Mapping[str, str], distributed: DistributedContext) -> None:
    def write(whole: Weights) -> None:
        sweep(record.state.parent)
        write_weights(
            record.state, whole, {**marks, FORMAT_KEY: FORMAT_VERSION, **state.metadata}, overwrite=record.owns
        )

    distributed.write(state, write)


def _was_fp16(metadata: Mapping[str, str]) -> bool | None:
    return json.loads(metadata[RECIPE_KEY])["precision"] == "float16" if RECIPE_KEY in metadata else None


def load_state(path: Path, trainer: Trainer) -> None:
    stored = trainer.distributed.broadcast_weights(lambda: open_weights(path))
    version = stored.metadata.get(FORMAT_KEY)
    require(
        version == FORMAT_VERSION, f"{path} is training state of version {version}, which needs a newer Anima Nodes."
    )
    try:
        scaler = trainer.scaler.state_dict()
        trainer.load_state_dict(stored)
        if _was_fp16(stored.metadata) not in (None, trainer.scaler.enabled):  # it comes from another kind of GPU
            trainer.scaler.load_state_dict(scaler)
    except (KeyError, ValueError, TypeError) as error:
        raise AnimaError(f"{path} is damaged, at {error}. Delete it to start this run anew.") from error
