"""Showing a dataset's contact sheet in its node."""

from __future__ import annotations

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


def sheet_of(dataset: Dataset, observer: Observer) -> tuple[Tensor, ui.SavedResult]:
    """Return the sheet as an IMAGE, and as a file for the canvas. An unchanged sheet is not drawn again."""
    file = Path(folder_paths.get_temp_directory()) / f"anima_sheet_{sheet_key(dataset)}.png"
    if not file.exists():
        write_if_missing(file, png_bytes(contact_sheet(dataset, observer=observer)))
    with Image.open(file) as sheet:
        return torch.from_numpy(np.array(sheet))[None] / 255, ui.SavedResult(file.name, "", io.FolderType.temp)
