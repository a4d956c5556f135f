"""Which files are images, and opening them within limits."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import BinaryIO

from PIL import Image, ImageFile, UnidentifiedImageError

from ...base.errors import AnimaError, require

MAX_PIXELS = 175_000_000
"""Just under the size at which Pillow itself refuses."""
MAX_BYTES = 2_000_000_000

_BUILT_IN = ".png .jpg .jpeg .jpe .jfif .webp .bmp .tif .tiff .avif .gif .tga .jp2 .qoi .ppm .pgm".split()
_PLUG_INS = {".avif": "pillow-avif-plugin", ".heic": "pillow-heif", ".heif": "pillow-heif", ".jxl": "pillow-jxl-plugin"}


@cache
def _load_plug_ins() -> None:
    for name in ("pillow_avif", "pillow_jxl", "pillow_heif"):
        with suppress(ImportError):
            plug_in = importlib.import_module(name)
            if name == "pillow_heif":
                plug_in.register_heif_opener()


def _formats() -> dict[str, str]:
    """Map suffixes to Pillow's formats, leaving out documents, icons and layered files."""
    _load_plug_ins()
    return {
        suffix: name
        for suffix, name in Image.registered_extensions().items()
        if name in Image.OPEN and (suffix in _BUILT_IN or not Image.OPEN[name][0].__module__.startswith("PIL."))
    }


def image_suffixes() -> set[str]:
    """List image suffixes, also of formats whose plug-in is missing, so that such files are reported."""
    return {*_BUILT_IN, *_PLUG_INS, *_formats()}


def open_image(file: BinaryIO, suffix: str = "") -> Image.Image:
    """Read the header alone. The content decides the format, and the suffix only helps the message."""
    formats, too_large = _formats(), f"it has more than {MAX_PIXELS // 10**6} megapixels"
    try:
        image = Image.open(file, formats=list(dict.fromkeys(formats.values())))
    except Image.DecompressionBombError:
        raise AnimaError(too_large) from None
    except UnidentifiedImageError:
        if suffix in _PLUG_INS and suffix not in formats:
            raise AnimaError(f"{suffix} files need the Python package {_PLUG_INS[suffix]}") from None
        raise AnimaError("not an image that Pillow can open") from None
    require(image.width * image.height <= MAX_PIXELS, too_large)
    return image


@contextmanager
def strict_decoding() -> Iterator[None]:
    """Make truncated images an error. Other node packs tell Pillow, process-wide, to fill them with grey."""
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before
