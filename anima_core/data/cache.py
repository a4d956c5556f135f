"""The cache of latents and encoded texts. An entry's name is a hash of all that made it, so none is ever stale."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..errors import AnimaError, require
from ..formats.tensor_file import SUFFIX, open_weights, write_weights
from ..formats.weights import Weights
from ..hashing import key_of
from ..protocols import QUIET, ImageCodec, Observer, TextEncoder, stop_if_asked
from .dataset import Dataset, Item
from .images import decode_image, fit, to_pixels
from .threads import in_threads

FORMAT_KEY, FORMAT_VERSION = "anima_cache", "1"
LATENTS = "latents"
_TEXT_BATCH = 8


@dataclass(frozen=True)
class CachedItem:
    item: Item
    latents: Path
    text: Path


@dataclass(frozen=True)
class CachedDataset:
    """A handle to files: it holds no tensors and no encoders."""

    dataset: Dataset
    folder: Path
    items: tuple[CachedItem, ...]
    empty_text: Path
    encoded: tuple[int, int]
    """How many pictures and texts were not in the cache before."""

    def files(self) -> set[Path]:
        return {self.empty_text, *(path for item in self.items for path in (item.latents, item.text))}

    def report(self) -> str:
        return "{} pictures are cached. Newly encoded: {} pictures, {} texts.".format(len(self.items), *self.encoded)


def read_entry(path: Path) -> dict[str, Tensor]:
    try:
        return open_weights(path).tensors()
    except AnimaError as error:
        raise AnimaError(f"A cache entry is missing or damaged; cache the dataset again. {error}") from error


def _is_whole(path: Path) -> bool:
    try:
        return open_weights(path).metadata.get(FORMAT_KEY) == FORMAT_VERSION
    except AnimaError:
        return False


def _write_entry(path: Path, tensors: Mapping[str, Tensor], what: str) -> None:
    require(all(t.isfinite().all() for t in tensors.values()), f"Encoding {what} gave NaN. Check the encoder's file.")
    write_weights(path, Weights.of(tensors), {FORMAT_KEY: FORMAT_VERSION})


def _compact(tensor: Tensor) -> Tensor:
    """Text states in fp16, which is finer than the bf16 that models read them in, unless they would overflow it."""
    fits = tensor.ndim > 1 and tensor.is_floating_point() and tensor.abs().max() < torch.finfo(torch.float16).max
    return tensor.half() if fits else tensor


def _pixels(item: Item) -> Tensor:
    try:
        data = item.path.read_bytes()
    except OSError as error:
        raise AnimaError(f"Cannot read {item.path}: {error.strerror}.") from error
    require(hashlib.sha256(data).hexdigest() == item.digest, f"{item.path} changed after it was checked. Run again.")
    return to_pixels(fit(decode_image(data), item.bucket))


def _encode_pictures(missing: Mapping[Path, Item], codec: ImageCodec, observer: Observer) -> None:
    for done, (path, pixels) in enumerate(zip(missing, in_threads(_pixels, missing.values()), strict=True), 1):
        stop_if_asked(observer)
        _write_entry(path, {LATENTS: codec.encode(pixels[None])[0]}, missing[path].path.name)
        observer.progress("Caching pictures", done, len(missing))


def _encode_texts(missing: Mapping[Path, str], encoder: TextEncoder, observer: Observer) -> None:
    paths = sorted(missing, key=lambda path: len(missing[path]))  # neighbours in length waste little on padding
    for start in range(0, len(paths), _TEXT_BATCH):
        stop_if_asked(observer)
        batch = paths[start : start + _TEXT_BATCH]
        for path, text in zip(batch, encoder.encode([missing[path] for path in batch], literal=True), strict=True):
            _write_entry(path, {key: _compact(tensor) for key, tensor in text.items()}, repr(missing[path][:40]))
        observer.progress("Caching captions", start + len(batch), len(paths))


def build_cache(
    dataset: Dataset, encoder: TextEncoder, codec: ImageCodec, folder: Path, observer: Observer = QUIET
) -> CachedDataset:
    """Encode whatever the cache lacks. What is finished stays, also if the job is stopped."""
    dataset.require_items()

    def entry(kind: str, *made_by: object) -> Path:
        return folder / kind / f"{key_of(FORMAT_VERSION, *made_by)}{SUFFIX}"

    texts = {text: entry("text", encoder.identity, text) for text in ("", *(item.caption for item in dataset.items))}
    items = tuple(
        CachedItem(item, entry(LATENTS, codec.identity, item.digest, item.bucket), texts[item.caption])
        for item in dataset.items
    )
    new_pictures = {cached.latents: cached.item for cached in items if not _is_whole(cached.latents)}
    new_texts = {path: text for text, path in texts.items() if not _is_whole(path)}
    _encode_pictures(new_pictures, codec, observer)
    _encode_texts(new_texts, encoder, observer)
    return CachedDataset(dataset, folder, items, texts[""], (len(new_pictures), len(new_texts)))
