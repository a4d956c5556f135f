"""The names of a run's files, which all follow from its result's, and their metadata."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..base.errors import AnimaError
from ..data.sources.outputs import PREVIEW_FOLDER, PREVIEW_NAME
from ..weights.metadata import STEPS_KEY
from ..weights.tensor_file import SUFFIX, open_weights

STATE_SUFFIX = ".state"
"""It is a safetensors file, under a name that ComfyUI's loaders do not list."""


def metadata_of(path: Path) -> Mapping[str, str]:
    try:
        return open_weights(path).metadata
    except AnimaError:
        return {}


def steps_in(metadata: Mapping[str, str], key: str = STEPS_KEY) -> int:
    written = metadata.get(key, "")
    return int(written) if re.fullmatch("[0-9]{1,12}", written) else 0


def checkpoint_path(result: Path, step: int) -> Path:
    return result.with_name(f"{result.stem}-step{step:06}{SUFFIX}")


def rescaled_path(result: Path, step: int, strength: float) -> Path:
    """For a checkpoint that is multiplied by a strength."""
    return result.with_name(f"{checkpoint_path(result, step).stem}-x{strength:g}{SUFFIX}")


def best_path(result: Path) -> Path:
    return result.with_name(f"{result.stem}-best{SUFFIX}")


def checkpoints_of(result: Path) -> dict[int, Path]:
    """A run's checkpoints by their steps, in order."""
    pattern = re.compile(re.escape(result.stem) + r"-step([0-9]{6,})")
    found = ((pattern.fullmatch(path.stem), path) for path in result.parent.glob(f"*-step*{SUFFIX}"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def weight_files(result: Path) -> Iterator[Path]:
    """A run's existing files with weights, those with the most reliable metadata first."""
    yield from filter(Path.exists, (result.with_suffix(STATE_SUFFIX), result))
    yield from reversed(checkpoints_of(result).values())
    yield from filter(Path.exists, [best_path(result)])


def preview_files(result: Path) -> Iterator[tuple[int, int, Path]]:
    """A run's previews, each with its step and its prompt's index."""
    for path in (result.parent / PREVIEW_FOLDER).glob("*-step*"):
        if (match := PREVIEW_NAME.fullmatch(path.name)) and match["run"] == result.stem:
            yield int(match["step"]), int(match["number"]) - 1, path
