"""The images that a run writes, which are no dataset items even if its output folder lies inside the dataset."""

from __future__ import annotations

import re
from collections.abc import Sequence

GIVEN_FOLDER = "pictures"
"""In the cache, for images that a graph hands over as tensors."""
PREVIEW_FOLDER = "sample"
PREVIEW_NAME = re.compile(r"(?P<run>.+)-step(?P<step>[0-9]{6,12})-(?P<number>[0-9]{2,3})-seed[0-9]+\.(png|mp4)")
_WANDB_RUN = re.compile(r"(^|/)wandb/(latest-run|(offline-)?run-[0-9]{8}_[0-9]{6}-[^/]+)/")


def is_output(folders: Sequence[str], name: str) -> bool:
    """`folders` lead from the dataset's own to the file. So previews train if their folder is named as the dataset."""
    if folders and folders[-1] == PREVIEW_FOLDER and PREVIEW_NAME.fullmatch(name):
        return True
    return "wandb" in folders and bool(_WANDB_RUN.search("/".join(folders) + "/"))
