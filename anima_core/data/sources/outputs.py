"""Recognising the images that a run writes, so that they are not trained if its output is inside the dataset."""

from __future__ import annotations

import re
from collections.abc import Sequence

GIVEN_FOLDER = "pictures"
"""The cache's subfolder for images that a workflow passes as tensors."""
PREVIEW_FOLDER, SHEET_SUFFIX = "sample", ".scores.png"
PREVIEW_NAME = re.compile(r"(?P<run>.+)-step(?P<step>[0-9]{6,12})-(?P<number>[0-9]{2,3})-seed[0-9]+\.(png|mp4)")
_WANDB_RUN = re.compile(r"(^|/)wandb/(latest-run|(offline-)?run-[0-9]{8}_[0-9]{6}-[^/]+)/")


def is_output(folders: Sequence[str], name: str) -> bool:
    """Whether a file is a preview, a sheet, a grid or a W&B image. `folders` is its path below the dataset's."""
    if name.endswith((SHEET_SUFFIX, ".sweep.png", ".sweep.mp4")):
        return True
    if folders and folders[-1] == PREVIEW_FOLDER and PREVIEW_NAME.fullmatch(name):
        return True
    return "wandb" in folders and bool(_WANDB_RUN.search("/".join(folders) + "/"))
