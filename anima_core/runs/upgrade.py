"""Reading what earlier releases stored. `jobs/upgrade.py` resumes their runs as they were started."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.callbacks import ignore
from ..base.errors import AnimaError
from ..base.hashing import key_of
from ..base.toml_file import read_toml
from ..weights.metadata import (
    BOUNDARY_KEY,
    MAX_TIMESTEP_KEY,
    MIN_TIMESTEP_KEY,
    PLANNED_KEY,
    RUN_ID_KEY,
    RUN_KEY,
    SLIDER_KEY,
    TRIGGER_KEY,
    TRIGGERS_KEY,
    recipe_in,
    tag_counts,
    trigger_words,
)
from ..weights.tensor_file import SUFFIX
from .files import STATE_SUFFIX, metadata_of, steps_in, weight_files
from .log import LOG_SUFFIX

if TYPE_CHECKING:
    from .record import RunRecord

_RENAMED = {"is_away": "is_exported", "pictures": "dataset_hash"}
_FROM_THE_RECIPE = {
    "min_timestep": MIN_TIMESTEP_KEY,
    "max_timestep": MAX_TIMESTEP_KEY,
    "setting experts boundary": BOUNDARY_KEY,
}


def upgraded_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the fields of a stored record or validation state."""
    return {_RENAMED.get(name, name): value for name, value in values.items()}


def earlier_names(name: str) -> list[str]:
    """The first release kept a typed `.safetensors` as part of a run's name."""
    return [name + SUFFIX]


def run_id_in(metadata: Mapping[str, str], result: Path) -> str | None:
    """The first release's files have no run id, so it follows from their name and identity."""
    if RUN_ID_KEY in metadata:
        return metadata[RUN_ID_KEY]
    return key_of(result.stem, metadata[RUN_KEY]) if RUN_KEY in metadata else None


def recovered_fields(result: Path) -> dict[str, Any] | None:
    """Rebuild the record of a run that has none, from its weights, log and run file."""
    files = {path: metadata_of(path) for path in weight_files(result)}
    first = next((metadata for metadata in files.values() if RUN_KEY in metadata), {})
    if not first and not result.with_suffix(LOG_SUFFIX).exists():
        return None
    run_id = run_id_in(first, result) or key_of(result.stem)
    own = {path: metadata for path, metadata in files.items() if run_id_in(metadata, result) == run_id}
    written: Mapping[str, Any] = {}
    with suppress(AnimaError):
        written = read_toml(result.with_suffix(".run.toml"), ignore)
    ended = own.get(result, {})
    steps = None if "max_train_epochs" in written else written.get("max_train_steps")
    plans = [steps_in(ended, PLANNED_KEY), steps_in(ended), steps if type(steps) is int else 0]
    plans += [steps_in(metadata, "ss_max_train_steps") for metadata in own.values()]
    planned = next(filter(None, plans), 0)
    is_finished = bool(ended) or 0 < planned <= steps_in(own.get(result.with_suffix(STATE_SUFFIX), {}))
    return {
        "id": run_id,
        "name": str(written.get("output_name", "")),
        "identity": first.get(RUN_KEY, ""),
        "recipe": recipe_in(first),
        "planned_steps": planned,
        "status": "finished" if is_finished else "stopped",
    }


def guessed_parent(record: RunRecord, earlier: Iterable[RunRecord]) -> RunRecord | None:
    """A run without a stored record extends the furthest earlier run of the same identity."""
    reached = record.last_step()
    same = [other for other in earlier if other.identity == record.identity and other.last_step() <= reached]
    return max(same, key=lambda other: other.last_step(), default=None)


def _triggers_by_folder(metadata: Mapping[str, str]) -> list[str]:
    """Group the trigger phrase's words: those that all captions of a folder have belong together."""
    words = trigger_words([metadata.get(TRIGGER_KEY, "")])
    groups = []
    for counts in tag_counts(metadata):
        most = max(counts.values(), default=0)
        shared = trigger_words(tag for tag, count in counts.items() if count == most)
        groups.append(", ".join(word for word in words if word in shared))
    return groups if set(trigger_words(groups)) == set(words) else [", ".join(words)]


def upgraded_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Add the entries that older files and other trainers' lack, from their recipe and their tags."""
    recipe = recipe_in(metadata)
    added = {key: recipe[name] for name, key in _FROM_THE_RECIPE.items() if name in recipe}
    added[TRIGGERS_KEY] = json.dumps(_triggers_by_folder(metadata))
    if any(f"setting slider {name}" in recipe for name in ("positive", "negative", "pairs")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            ends = [ast.literal_eval(recipe.get(f"setting slider {end}", "''")) for end in ("negative", "positive")]
            added[SLIDER_KEY] = json.dumps(ends)
    return added | dict(metadata)
