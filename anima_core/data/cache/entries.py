"""One file of the cache. It is written atomically, and its name is a hash of all that made it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...base.errors import AnimaError, require
from ...base.hashing import key_of
from ...weights.lazy import Weights
from ...weights.tensor_file import SUFFIX, open_weights, write_weights

FORMAT_KEY, FORMAT_VERSION = "anima_cache", "1"
LATENTS, TEXT, MASK = "latents", "text", "mask"
"""The cache's subfolders. The first and the last also name the one tensor in their entries."""
CONTROL = "control"
KINDS = LATENTS, TEXT, MASK, CONTROL


def entry_path(folder: Path, *made_by: object) -> Path:
    return folder / f"{key_of(FORMAT_VERSION, *made_by)}{SUFFIX}"


def read_entry(path: Path) -> dict[str, Tensor]:
    try:
        return open_weights(path).tensors()
    except AnimaError as error:
        raise AnimaError(f"A cache entry is missing or damaged; cache the dataset again. {error}") from error


def is_whole(path: Path) -> bool:
    try:
        return open_weights(path).metadata.get(FORMAT_KEY) == FORMAT_VERSION
    except AnimaError:
        return False


def write_entry(path: Path, tensors: Mapping[str, Tensor], what: str) -> None:
    """Write an entry, unless another process has done so meanwhile: it may be reading that file."""
    require(all(t.isfinite().all() for t in tensors.values()), f"Encoding {what} gave NaN. Check the encoder's file.")
    try:
        if not is_whole(path):
            write_weights(path, Weights.of(tensors), {FORMAT_KEY: FORMAT_VERSION}, overwrite=True)
    except AnimaError as error:
        if not is_whole(path):
            raise AnimaError(f"{error} What is cached so far is kept, and the next run continues from it.") from error


def compact(text: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Cast text states to fp16 unless they would overflow. That is finer than the bf16 that models read them in."""

    def fits(tensor: Tensor) -> bool:
        return tensor.ndim > 1 and tensor.is_floating_point() and bool(tensor.abs().max() < torch.finfo(torch.half).max)

    return {key: tensor.half() if fits(tensor) else tensor for key, tensor in text.items()}
