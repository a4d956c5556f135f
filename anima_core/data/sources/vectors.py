"""A vector for each image, kept beside the index by the image's hash."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from ...base.callbacks import Observer, stop_if_asked
from ...base.errors import AnimaError
from ...base.files import write_bytes
from ...base.threads import in_threads
from .dataset import Item
from .index import FOLDER

VERSION = 1


def _read(file: Path) -> dict[str, NDArray[Any]]:
    with suppress(OSError, SafetensorError, KeyError, ValueError):
        stored = safetensors.numpy.load(file.read_bytes())
        digests = (row.tobytes().hex() for row in stored["digests"])
        os.utime(file)
        return dict(zip(digests, stored["signatures"], strict=True))
    return {}


def _write(file: Path, known: Mapping[str, NDArray[Any]]) -> None:
    digests = np.frombuffer(bytes.fromhex("".join(known)), np.uint8).reshape(len(known), -1)
    tensors = {"digests": digests, "signatures": np.stack(list(known.values()))}
    with suppress(AnimaError):  # it is only a cache
        write_bytes(file, safetensors.numpy.save(tensors, {"anima_signatures": str(VERSION)}), overwrite=True)


def vectors_of(
    items: Sequence[Item],
    describe: Callable[[Item], NDArray[Any]],
    place: tuple[Path, str] | None,
    observer: Observer,
    stage: str,
    ahead: int | None = None,
) -> dict[str, NDArray[Any]]:
    """`place` is a cache folder, and a hash of how they are described. A stopped call keeps what it has made."""
    file = place and place[0] / FOLDER / f"{place[1]}.safetensors"
    stored = _read(file) if file else {}
    images = {item.digest: item for item in items}
    known = {digest: stored[digest] for digest in images if digest in stored}
    missing = [item for digest, item in images.items() if digest not in known]
    try:
        for done, (item, vector) in enumerate(zip(missing, in_threads(describe, missing, ahead), strict=True), 1):
            known[item.digest] = vector
            observer.progress(stage, done, len(missing))
            stop_if_asked(observer)
    finally:
        if file and known.keys() - stored.keys():
            _write(file, known)
    return known
