"""A run's previews, inside a node."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import torch
from comfy_api.latest import io, ui
from PIL import Image
from torch import Tensor

from ...anima_core.protocols import QUIET, EncodedText
from ...anima_core.training.previews import PreviewKit
from .encoders import codec_of
from .progress import NodeObserver


def preview_kit(texts: Mapping[str, EncodedText], vae: Any) -> PreviewKit:
    """The VAE was made in inference mode, which the training has left. It gives the card back after each picture."""
    codec = codec_of(vae, 0, QUIET)

    @torch.inference_mode()
    def decode(latents: Tensor) -> Tensor:
        try:
            return codec.decode(latents)
        finally:
            comfy.model_management.unload_all_models()

    return PreviewKit(texts, decode, codec.least_decoding_memory)


class NodeWatcher:
    """Shows each preview in the running node, and keeps the latest of each prompt for when it ends."""

    def __init__(self, observer: NodeObserver) -> None:
        self.observer = observer
        self.latest: dict[int, Path] = {}

    def numbers(self, step: int, values: Mapping[str, float]) -> None:
        if "validation_loss" in values:
            self.observer.standing = f"validation {values['validation_loss']:.4f} at step {step}"

    def picture(self, step: int, index: int, path: Path) -> None:
        self.latest[index] = path
        with Image.open(path) as image:
            self.observer.show(image.copy())

    def images(self) -> list[ui.SavedResult]:
        inside = (path.relative_to(folder_paths.get_output_directory()) for path in self.latest.values())
        return [ui.SavedResult(path.name, path.parent.as_posix(), io.FolderType.output) for path in inside]
