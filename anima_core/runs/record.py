"""A run's record, `<result>.run.json`: which run it is, how far it is meant to go, and which files are its own."""

from __future__ import annotations

import glob
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from itertools import chain, count
from pathlib import Path
from typing import Any

from ..base.errors import AnimaError, Cancelled
from ..base.files import may_write, write_bytes
from ..weights.tensor_file import SUFFIX
from . import upgrade
from .files import STATE_SUFFIX, metadata_of, steps_in
from .log import LOG_SUFFIX, log_entries

RECORD_SUFFIX = ".run.json"
FORMAT_KEY = "anima_run_record"
FORMAT_VERSION = 1
REVISION = 2
"""Counts the changes in how equal settings are trained. `jobs/upgrade.py` resumes the runs of an earlier one."""
TRAINING, FINISHED, PAUSED, STOPPED, FAILED = "training", "finished", "paused", "stopped", "failed"


@dataclass
class RunRecord:
    result: Path
    """Where the result is meant to be. It follows from the record's own name, and is not stored."""
    id: str
    name: str
    """As the user gave it. The result's may have a number after it."""
    identity: str
    recipe: dict[str, str] = field(default_factory=dict)
    parent: str = ""
    """The id of the run whose state it started from."""
    first_step: int = 0
    planned_steps: int = 0
    steps_per_epoch: int = 0
    status: str = TRAINING
    """A run that was killed stays at `TRAINING`."""
    saved_as: str = ""
    """The result's file name, if another file had taken its own."""
    digests: list[str] = field(default_factory=list)
    """Hashes of the run files that it has written. Those hold no mark, because users copy and edit them."""
    prompts: dict[str, list[str]] = field(default_factory=dict)
    """The previews' prompts, by the step from which they were used."""
    origin: dict[str, Any] = field(default_factory=dict)
    """What its caller needs to start it again, such as a workflow."""
    portable: dict[str, str] = field(default_factory=dict)
    """The portable identity of a run that has been exported."""
    is_exported: bool = False
    """It is in an exported folder, from which it will be brought back."""
    images: int = 0
    """The dataset's number of files, for saying what has changed."""
    revision: int = 1
    """The `REVISION` that it, or the run that it extends, was started under."""

    @property
    def is_waiting(self) -> bool:
        """It has been exported and not started since, so it has only its portable identity."""
        return self.is_exported and not self.identity

    @property
    def is_finished(self) -> bool:
        """True also if it was killed after saving its result, or if that has been moved away."""
        return self.status == FINISHED or self.owns(self.saved)

    @property
    def path(self) -> Path:
        return self.result.with_suffix(RECORD_SUFFIX)

    @property
    def state(self) -> Path:
        return self.result.with_suffix(STATE_SUFFIX)

    @property
    def log(self) -> Path:
        return self.result.with_suffix(LOG_SUFFIX)

    @property
    def saved(self) -> Path:
        return self.result.with_name(self.saved_as or self.result.name)

    def own_metadata(self, path: Path) -> Mapping[str, str]:
        """A file's metadata, or nothing unless it holds this run's weights or state."""
        metadata = metadata_of(path)
        return metadata if upgrade.run_id_in(metadata, self.result) == self.id else {}

    def owns(self, path: Path) -> bool:
        return bool(self.own_metadata(path))

    def last_step(self) -> int:
        """The highest step in its log, state or result."""
        logged = (entry["step"] for entry in log_entries(self.log))
        return max(*(steps_in(self.own_metadata(path)) for path in (self.state, self.saved)), *logged)

    def resumes_at(self) -> int:
        return steps_in(self.own_metadata(self.state)) or self.first_step

    def prompts_at(self, step: int) -> list[str]:
        return next((own for first, own in reversed(self.prompts.items()) if int(first) <= step), [])

    def set_prompts(self, prompts: list[str], first_step: int) -> None:
        if prompts != self.prompts_at(first_step) or any(int(first) > first_step for first in self.prompts):
            earlier = {first: own for first, own in self.prompts.items() if int(first) < first_step}
            self.prompts = earlier | {str(first_step): prompts}
            self.save()

    def is_own_record(self, path: Path) -> bool:
        stored = _stored(path)
        return stored is not None and stored.id == self.id

    def save(self) -> None:
        values = {name: value for name, value in asdict(self).items() if name != "result"}
        text = json.dumps({FORMAT_KEY: FORMAT_VERSION, **values})
        write_bytes(self.path, text.encode(), overwrite=self.is_own_record)

    def write_text(self, path: Path, data: bytes) -> Path:
        """Write a run file. If the user's own file has the name, `a.run.toml` becomes `a.run.2.toml`."""
        if (digest := _digest(data)) not in self.digests:
            self.digests.append(digest)
            self.save()

        def is_own(path: Path) -> bool:
            return _digest(path.read_bytes()) in self.digests

        others = (path.with_suffix(f".{number}{path.suffix}") for number in count(2))
        target = next(one for one in chain([path], others) if may_write(one, is_own))
        write_bytes(target, data, overwrite=is_own)
        return target

    def own_text(self, path: Path) -> Path | None:
        """Find a run file that is still as `write_text` left it. Without digests, the name has to do."""
        for one in (path, *(path.with_suffix(f".{number}{path.suffix}") for number in range(2, 10))):
            if one.is_file() and (not self.digests or _digest(one.read_bytes()) in self.digests):
                return one
        return None

    @contextmanager
    def keeping_status(self) -> Iterator[None]:
        """Saves how the run ended. Until then the record may be saved at any time, so its status stays."""
        outcome = STOPPED
        try:
            yield
            outcome = FINISHED
        except Exception as error:
            outcome = PAUSED if isinstance(error, Cancelled) else FAILED
            raise
        finally:
            self.status = outcome
            with suppress(AnimaError):  # the disk is full, which has been said
                self.save()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def name_lock(folder: Path, name: str) -> Path:
    """It is held while a run of this name trains."""
    return folder / f".{name}.lock"


def number_of(stem: str, name: str) -> int:
    """1 for `name`, 2 for `name_2` and so on. 0 if no run of that name could have it."""
    match = re.fullmatch(rf"{re.escape(name)}(?:_([1-9][0-9]{{0,5}}))?", stem)
    return int(match[1] or 1) if match else 0


def _stored(path: Path) -> RunRecord | None:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        values = upgrade.upgraded_fields(json.loads(path.read_bytes()))
        usual = RunRecord(path.with_name(path.name.removesuffix(RECORD_SUFFIX) + SUFFIX), "", "", "")
        known = {f.name: values[f.name] for f in fields(usual)[1:] if f.name in values}
        is_sound = all(type(value) is type(getattr(usual, name)) for name, value in known.items())
        if values[FORMAT_KEY] == FORMAT_VERSION and is_sound:
            record = RunRecord(usual.result, **known)
            return record if record.saved.name and all(map(str.isdecimal, record.prompts)) else None
    return None


def record_of(result: Path) -> RunRecord | None:
    record = _stored(result.with_suffix(RECORD_SUFFIX))
    if not record and (recovered := upgrade.recovered_fields(result)):
        record = RunRecord(result, **recovered)
    if record and not number_of(result.stem, record.name):  # its files were renamed
        record.name = result.stem
    return record


def _records_named(folder: Path, name: str) -> list[RunRecord]:
    suffixes = RECORD_SUFFIX, LOG_SUFFIX, STATE_SUFFIX, SUFFIX
    names = [path.name for path in folder.glob(f"{glob.escape(name)}*.*")]
    stems = {name.removesuffix(suffix) for name in names for suffix in suffixes if name.endswith(suffix)}
    possible = sorted((number, stem) for stem in stems if (number := number_of(stem, name)))
    records = (record_of(folder / f"{stem}{SUFFIX}") for _, stem in possible)
    return [record for record in records if record and record.name == name]


def records_named(folder: Path, name: str) -> list[RunRecord]:
    """The runs that were started under this name, in the order of their numbers."""
    return [record for one in (*upgrade.earlier_names(name), name) for record in _records_named(folder, one)]


def ancestors_of(record: RunRecord) -> list[RunRecord]:
    """The runs that this one extends, nearest first."""
    if not record.parent and (record.is_own_record(record.path) or not record.identity):
        return []
    others = {other.id: other for other in records_named(record.result.parent, record.name) if other.id != record.id}
    chain = [record]
    while parent := _parent_among(chain[-1], others):
        chain.append(others.pop(parent.id))
    return chain[1:]


def _parent_among(record: RunRecord, others: Mapping[str, RunRecord]) -> RunRecord | None:
    if record.parent or record.is_own_record(record.path):
        return others.get(record.parent)
    own = number_of(record.result.stem, record.name)
    return upgrade.guessed_parent(record, (o for o in others.values() if number_of(o.result.stem, o.name) < own))
