"""Pictures as a viewer shows them, and as tensors."""

from __future__ import annotations

import io
from contextlib import suppress

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .buckets import Size


def image_suffixes() -> set[str]:
    return {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".avif"}


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(ImportError):
            from PIL import ImageCms

            with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a broken profile too
                source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
                return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image.convert("RGB")


def decode_image(data: bytes) -> Image.Image:
    """Upright 8-bit sRGB, with transparency on white."""
    image: Image.Image = Image.open(io.BytesIO(data))
    image.load()
    profile = image.info.get("icc_profile")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("L" if image.mode in ("1", "LA", "F") else "RGBA" if alpha else "RGB")
    image = _to_srgb(image.convert("RGB") if image.mode == "RGBA" else image, profile)
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def fit(image: Image.Image, bucket: Size) -> Image.Image:
    """Scale to cover the bucket, and crop the middle."""
    return ImageOps.fit(image, bucket, Image.Resampling.LANCZOS)


def to_pixels(image: Image.Image) -> Tensor:
    """`[3, 1, H, W]` in -1..1."""
    return (torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1).unsqueeze(1)


def batch_to_pixels(images: Tensor) -> Tensor:
    """From `[B, H, W, C]` in 0..1, as ComfyUI holds pictures, to `[B, 3, 1, H, W]`, with transparency on white."""
    colour = images[..., :3].expand(*images.shape[:-1], 3)
    if images.shape[-1] == 4:
        colour = 1 + images[..., 3:] * (colour - 1)
    return colour.permute(0, 3, 1, 2).unsqueeze(2) * 2 - 1


def to_image(pixels: Tensor) -> Image.Image:
    """The inverse of `to_pixels`."""
    return Image.fromarray(((pixels[:, 0] + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())


def png_bytes(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
