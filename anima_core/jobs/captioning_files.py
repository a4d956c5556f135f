"""The job behind `anima caption`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ..base.callbacks import QUIET, Observer
from ..base.errors import AnimaError, require
from ..base.hashing import key_of
from ..base.paths import user_cache_folder
from ..data.captioning.settings import Captioner, CaptionerSettings
from ..data.editing.history import Conflict, History
from ..data.sources.dataset import SKIPPED, Dataset, Source
from ..data.sources.folders import walk
from ..data.sources.scan import scan
from ..interop.dataset_file import read_dataset
from ..runtime.devices import pick_device
from ..runtime.memory import capped
from .captioners import DEFAULT_MODEL, load_captioner, model_folder
from .captioning import plan_captions, write_captions
from .datasets import path_as_typed


def _sources(typed: str | Path, observer: Observer) -> list[Source]:
    path = path_as_typed(str(typed))
    require(os.path.exists(path), f"There is no folder {path}.")
    return read_dataset(path, observer.note, {})


def _is_link(folder: Path) -> bool:
    """Also true of a junction on Windows."""
    return folder.resolve() != folder.parent.resolve() / folder.name


def _history(sources: Sequence[Source]) -> History:
    """A linked subfolder keeps a history of its own, so that no history has to name a file behind a link."""
    below = (folder for source in sources for folder, _ in walk(source.folder, subfolders=source.subfolders))
    return History([*(source.folder for source in sources), *filter(_is_link, below)])


def caption_folder(
    folder: str | Path,
    model: str | None = None,
    settings: CaptionerSettings | None = None,
    overwrite: bool = False,
    device: str = "auto",
    observer: Observer = QUIET,
) -> str:
    """Caption the images of a folder or a dataset file, and return the report. `model` is a hub name or a folder."""
    name = model or DEFAULT_MODEL
    chosen = settings or CaptionerSettings()
    where = pick_device(device)
    dataset = scan(_sources(folder, observer), observer, user_cache_folder())
    dataset.require_pictures()
    skipped = tuple(problem for problem in dataset.problems if problem.message.startswith(SKIPPED))
    for warning in Dataset(dataset.sources, (), skipped).warnings():
        observer.note(warning)
    history = _history(dataset.sources)
    plan = plan_captions(dataset, history, observer, key_of(name, asdict(chosen) | {"batch_size": 0}), overwrite)

    def load() -> Captioner:
        return load_captioner(model_folder(name, observer), chosen, where, observer)

    with capped(where):
        write_captions(plan, load, observer)
    is_replaced = any(write.before is not None for write in plan.written)
    return plan.report() + (
        "\nThe same command with --undo in place of --overwrite brings the old ones back." if is_replaced else ""
    )


def undo_edit(folder: str | Path, observer: Observer = QUIET) -> str:
    try:
        return f"Undone: {_history(_sources(folder, observer)).step(undo=True)}."
    except Conflict as conflict:
        raise AnimaError(f"Nothing was undone: {conflict} Move those away first, or undo in the editor.") from None
