"""Copying an image or a video with what training reads of it, and none of its other metadata."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ....base.callbacks import Observer
from ....base.errors import AnimaError, Cancelled, first_line
from ....base.files import WriteError, write_bytes
from ..clips import Clip
from ..digests import append_digest, digest_of
from ..video_files import is_video
from .images import stripped_image
from .videos import require_same_frames, write_stripped_video


class Unstrippable(AnimaError):
    """The file cannot be decoded, or not be copied so that it decodes alike."""


def copy_stripped(source: Path, target: Path, clips: Sequence[Clip], observer: Observer) -> None:
    """The copy decodes to the same pixels, and has the same digest. `clips` are what is trained of a video."""
    try:
        digest = digest_of(source, observer)
        if is_video(source):
            write_stripped_video(source, target, observer)
            require_same_frames(source, target, clips, observer)
        else:
            write_bytes(target, stripped_image(source.read_bytes()), overwrite=False)
    except (Cancelled, WriteError):
        raise
    except Exception as error:  # decoders raise many exception types
        raise Unstrippable(f"Cannot copy {source} without its metadata: {first_line(error)}.") from error
    append_digest(target, digest)
