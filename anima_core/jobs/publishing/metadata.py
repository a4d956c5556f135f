"""The metadata of a published LoRA. It is built from lists of what may go in, and nothing else of the file's stays."""

from __future__ import annotations

import base64
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PureWindowsPath

from PIL import Image, ImageOps

from ...base.errors import some_of
from ...runs.usage import Usage
from ...weights.metadata import (
    BOUNDARY_KEY,
    DEPTH_KEY,
    MAX_TIMESTEP_KEY,
    MIN_TIMESTEP_KEY,
    MODEL_KEY,
    SLIDER_KEY,
    STEPS_KEY,
    tag_counts,
    trigger_metadata,
)

THUMBNAIL_KEY = "modelspec.thumbnail"
_SD_SCRIPTS_KEYS = """base_model_version network_module network_dim network_alpha epoch num_train_images resolution
max_train_steps batch_size_per_device total_batch_size gradient_accumulation_steps seed learning_rate unet_lr
text_encoder_lr lr_scheduler lr_warmup_steps timestep_sampling sigmoid_scale discrete_flow_shift weighting_scheme
logit_mean logit_std mode_scale loss_type ip_noise_gamma""".split()
_RECIPE_KEYS = (
    *(f"ss_{name}" for name in _SD_SCRIPTS_KEYS),
    DEPTH_KEY,
    STEPS_KEY,
    MIN_TIMESTEP_KEY,
    MAX_TIMESTEP_KEY,
    BOUNDARY_KEY,
    "modelspec.resolution",
)
_RECIPE_VALUE = re.compile(r"[\w .,()+-]{1,64}")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_TEXT_KEYS = [f"modelspec.{name}" for name in ("title", "author", "description", "license", "tags", "usage_hint")]
"""What an author types for LoRA managers to show."""
_LINK = re.compile(r"https?://[\w.-]+[\w./%#?=&~+-]*")
_PATH = re.compile(r"(?<!\w)(?:[A-Za-z]:[\\/]|~[\\/]|file:/|/[^\s/][^/]*/)|\\\w[^\\]*\\(?![()])")
_THUMBNAIL_SIDE = 256


def holds_a_path(text: str) -> bool:
    return bool(_PATH.search(_LINK.sub("", text)))


def recipe_metadata(own: Mapping[str, str]) -> dict[str, str]:
    """Take the numbers and names that say how it was trained."""
    values = {key: own.get(key, "") for key in _RECIPE_KEYS}
    values["ss_optimizer"] = own.get("ss_optimizer", "").partition("(")[0]  # sd-scripts appends the arguments
    recipe = {key: value for key, value in values.items() if _RECIPE_VALUE.fullmatch(value)}
    if model := PureWindowsPath(own.get(MODEL_KEY, "")).name:
        recipe[MODEL_KEY] = model
    if date := _DATE.match(own.get("modelspec.date", "")):
        recipe["modelspec.date"] = date[0]
    return recipe


def typed_metadata(own: Mapping[str, str], note: Callable[[str], None]) -> dict[str, str]:
    """Take the texts that were typed for the run. A tool may have filled one in, so those with a path stay out."""
    texts = {key: own[key] for key in _TEXT_KEYS if own.get(key)}
    if texts.get("modelspec.title") == own.get("ss_output_name"):  # only the checkpoint's name
        texts.pop("modelspec.title", None)
    if private := [key for key, text in texts.items() if holds_a_path(text)]:
        note(f"Left out of the metadata, for holding a path: {some_of(private, 10)}.")
    return {key: text for key, text in texts.items() if key not in private}


def usage_metadata(own: Mapping[str, str], usage: Usage, with_tags: bool) -> dict[str, str]:
    counts = sum(tag_counts(own), Counter[str]()) if with_tags else {}
    metadata = trigger_metadata(usage.triggers, {tag: n for tag, n in counts.items() if not holds_a_path(tag)})
    if usage.slider:
        metadata[SLIDER_KEY] = json.dumps(usage.slider)
    return metadata


def own_thumbnail(own: Mapping[str, str]) -> Image.Image | None:
    """Decode the file's thumbnail. It may be a photograph with its EXIF, so only its pixels are published."""
    with suppress(KeyError, ValueError, OSError, Image.DecompressionBombError):
        data = base64.b64decode(own[THUMBNAIL_KEY].partition(",")[2])
        image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP")).convert("RGB")
        return Image.frombytes("RGB", image.size, image.tobytes())
    return None


def thumbnail_of(image: Image.Image) -> str:
    ImageOps.contain(image, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
