"""Decoding images as a viewer would show them, and converting them to and from tensors."""

from __future__ import annotations

import io
import threading
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageOps
from PIL.PngImagePlugin import PngInfo

from .buckets import Size
from .image_files import open_image
from .png import corrected
from .views import View, show

if TYPE_CHECKING:
    from torch import Tensor

_HUGE = 40_000_000
_one_huge_at_a_time = threading.Lock()


class Layers(NamedTuple):
    """An upright image in 8-bit sRGB."""

    colour: Image.Image
    alpha: Image.Image | None
    """None if it is opaque everywhere."""

    def on_white(self) -> Image.Image:
        if self.alpha is None:
            return self.colour
        return Image.composite(self.colour, Image.new("RGB", self.colour.size, "white"), self.alpha)

    def as_mask(self) -> Image.Image:
        """Read it as a loss mask: the red channel, as in sd-scripts. Transparent pixels count as black."""
        red = self.colour.getchannel("R")
        return red if self.alpha is None else ImageChops.multiply(red, self.alpha)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert only if needed. Pillow would copy the image anyway, which is 0.7 GB for the largest."""
    return image if image.mode == mode else image.convert(mode)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(ImportError):
            from PIL import ImageCms

            with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a broken profile too
                source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
                srgb = ImageCms.createProfile("sRGB")
                return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return _in_mode(image, "RGB")


def decode_layers(image: Image.Image, is_mask: bool = False) -> Layers:
    """Decode an image that was just opened. A mask's values are weights, so a PNG's gamma is not applied to them."""
    with _one_huge_at_a_time if image.width * image.height > _HUGE else nullcontext():
        image = corrected(image, to_srgb=not is_mask)
        image.load()
        profile = image.info.get("icc_profile")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I") or image.mode == "F":
            values = np.nan_to_num(np.asarray(image))
            white = 65535
            if image.mode == "F":
                white = 1 if values.max() < 2 else 255
            image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
        alpha = _in_mode(image, "RGBA").getchannel("A") if image.has_transparency_data else None
        if image.mode in ("1", "LA"):
            image = _in_mode(image, "L")
        elif image.mode not in ("RGB", "L", "CMYK"):
            image = _in_mode(image, "RGBA" if alpha else "RGB")
        colour = _to_srgb(image.convert("RGB") if image.mode == "RGBA" else image, profile)
        return Layers(colour, alpha if alpha and alpha.getextrema() != (255, 255) else None)


def decode_image(data: bytes) -> Image.Image:
    """Decode to upright 8-bit sRGB, with transparency on white."""
    return decode_layers(open_image(io.BytesIO(data))).on_white()


def fit(image: Image.Image, bucket: Size) -> Image.Image:
    """Scale to cover the bucket, and crop the middle."""
    return show(image, bucket, View())


def to_pixels(image: Image.Image) -> Tensor:
    """Convert to a `[3, 1, H, W]` tensor in -1..1."""
    return (to_bytes(image) / 127.5 - 1).unsqueeze(1)


def to_bytes(image: Image.Image) -> Tensor:
    """Convert to a `[3, H, W]` uint8 tensor."""
    import torch  # checking a dataset should not wait for it

    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def batch_to_pixels(images: Tensor) -> Tensor:
    """Convert ComfyUI's `[B, H, W, C]` in 0..1 to `[B, 3, 1, H, W]` in -1..1, with transparency on white."""
    colour = images[..., :3].expand(*images.shape[:-1], 3)
    if images.shape[-1] == 4:
        colour = 1 + images[..., 3:] * (colour - 1)
    return colour.permute(0, 3, 1, 2).unsqueeze(2) * 2 - 1


def to_image(pixels: Tensor) -> Image.Image:
    """The inverse of `to_pixels`."""
    return Image.fromarray(((pixels[:, 0] + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())


def png_bytes(image: Image.Image, mark: str = "") -> bytes:
    buffer = io.BytesIO()
    text = PngInfo()
    if mark:
        text.add_text("Comment", mark)
    image.save(buffer, "PNG", pnginfo=text)
    return buffer.getvalue()
