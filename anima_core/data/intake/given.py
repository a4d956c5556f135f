"""Images that arrive as tensors. They become a folder inside the cache, and from there a dataset like any other."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.errors import AnimaError, require
from ...base.files import write_if_missing
from ...base.hashing import key_of
from ...base.threads import in_threads
from ..media.images import png_bytes
from ..sources.finding import MASK_ENDING
from ..sources.outputs import GIVEN_FOLDER

BLANK_REPEATS = 100
"""A run without images has epochs of this many samples."""


def match_captions(captions: Sequence[str], batch_sizes: Sequence[int]) -> list[str]:
    """Give each image a caption, from a list with one per image, per batch or for all, or from one text's lines."""
    count = sum(batch_sizes)
    if len(captions) == 1 and count > 1:
        captions = captions[0].strip("\r\n").splitlines() or [""]
        require(
            len(captions) in (1, count),
            f"There are {count} images and {len(captions)} lines of captions. Give one line each, or one for all.",
        )
    if len(captions) in (1, count):
        return list(captions) * (count // len(captions))
    require(len(captions) == len(batch_sizes), f"There are {count} images and {len(captions)} captions.")
    return [caption for caption, size in zip(captions, batch_sizes, strict=True) for _ in range(size)]


def _image(values: Tensor) -> Image.Image:
    """Convert a `[H, W]` or `[H, W, C]` tensor in 0..1."""
    if values.ndim not in (2, 3) or (values.ndim == 3 and not 1 <= values.shape[2] <= 4):
        raise AnimaError(f"An image or mask has the shape {list(values.shape)}, not height, width and channels.")
    require(bool(values.isfinite().all()), "An image or mask holds NaN. Check the node that made it.")
    return Image.fromarray((values.float().cpu() * 255).round().clamp(0, 255).byte().squeeze(-1).numpy())


def store_images(
    cache: Path,
    pictures: Sequence[Tensor],
    captions: Sequence[str],
    masks: Sequence[Tensor] = (),
    observer: Observer = QUIET,
) -> Path:
    """Write the images, captions and masks to a folder in the cache, named by a hash of its content."""
    require(bool(pictures), "There is no image to train on.")
    require(len(masks) in (0, 1, len(pictures)), f"There are {len(pictures)} images and {len(masks)} masks.")
    tensors = {f"{number:06}.png": image for number, image in enumerate(pictures, 1)}
    if masks:
        tensors |= {f"{n + 1:06}{MASK_ENDING}.png": masks[n % len(masks)] for n in range(len(pictures))}

    def identity(name: str) -> object:
        image = _image(tensors[name])
        return name, image.mode, image.size, hashlib.sha256(image.tobytes()).hexdigest()

    folder = cache / GIVEN_FOLDER / key_of(list(in_threads(identity, tensors)), list(captions))
    missing = [name for name in tensors if not (folder / name).exists()]
    written = in_threads(lambda name: write_if_missing(folder / name, png_bytes(_image(tensors[name]))), missing)
    for done, _ in enumerate(written, 1):
        stop_if_asked(observer)
        observer.progress("Storing images", done, len(missing))
    for number, caption in enumerate(captions, 1):
        write_if_missing(folder / f"{number:06}.txt", caption.encode(errors="replace"))
    os.utime(folder)
    return folder


def blank_folder(cache: Path) -> Path:
    """A dataset of one grey image, for a run that learns from no images and needs only their size."""
    return store_images(cache, [torch.full((64, 64, 3), 0.5)], [""])
