"""Saving stills of videos and animations as images to train on."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from PIL import Image

from ..base.callbacks import QUIET, Observer
from ..base.errors import AnimaError, require
from ..base.files import write_bytes
from ..base.messages import say
from ..data.curation.stills import Stills
from ..data.editing.history import History, Label, Write, content_of
from ..data.media.images import decode_image, png_bytes
from ..data.sources.finding import STILL, still_name

STAGE = say("Taking stills")


def _stills_in(folder: Path) -> Iterator[Image.Image]:
    for path in sorted(folder.glob("*.png")):
        if STILL.fullmatch(path.name):
            with suppress(AnimaError, OSError):
                yield decode_image(path.read_bytes())


def new_stills(
    videos: Sequence[Path], folder: Path, observer: Observer, failures: list[str]
) -> Iterator[tuple[Path, Path, bytes]]:
    """Yield each video's stills that `folder` lacks, with a free path there. A video that fails stops no other."""
    stills = Stills(_stills_in(folder))
    taken = set()
    for done, video in enumerate(videos):
        observer.progress(STAGE, done, len(videos), video.name)
        try:
            for number, image in stills.of(video, observer):
                paths = (folder / still_name(video, later) for later in count(number))
                taken.add(path := next(path for path in paths if not (path in taken or os.path.lexists(path))))
                yield video, path, png_bytes(image)
        except (AnimaError, OSError) as error:
            failures.append(say("Cannot take stills from {name}: {error}.", name=video.name, error=error))
    observer.progress(STAGE, len(videos), len(videos))


def save_stills(videos: Sequence[Path], folder: Path, observer: Observer = QUIET) -> tuple[list[Path], list[str]]:
    """Save the sharpest frame of each shot, but none that is blank or a repeat. Returns those, and the failures."""
    require(
        folder.is_dir() or not os.path.lexists(folder),
        say("{folder} is a file. Name a folder for the stills.", folder=folder),
    )
    saved = []
    failures = list[str]()
    for _, path, data in new_stills(videos, folder, observer, failures):
        write_bytes(path, data, overwrite=False)
        saved.append(path)
    return saved, failures


def add_stills(videos: Sequence[Path], history: History, observer: Observer = QUIET) -> tuple[int, list[str]]:
    """Put stills beside a dataset's videos, each with its video's caption, as one edit. Returns their number,
    and the failures.
    """
    edit = history.new_edit()
    added = 0
    failures = list[str]()
    for folder in dict.fromkeys(video.parent for video in videos):
        own = [video for video in videos if video.parent == folder]
        for video, path, data in new_stills(own, folder, observer, failures):
            caption = content_of(video.with_suffix(".txt"))
            file = path.with_suffix(".txt")
            writes = [Write(file, None, caption)] if caption and not os.path.lexists(file) else []
            history.apply(Label(say("taking"), "still", [path]), writes, edit=edit, added={path: data})
            added += 1
    return added, failures
