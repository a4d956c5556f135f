"""The start images and control images of prompts."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from PIL import Image
from torch import Tensor

from ..base.encoders import Control, ControlEncoder
from ..base.errors import AnimaError, first_line, require
from ..data.media.image_files import open_image, strict_decoding
from ..data.media.images import batch_to_pixels, decode_layers, fit, to_image, to_pixels
from ..data.media.rendering import render_control, render_images
from ..data.media.video_files import is_video
from ..data.media.views import View
from ..data.sources.dataset import Dataset
from .prompts import Prompt

ControlKey = tuple[str, int, int, int]


def read_image(path: Path) -> Image.Image:
    """Read an image upright, with transparency on white."""
    require(not is_video(path), f"{path} is a video, but an image is needed.")
    try:
        with strict_decoding():
            return decode_layers(open_image(io.BytesIO(path.read_bytes()), path.suffix.lower())).on_white()
    except Exception as error:  # decoders raise many exception types
        raise AnimaError(
            f"Cannot read the image {path}: {getattr(error, 'strerror', 0) or first_line(error)}."
        ) from None


def first_image(images: Tensor) -> Image.Image:
    """Take the first of a ComfyUI IMAGE batch."""
    return to_image(batch_to_pixels(images[:1].cpu())[0])


def control_key(prompt: Prompt) -> ControlKey:
    return prompt.image_path, prompt.width, prompt.height, prompt.frame_count


def encode_control(encoder: ControlEncoder, image: Image.Image, size: tuple[int, int], frames: int) -> Control:
    return encoder.encode(to_pixels(fit(image, size))[:, 0], frames)


def _default_image(
    default: Dataset | Image.Image | None, size: tuple[int, int], note: Callable[[str], None]
) -> Image.Image:
    """A dataset gives a held-out item's image, or else its first clip's."""
    if default is None:
        raise AnimaError("This model follows an image. Give one: start_image in a node, or --i after a prompt.")
    if not isinstance(default, Dataset):
        return default
    item = replace(max(default.items, key=lambda item: (bool(item.clip), item.held_out)), bucket=size)
    note(f"Prompts that name no image get that of {item.path.name}.")
    return render_control(item, View()) if item.control else render_images(item, [View()])[0]


def encode_controls(
    prompts: Iterable[Prompt],
    default: Dataset | Image.Image | None,
    encoder: ControlEncoder,
    note: Callable[[str], None],
) -> dict[ControlKey, Control]:
    """Encode the images of `shaped` prompts."""
    controls = {}
    for key in dict.fromkeys(map(control_key, prompts)):
        path, width, height, frames = key
        image = read_image(Path(path)) if path else _default_image(default, (width, height), note)
        controls[key] = encode_control(encoder, image, (width, height), frames or 1)
    return controls
