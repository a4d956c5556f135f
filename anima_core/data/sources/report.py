"""The dataset report. It needs no model and opens no image."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...base.errors import amount_of, some_of
from ...base.messages import joined, say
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
_HOW_TO_CAPTION = say("To write the missing captions, use the node Caption Anima Dataset, or `anima caption FOLDER`.")
_CLIP_FEATURE_BYTES = 257 * 1280 * 2


def short_name(dataset: Dataset, path: Path) -> str:
    """Shorten a path to its part within its source, with the source's name if there are several."""
    folders = {source.folder for source in dataset.sources}
    root = next((parent for parent in path.parents if parent in folders), None)
    return readable(path.relative_to(root.parent if len(folders) > 1 else root).as_posix() if root else path)


def _some(names: Iterable[str], count: int, limit: int = _MAX_NAMES) -> str:
    """Like `some_of`, but it consumes only the names that it shows."""
    shown = [name for name, _ in zip(names, range(limit), strict=False)]
    listed = ", ".join(shown)
    return say("{names} and {count} more", names=listed, count=count - limit) if count > limit else listed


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
        count = len(alike[message])
        lines.append(say("{count} x {problem} ({names})", count=count, problem=message, names=_some(names, count)))
    if len(alike) > _MAX_WARNINGS:
        lines.append(
            say("{count} more kinds of problem. `anima check --json` lists them all.", count=len(alike) - _MAX_WARNINGS)
        )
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
    line = say("The cache will take about {size} of disk", size=amount_of(estimated_cache_bytes(items)))
    if any(item.frames > 1 for item in items):
        line += say(
            ", or {size} for an image-to-video model", size=amount_of(estimated_cache_bytes(items, start_images=True))
        )
    return line + "."


def _steps_line(items: Sequence[Item], batch_size: int | None, accumulation: int) -> str:
    own_sizes = {item.source.batch_size for item in items}
    if batch_size or None not in own_sizes:
        sizes = some_of(sorted({size or batch_size or 1 for size in own_sizes}))
        accumulated = (
            say(", with {accumulation} batches to a step", accumulation=accumulation) if accumulation > 1 else ""
        )
        steps = steps_per_epoch(items, batch_size or 1, accumulation)
        return say(
            "Steps per epoch: {steps} at batch size {sizes}{accumulated}.",
            steps=steps,
            sizes=sizes,
            accumulated=accumulated,
        )
    a, b, c, d = (steps_per_epoch(items, size) for size in (1, 2, 4, 8))
    return say("Steps per epoch: {a} at batch size 1, {b} at 2, {c} at 4, {d} at 8.", a=a, b=b, c=c, d=d)


def _folder_lines(dataset: Dataset) -> Iterator[str]:
    counts = Counter((os.path.dirname(item.path), item.source.is_reg) for item in dataset.items)
    samples: Counter[tuple[str, bool]] = Counter()
    for item in dataset.items:
        samples[os.path.dirname(item.path), item.source.is_reg] += item.repeats
    if len(counts) > 1:
        yield say("Folders:")
        for (folder, is_reg), count in list(counts.items())[:_MAX_FOLDERS]:
            name = short_name(dataset, Path(folder, "_"))[:-2] or Path(folder).name
            yield say(
                "  {name}: {count} items, {samples} per epoch", name=name, count=count, samples=samples[folder, is_reg]
            ) + (say(", as regularisation") if is_reg else "")
        if len(counts) > _MAX_FOLDERS:
            yield say("  and {count} more", count=len(counts) - _MAX_FOLDERS)


def _image_lines(dataset: Dataset) -> Iterator[str]:
    items = dataset.items
    buckets = Counter(item.bucket for item in items)
    yield say("Buckets: ") + some_of((f"{w}x{h}: {count}" for (w, h), count in buckets.most_common()), _MAX_BUCKETS)
    files = list({(item.path, item.bucket): item for item in items}.values()) if dataset.has_clips else items
    losses = sorted(((crop_loss(i.size, i.bucket), i) for i in files), key=lambda pair: -pair[0])
    mean = sum(loss for loss, _ in losses) / len(files)
    yield say("Crop loss: {mean:.1%} on average, {most:.1%} at most.", mean=mean, most=losses[0][0])
    scales = sorted(((scale_of(i.size, i.bucket), i) for i in files), key=lambda pair: -pair[0])
    for title, form, ranked, bar in (
        (say("Cropped by over {heavy_crop:.0%}", heavy_crop=HEAVY_CROP), "{:.0%}", losses, HEAVY_CROP),
        (say("Upscaled, being smaller than their bucket"), "{:.1f}x", scales, UPSCALED),
    ):
        if count := sum(value > bar for value, _ in ranked):
            names = (f"{short_name(dataset, item.path)} {form.format(value)}" for value, item in ranked[:count])
            yield say("{title}: {count} ({names})", title=title, count=count, names=_some(names, count))
    if held := list({item.path: short_name(dataset, item.path) for item in items if item.held_out}.values()):
        yield say("Held out for validation: {count} ({names})", count=len(held), names=_some(iter(held), len(held)))
    if masked := sum(item.mask is not None for item in items):
        yield say("Loss masks: {masked} of {count}.", masked=masked, count=len(items))


def _clip_lines(dataset: Dataset) -> Iterator[str]:
    clips = [(item, item.clip) for item in dataset.items if item.clip]
    if not clips:
        return
    lengths = Counter(clip.frames for _, clip in clips)
    yield say("Clips: ") + some_of(
        (say("{count} of {frames} frames", count=count, frames=frames) for frames, count in sorted(lengths.items())),
        _MAX_BUCKETS,
    )
    used: dict[Path, set[int]] = defaultdict(set)
    for item, clip in clips:
        used[item.path].update(clip.span)
    shares = {item.path: len(used[item.path]) / clip.among for item, clip in clips}
    if little := sorted((path for path, share in shares.items() if share < _LITTLE_USED), key=shares.__getitem__):
        names = (f"{short_name(dataset, path)} {shares[path]:.0%}" for path in little)
        yield say(
            "Videos of which under {little_used:.0%} is trained: {count} ({names})",
            little_used=_LITTLE_USED,
            count=len(little),
            names=_some(names, len(little)),
        )


def _caption_lines(dataset: Dataset) -> Iterator[str]:
    items = list({item.path: item for item in dataset.items}.values())
    tags = Counter(tag for item in items for tag in dict.fromkeys(item.source.wording.caption_tags(item.caption)))
    if tags:
        yield say("Commonest tags: ") + ", ".join(f"{tag[:40]} ({count})" for tag, count in tags.most_common(_MAX_TAGS))
    several = [item for item in items if "\n" in item.caption and not item.source.captions.wildcards]
    if several:
        yield say(
            "{count} captions have several lines, and all lines are trained. Wildcard mode would pick one.",
            count=len(several),
        )
    yield say("Texts as they are trained:")
    for item in {item.path: item for item in (*several[:1], *items[:: -(-len(items) // _EXAMPLES)])}.values():
        texts = list(dict.fromkeys(item.texts()))
        for number, text in enumerate(texts[:2], 1):
            which = say(" ({number} of {count})", number=number, count=len(texts)) if len(texts) > 1 else ""
            shown = text[:600] + ("..." if len(text) > 600 else "")
            yield f"  {short_name(dataset, item.path)}" + which + ": " + shown.replace("\n", "\n    ")


def dataset_report(
    dataset: Dataset, batch_size: int | None = None, accumulation: int = 1, fixes: Sequence[str] = ()
) -> str:
    """Write the report. Without a `batch_size`, it counts the steps for a few common ones."""
    items = dataset.items
    warnings = [say("Warning: {line}", line=line) for line in warning_lines(dataset)]
    images, videos = (len({item.path for item in items if bool(item.clip) == moves}) for moves in (False, True))
    count = (say("{videos} videos and ", videos=videos) if videos else "") + say("{images} images", images=images)
    count += say(" as {count} items", count=len(items)) if len(items) != images + videos else ""
    head = [say("{count}, {samples} per epoch with repeats.", count=count, samples=sum(item.repeats for item in items))]
    if fixes:
        head += [say("To fix, the most harmful first. Edit dataset does each with one press:")]
    head += [*("  " + line for line in fixes), *warnings]
    uncaptioned = (as_note(one.message) for one in dataset.problems if one.message.startswith(NO_CAPTION))
    if any(message.kind is not Kind.EMPTY_CAPTION for message in uncaptioned):
        head.append(_HOW_TO_CAPTION)
    if not items:
        return joined("\n", head)
    return joined(
        "\n",
        [
            *head,
            _steps_line(items, batch_size, accumulation),
            _disk_line(items),
            *_folder_lines(dataset),
            *_clip_lines(dataset),
            *_image_lines(dataset),
            *_caption_lines(dataset),
        ],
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
