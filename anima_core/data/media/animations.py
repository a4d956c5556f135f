"""The frames of an animated GIF, WebP, PNG or AVIF."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageSequence

from ...base.errors import AnimaError, first_line
from ...base.messages import say
from .image_files import open_image
from .images import Layers, decode_layers
from .looks import SIDE, detail_of, is_blank, scaled_down

_SHORTEST_MS = 10
_USUAL_MS = 100
"""Browsers show a frame this long if it states no more than the shortest time."""


def is_animated(image: Image.Image) -> bool:
    """A TIFF's pages and the depth map in a phone's photograph are no animation."""
    return image.format not in ("MPO", "TIFF") and bool(getattr(image, "is_animated", False))


def is_animation(path: Path) -> bool:
    with suppress(AnimaError, OSError), path.open("rb") as file:
        return is_animated(open_image(file))
    return False


def timed_frames(image: Image.Image) -> Iterator[tuple[Layers, float]]:
    """Yield each frame with the time in seconds at which it ends."""
    until = 0.0
    try:
        for frame in ImageSequence.Iterator(image):
            layers = decode_layers(frame.convert("RGBA"))
            stated = frame.info.get("duration") or 0
            until += stated if stated > _SHORTEST_MS else _USUAL_MS
            yield layers, until / 1000
    except Exception as error:  # decoders raise many exception types
        raise AnimaError(say("unreadable or cut off: {cause}", cause=first_line(error))) from None


def examine_animation(image: Image.Image) -> tuple[int, float, int]:
    """Return its frames, its seconds, and the frame that stands for it: the first, or if that is blank the sharpest."""
    details = []
    seconds = 0.0
    starts_blank = None
    for layers, seconds in timed_frames(image):  # noqa: B007
        if starts_blank is None:
            starts_blank = is_blank(layers.on_white())
        details.append(detail_of(scaled_down(layers.on_white(), SIDE)) if starts_blank else 0)
    return len(details), seconds, details.index(max(details))


def frame_at(image: Image.Image, number: int) -> Image.Image:
    if not number:
        return image
    image.seek(number)
    return image.convert("RGBA")
