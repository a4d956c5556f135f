"""Describing images with DINOv2, so that they can be compared."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.errors import AnimaError, MissingPackage, first_line, require
from ...base.installing import install_command
from ...base.toml_file import read_json
from ...data.media.images import to_bytes
from ...weights.tensor_file import open_weights

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_LARGE = 224
_SMALL = 112
_LAYOUT_SIDE = 16
_PALETTE_SIDE = 32
_LEVELS = 4


class Features(NamedTuple):
    """One row for each image."""

    content: Tensor
    """DINOv2's class token, of length 1."""
    palette: Tensor
    """The square root of a colour histogram, also of length 1. DINOv2 is trained to ignore colour."""
    layout: Tensor
    """The image at `[3, 16, 16]`, in 0..1."""

    def at(self, rows: list[int]) -> Features:
        return Features(*(values[rows] for values in self))


def is_small(side: int) -> bool:
    """Whether the encoder sees every pixel of such an image, and would gain nothing from its usual input size."""
    return side <= _SMALL


def colour_features(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the palettes and layouts of `[B, 3, H, W]` in 0..1. A pixel is shared among the nearest bins."""
    levels = functional.adaptive_avg_pool2d(pixels, _PALETTE_SIDE).flatten(2) * (_LEVELS - 1)
    shares = (1 - (levels[..., None] - torch.arange(_LEVELS)).abs()).clamp(min=0)
    histogram = torch.einsum("bpi,bpj,bpk->bijk", *shares.unbind(1)).flatten(1) / _PALETTE_SIDE**2
    return histogram.sqrt(), functional.adaptive_avg_pool2d(pixels, _LAYOUT_SIDE)


@dataclass(frozen=True)
class Embedder:
    """It runs on the CPU, so it takes no VRAM from training, and gives the same scores with any GPU."""

    model: nn.Module
    identity: str

    @torch.no_grad()
    def embed(self, images: Iterable[Image.Image], side: int, observer: Observer = QUIET) -> Features:
        """`side` is that of the sampled images. Each image is squeezed into a square, as a crop would cut heads off."""
        size = _SMALL if is_small(side) else _LARGE
        rows = []
        for image in images:
            stop_if_asked(observer)
            pixels = to_bytes(image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC))[None] / 255
            token = self.model(pixel_values=(pixels - _MEAN[:, None, None]) / _STD[:, None, None]).pooler_output
            rows.append((functional.normalize(token, dim=1), *colour_features(pixels)))
        return Features(*(torch.cat(column) for column in zip(*rows, strict=True)))


def load_embedder(folder: Path) -> Embedder:
    """Load a DINOv2 model in transformers' format. No code in the folder is run."""
    wanted = f"It needs the {CONFIG} and {WEIGHTS} of a DINOv2 model, such as facebook/dinov2-small."
    require(folder.is_dir(), f"evaluation_encoder must be a folder, and {folder} is none. {wanted}")
    for name in (CONFIG, WEIGHTS):
        require((folder / name).is_file(), f"{folder} has no {name}. {wanted}")
    config: Any = read_json(folder / CONFIG, lambda note: None)
    require(isinstance(config, dict) and config.get("model_type") == "dinov2", f"{folder} has another model. {wanted}")
    identity = open_weights(folder / WEIGHTS).digest()
    try:
        from transformers import Dinov2Model
    except ImportError as error:
        raise MissingPackage(f"Scoring needs transformers ({error}). Run: {install_command('transformers')}") from error
    try:
        with torch.random.fork_rng(devices=[]):
            model, found = Dinov2Model.from_pretrained(folder, local_files_only=True, output_loading_info=True)
    except Exception as error:  # transformers raises many exception types
        raise AnimaError(f"Cannot load the image encoder in {folder}: {first_line(error)}.") from error
    require(not found["missing_keys"], f"{folder / WEIGHTS} does not fit its {CONFIG}. {wanted}")
    return Embedder(model.float().eval().requires_grad_(False), identity)
