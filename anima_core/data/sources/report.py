"""The dataset report. It needs no model and opens no image."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...base.errors import amount_of, some_of
from ...base.notes import Kind, as_note
from ...base.paths import readable
from ..media.views import HEAVY_CROP, crop_loss, scale_of
from .dataset import NO_CAPTION, SKIPPED, Dataset, Item, Problem, steps_per_epoch

_MAX_WARNINGS = 20
_MAX_NAMES = 8
_MAX_BUCKETS = 16
_MAX_TAGS = 20
_MAX_FOLDERS = 12
_EXAMPLES = 3
UPSCALED = 1.05
_LITTLE_USED = 0.5
_IMAGE_MODEL_TOKEN_BYTES = 2056
_VIDEO_MODEL_TOKEN_BYTES = 8192
_CHARACTERS_PER_TOKEN = 3.5
_HOW_TO_CAPTION = "To write the missing captions, use the node Caption Anima Dataset, or `anima caption FOLDER`."
_CLIP_FEATURE_BYTES = 257 * 1280 * 2


def short_name(dataset: Dataset, path: Path) -> str:
    """Shorten a path to its part within its source, with the source's name if there are several."""
    folders = {source.folder for source in dataset.sources}
    root = next((parent for parent in path.parents if parent in folders), None)
    return readable(path.relative_to(root.parent if len(folders) > 1 else root).as_posix() if root else path)


def _some(names: Iterable[str], count: int, limit: int = _MAX_NAMES) -> str:
    """Like `some_of`, but it consumes only the names that it shows."""
    shown = [name for name, _ in zip(names, range(limit), strict=False)]
    return ", ".join(shown) + (f" and {count - limit} more" if count > limit else "")


def _named(dataset: Dataset, problem: Problem) -> str:
    name = short_name(dataset, problem.path)
    other = problem.same_as or problem.like
    return f"{name} {'=' if problem.same_as else '~'} {short_name(dataset, other)}" if other else name


def warning_lines(dataset: Dataset) -> list[str]:
    alike: dict[str, list[Problem]] = defaultdict(list)
    for problem in dataset.problems:
        alike[problem.message].append(problem)
    lines = []
    ranked = sorted(alike, key=lambda m: (not m.startswith(NO_CAPTION), not m.startswith(SKIPPED), -len(alike[m])))
    for message in ranked[:_MAX_WARNINGS]:
        names = (_named(dataset, problem) for problem in alike[message])
        lines.append(f"{len(alike[message])} x {message} ({_some(names, len(alike[message]))})")
    if len(alike) > _MAX_WARNINGS:
        lines.append(f"{len(alike) - _MAX_WARNINGS} more kinds of problem. `anima check --json` lists them all.")
    return lines


def estimated_cache_bytes(items: Iterable[Item], start_images: bool = False) -> int:
    """Estimate the cache's size without a model, for the default VAE and text encoders.

    A latent frame takes one byte for each pixel, a mask a sixteenth of that, and control latents as much again.
    A source that takes videos is assumed to be for a video model, whose text encoder is wider.
    """
    sizes: dict[object, float] = {}
    for item in items:
        area = item.volume + (item.bucket[0] * item.bucket[1] / 16 if item.mask else 0)
        control = item.volume + _CLIP_FEATURE_BYTES if start_images else item.volume * bool(item.control)
        sizes[item.digest, item.bucket, item.clip] = (area + control) * len(item.views())
        wording = item.source.wording
        lines = wording.lines(item.caption)
        tokens = sum(len(line) + len(wording.trigger) for line in lines) / _CHARACTERS_PER_TOKEN + len(lines)
        token_bytes = _VIDEO_MODEL_TOKEN_BYTES if item.source.clips.takes_videos else _IMAGE_MODEL_TOKEN_BYTES
        sizes[item.caption, id(wording)] = tokens * wording.turns(lines) * token_bytes
    return round(sum(sizes.values()))


def _disk_line(items: Sequence[Item]) -> str:
    line = f"The cache will take about {amount_of(estimated_cache_bytes(items))} of disk"
    if any(item.frames > 1 for item in items):
        line += f", or {amount_of(estimated_cache_bytes(items, start_images=True))} for an image-to-video model"
    return f"{line}."


def _steps_line(items: Sequence[Item], batch_size: int | None, accumulation: int) -> str:
    own_sizes = {item.source.batch_size for item in items}
    if batch_size or None not in own_sizes:
        sizes = some_of(sorted({size or batch_size or 1 for size in own_sizes}))
        accumulated = f", with {accumulation} batches to a step" if accumulation > 1 else ""
        steps = steps_per_epoch(items, batch_size or 1, accumulation)
        return f"Steps per epoch: {steps} at batch size {sizes}{accumulated}."
    return "Steps per epoch: {} at batch size 1, {} at 2, {} at 4, {} at 8.".format(
        *(steps_per_epoch(items, size) for size in (1, 2, 4, 8))
    )


def _folder_lines(dataset: Dataset) -> Iterator[str]:
    counts = Counter((os.path.dirname(item.path), item.source.is_reg) for item in dataset.items)
    samples: Counter[tuple[str, bool]] = Counter()
    for item in dataset.items:
        samples[os.path.dirname(item.path), item.source.is_reg] += item.repeats
    if len(counts) > 1:
        yield "Folders:"
        for (folder, is_reg), count in list(counts.items())[:_MAX_FOLDERS]:
            name = short_name(dataset, Path(folder, "_"))[:-2] or Path(folder).name
            yield f"  {name}: {count} items, {samples[folder, is_reg]} per epoch" + (
                ", as regularisation" if is_reg else ""
            )
        if len(counts) > _MAX_FOLDERS:
            yield f"  and {len(counts) - _MAX_FOLDERS} more"


def _image_lines(dataset: Dataset) -> Iterator[str]:
    items = dataset.items
    buckets = Counter(item.bucket for item in items)
    yield "Buckets: " + some_of((f"{w}x{h}: {count}" for (w, h), count in buckets.most_common()), _MAX_BUCKETS)
    files = list({(item.path, item.bucket): item for item in items}.values()) if dataset.has_clips else items
    losses = sorted(((crop_loss(i.size, i.bucket), i) for i in files), key=lambda pair: -pair[0])
    mean = sum(loss for loss, _ in losses) / len(files)
    yield f"Crop loss: {mean:.1%} on average, {losses[0][0]:.1%} at most."
    scales = sorted(((scale_of(i.size, i.bucket), i) for i in files), key=lambda pair: -pair[0])
    for title, form, ranked, bar in (
        (f"Cropped by over {HEAVY_CROP:.0%}", "{:.0%}", losses, HEAVY_CROP),
        ("Upscaled, being smaller than their bucket", "{:.1f}x", scales, UPSCALED),
    ):
        if count := sum(value > bar for value, _ in ranked):
            names = (f"{short_name(dataset, item.path)} {form.format(value)}" for value, item in ranked[:count])
            yield f"{title}: {count} ({_some(names, count)})"
    if held := list({item.path: short_name(dataset, item.path) for item in items if item.held_out}.values()):
        yield f"Held out for validation: {len(held)} ({_some(iter(held), len(held))})"
    if masked := sum(item.mask is not None for item in items):
        yield f"Loss masks: {masked} of {len(items)}."


def _clip_lines(dataset: Dataset) -> Iterator[str]:
    clips = [(item, item.clip) for item in dataset.items if item.clip]
    if not clips:
        return
    lengths = Counter(clip.frames for _, clip in clips)
    yield "Clips: " + some_of(
        (f"{count} of {frames} frames" for frames, count in sorted(lengths.items())), _MAX_BUCKETS
    )
    used: dict[Path, set[int]] = defaultdict(set)
    for item, clip in clips:
        used[item.path].update(clip.span)
    shares = {item.path: len(used[item.path]) / clip.among for item, clip in clips}
    if little := sorted((path for path, share in shares.items() if share < _LITTLE_USED), key=shares.__getitem__):
        names = (f"{short_name(dataset, path)} {shares[path]:.0%}" for path in little)
        yield f"Videos of which under {_LITTLE_USED:.0%} is trained: {len(little)} ({_some(names, len(little))})"


def _caption_lines(dataset: Dataset) -> Iterator[str]:
    items = list({item.path: item for item in dataset.items}.values())
    tags = Counter(tag for item in items for tag in dict.fromkeys(item.source.wording.caption_tags(item.caption)))
    if tags:
        yield "Commonest tags: " + ", ".join(f"{tag[:40]} ({count})" for tag, count in tags.most_common(_MAX_TAGS))
    several = [item for item in items if "\n" in item.caption and not item.source.captions.wildcards]
    if several:
        yield f"{len(several)} captions have several lines, and all lines are trained. Wildcard mode would pick one."
    yield "Texts as they are trained:"
    for item in {item.path: item for item in (*several[:1], *items[:: -(-len(items) // _EXAMPLES)])}.values():
        texts = list(dict.fromkeys(item.texts()))
        for number, text in enumerate(texts[:2], 1):
            which = f" ({number} of {len(texts)})" if len(texts) > 1 else ""
            shown = text[:600] + ("..." if len(text) > 600 else "")
            yield f"  {short_name(dataset, item.path)}{which}: " + shown.replace("\n", "\n    ")


def dataset_report(
    dataset: Dataset, batch_size: int | None = None, accumulation: int = 1, fixes: Sequence[str] = ()
) -> str:
    """Write the report. Without a `batch_size`, it counts the steps for a few common ones."""
    items = dataset.items
    warnings = [f"Warning: {line}" for line in warning_lines(dataset)]
    images, videos = (len({item.path for item in items if bool(item.clip) == moves}) for moves in (False, True))
    count = (f"{videos} videos and " if videos else "") + f"{images} images"
    count += f" as {len(items)} items" if len(items) != images + videos else ""
    head = [f"{count}, {sum(item.repeats for item in items)} per epoch with repeats."]
    if fixes:
        head += ["To fix, the most harmful first. Edit dataset does each with one press:"]
    head += [*(f"  {line}" for line in fixes), *warnings]
    uncaptioned = (as_note(one.message) for one in dataset.problems if one.message.startswith(NO_CAPTION))
    if any(message.kind is not Kind.EMPTY_CAPTION for message in uncaptioned):
        head.append(_HOW_TO_CAPTION)
    if not items:
        return "\n".join(head)
    return "\n".join(
        [
            *head,
            _steps_line(items, batch_size, accumulation),
            _disk_line(items),
            *_folder_lines(dataset),
            *_clip_lines(dataset),
            *_image_lines(dataset),
            *_caption_lines(dataset),
        ]
    )


def as_json(dataset: Dataset) -> dict[str, object]:
    items = [
        {"path": readable(i.path), "caption": i.caption, "width": i.size[0], "height": i.size[1]}
        | {"bucket": i.bucket, "repeats": i.repeats}
        | ({"start": i.clip.start, "frames": i.clip.frames} if i.clip else {})
        for i in dataset.items
    ]
    return {
        "items": items,
        "problems": [{"path": readable(p.path), "message": readable(p.in_full())} for p in dataset.problems],
        "near_duplicates": [[readable(p.like), readable(p.path)] for p in dataset.problems if p.like],
    }
