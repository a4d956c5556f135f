"""Which files are images, and opening them within limits."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import BinaryIO

from PIL import Image, ImageFile, UnidentifiedImageError

from ...base.errors import AnimaError, require
from ...base.messages import say

MAX_PIXELS = 175_000_000
"""Just under the size at which Pillow itself refuses."""
MAX_BYTES = 2_000_000_000

_BUILT_IN = (
    ".png .apng .jpg .jpeg .jpe .jfif .jfi .jif .pjpeg .pjp .mpo .webp .bmp .dib .tif .tiff .avif .avifs .gif .tga "
    ".jp2 .j2k .j2c .jpc .jpf .jpx .qoi .ppm .pgm .pbm .pnm .pcx"
).split()
_PLUG_INS = {
    **dict.fromkeys((".avif", ".avifs"), "pillow-avif-plugin"),
    **dict.fromkeys((".heic", ".heics", ".heif", ".heifs", ".hif"), "pillow-heif"),
    ".jxl": "pillow-jxl-plugin",
}
_PLUG_IN_SIGNATURES = {
    ".avif": rb"....ftyp(avi[fs]|mif1.{4,16}avif)",
    ".heic": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    ".jxl": rb"\xff\x0a|\0\0\0\x0cJXL ",
}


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


def readable_formats() -> dict[str, str]:
    """Map Pillow's name of each format that is read to its usual suffix."""
    formats = _formats()
    return {formats[suffix]: suffix for suffix in reversed([*_BUILT_IN, *formats]) if suffix in formats}


def missing_package(start: bytes) -> tuple[str, str] | None:
    """Return the format that a file with this start has, and the package that reads it, if that is not installed."""
    suffix = next((end for end, pattern in _PLUG_IN_SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)
    return (suffix[1:].upper(), _PLUG_INS[suffix]) if suffix and suffix not in _formats() else None


def image_suffixes() -> set[str]:
    """List image suffixes, also of formats whose plug-in is missing, so that such files are reported."""
    return {*_BUILT_IN, *_PLUG_INS, *_formats()}


def open_image(file: BinaryIO, suffix: str = "") -> Image.Image:
    """Read the header alone. The content decides the format, and the suffix only helps the message."""
    formats = _formats()
    too_large = say("it has more than {max_pixels} megapixels", max_pixels=MAX_PIXELS // 10**6)
    try:
        image = Image.open(file, formats=list(dict.fromkeys(formats.values())))
    except Image.DecompressionBombError:
        raise AnimaError(too_large) from None
    except UnidentifiedImageError:
        if suffix in _PLUG_INS and suffix not in formats:
            raise AnimaError(
                say("{suffix} files need the Python package {package}", suffix=suffix, package=_PLUG_INS[suffix])
            ) from None
        file.seek(0)
        if missing := missing_package(file.read(64)):
            name, package = missing
            message = say("its content is {name}, which needs the Python package {package}", name=name, package=package)
            raise AnimaError(message) from None
        raise AnimaError(say("not an image that Pillow can open")) from None
    require(image.width * image.height <= MAX_PIXELS, too_large)
    return image


@contextmanager
def strict_decoding() -> Iterator[None]:
    """Make truncated images an error. Other node packs tell Pillow, process-wide, to fill them with grey."""
    before = ImageFile.LOAD_TRUNCATED_IMAGES
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before
