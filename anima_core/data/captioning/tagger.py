"""Tagging images with a WD v3 tagger."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ...base.callbacks import Observer
from ...base.errors import require
from ...base.toml_file import blaming, read_json
from ...weights.tensor_file import open_weights
from ..media.images import to_bytes
from .settings import CaptionerSettings
from .tagger_network import TaggerNetwork, arguments_of
from .tags import RATING, Tag, caption_of, read_tags

CONFIG, WEIGHTS, TAGS = FILES = "config.json", "model.safetensors", "selected_tags.csv"


def tagger_input(image: Image.Image, side: int) -> Tensor:
    """Centre an RGB image on a white square, and return that as BGR `[3, side, side]` in -1..1."""
    length = max(image.size)
    square = Image.new("RGB", (length, length), "white")
    square.paste(image, ((length - image.width) // 2, (length - image.height) // 2))
    return to_bytes(square.resize((side, side), Image.Resampling.BICUBIC)).flip(0) / 127.5 - 1


@dataclass(frozen=True)
class Tagger:
    """It computes in fp32 on any device: the networks are small, and a tag near its threshold then never flips."""

    network: TaggerNetwork
    tags: Sequence[Tag]
    settings: CaptionerSettings

    @property
    def side(self) -> int:
        return 4 * self.network.arguments.side

    @property
    def max_batch_size(self) -> int:
        return self.settings.batch_size

    @torch.no_grad()
    def _probabilities(self, images: Sequence[Image.Image]) -> list[list[float]]:
        pixels = torch.stack([tagger_input(image, self.network.arguments.side) for image in images])
        return self.network(pixels.to(self.network.pos_embed.device)).sigmoid().tolist()

    def sees(self, image: Image.Image, names: Sequence[str]) -> list[float]:
        """The probability of each of these tags. One that it does not know has 0."""
        known = dict(zip((tag.name for tag in self.tags), self._probabilities([image])[0], strict=True))
        return [known.get(name, 0) for name in names]

    def caption(self, images: Sequence[Image.Image]) -> list[str]:
        settings = self.settings
        captions = []
        least = min(settings.general_threshold, settings.character_threshold)
        for row in self._probabilities(images):
            pairs = zip(self.tags, row, strict=True)
            captions.append(caption_of(((t, p) for t, p in pairs if p > least or t.category == RATING), settings))
        return captions


def load_tagger(folder: Path, settings: CaptionerSettings, device: torch.device, observer: Observer) -> Tagger:
    for name in FILES:
        require((folder / name).is_file(), f"{folder} has no {name}. A tagger needs {', '.join(FILES)}.")
    config = read_json(folder / CONFIG, observer.note)
    with blaming(folder / CONFIG), torch.device("meta"):
        require(isinstance(config, dict), "it is not a model's configuration.")
        network = TaggerNetwork(arguments_of(config))
    tags = read_tags(folder / TAGS)
    outputs = network.arguments.num_classes
    require(len(tags) == outputs, f"{folder / TAGS} has {len(tags)} tags, but the model has {outputs} outputs.")
    weights = open_weights(folder / WEIGHTS)
    weights.require_fit(network)
    weights.cast(torch.float32).fill(network, device, observer)
    return Tagger(network, tags, settings)
