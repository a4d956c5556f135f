"""An image's signature: its brightness at 32x32, and its colour at 8x8. They are cached by the image's hash."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image
from safetensors import SafetensorError

from ...base.callbacks import Observer, stop_if_asked
from ...base.errors import AnimaError
from ...base.files import write_bytes
from ...base.hashing import key_of
from ...base.threads import in_threads
from ..media.rendering import render_small
from ..sources.dataset import Item
from ..sources.index import FOLDER

SIDE = 32
_COLOUR_SIDE = 8
_DECODED_SIDE = 256
LENGTH = SIDE**2 + 2 * _COLOUR_SIDE**2
_VERSION = 1


def signature_of(image: Image.Image) -> NDArray[np.uint8]:
    luma, *chroma = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC).convert("YCbCr").split()
    return np.concatenate(
        [np.asarray(one).ravel() for one in (luma, *(plane.reduce(SIDE // _COLOUR_SIDE) for plane in chroma))]
    )


def planes(signatures: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Split `[n, LENGTH]` into `[n, 32, 32]` and `[n, 2, 8, 8]`, as floats."""
    luma, chroma = np.split(signatures.astype(np.float32), [SIDE**2], axis=1)
    return luma.reshape(-1, SIDE, SIDE), chroma.reshape(-1, 2, _COLOUR_SIDE, _COLOUR_SIDE)


def _read(file: Path) -> dict[str, NDArray[np.uint8]]:
    with suppress(OSError, SafetensorError, KeyError, ValueError):
        stored = safetensors.numpy.load(file.read_bytes())
        digests = (row.tobytes().hex() for row in stored["digests"])
        os.utime(file)
        return dict(zip(digests, stored["signatures"].reshape(-1, LENGTH), strict=True))
    return {}


def _write(file: Path, known: Mapping[str, NDArray[np.uint8]]) -> None:
    digests = np.frombuffer(bytes.fromhex("".join(known)), np.uint8).reshape(len(known), -1)
    tensors = {"digests": digests, "signatures": np.stack(list(known.values()))}
    with suppress(AnimaError):  # it is only a cache
        write_bytes(file, safetensors.numpy.save(tensors, {"anima_signatures": str(_VERSION)}), overwrite=True)


def signatures_in(
    folder: Path, items: Sequence[Item], cache: Path | None, observer: Observer
) -> dict[str, NDArray[np.uint8]]:
    """Return the signatures of a source folder's images, by their hashes. A stopped call keeps what it has made."""
    file = cache and cache / FOLDER / f"{key_of(os.path.abspath(folder), 'signatures', _VERSION)}.safetensors"
    stored = _read(file) if file else {}
    images = {item.digest: item for item in items}
    known = {digest: stored[digest] for digest in images if digest in stored}
    missing = [item for digest, item in images.items() if digest not in known]
    try:
        made = in_threads(lambda item: signature_of(render_small(item, _DECODED_SIDE)), missing)
        for done, (item, signature) in enumerate(zip(missing, made, strict=True), 1):
            known[item.digest] = signature
            observer.progress("Looking for near-duplicates", done, len(missing))
            stop_if_asked(observer)
    finally:
        if file and known.keys() - stored.keys():
            _write(file, known)
    return known
