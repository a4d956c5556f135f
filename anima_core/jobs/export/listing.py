"""Picking runs' files out of a folder or zip that has come back. Nothing else in it is ever opened."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...base.errors import AnimaError, amount_of, require
from ...base.files import require_file_name
from ...data.intake.archive import Incoming
from ...data.sources.folders import is_clutter
from ...data.sources.outputs import PREVIEW_FOLDER, PREVIEW_NAME
from ...evaluation.scoring.store import SCORES_SUFFIX
from ...runs.log import LOG_SUFFIX
from ...runs.record import RECORD_SUFFIX
from .manifest import MANIFEST_NAME

NOT_TRAINED = (
    "That is an exported run which has not been trained since. Unpack it on the other machine, run sh train.sh there, "
    "and drop the zip that this leaves."
)
MAX_RUNS = 100
_MAX_BYTES = {LOG_SUFFIX: 256_000_000, RECORD_SUFFIX: 32_000_000, SCORES_SUFFIX: 32_000_000}
_OWN = re.compile(
    r"(?P<run>.+?)(\.log\.jsonl|\.run\.json|\.scores\.(json|png)|\.state|(-step[0-9]{6,12}|-best)?\.safetensors)"
)
_RUN_FILE = re.compile(r".*\.(run|dataset|prompts)(\.[0-9]+)?\.(toml|json)")


@dataclass
class Listing:
    runs: dict[tuple[str, str], dict[str, Incoming]] = field(default_factory=dict)
    """By the run's folder and stem, its files by their paths from that folder."""
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Names by reason. Files that are nowhere near a run, such as its dataset, are not mentioned."""

    def files(self) -> list[Incoming]:
        return [file for files in self.runs.values() for file in files.values()]


def _is_safe(name: str) -> bool:
    *folders, last = name.split("/")
    try:
        require_file_name("", last)
    except AnimaError:
        return False
    return not any(part in ("", "..") or ":" in part for part in folders)


def _owners(name: str) -> list[tuple[str, str]]:
    """The runs that a file could belong to. A run may itself be called `a-best`."""
    folder, _, last = name.rpartition("/")
    above, _, inner = folder.rpartition("/")
    if inner == PREVIEW_FOLDER and (match := PREVIEW_NAME.fullmatch(last)):
        return [(above, match["run"])]
    match = _OWN.fullmatch(last)
    return [(folder, last.removesuffix(".safetensors")), (folder, match["run"])] if match else []


def list_runs(given: Sequence[Incoming], title: str) -> Listing:
    """Find the runs by their logs. `title` names the folder or zip in messages."""
    listing = Listing()
    files = []
    for file in given:
        if any(is_clutter(part) for part in file.name.split("/") if part != ".."):
            continue
        if _is_safe(file.name):
            files.append(file)
        else:
            listing.left_out["not a plain path inside the folder"].append(file.name)
    listing.runs = {_owners(f.name)[-1]: {} for f in files if f.name.endswith(LOG_SUFFIX) and _owners(f.name)}
    if not listing.runs:
        require(not any(file.name.rpartition("/")[2] == MANIFEST_NAME for file in files), NOT_TRAINED)
        raise AnimaError(
            f"{title} holds no training run of Anima Nodes, as it has no file NAME{LOG_SUFFIX}. A dataset goes on the "
            "Anima Dataset node, and a LoRA into models/loras."
        )
    require(len(listing.runs) <= MAX_RUNS, f"{title} holds {len(listing.runs)} runs, and the limit is {MAX_RUNS}.")
    near = {place for folder, _ in listing.runs for place in (folder, f"{folder}/{PREVIEW_FOLDER}".lstrip("/"))}
    for file in files:
        folder, _, last = file.name.rpartition("/")
        if owner := next((owner for owner in _owners(file.name) if owner in listing.runs), None):
            most = next((most for suffix, most in _MAX_BYTES.items() if last.endswith(suffix)), file.size)
            require(file.size <= most, f"{file.name} has {amount_of(file.size)}, more than any run writes there.")
            own = listing.runs[owner]
            inside = file.name.removeprefix(owner[0]).lstrip("/")
            require(own.setdefault(inside, file) is file, f"{title} holds {file.name} twice.")
        elif folder in near and not _RUN_FILE.fullmatch(last):
            listing.left_out["not a run's log, weights or preview"].append(file.name)
    return listing
