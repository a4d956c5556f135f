"""Completing preview prompts with sizes, lengths and start images from the family and the dataset."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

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
from ..families.contract import Family
from .prompts import Prompt

ControlKey = tuple[str, int, int, int]


def sized(
    prompts: Iterable[Prompt], usual: tuple[int, int], multiple: int, note: Callable[[str], None]
) -> list[Prompt]:
    fitted = []
    for prompt in prompts:
        asked = prompt.width or usual[0], prompt.height or usual[1]
        width, height = (max(side // multiple, 1) * multiple for side in asked)
        if (width, height) != asked:
            note("A preview of {}x{} will be {}x{}, in multiples of {}.".format(*asked, width, height, multiple))
        fitted.append(replace(prompt, width=width, height=height))
    return fitted


def shaped(
    prompts: Iterable[Prompt], family: Family[Any], dataset: Dataset, note: Callable[[str], None]
) -> list[Prompt]:
    """Give each prompt a size and a length that the family can make, by default the dataset's most common."""
    shapes = Counter(item.shape for item in dataset.items if item.frames > 1)
    size, length = shapes.most_common(1)[0][0] if shapes else (dataset.sources[0].buckets.resolution, 1)
    fitted = []
    for prompt in sized(prompts, size, family.size_multiple, note):
        asked = prompt.frame_count or length
        frames = family.latent_space.whole_clip(asked) if family.frame_rate else 1
        if frames != asked:
            step = family.latent_space.time_factor
            why = f"clips have {step}n + 1" if family.frame_rate else f"the {family.name} family makes images"
            note(f"A preview of {asked} frames will have {frames}, since {why}.")
        fitted.append(replace(prompt, frame_count=frames))
    return fitted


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


def encode_control(encoder: ControlEncoder, image: Image.Image, size: tuple[int, int], frames: int) -> Control:
    return encoder.encode(to_pixels(fit(image, size))[:, 0], frames)


def control_key(prompt: Prompt) -> ControlKey:
    return prompt.image_path, prompt.width, prompt.height, prompt.frame_count


def encode_controls(
    prompts: Iterable[Prompt], dataset: Dataset, encoder: ControlEncoder | None, note: Callable[[str], None]
) -> dict[ControlKey, Control]:
    """Encode the start images of `shaped` prompts. The default is a held-out item's, or else the first clip's."""
    keys, controls = dict.fromkeys(map(control_key, prompts)), {}
    if encoder is None:
        if any(path for path, *_ in keys):
            note("No effect from the previews' start images: this model takes none.")
        return {}
    item = max(dataset.items, key=lambda item: (bool(item.clip), item.held_out))
    if not all(path for path, *_ in keys):
        note(f"Previews that name no image get that of {item.path.name}.")
    for path, width, height, frames in keys:
        shown = replace(item, bucket=(width, height))
        if path:
            image = read_image(Path(path))
        else:
            image = render_control(shown, View()) if item.control else render_images(shown, [View()])[0]
        controls[path, width, height, frames] = encode_control(encoder, image, shown.bucket, frames)
    return controls
