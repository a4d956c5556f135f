"""An image with only its pixels, orientation, colour space and transparency.

JPEG, PNG and WebP keep their compressed data, and of the rest only the parts that are listed here.
"""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from PIL import ExifTags, Image

from ....base.marks import MASK
from ..animations import is_animated, timed_frames
from ..image_files import open_image
from ..images import Layers, decode_layers, png_bytes

_EXIF_START = b"Exif\0\0"

_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
_APP0 = 0xE0
_APP1 = 0xE1
_APP2 = 0xE2
_APP14 = 0xEE
_START_OF_SCAN = 0xDA
_END_OF_IMAGE = 0xD9
_JPEG_CODING = {*range(0xC0, 0xD0), *range(0xDA, 0xE0)}
"""Frame and scan headers, and their tables."""
_PLAIN_JFIF = b"JFIF\0\1\1\0\0\1\0\1\0\0"
_ADOBE_BYTES = 12

_PNG_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"tRNS", b"gAMA", b"cHRM", b"sRGB", b"cICP", b"iCCP"}
_PAINTED_MASK = b"tEXt", f"Comment\0{MASK}".encode()
_WEBP_CHUNKS = {b"VP8X", b"ICCP", b"ALPH", b"VP8 ", b"VP8L"}
_WEBP_PROFILE_AND_ALPHA, _WEBP_EXIF = 0x30, 0x08
"""Flags in VP8X."""


def _jpeg_segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _jpeg_parts(data: bytes) -> Iterator[bytes]:
    """It stops at the first image's end. Phones put further images, or a video, behind that."""
    position = 2
    while (found := _JPEG_MARKER.search(data, position)) and (marker := found[1][0]) != _END_OF_IMAGE:
        position = found.end() + int.from_bytes(data[found.end() : found.end() + 2], "big")
        body = data[found.end() + 2 : position]
        if marker in _JPEG_CODING or (marker == _APP2 and body.startswith(b"ICC_PROFILE\0")):
            yield _jpeg_segment(marker, body)
        elif marker == _APP0 and body.startswith(b"JFIF\0"):  # this and Adobe's say how the colours are coded
            yield _jpeg_segment(marker, _PLAIN_JFIF)
        elif marker == _APP14 and body.startswith(b"Adobe"):
            yield _jpeg_segment(marker, body[:_ADOBE_BYTES])
        if marker == _START_OF_SCAN:
            following = _JPEG_MARKER.search(data, position)
            yield data[position : following.start() if following else None]


def stripped_jpeg(data: bytes, exif: bytes = b"") -> bytes:
    parts = list(_jpeg_parts(data))
    if exif:
        has_jfif = parts[0] == _jpeg_segment(_APP0, _PLAIN_JFIF)
        parts.insert(int(has_jfif), _jpeg_segment(_APP1, _EXIF_START + exif))
    return b"".join([b"\xff\xd8", *parts, b"\xff\xd9"])


def _png_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))


def _stripped_png(data: bytes, exif: bytes) -> bytes:
    parts = [data[:8]]
    position = 8
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"IEND":
            break
        body = data[position + 8 : position + 8 + length]
        position += length + 12
        if kind == b"iCCP":
            body = b"ICC\0" + body.partition(b"\0")[2]  # its name is free text
        if kind in _PNG_CHUNKS or (kind, body) == _PAINTED_MASK:
            parts.append(_png_chunk(kind, body))
        if kind == b"IHDR" and exif:
            parts.append(_png_chunk(b"eXIf", exif))
    return b"".join([*parts, _png_chunk(b"IEND", b"")])


def _riff_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(body)) + body + bytes(len(body) % 2)


def _stripped_webp(data: bytes, exif: bytes) -> bytes:
    parts = [b"WEBP"]
    position = 12
    end = 8 + int.from_bytes(data[4:8], "little")
    while position + 8 <= end:
        kind, length = struct.unpack_from("<4sI", data, position)
        body = data[position + 8 : position + 8 + length]
        position += 8 + length + length % 2
        if kind == b"VP8X":
            flags = (body[0] & _WEBP_PROFILE_AND_ALPHA) | (_WEBP_EXIF if exif else 0)
            body = bytes([flags]) + body[1:]
        if kind in _WEBP_CHUNKS:
            parts.append(_riff_chunk(kind, body))
    if exif:
        parts.append(_riff_chunk(b"EXIF", exif))
    return _riff_chunk(b"RIFF", b"".join(parts))


_STRIPPERS = {"JPEG": stripped_jpeg, "MPO": stripped_jpeg, "PNG": _stripped_png, "WEBP": _stripped_webp}


def _orientation_exif(image: Image.Image) -> bytes:
    """EXIF data with the orientation alone, or nothing for an upright image."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation not in range(2, 9):
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = int(orientation)
    return exif.tobytes().removeprefix(_EXIF_START)


def _decoded(data: bytes) -> Layers:
    layers = decode_layers(open_image(io.BytesIO(data)))
    for layer in filter(None, layers):
        layer.info = {}
    return layers


def _as_apng(image: Image.Image) -> bytes:
    frames = []
    ends = [0.0]
    for (colour, alpha), until in timed_frames(image):
        frames.append(Image.merge("RGBA", [*colour.split(), alpha or Image.new("L", colour.size, 255)]))
        frames[-1].info = {}
        ends.append(until * 1000)
    durations = [round(end - start) for start, end in pairwise(ends)]
    frames[0].save(buffer := io.BytesIO(), "PNG", save_all=True, append_images=frames[1:], duration=durations)
    return buffer.getvalue()


def stripped_image(data: bytes) -> bytes:
    """Any other format, and a file whose listed parts do not give its pixels, becomes a PNG of those."""
    image = open_image(io.BytesIO(data))
    if is_animated(image):
        return _as_apng(image)
    layers = _decoded(data)
    if strip := _STRIPPERS.get(image.format or ""):
        with suppress(Exception):  # decoders raise many exception types
            stripped = strip(data, _orientation_exif(image))
            if _decoded(stripped) == layers:
                return stripped
    if layers.alpha:
        layers.colour.putalpha(layers.alpha)
    return png_bytes(layers.colour)
