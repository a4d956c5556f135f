"""What captions in the host: a listed model, a folder in `models/captioners`, or a stock CLIP that can see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import folder_paths
from PIL import Image

from ...anima_core.base.errors import require
from ...anima_core.data.captioning.sentences import SIDE, tidied
from ...anima_core.data.captioning.settings import CaptionerSettings
from ...anima_core.data.media.images import to_bytes
from ...anima_core.jobs.captioners import LISTED
from ...anima_core.jobs.hub import CONFIG
from . import age

KIND = "captioners"
_DOWNLOADS = {f"{name.partition('/')[2]} ({about})": name for name, about in LISTED.items()}


def add_folder() -> None:
    folder_paths.add_model_folder_path(KIND, str(Path(folder_paths.models_dir) / KIND))


def roots() -> list[Path]:
    return list(map(Path, folder_paths.get_folder_paths(KIND)))


def _folders() -> dict[str, Path]:
    return {file.parent.name: file.parent for root in reversed(roots()) for file in sorted(root.glob(f"*/{CONFIG}"))}


def choices() -> list[str]:
    return [*_DOWNLOADS, *_folders()]


def model_of(choice: str) -> str:
    """A listed model's repository, or else the path of a folder."""
    name = _DOWNLOADS.get(choice, choice).rpartition("/")[2]
    if repository := next((one for one in LISTED if one.endswith(f"/{name}")), None):
        return repository
    require(name in _folders(), f"There is no model in models/{KIND}/{choice}. Put it there, and press R.")
    return str(_folders()[name])


@dataclass(frozen=True)
class HostCaptioner:
    """It takes one image at a time, since Qwen would put a batch into one prompt."""

    clip: Any
    settings: CaptionerSettings
    side: int = SIDE
    max_batch_size: int = 1

    def _describe(self, image: Image.Image) -> str:
        age.CAPTIONING.require()
        clip = self.clip
        pixels = to_bytes(image).permute(1, 2, 0)[None] / 255
        tokens = clip.tokenize(
            self.settings.instruction, image=pixels, skip_template=False, min_length=1, thinking=False
        )
        require(
            any(isinstance(token[0], dict) for rows in tokens.values() for row in rows for token in row),
            f"This CLIP, a {type(clip.cond_stage_model).__name__}, would not look at the images. Load Qwen3-VL, "
            "Qwen3.5, Gemma 3 with its vision weights or Gemma 4, with the type stable_diffusion.",
        )
        ids = clip.generate(tokens, do_sample=False, max_length=self.settings.max_tokens)
        return tidied(clip.decode(ids), len(ids) >= self.settings.max_tokens)

    def caption(self, images: Sequence[Image.Image]) -> list[str]:
        return list(map(self._describe, images))
