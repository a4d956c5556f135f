"""Reusing sd-scripts' Anima cache files. They do not record their source, so they cannot be checked."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...base.errors import require
from ...data.cache.entries import LATENTS, compact
from ...data.cache.plan import Loan
from ...data.media.buckets import SIZE_MULTIPLE, Size
from ...data.media.views import View
from ...data.sources.dataset import Item
from ...families.anima.context import HIDDEN, IDS, WEIGHTS
from ...families.wan_vae.network import LATENT_CHANNELS, SPACE_FACTOR
from . import files
from .buckets import TheirBuckets

_TEXT_ARRAYS = (files.EMBEDS, files.EMBEDS_MASK, files.T5_IDS, files.T5_MASK)
_MIN_AREA = 0.7
"""A fraction of our bucket's area. A smaller size was cached for another resolution."""


def _require_valid(is_valid: bool, path: Path) -> None:
    require(is_valid, f"{path} does not hold what sd-scripts writes for Anima. Delete it, and it is encoded anew.")


def _read_latents(path: Path, name: str, bucket: Size) -> dict[str, Tensor]:
    array = files.read_arrays(path, [name])[name]
    sides = (bucket[1] // SPACE_FACTOR, bucket[0] // SPACE_FACTOR)
    shapes = (LATENT_CHANNELS, *sides), (LATENT_CHANNELS, 1, *sides)
    _require_valid(array.shape in shapes and array.dtype.kind == "f", path)
    latents = torch.tensor(array).float().reshape(shapes[1])
    _require_valid(bool(latents.isfinite().all()), path)
    return {LATENTS: latents}


def _read_text(path: Path) -> dict[str, Tensor]:
    hidden, hidden_mask, ids, ids_mask = files.read_arrays(path, _TEXT_ARRAYS).values()
    _require_valid(hidden.ndim == 2 and hidden.shape[:1] == hidden_mask.shape and hidden.dtype.kind == "f", path)
    _require_valid(ids.ndim == 1 and ids.shape == ids_mask.shape and ids.dtype.kind == "i", path)
    states = torch.tensor(hidden[hidden_mask != 0]).float()
    tokens = torch.tensor(ids[ids_mask != 0]).int()
    _require_valid(bool(len(states) and len(tokens) and states.isfinite().all() and tokens.min() >= 0), path)
    return compact({HIDDEN: states, IDS: tokens, WEIGHTS: torch.ones(len(tokens))})


def _bucket_among(item: Item, names: Mapping[str, int]) -> Size | None:
    matches = filter(None, (re.fullmatch(r"latents_(\d+)x(\d+)", name) for name in names))
    sizes = [(int(match[2]) * SPACE_FACTOR, int(match[1]) * SPACE_FACTOR) for match in matches]
    sizes = [size for size in sizes if size[0] % SIZE_MULTIPLE == size[1] % SIZE_MULTIPLE == 0]
    buckets = item.source.buckets
    if buckets.enabled:
        least = _MIN_AREA * math.prod(item.bucket)
        most = math.prod(buckets.resolution)
        near = sorted((size for size in sizes if least <= math.prod(size) <= most), key=math.prod, reverse=True)
    else:
        near = []
    wanted = (TheirBuckets.of(buckets).choose(item.size), item.bucket, *near)
    return next((size for size in wanted if size in sizes), None)


class SdScriptsLender:
    """Offers sd-scripts' usable files to our cache, and counts the reasons why the rest are not usable."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._namesakes = files.namesakes(items)
        self._images: Counter[str] = Counter()
        self._texts: Counter[str] = Counter()

    def latents(self, item: Item) -> tuple[Size, Mapping[View, Loan]]:
        path = files.latents_file(item, files.ANIMA)
        sums = files.checksums(path)
        bucket = _bucket_among(item, sums)
        refusals = {
            "have no readable file": not sums,
            "share their file with an image of the same name": item.path in self._namesakes,
            "were cached without their EXIF rotation": item.orientation != 1,
            "were cached without their PNG gamma or transparency": bool(item.corrections),
            "were cached by their blank first frame": item.still_frame > 0,
            "need random crops": item.source.pictures.random_crop,
            "were cached at another resolution": bucket is None,
        }
        refusal = next((reason for reason, applies in refusals.items() if applies), "")
        self._images[refusal] += 1
        if refusal or bucket is None:
            return item.bucket, {}
        end = files.ending(bucket, files.ANIMA)
        names = {View(): f"latents{end}", View(flipped=True): f"latents_flipped{end}"}
        return bucket, {
            view: Loan((name, sums[name]), partial(_read_latents, path, name, bucket))
            for view, name in names.items()
            if name in sums
        }

    def text(self, item: Item, text: str) -> Loan | None:
        """Offer a cached text only if it is a one-line caption as written, since that is what sd-scripts caches."""
        if not text:
            return None
        path = files.text_file(item)
        as_written = text == item.caption and "\n" not in text
        sums = files.checksums(path) if as_written else {}
        refusals = {
            "differ from the caption's first line": not as_written,
            "have no readable file": not all(name in sums for name in _TEXT_ARRAYS),
            "share their file with an image of the same name": item.path in self._namesakes,
        }
        refusal = next((reason for reason, applies in refusals.items() if applies), "")
        self._texts[refusal] += 1
        return None if refusal else Loan([sums[name] for name in _TEXT_ARRAYS], partial(_read_text, path))

    def report(self) -> str:
        lines = [
            f"Reusing sd-scripts' files for {self._images['']} images and {self._texts['']} texts. They cannot be "
            "checked against their source: if an image, caption or encoder has changed since, the old one is trained."
        ]
        for what, counts in (("images", self._images), ("texts", self._texts)):
            lines += [f"{count} {what} {reason}, and are encoded here." for reason, count in counts.items() if reason]
        return " ".join(lines)
