"""Making cache entries. Threads decode ahead of the encoder and write behind it, so that it never waits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...base.callbacks import Observer, stop_if_asked
from ...base.encoders import ImageCodec, TextEncoder
from ...base.messages import say
from ...base.threads import in_threads
from ...families.contract import DEFAULT_SPACE
from ...families.latent_space import LatentSpace
from ..media.images import to_pixels
from ..media.rendering import render_images, render_masks
from ..media.views import View
from ..sources.dataset import Item
from .entries import LATENTS, MASK, compact, is_whole, write_entry

_BATCH_PIXELS, _MAX_IMAGES = 1024 * 1024, 16
"""One image of that size keeps a GPU busy, so by default only smaller ones are batched."""
_BATCH_CHARACTERS = 16_000
_MAX_TEXTS = 32
_SLACK = 20
"""The texts of a batch differ in length by at most a tenth, and this many characters."""


class Shot(NamedTuple):
    item: Item
    view: View


class Made(NamedTuple):
    path: Path
    tensors: Mapping[str, Tensor]
    what: str


def store(stage: str, entries: Iterable[Made], total: int, observer: Observer) -> int:
    done = 0
    for done, _ in enumerate(in_threads(lambda made: write_entry(*made), entries, ahead=2), 1):
        observer.progress(stage, done, total)
        stop_if_asked(observer)
    if 0 < done < total:  # another process made the rest
        observer.progress(stage, total, total)
    return done


def _rendered(
    shots: Mapping[Path, Shot], render: Callable[[Item, list[View]], list[Image.Image]]
) -> Iterator[tuple[Path, Image.Image]]:
    """Render the images bucket by bucket, decoding each file once for all its crops and flips."""
    of_item: dict[int, list[Path]] = defaultdict(list)
    for path in sorted(shots, key=lambda path: shots[path].item.bucket):
        of_item[id(shots[path].item)].append(path)

    def work(paths: list[Path]) -> list[tuple[Path, Image.Image]]:
        paths = [path for path in paths if not is_whole(path)]
        images = render(shots[paths[0]].item, [shots[path].view for path in paths]) if paths else []
        return list(zip(paths, images, strict=True))

    for pairs in in_threads(work, of_item.values()):
        yield from pairs


def _in_batches(pairs: Iterable[tuple[Path, Image.Image]], size: int) -> Iterator[dict[Path, Image.Image]]:
    batch: dict[Path, Image.Image] = {}
    for path, image in pairs:
        if batch and next(iter(batch.values())).size != image.size:
            yield batch
            batch = {}
        batch[path] = image
        if len(batch) >= (size or min(_BATCH_PIXELS // (image.width * image.height), _MAX_IMAGES)):
            yield batch
            batch = {}
    if batch:
        yield batch


def encode_images(shots: Mapping[Path, Shot], codec: ImageCodec, batch_size: int, observer: Observer) -> int:
    def entries() -> Iterator[Made]:
        for batch in _in_batches(_rendered(shots, render_images), batch_size):
            stop_if_asked(observer)
            latents = codec.encode(torch.stack([to_pixels(image) for image in batch.values()]))
            for path, latent in zip(batch, latents, strict=True):
                yield Made(path, {LATENTS: latent}, shots[path].item.path.name)

    return store(say("Caching images"), entries(), len(shots), observer)


def encode_masks(shots: Mapping[Path, Shot], observer: Observer, space: LatentSpace = DEFAULT_SPACE) -> int:
    """Cache loss masks as `[1, 1, h, w]`, where each latent cell's weight is the mean of its pixels'."""

    def entries() -> Iterator[Made]:
        for path, mask in _rendered(shots, render_masks):
            weights = F.avg_pool2d(torch.from_numpy(np.array(mask))[None, None] / 255, space.space_factor)
            yield Made(path, {MASK: weights}, shots[path].item.path.name)

    return store(say("Caching masks"), entries(), len(shots), observer)


def encode_texts(texts: Mapping[Path, str], encoder: TextEncoder, observer: Observer) -> int:
    def entries() -> Iterator[Made]:
        waiting = sorted(texts, key=lambda path: len(texts[path]))  # neighbours in length waste little on padding
        while waiting:
            stop_if_asked(observer)
            longest = len(texts[waiting[-1]])
            alike = sum(len(texts[path]) >= longest * 0.9 - _SLACK for path in waiting[-_MAX_TEXTS:])
            count = min(max(_BATCH_CHARACTERS // (longest + 1), 1), alike)
            batch = [path for path in (waiting.pop() for _ in range(count)) if not is_whole(path)]
            encoded = encoder.encode([texts[path] for path in batch], literal=True) if batch else []
            for path, text in zip(batch, encoded, strict=True):
                yield Made(path, compact(text), repr(texts[path][:40]))

    return store(say("Caching captions"), entries(), len(texts), observer)


def copy_entries(loans: Mapping[Path, Callable[[], Mapping[str, Tensor]]], observer: Observer) -> int:
    entries = in_threads(lambda path: Made(path, loans[path](), "a reused entry"), loans)
    return store("Copying entries", entries, len(loans), observer)
