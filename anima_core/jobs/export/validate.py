"""Checking the files of a run that someone else may have written, before they get near a panel or a loader."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from ...base.errors import AnimaError, require
from ...base.files import atomic, require_file_name
from ...base.sizes import MAX_AREA
from ...data.sources.outputs import SHEET_SUFFIX
from ...runs.files import preview_files, weight_files
from ...runs.log import StepRecord, ValidationRecord, log_entries, samples_in
from ...runs.record import FAILED, FINISHED, PAUSED, STOPPED, RunRecord, record_of
from ...weights.metadata import RUN_ID_KEY
from ...weights.tensor_file import open_weights, write_weights

LeaveOut = Callable[[str, str], None]
"""Takes a file's name, and the reason."""
_MAX_COUNT = 10**12
_MAX_VALUE = 1e100
MAX_LOG_LINES = 1_000_000


def _is_sound(record: RunRecord) -> bool:
    lists = record.prompts.values()
    if not all(type(prompts) is list for prompts in lists) or any(len(step) > 12 for step in record.prompts):
        return False
    texts = *record.recipe.values(), *record.portable.values(), *(prompt for prompts in lists for prompt in prompts)
    counts = record.first_step, record.planned_steps, record.steps_per_epoch
    return all(type(text) is str for text in texts) and all(0 <= count < _MAX_COUNT for count in counts)


def _number(value: object) -> Any:
    return value if isinstance(value, int | float) and abs(value) < _MAX_VALUE and math.isfinite(value) else None


def _entries(log: Path) -> Iterator[dict[str, Any]]:
    for entry in log_entries(log):
        if 0 <= entry["step"] < _MAX_COUNT:
            kind = ValidationRecord if "validation_loss" in entry else StepRecord
            numbers = {name: _number(entry.get(name)) for name in kind._fields}
            samples = samples_in(entry)
            yield numbers | ({"samples": samples} if samples else {})


def _rewrite_log(log: Path) -> None:
    """Keep only its sound entries."""
    with log.open("rb") as file:
        is_too_long = any(islice(file, MAX_LOG_LINES, None))
    require(not is_too_long, f"{log.name} has over {MAX_LOG_LINES:,} lines, which is the limit for a run's log.")
    with atomic(log, overwrite=True) as file:
        file.writelines(f"{json.dumps(entry)}\n".encode() for entry in _entries(log))


def _weights_fault(path: Path, record: RunRecord) -> str:
    try:
        weights = open_weights(path)
    except AnimaError:
        return "cut off, or not a safetensors file"
    if not record.owns(path):
        return "not written by this run"
    if RUN_ID_KEY not in weights.metadata:  # an older file's id follows from its name, which may change
        write_weights(path, weights, {**weights.metadata, RUN_ID_KEY: record.id}, overwrite=record.owns)
    return ""


def _is_preview(path: Path) -> bool:
    if path.suffix == ".mp4":
        with path.open("rb") as file:
            return file.read(8)[4:] == b"ftyp"
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.verify()
            return math.prod(image.size) <= MAX_AREA
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def validate_run(result: Path, leave_out: LeaveOut) -> RunRecord:
    """Delete what is unsound among a run's unpacked copies, and return its record without what cannot be trusted.

    That is the workflow, which Resume would run, and the claim to any run file.
    """
    record = record_of(result)
    if not (record and record.id and (record.identity or record.is_waiting) and _is_sound(record)):
        raise AnimaError(f"The record of the run {result.stem} is missing or damaged. Copy the run again.")
    require_file_name("The run's name", record.name)
    _rewrite_log(record.log)
    require(record.log.stat().st_size > 0 or any(weight_files(result)), f"{result.stem} has no steps.")
    faults = {path: _weights_fault(path, record) for path in weight_files(result)}
    images = *(path for _, _, path in preview_files(result)), *filter(Path.exists, [result.with_suffix(SHEET_SUFFIX)])
    faults |= {path: "not a PNG or MP4 preview" for path in images if not _is_preview(path)}
    for path, fault in faults.items():
        if fault:
            leave_out(path.name, fault)
            path.unlink()
    status = record.status if record.status in (FINISHED, PAUSED, FAILED) else STOPPED
    return replace(record, origin={}, digests=[], saved_as="", status=status)
