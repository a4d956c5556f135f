"""diffusion-pipe's dataset files. Each `[[directory]]` inherits from the top of its file."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from ....base.values import each, loose_flag, loose_text, natural, path, positive, positive_integer, size
from ....data.media.buckets import Size
from ..subsets import Subset, square_of
from ..table import Table
from ..translation import Translation

_BUCKET_STEP = 32
BatchSizes = dict[int, int]
"""Maps resolutions to batch sizes."""


def batch_sizes(value: Any) -> BatchSizes:
    if not isinstance(value, list):
        return {0: positive_integer(value)}
    if not value or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise ValueError("a whole number, or pairs of a resolution and a batch size")
    return {positive_integer(side): positive_integer(batch) for side, batch in value}


def _nearest(batches: BatchSizes, resolution: Size) -> int:
    return batches[min(batches, key=lambda side: abs(side - square_of(resolution)[0]))]


def _resolution(value: Any) -> Size:
    width, height = size(value)
    return positive_integer(width), positive_integer(height)


def _aspect(value: Any) -> float:
    width, height = _resolution(value) if isinstance(value, list) else (positive(value), 1)
    return width / height


def _size_bucket(value: Any) -> list[int]:
    if not isinstance(value, list) or len(value) != 3:
        raise ValueError("a list of [width, height, frames]")
    return list(map(positive_integer, value))


def _shapes(t: Translation, folder: Table) -> tuple[list[Size], list[float], list[int]]:
    """Return the resolutions, the aspect ratios, and the clip lengths."""
    sizes = folder.get("resolutions", each(_resolution), [])
    ends = [folder.get(key, positive, default) for key, default in (("min_ar", 0.5), ("max_ar", 2.0))]
    aspects = folder.get("ar_buckets", each(_aspect)) or ends
    frames = folder.get("frame_buckets", each(positive_integer), [])
    has_buckets = folder.get("enable_ar_bucket", loose_flag)
    folder.get("num_ar_buckets", positive_integer)
    if listed := folder.get("size_buckets", each(_size_bucket)):
        width, height, _ = max(listed, key=lambda bucket: bucket[0] * bucket[1])
        t.differs.append(f"size_buckets cannot be listed here, so all buckets have the area of {width}x{height}.")
        return [(width, height)], [w / h for w, h, _ in listed], [length for _, _, length in listed]
    t.problems.require(sizes or folder.has("resolutions"), f"it needs {folder.label('resolutions')}.")
    sizes = sizes or [(1024, 1024)]
    if not has_buckets:
        return list(map(square_of, sizes)), [], frames
    t.differs.append(
        "Buckets lie every 32 pixels, so there are more than num_ar_buckets or ar_buckets, and less is cropped."
    )
    return sizes, aspects, frames


def _buckets(resolution: Size, aspects: list[float]) -> dict[str, Any]:
    if not aspects:
        return {"enable_bucket": False}
    side = square_of(resolution)[0]
    stretch = math.sqrt(max(max(aspects), 1 / min(aspects)))
    return {
        "bucket_reso_steps": _BUCKET_STEP,
        "min_bucket_reso": max(math.floor(side / stretch / _BUCKET_STEP), 1) * _BUCKET_STEP,
        "max_bucket_reso": math.ceil(side * stretch / _BUCKET_STEP) * _BUCKET_STEP,
    }


def _clips(t: Translation, frames: list[int], clip_mode: str) -> dict[str, Any]:
    if not (lengths := sorted(set(frames) - {1})):
        return {}
    if not t.is_wan:
        t.differs.append("Anima is trained on images only, so frame_buckets has no effect.")
        return {}
    if clip_mode == "multiple_overlapping":
        t.differs.append("video_clip_mode: videos are cut into clips that do not overlap, at each length that fits.")
        return {"target_frames": lengths, "frame_extraction": "chunk"}
    if clip_mode == "single_middle":
        t.differs.append("video_clip_mode: a clip is taken from the start of its video, not from the middle.")
    if len(lengths) == 1:
        return {"target_frames": lengths}
    t.differs.append(f"frame_buckets: each video gives one clip of its own length, up to {lengths[-1]} frames.")
    return {"frame_extraction": "full", "max_frames": lengths[-1]}


def _captions(t: Translation, folder: Table) -> tuple[dict[str, Any], int]:
    """Return the caption settings, and the number of copies of each image that shuffling puts into an epoch."""
    copies = max(folder.get("cache_shuffle_num", natural, 0), folder.get("shuffle_tags", loose_flag, False))
    prefix = folder.get("caption_prefix", loose_text, "")
    separator = folder.get("cache_shuffle_delimiter", loose_text, ",")
    values: dict[str, Any] = {"caption_prefix": prefix.strip() or None}
    if prefix and not prefix.endswith(" "):
        t.differs.append("caption_prefix is followed by a space here.")
    if copies:
        separator = separator.strip() or " "
        kept = len([tag for tag in prefix.split(separator) if tag.strip()])
        values |= {"shuffle_caption": True, "caption_variants": int(copies), "caption_separator": separator}
        values |= {"keep_tokens": kept or None}
    if copies > 1:
        t.differs.append(
            "An epoch of diffusion-pipe has each of the cache_shuffle_num captions, so repeats are multiplied."
        )
    if folder.get("skip_empty_caption", loose_flag, True):
        t.differs.append("An image without a caption is trained with an empty one, where diffusion-pipe skips it.")
    return values, max(int(copies), 1)


def _add_folder(
    t: Translation, folder: Table, shared: dict[str, Any], batches: tuple[BatchSizes, BatchSizes], clip_mode: str
) -> None:
    place = folder.need("path", path, Path())
    if shared.get("validation_split") and any(one.values["image_dir"] == place for one in t.subsets if one.is_trained):
        return folder.leave_out("that folder is trained, and validation needs images that are not")
    if folder.get("online_captions", loose_flag) or t.existing(place / "captions.json"):
        t.to_do.append(f"If captions.json has the captions of {place.name}, name it as that subset's metadata_file.")
    sizes, aspects, frames = _shapes(t, folder)
    captions, copies = _captions(t, folder)
    values = {"image_dir": place, "subfolders": False, "conditioning_data_dir": folder.get("mask_path", path)}
    repeats = folder.get("num_repeats", positive, 1) * copies
    clips = _clips(t, frames, clip_mode)
    for resolution in dict.fromkeys(sizes):
        for_images, for_clips = (_nearest(one, resolution) for one in batches)
        parts = [(for_images, clips)]
        if clips and for_images != for_clips:
            parts = [(for_images, {}), (for_clips, clips | {"still_images": False})]
        for batch, media in parts:
            own = {"batch_size": batch} if batch != t.values["train_batch_size"] else {}
            settings = values | captions | shared | _buckets(resolution, aspects) | media | own
            t.subsets.append(Subset(folder.name, settings, [resolution], repeats))


def add_dataset(
    t: Translation,
    named: Path,
    label: str,
    shared: dict[str, Any],
    batches: tuple[BatchSizes, BatchSizes],
    clip_mode: str,
) -> None:
    """Add a dataset file's folders. `batches` has the batch sizes for images and for clips."""
    if (document := t.read_file(named, label)) is None:
        return
    top = Table(document, label, t)
    folders = top.tables("directory", inherit=True)
    t.problems.require(folders, f"{named.name} needs at least one [[directory]] table.")
    for key in ("path", "mask_path"):
        top.ignore([key], "it counts only in a [[directory]] table")
        top.values.pop(key, None)
    for folder in folders:
        _add_folder(t, folder, shared, batches, clip_mode)
