"""Describes an adapter file, as JSON or as text."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any

from ...base.errors import some_of
from ...families.contract import Family
from ...weights.metadata import DEPTH_KEY, TAGS_KEY, VALIDATION_KEY
from .files import low_rank_part
from .keys import KEY_STYLES, AdapterFile
from .updates import Dense, DoRAWeights, kind_of

ROW_DORA_WARNING = (
    "It is a DoRA over rows, which ComfyUI's stock loader scales wrongly. "
    "Apply Anima LoRA and merging give the trained result."
)
PASSED_OVER = "ComfyUI samples without the changes to {}. A merged checkpoint has them."
_SHOWN = {
    "modelspec.title": "Title",
    "modelspec.trigger_phrase": "Trigger",
    "modelspec.author": "Author",
    "modelspec.date": "Date",
    "ss_sd_model_name": "Base model",
    "ss_steps": "Steps",
    "ss_epoch": "Epoch",
    "ss_resolution": "Resolution",
    "ss_num_train_images": "Images per epoch",
    "ss_learning_rate": "Learning rate",
    "ss_optimizer": "Optimizer",
    VALIDATION_KEY: "Validation loss",
}


def has_row_dora(file: AdapterFile) -> bool:
    return any(isinstance(u, DoRAWeights) and u.by_rows for u in (*file.layers.values(), *file.text_layers.values()))


def warnings_about(file: AdapterFile, family: Family[Any]) -> list[str]:
    """List what to know before using a file, or one converted from it."""
    dense = (path for path, update in file.layers.items() if isinstance(update, Dense) and len(update.shape) > 2)
    bare = [path for path in dense if family.group_of(path) == "modulation"]
    return [
        *file.notes,
        *([ROW_DORA_WARNING] if has_row_dora(file) else []),
        *([PASSED_OVER.format(some_of(bare, 1))] if bare else []),
    ]


def _ranges(numbers: Iterable[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _tags(file: AdapterFile) -> list[str]:
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        folders = json.loads(file.metadata.get(TAGS_KEY, "{}")).values()
        return [tag.strip() for tag, _ in sum(map(Counter, folders), Counter[str]()).most_common(15)]
    return []


def adapter_facts(file: AdapterFile, family: Family[Any]) -> dict[str, Any]:
    updates = [*file.layers.values(), *file.text_layers.values()]
    parts = [part for update in updates if (part := low_rank_part(update)) is not None]
    energy: dict[int, float] = defaultdict(float)
    for path, update in file.layers.items():
        if (block := family.block_of(path)) is not None and (part := low_rank_part(update)) is not None:
            energy[block] += float(part.norm()) ** 2
    return {
        "name": file.name,
        "kinds": sorted({kind_of(update) for update in updates}),
        "styles": list(file.styles),
        "comfyui_loads_it": set(file.styles) <= set(KEY_STYLES) and not file.scaled_by,
        "made_for_blocks": family.adapter_depth(list(file.layers), file.metadata, 0),
        "layers": dict(Counter([*map(family.group_of, file.layers), *(["text_encoder"] * len(file.text_layers))])),
        "ranks": sorted({part.rank for part in parts}),
        "scales": sorted({round(part.scale, 6) for part in parts}),
        "scaled_by": file.scaled_by or None,
        "warnings": warnings_about(file, family),
        "block_norms": {block: math.sqrt(energy[block]) for block in sorted(energy)},
        "metadata": dict(file.metadata),
    }


def adapter_report(file: AdapterFile, family: Family[Any]) -> str:
    facts = adapter_facts(file, family)
    norms = facts["block_norms"]
    ignored = "its scale" if set(file.styles) <= set(KEY_STYLES) else "keys like these"
    lines = [
        f"{file.name}: {' and '.join(facts['kinds'])}.",
        f"Keys: {', '.join(file.styles)}. ComfyUI's stock loader "
        + ("applies it." if facts["comfyui_loads_it"] else f"ignores {ignored}, so convert it first."),
        "Layers: " + ", ".join(f"{count} {group}" for group, count in facts["layers"].items()) + ".",
    ]
    if facts["ranks"]:
        lines.append(f"Rank: {some_of(facts['ranks'], 8)}. Scale: {some_of(f'{s:g}' for s in facts['scales'])}.")
    if file.scaled_by:
        lines.append(f"The scale comes from {file.scaled_by}.")
    if norms:
        evidence = "its metadata" if DEPTH_KEY in file.metadata else "its highest block"
        lines.append(
            f"Blocks: {_ranges(norms)}. By {evidence}, it is for a model of {facts['made_for_blocks']} blocks."
        )
        lines.append("Size of the change, by block: " + ", ".join(f"{b}: {norm:.3g}" for b, norm in norms.items()))
        lines += ["Warning: it changes no block, since its weights are zero."] if not any(norms.values()) else []
    lines += [f"Warning: {warning}" for warning in facts["warnings"]]
    lines += [f"{label}: {file.metadata[key][:200]}" for key, label in _SHOWN.items() if file.metadata.get(key)]
    if tags := _tags(file):
        lines.append("Commonest tags: " + ", ".join(tag[:40] for tag in tags))
    return "\n".join(lines)
