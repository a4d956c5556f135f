"""Writing captions for a dataset's images. Each batch is saved at once, so a stopped job resumes by running again."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ..base.callbacks import Observer, stop_if_asked
from ..base.errors import AnimaError, require, some_of
from ..base.messages import joined, say
from ..base.threads import in_threads
from ..data.captioning.settings import Captioner
from ..data.editing.history import Conflict, History, Label, Write, content_of
from ..data.editing.places import own_caption, why_read_only
from ..data.media.rendering import render_small
from ..data.sources.dataset import Dataset, Item
from ..data.sources.finding import Found, Permit
from ..data.sources.scan import found_in
from ..runtime.memory import is_out_of_memory, release_frames

_LABEL = Label(say("captioning"))


class Task(NamedTuple):
    item: Item
    file: Path
    before: bytes | None


@dataclass
class Captioning:
    """What there is to caption in a dataset, and then what was written."""

    history: History
    job: str
    tasks: list[Task] = field(default_factory=list)
    splits: dict[Path, Write] = field(default_factory=dict)
    """The writes that first give each image its own copy of a shared caption that is to be replaced."""
    kept: int = 0
    written: list[Write] = field(default_factory=list)

    def report(self) -> str:
        kept = say("1 was there already") if self.kept == 1 else say("{count} were there already", count=self.kept)
        if not self.written:
            return say("No caption was written: {kept}.", kept=kept)
        shown = [f"  {one.path.name}: {(one.after or b'').decode().strip()}" for one in self.written[:3]]
        count = len(self.written)
        written = say("1 caption was written") if count == 1 else say("{count} captions were written", count=count)
        head = say("{written}, and {kept}.", written=written, kept=kept) if self.kept else written + "."
        return joined("\n", [head, *shown])


def _why_left_out(item: Item, found: Found) -> str:
    if item.clip:
        return say("videos")
    return say("regularisation images") if item.source.is_reg else why_read_only(item.source, found)


def plan_captions(
    dataset: Dataset,
    history: History,
    observer: Observer,
    job: str = "",
    overwrite: bool = False,
    cache: Path | None = None,
    permit: Permit | None = None,
) -> Captioning:
    """List the images without a caption file. `overwrite` adds the rest, but for what the same `job` has written."""
    plan = Captioning(history, job)
    items = {item.path: item for item in dataset.items}
    done = history.written_by(job) if overwrite else {}
    left_out = dict[str, list[str]]()
    for source, found in found_in(dataset.sources, cache, permit):
        if not (item := items.pop(found.path, None)):
            continue
        file, split = own_caption(source, found)
        why = _why_left_out(item, found)
        is_kept = bool(found.caption) and not overwrite
        if is_kept or (not why and file in done and done[file] == content_of(file)):
            plan.kept += 1
            why = "" if overwrite or item.caption != source.default_caption else say("images with an empty caption")
        elif not why:
            plan.splits |= {write.path: write for write in split}
            before = plan.splits[file].after if file in plan.splits else content_of(file)
            plan.tasks.append(Task(item, file, before))
        if why:
            left_out.setdefault(why, []).append(found.path.name)
    for why, names in left_out.items():
        observer.note(say("Not captioned are {why}: {names}.", why=why, names=some_of(names)))
    for task in plan.tasks:
        history.require_writable(task.file)
        require(
            os.access(task.file.parent, os.W_OK),
            say("Cannot write captions into {parent}: it is read-only.", parent=task.file.parent),
        )
    return plan


def _captioned(captioner: Captioner, tasks: Sequence[Task], observer: Observer) -> Iterator[list[tuple[Task, str]]]:
    def rendered(task: Task) -> tuple[Task, Image.Image]:
        return task, render_small(task.item, captioner.side)

    size = captioner.max_batch_size
    waiting = list[tuple[Task, Image.Image]]()
    images = in_threads(rendered, tasks)
    while waiting := [*waiting, *itertools.islice(images, max(size - len(waiting), 0))]:
        stop_if_asked(observer)
        try:
            captions = captioner.caption([image for _, image in waiting[:size]])
        except Exception as error:
            if not is_out_of_memory(error) or size == 1:
                raise
            release_frames(error)
            size = max(min(size, len(waiting)) // 2, 1)
            continue
        yield [(task, caption) for (task, _), caption in zip(waiting, captions, strict=False)]
        waiting = waiting[size:]


def write_captions(plan: Captioning, load: Callable[[], Captioner], observer: Observer) -> None:
    """Caption the planned images, as one edit that can be undone. The model is loaded only if there are any."""
    if not plan.tasks:
        return
    edit = plan.history.new_edit()
    done = 0
    empty = list[str]()
    try:
        captioner = load()
        plan.history.apply(_LABEL, list(plan.splits.values()), edit=edit)
        observer.progress(say("Captioning"), 0, len(plan.tasks))
        for batch in _captioned(captioner, plan.tasks, observer):
            writes = [Write(task.file, task.before, f"{text}\n".encode()) for task, text in batch if text]
            empty += [task.item.path.name for task, text in batch if not text]
            plan.written += _saved(plan, writes, edit, observer)
            observer.progress(say("Captioning"), done := done + len(batch), len(plan.tasks), batch[-1][1][:60])
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise AnimaError(say("The captioning model does not fit in memory. Choose a smaller one.")) from None
    if empty:
        observer.note(say("The model gave no caption for {names}.", names=some_of(empty)))


def _saved(plan: Captioning, writes: list[Write], edit: int, observer: Observer) -> list[Write]:
    """A caption that somebody has written meanwhile stays."""
    while True:
        try:
            plan.history.apply(_LABEL, writes, edit=edit, job=plan.job)
            return writes
        except Conflict as conflict:
            observer.note(say("{conflict} That text is kept.", conflict=conflict))
            writes = [write for write in writes if write.path not in conflict.paths]
