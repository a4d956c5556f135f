"""What Pillow leaves out of a PNG: its gamma and primaries, and its transparent colour at depths other than 8 bits."""

from __future__ import annotations

import io
import struct
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

GAMMA, TRANSPARENCY = "gAMA", "tRNS"
_GREY = 0
_RGB = 2
_GREY_ALPHA = 4
_RGBA = 6
_READ_CHUNKS = (b"IHDR", b"gAMA", b"cHRM", b"sRGB", b"cICP", b"tRNS")
_SRGB_GAMMA = 1 / 2.2
_GAMMA_TOLERANCE = 0.05  # libpng's and Chromium's
_SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_DISPLAY_CURVES = (1, 6, 13, 14, 15)
"""cICP's codes for sRGB and for SDR video, whose frames are trained with their stored values."""
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_LOW_BYTE_MODES = {_RGB: "RGB;16L", _RGBA: "RGBA;16L", _GREY_ALPHA: "RGBA"}
_STRIP_PIXELS = 1 << 20

Array = NDArray[Any]


class PngHeader(NamedTuple):
    depth: int = 8
    colour_type: int = _RGB
    gamma: float | None = None
    """None for sRGB's curve."""
    to_srgb: Array | None = None
    """The matrix from its linear RGB to sRGB's, or None if they are the same."""
    transparent: tuple[int, ...] = ()
    """The samples of the transparent colour, if Pillow would match it wrongly."""

    @property
    def is_srgb(self) -> bool:
        return self.gamma is None and self.to_srgb is None

    @property
    def corrections(self) -> tuple[str, ...]:
        """Name the chunks that make the image differ from Pillow's. They are part of its cache entries' names."""
        return ((GAMMA,) if not self.is_srgb else ()) + ((TRANSPARENCY,) if self.transparent else ())


def _chunks(file: IO[bytes]) -> dict[bytes, bytes]:
    """Read the chunks before the pixels. Viewers ignore later ones, and the second of a kind."""
    chunks = dict[bytes, bytes]()
    position = 8
    while True:
        file.seek(position)
        length, kind = struct.unpack(">I4s", file.read(8).ljust(8, b"\0"))
        if kind in (b"IDAT", b"IEND", bytes(4)):
            return chunks
        if kind in _READ_CHUNKS:
            chunks.setdefault(kind, file.read(min(length, 64)))
        position += length + 12


def _fractions(chunk: bytes, count: int) -> list[float]:
    return [value / 100_000 for value in struct.unpack(f">{count}I", chunk)] if len(chunk) == 4 * count else []


def _is_profile(profile: bytes | None) -> bool:
    try:
        from PIL import ImageCms

        return bool(profile and ImageCms.ImageCmsProfile(io.BytesIO(profile)))
    except (ImportError, OSError):
        return False


def _to_cones(chromaticities: Any) -> Array:
    """Return the matrix from linear RGB to Bradford's cone responses, scaled so that white gives 1 for each."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    cones = _BRADFORD @ np.stack([x, y, 1 - x - y])
    white = cones[:, 0]
    primaries = cones[:, 1:]
    return primaries * np.linalg.solve(primaries, white) / white[:, None]


def _colour_space(chunks: dict[bytes, bytes]) -> tuple[float | None, Array | None]:
    """Read gAMA and cHRM. As in Chromium, cHRM alone does nothing, and an impossible one voids both."""
    (gamma,) = _fractions(chunks.get(b"gAMA", b""), 1) or [0]
    chromaticities = _fractions(chunks.get(b"cHRM", b""), 8)
    matrix = None
    if not gamma:
        return None, None
    if chromaticities and not np.allclose(chromaticities, _SRGB_CHROMATICITIES, atol=0.002):
        try:
            with np.errstate(all="raise"):
                matrix = np.linalg.solve(_to_cones(_SRGB_CHROMATICITIES), _to_cones(chromaticities))
        except (np.linalg.LinAlgError, FloatingPointError):
            return None, None
    curve = chunks.get(b"cICP", b"")[1:2]
    is_usual = matrix is None and abs(gamma / _SRGB_GAMMA - 1) < _GAMMA_TOLERANCE
    return None if is_usual or (curve and curve[0] in _DISPLAY_CURVES) else gamma, matrix


def png_header(image: Image.Image) -> PngHeader:
    """Read the header of an image that is not loaded yet. Any other format gets one that asks for no correction."""
    if image.format != "PNG" or not (file := getattr(image, "fp", None)):
        return PngHeader()
    chunks = _chunks(file)
    depth, colour_type = chunks[b"IHDR"][8:10]
    key = chunks.get(b"tRNS", b"")
    transparent = tuple[int, ...]()
    if (colour_type, len(key)) in ((_GREY, 2), (_RGB, 6)) and (depth == 16 or (depth in (2, 4) and any(key))):
        transparent = struct.unpack(f">{len(key) // 2}H", key)
    is_overridden = b"gAMA" not in chunks or b"sRGB" in chunks or _is_profile(image.info.get("icc_profile"))
    return PngHeader(depth, colour_type, *((None, None) if is_overridden else _colour_space(chunks)), transparent)


def _low_bytes(image: Any, colour_type: int) -> Array:
    """Decode the low bytes of 16-bit colour, of which Pillow keeps only the high ones."""
    twin: ImageFile.ImageFile = Image.open(image.fp, formats=["PNG"])
    tile = twin.tile[0]
    mode = _LOW_BYTE_MODES[colour_type]
    twin.tile = [tile._replace(args=mode) if hasattr(tile, "_replace") else (*tile[:3], mode)]  # type: ignore[list-item]
    return np.asarray(twin)[..., slice(1, 2) if colour_type == _GREY_ALPHA else slice(3)]


def _samples(image: Image.Image, header: PngHeader) -> tuple[Array, int]:
    """Return the colour samples as `[H, W, 1 or 3]`, and the value of white."""
    if header.depth < 16:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        if header.colour_type in (_GREY, _GREY_ALPHA):
            mode = "L"
        return np.atleast_3d(np.asarray(image.convert(mode)))[..., :3], 255
    if header.colour_type == _GREY:
        return np.asarray(image)[..., None], 65535
    low = _low_bytes(image, header.colour_type)
    samples = np.asarray(image)[..., :3].astype(np.uint16)
    samples <<= 8
    samples |= low
    return samples, 65535


def _encoded(linear: Array) -> Array:
    linear = linear.clip(0, 1)
    curved = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return (curved * 255).round().astype(np.uint8)


def _in_srgb(samples: Array, white: int, header: PngHeader) -> Array:
    levels = np.arange(white + 1) / white
    if header.gamma:
        linear = levels ** (1 / header.gamma)
    else:
        linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    table = _encoded(linear)
    matrix = header.to_srgb if samples.shape[2] == 3 else None
    result = np.empty(samples.shape, np.uint8)
    rows = max(_STRIP_PIXELS // samples.shape[1], 1)
    for top in range(0, len(samples), rows):
        strip = samples[top : top + rows]
        result[top : top + rows] = table[strip] if matrix is None else _encoded(linear[strip] @ matrix.T)
    return result


def corrected(image: Image.Image, to_srgb: bool = True) -> Image.Image:
    """Apply a PNG's corrections, if it has any. The result keeps its EXIF and its colour profile."""
    header = png_header(image)
    header = header if to_srgb else header._replace(gamma=None, to_srgb=None)
    if not header.corrections:
        return image
    samples, white = _samples(image, header)
    colour = _in_srgb(samples, white, header)
    result = Image.fromarray(colour[..., 0] if colour.shape[2] == 1 else colour)
    if header.transparent:
        key = np.array(header.transparent) * (white // (2**header.depth - 1))
        result.putalpha(Image.fromarray((samples != key).any(axis=2)).convert("L"))
    elif image.has_transparency_data:
        result.putalpha(image.convert("RGBA").getchannel("A"))
    result.info = {name: value for name, value in image.info.items() if name != "transparency"}
    return result
