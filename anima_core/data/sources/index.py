"""An index of facts about images and videos, so that an unchanged one is neither read nor decoded again.

A file counts as unchanged while its size, times and inode are. Facts are filed under the hash of the content, so an
image that was touched or renamed is hashed again, but not decoded. The index is only a cache: it may be deleted.
"""

from __future__ import annotations

import io
import json
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags

from ...base.callbacks import Observer
from ...base.errors import AnimaError, amount_of, require
from ...base.files import write_bytes
from ...base.hashing import key_of
from ...base.locks import locked
from ...base.messages import say
from ..media.animations import examine_animation, frame_at, is_animated
from ..media.digests import digest_of, digest_of_bytes
from ..media.image_files import MAX_BYTES, open_image
from ..media.images import decode_layers
from ..media.looks import look_of
from ..media.png import corrected, png_header
from ..media.video_files import examine_video

FOLDER = "index"
VERSION = 1
_CLOCK_GRAIN_NS = 2_100_000_000
"""A younger file could change again with no change of its timestamps: FAT's have a resolution of two seconds."""


class Facts(NamedTuple):
    digest: str
    width: int
    height: int
    orientation: int
    animated: bool
    transparent: bool
    invisible: bool
    empty_as_mask: bool
    frames: int = 0
    """0 for a still image."""
    seconds: float = 0.0
    is_hdr: bool = False
    corrections: str | None = None
    """The PNG chunks that change its pixels, between spaces."""
    look: Sequence[float] = ()
    """An image's `Look`. An entry without it is made again."""
    still_frame: int = 0
    """The frame that stands for an animation."""


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _examine(data: bytes, digest: str, corrections: str) -> Facts:
    image = open_image(io.BytesIO(data))
    animated = image.format != "MPO" and bool(getattr(image, "is_animated", False))  # phones add a depth map
    frames, seconds, still_frame = 0, 0.0, 0
    if is_animated(image):
        frames, seconds, still_frame = examine_animation(open_image(io.BytesIO(data)))
    image = frame_at(image, still_frame)
    image = corrected(image, to_srgb=False)  # first, since reading a PNG's EXIF loads it
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    layers = decode_layers(image)
    return Facts(
        digest,
        *layers.colour.size,
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        animated=animated,
        transparent=layers.alpha is not None,
        invisible=layers.alpha is not None and layers.alpha.getbbox() is None,
        empty_as_mask=layers.as_mask().getbbox() is None,
        frames=frames,
        seconds=seconds,
        corrections=corrections,
        look=look_of(layers.on_white()),
        still_frame=still_frame,
    )


class Index:
    def __init__(self, stored: dict[str, tuple[str, Facts]] | None = None) -> None:
        self.files = stored or {}
        self.changed = False
        self._by_digest = {facts.digest: facts for _, facts in self.files.values()}

    def recall(self, path: Path) -> Facts | None:
        stamp, facts = self.files.get(os.path.abspath(path), ("", None))
        with suppress(OSError):
            if facts and (facts.look or facts.frames) and stamp == _stamp(os.stat(path)):
                return facts
        return None

    def learn(self, path: Path) -> Facts | str:
        """Examine an image, and return its facts or what is wrong with it. It is thread-safe."""
        try:
            now = time.time_ns()
            status = os.stat(path)
            require(stat.S_ISREG(status.st_mode), say("not a plain file"))
            require(status.st_size <= MAX_BYTES, say("the file is over {size}", size=amount_of(MAX_BYTES)))
            with open(path, "rb") as file:
                corrections = " ".join(png_header(open_image(file, path.suffix.lower())).corrections)
                file.seek(0)
                data = file.read()
            digest = digest_of_bytes(data)
            if not (facts := self._by_digest.get(digest)) or not facts.look or facts.corrections != corrections:
                facts = _examine(data, digest, corrections)
        except AnimaError as error:
            return str(error)
        except Exception as error:  # decoders raise many exception types
            cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
            return say("unreadable or cut off: {cause}", cause=cause)
        return self._remember(path, now, status, facts)

    def learn_video(self, path: Path, observer: Observer) -> Facts | str:
        """Examine a video in the same way. Its decoder has its own threads, and the observer can cancel it."""
        try:
            now = time.time_ns()
            status = os.stat(path)
            require(stat.S_ISREG(status.st_mode), say("not a plain file"))
            digest = digest_of(path, observer)
            if not (facts := self._by_digest.get(digest)) or not facts.frames:
                (width, height), *about = examine_video(path, observer)
                facts = Facts(digest, width, height, 1, False, False, False, False, *about)  # type: ignore[arg-type]
        except AnimaError as error:
            return str(error)
        except OSError as error:
            return say("unreadable: {cause}", cause=error.strerror)
        return self._remember(path, now, status, facts)

    def _remember(self, path: Path, now: int, status: os.stat_result, facts: Facts) -> Facts:
        settled = abs(now - max(status.st_mtime_ns, status.st_ctime_ns)) > _CLOCK_GRAIN_NS
        self.files[os.path.abspath(path)] = _stamp(status) if settled else "", facts
        self._by_digest[facts.digest] = facts
        self.changed = True
        return facts


def _read(file: Path) -> Index:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads(file.read_bytes())
        if stored["version"] == VERSION:
            return Index({path: (stamp, Facts(*facts)) for path, (stamp, facts) in stored["files"].items()})
    return Index()


@contextmanager
def index_of(folder: Path, cache: Path | None, observer: Observer) -> Iterator[Index]:
    """Lock, load and finally save a folder's index, so that other processes and a stopped check reuse the work."""
    if cache is None:
        yield Index()
        return
    file = cache / FOLDER / f"{key_of(os.path.abspath(folder))}.json"
    with locked(file.with_suffix(".lock"), observer, say("checking {folder}", folder=folder)):
        index = _read(file)
        try:
            yield index
        finally:
            with suppress(AnimaError, OSError):
                if index.changed:
                    files = {path: known for path, known in list(index.files.items()) if os.path.exists(path)}
                    write_bytes(file, json.dumps({"version": VERSION, "files": files}).encode(), overwrite=True)
                os.utime(file)
