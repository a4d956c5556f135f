"""The job behind `anima check`. Checking a folder does not wait for PyTorch to import."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..base.callbacks import QUIET, Observer
from ..base.errors import require
from ..base.files import require_replaceable, write_bytes
from ..base.keys import note_idle
from ..base.marks import SHEET, marked
from ..base.notes import Kind, as_note
from ..base.paths import user_cache_folder
from ..base.values import integer, parsed
from ..data.media.clips import USUAL_FRAMES, ClipSettings
from ..data.media.images import png_bytes
from ..data.sources.dataset_keys import DATASET_KEYS
from ..data.sources.scan import scan
from ..data.sources.sheet import MAX_IMAGES, contact_sheet
from ..interop.dataset_file import is_run_file, read_dataset
from .curating import review
from .datasets import path_as_typed


def _dataset_defaults(flags: Mapping[str, object], observer: Observer) -> dict[str, object]:
    """Keep the flags that concern a dataset. Unknown ones stay too, and are reported with its problems."""
    given = {"num_repeats" if key == "dataset_repeats" else key: value for key, value in flags.items()}
    given.pop("train_batch_size", None)
    if others := given.keys() - DATASET_KEYS.known:
        from ..interop.run_keys import RUN_KEYS

        others &= RUN_KEYS.known
        note_idle({"only the dataset is checked, since no run file is named": sorted(others)}, observer.note)
    return {key: value for key, value in given.items() if key not in others}


def check_dataset(
    typed_path: str | None,
    flags: Mapping[str, object],
    batch_size: int | None,
    sheet: Path | None,
    sheet_images: int,
    in_json: bool,
    observer: Observer = QUIET,
    kind: str = "",
) -> Iterator[str]:
    """Yield the report on a folder, dataset file or run file, and then draw the contact sheet.

    The report comes before the error for an empty dataset, because its JSON lists why each file was skipped. `flags`
    override a run file's keys, and stand for what a folder or dataset file leaves out.
    """
    require(batch_size is None or batch_size > 0, "--batch-size must be at least 1.")
    require(0 < sheet_images <= MAX_IMAGES, f"--sheet-pictures must be from 1 to {MAX_IMAGES}.")
    require(not sheet or sheet.suffix.lower() == ".png", f"--sheet must name a .png file, not {sheet}.")
    path = typed_path and path_as_typed(typed_path)
    encoder = None
    if not path or is_run_file(path):
        from .launching import read_run

        run = read_run(path or None, flags, observer.note)
        for message in run.settings.optimizer.notes():
            observer.note(message)
        sources = run.sources
        encoder = run.settings.evaluation.encoder
        cache_folder = run.cache_folder
        batch_size = batch_size or run.settings.batch_size
        accumulation = run.settings.accumulation
    else:
        flags = dict(flags)
        if kind and (named := flags.pop("evaluation_encoder", None)):
            encoder = Path(str(named))
        defaults = _dataset_defaults(flags, observer)
        batch_size = batch_size or parsed("train_batch_size", flags.get("train_batch_size", 0), integer) or None
        sources = tuple(read_dataset(path, observer.note, defaults))
        cache_folder = user_cache_folder()
        accumulation = 1
    if sheet:
        for folder in (source.folder.resolve() for source in sources if source.subfolders):
            require(folder not in sheet.resolve().parents, f"--sheet is inside {folder}, so it would be trained.")
        require_replaceable(sheet, marked(SHEET))
    dataset = scan(sources, observer, cache_folder)
    has_videos = any(as_note(problem.message).kind is Kind.SKIPPED_VIDEO for problem in dataset.problems)
    if not dataset.items and path and os.path.isdir(path) and has_videos:
        observer.note(f"The folder has only videos, which are shown as clips of {USUAL_FRAMES} frames. See --frames.")
        dataset = scan([replace(one, clips=ClipSettings((USUAL_FRAMES,))) for one in sources], observer, cache_folder)
    reviewed = review(dataset, kind, cache_folder, observer, encoder)
    if in_json:
        yield json.dumps(reviewed.as_json(), indent=1)
    elif dataset.items:
        yield reviewed.report(batch_size, accumulation)
    dataset.require_items()
    if sheet:
        write_bytes(sheet, png_bytes(contact_sheet(dataset, sheet_images, observer), SHEET), overwrite=marked(SHEET))
