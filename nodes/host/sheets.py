"""Showing a sheet of images in its node."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

import folder_paths
import numpy as np
import torch
from comfy_api.latest import io, ui
from PIL import Image
from torch import Tensor

from ...anima_core.base.callbacks import Observer
from ...anima_core.base.files import write_if_missing
from ...anima_core.data.media.images import png_bytes
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.data.sources.sheet import contact_sheet, sheet_key


def _shown(key: str, draw: Callable[[], Image.Image]) -> tuple[Tensor, ui.SavedResult]:
    file = Path(folder_paths.get_temp_directory()) / f"anima_sheet_{key}.png"
    if not file.exists():
        write_if_missing(file, png_bytes(draw()))
    with Image.open(file) as sheet:
        return torch.from_numpy(np.array(sheet))[None] / 255, ui.SavedResult(file.name, "", io.FolderType.temp)


def sheet_of(dataset: Dataset, observer: Observer) -> tuple[Tensor, ui.SavedResult]:
    """Return the sheet as an IMAGE, and as a file for the canvas. An unchanged sheet is not drawn again."""
    return _shown(sheet_key(dataset), lambda: contact_sheet(dataset, observer=observer))


def shown_image(image: Image.Image) -> tuple[Tensor, ui.SavedResult]:
    """Return an image in the same two forms."""
    return _shown(hashlib.sha256(image.tobytes()).hexdigest()[:32], lambda: image)
