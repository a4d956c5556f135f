"""An image's signature: its brightness at 32x32, and its colour at 8x8. They are cached by the image's hash."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...base.callbacks import Observer
from ...base.hashing import key_of
from ..media.rendering import render_small
from ..sources.dataset import Item
from ..sources.vectors import VERSION, vectors_of

SIDE = 32
_COLOUR_SIDE = 8
_DECODED_SIDE = 256
LENGTH = SIDE**2 + 2 * _COLOUR_SIDE**2


def signature_of(image: Image.Image) -> NDArray[np.uint8]:
    luma, *chroma = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC).convert("YCbCr").split()
    return np.concatenate(
        [np.asarray(one).ravel() for one in (luma, *(plane.reduce(SIDE // _COLOUR_SIDE) for plane in chroma))]
    )


def planes(signatures: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Split `[n, LENGTH]` into `[n, 32, 32]` and `[n, 2, 8, 8]`, as floats."""
    luma, chroma = np.split(signatures.astype(np.float32), [SIDE**2], axis=1)
    return luma.reshape(-1, SIDE, SIDE), chroma.reshape(-1, 2, _COLOUR_SIDE, _COLOUR_SIDE)


def signatures_in(
    folder: Path, items: Sequence[Item], cache: Path | None, observer: Observer
) -> dict[str, NDArray[np.uint8]]:
    """Return the signatures of a source folder's images, by their hashes."""
    place = (cache, key_of(os.path.abspath(folder), "signatures", VERSION)) if cache else None
    return vectors_of(
        items,
        lambda item: signature_of(render_small(item, _DECODED_SIDE)),
        place,
        observer,
        "Looking for near-duplicates",
    )
