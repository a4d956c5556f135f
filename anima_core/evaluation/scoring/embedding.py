"""Describing images with DINOv2, so that they can be compared."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from ...base.errors import AnimaError, MissingPackage, first_line, require
from ...base.installing import install_command
from ...base.toml_file import read_json
from ...data.media.images import to_bytes
from ...weights.tensor_file import open_weights

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
MAX_TAGS = 8
LARGE = 224
_SMALL = 112
_LAYOUT_SIDE = 16
_GRID_SIDE = 4
_COLOURS_SIDE = 32
_COARSE_LEVELS = 4
_FINE_LEVELS = 16
_LEAST_COVER = 0.001
"""The share of an image from which a colour counts as one of its palette."""
_TINY = 1e-6


class Features(NamedTuple):
    """One row for each image. All but the last two have a length of 1."""

    content: Tensor
    """DINOv2's class token."""
    texture: Tensor
    """How much the subject's patch tokens vary, in the middle layers."""
    arrangement: Tensor
    """What is where: a middle layer's patch tokens on a coarse grid, less their mean."""
    colours: Tensor
    """A coarse histogram of the subject's colours. DINOv2 is trained to ignore colour."""
    palette: Tensor
    """A fine histogram of the whole image, in which a colour counts nearly the same however much it covers."""
    layout: Tensor
    """The image at `[3, 16, 16]`, in 0..1."""
    tags: Tensor
    """The tagger's probabilities of what the image's prompt asks for, padded with zeros."""

    def at(self, rows: Sequence[int]) -> Features:
        return Features(*(values[list(rows)] for values in self))

    @classmethod
    def joined(cls, parts: Iterable[Features]) -> Features:
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))


def is_small(side: int) -> bool:
    """Whether the encoder sees every pixel of such an image, and would gain nothing from its usual input size."""
    return side <= _SMALL


def _unit(values: Tensor) -> Tensor:
    return functional.normalize(values.reshape(1, -1), dim=1)


def _on_grid(tokens: Tensor) -> Tensor:
    return tokens[0, 1:].unflatten(0, (math.isqrt(tokens.shape[1] - 1), -1))


def subject_weights(patches: Tensor) -> Tensor:
    """Weigh `[side, side, width]` patch tokens by how unlike those along the top and the sides they are."""
    patches = functional.normalize(patches, dim=-1)
    border = torch.cat([patches[0], patches[:, 0], patches[:, -1]])
    unlike = -(patches @ border.T).topk(len(border) // 6).values.mean(-1)
    unlike = unlike - unlike.min() + _TINY
    weights = (unlike / unlike.quantile(0.9)).clamp(max=1) ** 3
    return weights / weights.sum()


def _deviations(patches: Tensor, weights: Tensor) -> Tensor:
    mean = (weights[..., None] * patches).sum((0, 1))
    return _unit((weights[..., None] * (patches - mean).square()).sum((0, 1)).sqrt())


def colour_histogram(pixels: Tensor, weights: Tensor) -> Tensor:
    """A pixel is shared among the nearest bins."""
    levels = functional.adaptive_avg_pool2d(pixels, _COLOURS_SIDE).flatten(1) * (_COARSE_LEVELS - 1)
    shares = (1 - (levels[..., None] - torch.arange(_COARSE_LEVELS)).abs()).clamp(min=0)
    weights = functional.interpolate(weights[None, None], _COLOURS_SIDE, mode="bilinear").flatten()
    return _unit(torch.einsum("p,pi,pj,pk->ijk", weights, *shares).sqrt())


def _palette(pixels: Tensor) -> Tensor:
    red, green, blue = (pixels.flatten(1) * (_FINE_LEVELS - 1)).round().long()
    counts = torch.bincount((red * _FINE_LEVELS + green) * _FINE_LEVELS + blue, minlength=_FINE_LEVELS**3)
    return _unit((counts / (_LEAST_COVER * len(red))).log1p())


@dataclass(frozen=True)
class Embedder:
    """It runs on the CPU, so it takes no VRAM from training, and gives the same scores with any GPU."""

    model: nn.Module
    identity: str

    @torch.no_grad()
    def _run(self, image: Image.Image, size: int) -> tuple[Tensor, Any]:
        """The image is squeezed into a square, as a crop would cut heads off."""
        pixels = to_bytes(image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)) / 255
        normalised = (pixels - _MEAN[:, None, None]) / _STD[:, None, None]
        return pixels, self.model(pixel_values=normalised[None], output_hidden_states=True)

    def patches(self, image: Image.Image) -> tuple[Tensor, Tensor]:
        """Return the pixels, and the last layer's patch tokens as `[side, side, width]`."""
        pixels, output = self._run(image, LARGE)
        return pixels, _on_grid(output.last_hidden_state)

    def embed(self, image: Image.Image, side: int) -> Features:
        """`side` is that of the sampled images."""
        pixels, output = self._run(image, _SMALL if is_small(side) else LARGE)
        depth = len(output.hidden_states) - 1
        middle = [_on_grid(output.hidden_states[math.ceil(depth * sixths / 6)]) for sixths in (2, 3, 4)]
        middle = [functional.layer_norm(layer, layer.shape[-1:]) for layer in middle]
        weights = subject_weights(_on_grid(output.last_hidden_state))
        grid = functional.adaptive_avg_pool2d(middle[-1].permute(2, 0, 1), _GRID_SIDE)
        return Features(
            content=_unit(output.pooler_output),
            texture=_unit(torch.cat([_deviations(layer, weights) for layer in middle])),
            arrangement=_unit(grid - grid.mean((1, 2), keepdim=True)),
            colours=colour_histogram(pixels, weights),
            palette=_palette(pixels),
            layout=functional.adaptive_avg_pool2d(pixels, _LAYOUT_SIDE)[None],
            tags=torch.zeros(1, MAX_TAGS),
        )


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
