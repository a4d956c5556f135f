"""Writing sd-scripts' files. The encoding goes through our cache, so it is incremental and can be stopped."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.encoders import ImageCodec, TextEncoder
from ...base.errors import require, some_of
from ...base.threads import in_threads
from ...data.cache.building import CachedDataset, build_cache
from ...data.cache.entries import LATENTS, read_entry
from ...data.cache.plan import CachedItem
from ...data.cache.settings import WHOLE, CacheSettings, Share
from ...data.media.rendering import render_masks
from ...data.media.views import View
from ...data.sources.captions import CaptionSettings
from ...data.sources.dataset import Dataset, Item, Source
from ...families.anima.context import HIDDEN, IDS, token_limits
from . import files
from .buckets import TheirBuckets

_TOKENS = 512


def _as_sd_scripts_items(dataset: Dataset, model: str, share: Share, observer: Observer) -> list[Item]:
    """Put each item in sd-scripts' bucket, with one crop and one text."""

    @cache
    def plain(source: Source) -> tuple[Source, TheirBuckets]:
        pictures = replace(source.pictures, random_crop=False)
        return replace(source, captions=CaptionSettings(), pictures=pictures), TheirBuckets.of(source.buckets)

    items = list[Item]()
    warnings = defaultdict[str, list[str]](list)
    namesakes = files.namesakes(dataset.items)
    sizes: dict[Path, object] = {}
    for item in dataset.items:
        source, buckets = plain(item.source)
        bucket = buckets.choose(files.stored_size(item))
        if item.path in namesakes:
            warnings["get no files, because sd-scripts would share them among images of one name"].append(
                item.path.name
            )
        elif bucket is None:
            warnings["get no files, because they are smaller than bucket_reso_steps"].append(item.path.name)
        elif not files.ending(bucket, model) and sizes.setdefault(item.path, bucket) != bucket:
            warnings[f"are written at their first resolution only, since a {model} file holds one"].append(
                item.path.name
            )
        else:
            if files.stored_size(item) != item.size:
                reason = "are cropped hard, because sd-scripts ignores EXIF's rotation. Save them upright"
                warnings[reason].append(item.path.name)
            if share.has(item.path.name):
                items.append(
                    replace(item, source=source, bucket=bucket, caption=item.source.wording.plain_text(item.caption))
                )
    for reason, names in warnings.items():
        observer.note(f"{len(names)} images {reason}: {some_of(names)}.")
    return items


def _latent_arrays(cached: CachedItem, model: str) -> dict[str, Any]:
    item = cached.item
    size = files.stored_size(item)
    width, height = item.bucket
    # SDXL's conditioning: where the whole image would lie if it were fitted inside the bucket.
    aspect = size[0] / size[1]
    inner = (height * aspect, height) if width / height > aspect else (width, width / aspect)
    left, top = (width - inner[0]) // 2, (height - inner[1]) // 2
    arrays = {"original_size": np.array(size), "crop_ltrb": np.array([left, top, left + inner[0], top + inner[1]])}
    for name, path in zip(("latents", "latents_flipped"), cached.all_latents, strict=False):
        arrays[name] = read_entry(path)[LATENTS][:, 0].float().numpy()
    if item.mask or item.source.pictures.alpha_mask:
        arrays["alpha_mask"] = np.asarray(render_masks(item, [View()])[0], np.float32) / 255
    return {name + files.ending(item.bucket, model): array for name, array in arrays.items()}


def _text_arrays(data: CachedDataset, cached: CachedItem) -> tuple[dict[str, Any], bool]:
    """Return a text file's arrays, and whether the text was truncated."""
    whole = text = read_entry(cached.text)
    limits = token_limits({"qwen3": _TOKENS, "t5": _TOKENS} | data.settings.token_counts)
    for limit in limits:
        text = limit.apply(text)
    hidden = text[HIDDEN].float()
    ids = text[IDS].int()
    rows, tokens = (limit.tokens for limit in limits)
    return {
        files.EMBEDS: F.pad(hidden, (0, 0, 0, rows - len(hidden))).numpy(),
        files.EMBEDS_MASK: (np.arange(rows) < len(hidden)).astype(np.int64),
        files.T5_IDS: F.pad(ids, (0, tokens - len(ids))).numpy(),
        files.T5_MASK: (np.arange(tokens) < len(ids)).astype(np.int32),
        "caption_dropout_rate": np.float32(cached.item.source.caption_dropout),
    }, text is not whole


def _older_files(items: Sequence[Item], model: str) -> Iterator[str]:
    """List older files that sd-scripts may use in place of ours. They are the user's, so they are not deleted."""
    ours = {files.latents_file(item, model) for item in items}
    stems = {item.path.with_suffix("") for item in items}
    pattern = re.compile(rf"(.+?)(_\d{{4,}}x\d{{4,}}_{model}){'?' if model in (files.SD, files.SDXL) else ''}\.npz")
    for folder in {path.parent for path in ours}:
        for match in filter(None, map(pattern.fullmatch, os.listdir(folder))):
            if folder / match[1] in stems and folder / match[0] not in ours:
                yield match[0]


def write_sd_scripts_cache(
    dataset: Dataset,
    encoder: TextEncoder | None,
    codec: ImageCodec,
    folder: Path,
    model: str = files.ANIMA,
    observer: Observer = QUIET,
    settings: CacheSettings | None = None,
    share: Share = WHOLE,
) -> None:
    """Write the files. `codec` must scale latents as sd-scripts does for `model`. Texts need an `encoder`."""
    require(not dataset.has_clips, "sd-scripts' cache files are for images, and the dataset has videos.")
    items = _as_sd_scripts_items(dataset, model, share, observer)
    if not items:
        return
    theirs = replace(dataset, items=tuple(items))
    data = build_cache(theirs, encoder, codec, folder, observer, settings, purpose=f"{model}-{share.rank}")
    by_image: dict[Path, list[CachedItem]] = defaultdict(list)
    for cached in data.items:
        by_image[cached.item.path].append(cached)

    def write(sizes: list[CachedItem]) -> tuple[int, bool]:
        first = sizes[0]
        cut = False
        arrays = {name: array for cached in sizes for name, array in _latent_arrays(cached, model).items()}
        ends = {files.ending(cached.item.bucket, model) for cached in sizes}
        written = int(
            files.update_file(files.latents_file(first.item, model), arrays, lambda n: not n.endswith(tuple(ends)))
        )
        if encoder:
            arrays, cut = _text_arrays(data, first)
            written += files.update_file(files.text_file(first.item), arrays, compress=True)
        return written, cut

    written = cut = 0
    for done, (count, was_cut) in enumerate(in_threads(write, by_image.values()), 1):
        stop_if_asked(observer)
        written = written + count
        cut = cut + was_cut
        observer.progress("Writing sd-scripts' files", done, len(by_image))
    keys = "; and ".join(dict.fromkeys(TheirBuckets.of(source.buckets).settings() for source in dataset.sources))
    observer.note(
        f"sd-scripts' {model} files are beside {len(by_image)} images; {written} files were new or changed. "
        f"It uses them under these settings: {keys}."
    )
    if cut:
        observer.note(f"{cut} captions are truncated in those files, which have a fixed number of tokens.")
    if any(
        s.pictures.random_crop or (encoder and (s.captions.wildcards or s.captions.by_tag)) for s in dataset.sources
    ):
        observer.note("Those files hold one crop and one text for each image, and so no variants.")
    if older := sorted(_older_files(items, model)):
        observer.note(f"sd-scripts may prefer these older files, which you should delete: {some_of(older)}.")
