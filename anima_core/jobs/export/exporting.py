"""Exporting a run as one zip, with its progress, this library and a script that trains it."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...base.callbacks import QUIET, Observer
from ...base.errors import AnimaError, amount_of, require
from ...base.files import atomic_files, numbered, sweep, write_bytes
from ...data.cache.building import CachedDataset
from ...data.sources.scan import scan
from ...interop.bundle import MODEL_FOLDERS, left_out_folders, write_bundle
from ...interop.run_file import read_run_file
from ...interop.wheel import write_wheel
from ...pipeline.model_files import ModelFiles
from ...pipeline.models import Models
from ...runs.files import metadata_of, steps_in
from ...runs.log import read_log
from ...runs.record import PAUSED, RunRecord, record_of, records_named
from ...training.checkpoints.output_paths import OutputPaths, find_output_paths
from ...training.checkpoints.portable import differences, file_hash, is_same_run, portable_identity
from ...training.checkpoints.results import form_of
from ...training.checks import require_patience_counts
from ...training.identity import Identity, identify
from ...training.loading import load_denoiser, with_boundary
from ...training.optim.kinds import KINDS
from ...training.run import Run
from ...training.schedule import Schedule
from ...training.settings import TRACKERS, TrainSettings
from ...weights.metadata import RUN_ID_KEY
from ...weights.tensor_file import SUFFIX, open_weights, write_weights
from ..caching import cache_for_run
from ..download import PUBLISHED
from ..evaluating import require_scorable
from .manifest import PUBLISHED_SOURCE, TOY_SOURCE, Manifest, ModelFile
from .packing import EXPORT_MARK, write_zip
from .script import SCRIPT, SCRIPT_NAME, instructions


@dataclass(frozen=True)
class Exported:
    folder: Path
    archive: Path
    record: RunRecord
    run: Run
    """With the paths of this machine."""
    advice: str


def _identity_here(models: Models, data: CachedDataset, settings: TrainSettings, observer: Observer) -> Identity:
    """The identity that training would have here. It matches no run if this device cannot train with these settings."""
    with suppress(AnimaError):
        denoiser, digest = load_denoiser(models, settings, observer, in_ram=True)
        return identify(digest, data, settings, denoiser.dtype)
    return Identity(uuid.uuid4().hex, {"precision": settings.memory.precision})


def _to_carry(paths: OutputPaths, total: int, observer: Observer) -> RunRecord | None:
    """The run that training would go on from. If there are others of its name, a note says why they stay."""
    if paths.state and not paths.ends_at and steps_in(metadata_of(paths.state)) < total:
        return record_of(paths.state.with_suffix(SUFFIX))
    if paths.is_finished or paths.state:
        observer.note("This run is finished here, so the export trains it anew. To extend it, raise its steps.")
    elif paths.why_new:
        observer.note(f"No progress is taken along: {paths.why_new}.")
    return None


def _seeded(record: RunRecord, earlier: RunRecord | None, observer: Observer) -> RunRecord:
    """Save the exported run's record. It is a run of its own, so that it never replaces the earlier one's files."""
    if earlier:
        state = open_weights(earlier.state)
        record = replace(record, parent=earlier.id, first_step=steps_in(state.metadata), recipe=earlier.recipe)
        record.revision = earlier.revision
        write_weights(record.state, state, {**state.metadata, RUN_ID_KEY: record.id}, observer, overwrite=False)
        entries = (entry for entry in read_log(earlier.log) if entry["step"] <= record.first_step)
        write_bytes(record.log, "".join(f"{json.dumps(entry)}\n" for entry in entries).encode(), overwrite=False)
    record.save()
    return record


def _require_resumable(run_file: Path, record: RunRecord, files: ModelFiles, data: CachedDataset | None) -> None:
    """Read the export as the other machine will, so that it fails here and not there. `data` stands in for its own."""
    run = read_run_file(run_file, lambda note: None)
    there = portable_identity(files, data.dataset if data else scan(run.sources), run.caching, run.settings)
    require(
        is_same_run(there, record.portable),
        f"The exported run could not resume from step {record.first_step}, because in its run file "
        f"{differences(there, record.portable)}. Export it under another name to train it from the beginning.",
    )


def _models(files: ModelFiles, toys: Sequence[Path], observer: Observer) -> Iterator[ModelFile]:
    sources = {file.sha256: PUBLISHED_SOURCE for file in PUBLISHED} | {file_hash(toy): TOY_SOURCE for toy in toys}
    for name, kind in MODEL_FOLDERS.items():
        if path := getattr(files, name):
            for file in sorted(filter(Path.is_file, path.rglob("[!.]*"))) if path.is_dir() else [path]:
                digest = file_hash(file, observer)
                place = f"models/{kind}/{file.relative_to(path.parent).as_posix()}"
                yield ModelFile(path=place, size=file.stat().st_size, sha256=digest, source=sources.get(digest, ""))


def _add_script(folder: Path, manifest: Manifest, settings: TrainSettings, left_out: list[str]) -> None:
    packages = [KINDS[settings.optimizer.kind].package, *TRACKERS[settings.tracking.trackers]]
    texts = {
        "requirements.txt": "\n".join([f"./{write_wheel(folder).name}", *packages, ""]),
        SCRIPT_NAME: SCRIPT,
        "README.txt": instructions(manifest, left_out),
    }
    for name, text in texts.items():
        write_bytes(folder / name, text.encode(errors="replace"), overwrite=False)
    with suppress(OSError):  # some disks have no permissions
        (folder / SCRIPT_NAME).chmod(0o755)
    manifest.write(folder)


def _advice(archive: Path, manifest: Manifest, total: int) -> str:
    own = ", ".join(model.described() for model in manifest.models if not model.source)
    lines = [
        f"It resumes from step {manifest.step} of {total}." if manifest.step else "",
        f"Unpack {archive.name} ({amount_of(archive.stat().st_size)}) on the other machine, and run sh {SCRIPT_NAME} "
        "there. That installs this version and runs anima train.",
        f"The script cannot fetch these files, so put them there yourself: {own}." if own else "",
        f"Then drop {manifest.results_name} on this canvas.",
    ]
    return "\n".join(filter(None, lines))


def _zip_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.zip")


def export_run(
    settings: TrainSettings,
    models: Models,
    data: CachedDataset,
    exports: Path,
    observer: Observer = QUIET,
    *,
    with_data: bool = True,
    toys: Sequence[Path] = (),
) -> Exported:
    """Write a new folder into `exports`, and its zip. `toys` are the model files that come with the library."""
    settings = with_boundary(settings, models, observer.note)
    require_patience_counts(settings)
    if settings.evaluation.in_training:
        require_scorable(models)
    with models.encoding():
        data = cache_for_run(data, settings, models, observer)
    files = models.files
    output = settings.output
    total = Schedule(data.dataset.items, settings).total_steps()
    exports = Path(os.path.abspath(exports))
    sweep(exports)
    names = numbered(exports, output.name, "")
    final = next(one for one in names if not os.path.lexists(one) and not os.path.lexists(_zip_of(one)))
    run = Run.on_cache(data, files, settings)
    with atomic_files(exports, last=_zip_of(final).name) as staged:
        folder = staged / final.name
        write_bundle(folder, run, data.dataset, with_data, observer, models.family)
        portable = portable_identity(files, data.dataset, data.settings, settings, 1, observer)
        earlier = None
        if records_named(output.folder, output.name):
            identity = _identity_here(models, data, settings, observer)
            paths = find_output_paths(output.folder, output.name, identity, form_of(output), total, portable)
            earlier = _to_carry(paths, total, observer)
        record = RunRecord(folder / "output" / f"{output.name}{SUFFIX}", uuid.uuid4().hex, output.name, "")
        record = replace(record, planned_steps=total, status=PAUSED, portable=dict(portable), is_exported=True)
        record = _seeded(record, earlier, observer)
        manifest = Manifest(name=output.name, step=record.first_step, models=list(_models(files, toys, observer)))
        if earlier:
            _require_resumable(folder / manifest.run_file, record, files, None if with_data else data)
        _add_script(folder, manifest, settings, [] if with_data else left_out_folders(run.sources))
        members = {path.relative_to(staged).as_posix(): path for path in sorted(folder.rglob("*"))}
        write_zip(_zip_of(folder), members, EXPORT_MARK, observer)
    record = replace(record, result=final / record.result.relative_to(folder))
    return Exported(final, _zip_of(final), record, run, _advice(_zip_of(final), manifest, total))
