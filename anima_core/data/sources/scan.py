"""Scanning sources into items, and reporting whatever cannot be trained or may surprise the user."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.errors import AnimaError, MissingPackage, amount_of, require, some_of
from ...base.messages import say
from ...base.notes import Kind, Note
from ...base.paths import readable
from ...base.sizes import FRAME_STEP, MAX_AREA
from ...base.text_file import MAX_BYTES, read_text
from ...base.threads import in_threads
from ..curation.choosing import with_duplicates_as_one, without_unusable
from ..duplicates.groups import near_duplicates, problems_of
from ..media.animations import is_animation
from ..media.clips import clips_of
from ..media.image_files import strict_decoding
from ..media.looks import Look
from ..media.png import GAMMA
from ..media.video_files import is_video
from .caption_list import SUFFIXES as JSON_SUFFIXES
from .caption_list import Listed, caption_in_json
from .caption_reading.separators import other_separator
from .captions import TRIGGER_MARK, tidy
from .dataset import Dataset, Item, Mask, Problem, Source, skipped
from .finding import Finder, Found, Permit, guessed, is_painted
from .held_out import with_held_out
from .index import Facts, index_of
from .outputs import GIVEN_FOLDER
from .regularisation import balanced
from .weights import without_weights

SHORTEST_SIDE = 32
LONGEST_ASPECT = 8
MAX_CAPTION_BYTES = 100_000
MAX_SAMPLES = 50_000_000
_MANY_SAMPLES = 1_000_000
_MANY_PIXELS = 100_000_000
_MAX_FIELDS = 40
_NO_CLIPS = Note(
    say(
        "skipped: a video. Take stills in the editor or with `anima stills`. For a video model, set "
        "target_frames, or connect Anima Video Settings",
    ),
    Kind.SKIPPED_VIDEO,
)
_ONE_FRAME = Note(say("it has several frames, and only one is trained"), Kind.ANIMATION)
_ONE_PAGE = say("it has several pages, and only the first is trained")
_WEIGHTS = say("its caption has weights, which are trained as text. Strip them in the editor, or set strip_weights")
_NO_STILLS = skipped(say("an image, in a folder of which only the videos are trained"))
_SHARED_CAPTION = say(
    "it shares its caption file with another image of its name. Edit either caption in the editor, or rename one image"
)

Known = dict[Path, Facts | str]
"""For each image and mask, its facts or what is wrong with it."""


def _joined(listed: Listed, source: Source) -> str:
    """Append the tags to the caption, or to each of its wildcard lines."""
    joiner = source.captions.joiner
    caption = tidy(listed.caption)
    tags = tidy(listed.tags)
    lines = caption.split("\n") if source.captions.wildcards else [caption]
    return "\n".join(joiner.join(filter(None, (line, *tags.split("\n")))) for line in lines if line or not caption)


def caption_of(source: Source, found: Found, problems: list[Problem]) -> str:
    """Read an image's caption, or make the one that stands in for it."""
    caption = ""
    written = found.caption
    if isinstance(written, Path):
        require(os.path.isfile(written), say("{written} is not a plain file", written=written))
        is_json = written.name.lower().endswith(JSON_SUFFIXES)  # a tagger's may list thousands of scores
        limit = MAX_BYTES if is_json else MAX_CAPTION_BYTES
        caption, guess = read_text(written, source.caption_encoding or None, limit)
        problems += [guessed(written, guess)] if guess else []
        if caption.strip() and is_json:
            written = caption_in_json(caption, written, source.captions.joiner)
    if isinstance(written, Listed):
        caption = _joined(written, source)
        require(len(caption) <= MAX_CAPTION_BYTES, say("its caption is over {size}", size=amount_of(MAX_CAPTION_BYTES)))
        if written.left_out:
            fields = some_of(written.left_out, _MAX_FIELDS)
            message = say(
                "its caption leaves out the JSON fields {fields}. To train one, move it into caption or tags",
                fields=fields,
            )
            problems.append(Problem(found.path, message))
    caption = tidy(caption)
    if not caption:
        caption = source.default_caption or (readable(found.named[2]) if found.named else "")
        text = source.wording.plain_text(caption)
        message = say("no caption, so it is trained with {text}", text=repr(text) if text else say("no text"))
        if isinstance(found.caption, Path):
            message = Note(
                say("{message}. Its caption file is empty: fill it in, or delete it", message=message),
                Kind.EMPTY_CAPTION,
            )
        problems.append(Problem(found.path, message + ". " + found.hint if found.hint else message))
    elif TRIGGER_MARK in caption and not source.wording.trigger:
        problems.append(
            Problem(
                found.path,
                say("its caption holds {trigger_mark}, but it gets no trigger word", trigger_mark=TRIGGER_MARK),
            )
        )
    if not source.wording.strip_weights and without_weights(caption) != caption:
        problems.append(Problem(found.path, _WEIGHTS))
    if mark := other_separator(caption, source.wording):
        quoted = json.dumps(mark, ensure_ascii=False)
        between = say("spaces") if mark == " " else quoted
        message = say("its tags between {between} count as one when tags are shuffled or dropped", between=between)
        problems.append(
            Problem(
                found.path,
                say("{message}. To split them, set caption_separator = {quoted}", message=message, quoted=quoted),
            )
        )
    return caption


def _corrections(facts: Facts, is_mask: bool = False) -> tuple[str, ...]:
    return tuple(chunk for chunk in (facts.corrections or "").split() if not (is_mask and chunk == GAMMA))


def _mask_file(source: Source, found: Found) -> Path | None:
    pictures = source.pictures
    return found.mask if pictures.mask_folder or pictures.masks_beside or is_painted(found.mask) else None


def _companion(what: str, file: Path, facts: Facts, known: Known) -> Facts:
    """Return the facts of a mask or control image, after checking that it has its image's aspect ratio."""
    own = known[file]
    if isinstance(own, str):
        raise AnimaError(say("its {what} {name} is unusable: {own}", what=what, name=file.name, own=own))
    stretch = own.width * facts.height / (own.height * facts.width)
    require(0.97 < stretch < 1.03, say("its {what} has another shape than the image", what=what))
    return own


def _mask(source: Source, found: Found, facts: Facts, known: Known, problems: list[Problem]) -> Mask | None:
    settings = source.pictures
    if file := _mask_file(source, found):
        mask = _companion(say("mask"), file, facts, known)
        require(not mask.empty_as_mask, say("its mask is all black, so nothing of it would be trained"))
        require(file != found.path, say("it is its own mask. Keep masks in another folder"))
        return Mask(file, mask.digest, _corrections(mask, is_mask=True))
    if settings.alpha_mask and facts.transparent:
        return Mask(found.path, facts.digest, _corrections(facts, is_mask=True))
    if not source.is_reg and (settings.alpha_mask or settings.mask_folder or settings.masks_beside):
        problems.append(Problem(found.path, say("no mask, so all of it is trained")))
    elif found.mask and not source.is_reg:
        problems.append(Problem(found.path, say("its -masklabel file is not used, because loss masks are off")))
    return None


def _control(source: Source, found: Found, facts: Facts, known: Known) -> Mask | None:
    if not source.control_folder:
        return None
    if found.control is None:
        raise AnimaError(say("{name} has no control image of its name", name=source.control_folder.name))
    control = _companion(say("control image"), found.control, facts, known)
    return Mask(found.control, control.digest, _corrections(control))


def _is_clip(source: Source, facts: Facts) -> bool:
    """An animation is a video where clips are trained. One that is too short for any is an image, if it may be."""
    settings = source.clips
    if not (facts.frames and settings.takes_videos):
        return False
    return not settings.stills or bool(settings.clips(*settings.timed(facts.frames, facts.seconds)))


def _items(source: Source, found: Found, known: Known, problems: list[Problem], frame_step: int) -> list[Item]:
    """Make a file's items, or raise the reason to skip it."""
    facts = known[found.path]
    if isinstance(facts, str):
        raise AnimaError(facts)
    size = (facts.width, facts.height)
    repeats = source.repeats * (int(found.named[1]) if found.named else 1)
    require(min(size) >= SHORTEST_SIDE, say("a side is under {shortest_side} pixels", shortest_side=SHORTEST_SIDE))
    require(
        max(size) <= LONGEST_ASPECT * min(size),
        say("more than {longest_aspect} times as long as it is wide", longest_aspect=LONGEST_ASPECT),
    )
    require(not facts.invisible, say("it is transparent all over"))
    if found.named and not repeats:
        raise AnimaError(
            say(
                "its folder's name, {named}, asks for 0 repeats. To train it, rename that",
                named=readable(found.named[0]),
            )
        )
    caption = caption_of(source, found, problems)
    mask = _mask(source, found, facts, known, problems)
    if math.prod(size) > _MANY_PIXELS:
        problems.append(
            Problem(found.path, say("over 100 megapixels, so reading it takes 1 to 2 GB of RAM. Scale it down"))
        )
    bucket = source.buckets.choose(size)
    item = Item(source, found.path, facts.digest, size, bucket, caption, repeats, mask, facts.orientation)
    if (control := _control(source, found, facts, known)) or facts.corrections:
        item = replace(item, control=control, corrections=_corrections(facts))
    if not is_video(found.path) and not _is_clip(source, facts):
        if facts.animated:
            problems.append(Problem(found.path, _ONE_FRAME if facts.frames else _ONE_PAGE))
        return [replace(item, look=Look(*facts.look), still_frame=facts.still_frame)]
    clips, remarks = clips_of(source.clips, facts.frames, facts.seconds, frame_step)
    remarks += [say("it is HDR, and is trained with pale colours. Convert it to SDR")] if facts.is_hdr else []
    problems += [Problem(found.path, remark) for remark in remarks]
    return [replace(item, clip=clip) for clip in clips]


def _examine(source: Source, found: Sequence[Found], known: Known, cache: Path | None, observer: Observer) -> None:
    files = (file for one in found for file in (one.path, _mask_file(source, one), one.control) if file)
    with index_of(source.folder, cache, observer) as index, strict_decoding():
        images = list[Path]()
        videos = list[Path]()
        for file in dict.fromkeys(file for file in files if file not in known):
            if facts := index.recall(file):
                known[file] = facts
            else:
                (videos if is_video(file) else images).append(file)
        for stage, new, results in (
            (say("Checking images"), images, in_threads(index.learn, images)),
            (say("Checking videos"), videos, (index.learn_video(file, observer) for file in videos)),
        ):
            for done, (file, result) in enumerate(zip(new, results, strict=True), 1):
                stop_if_asked(observer)
                known[file] = result
                observer.progress(stage, done, len(new))


def _is_taken(source: Source, found: Found) -> bool:
    """Without clips, the stills of a video or an animation stand for it."""
    clips = source.clips
    if is_video(found.path):
        return clips.takes_videos
    if clips.takes_videos:
        return clips.stills or is_animation(found.path)
    return not (found.has_stills and is_animation(found.path))


def _left_out(source: Source, sources: Sequence[Source], cache: Path | None) -> list[Path]:
    claimed = {folder for other in sources for folder in (other.folder, *other.side_folders)}
    claimed |= {cache / GIVEN_FOLDER} if cache else set()
    above = os.path.join(os.path.abspath(source.folder), "")
    return [folder for folder in claimed if os.path.abspath(folder).startswith(above)]


def found_in(
    sources: Sequence[Source], cache: Path | None = None, permit: Permit | None = None
) -> Iterator[tuple[Source, Found]]:
    """List the images and videos that `scan` would look at, also those that it then skips."""
    for source in sources:
        every = Finder(source, _left_out(source, sources, cache), permit).pictures()
        yield from ((source, one) for one in every if _is_taken(source, one))


def files_read(sources: Sequence[Source], cache: Path | None = None) -> Iterator[Path]:
    """List every file that `scan` would open."""
    yield from (source.metadata_file for source in sources if source.metadata_file)
    for source, one in found_in(sources, cache):
        files = one.path, one.caption, _mask_file(source, one), one.control
        yield from (file for file in files if isinstance(file, Path))


def _duplicates(items: Iterable[Item]) -> list[Problem]:
    first: dict[str, Path] = {}
    copies = (item for item in items if first.setdefault(item.digest, item.path) != item.path)
    return [Problem(item.path, say("an exact duplicate, which is trained too"), first[item.digest]) for item in copies]


def _shared_captions(found: Sequence[Found]) -> Iterator[Problem]:
    taken = {one.path for one in found}
    for one in found:
        if taken.intersection(one.shares_with):
            yield Problem(one.path, _SHARED_CAPTION)


def _check_amounts(items: Sequence[Item]) -> list[Problem]:
    width, height = max((item.bucket for item in items), key=math.prod, default=(0, 0))
    require(
        width * height <= MAX_AREA,
        say(
            "The resolution gives a bucket of {width}x{height}, which no GPU can train. The limit is the "
            "area of {side}x{side}, and 1024 is usual.",
            width=width,
            height=height,
            side=math.isqrt(MAX_AREA),
        ),
    )
    samples = sum(item.repeats for item in items)
    require(
        samples <= MAX_SAMPLES,
        say(
            "With repeats, an epoch has {samples:,} images. The limit is {max_samples:,}.",
            samples=samples,
            max_samples=MAX_SAMPLES,
        ),
    )
    if samples <= max(_MANY_SAMPLES, 2 * len(items)):
        return []
    most = max(items, key=lambda item: item.repeats)
    return [
        Problem(
            most.path.parent,
            say("with {repeats:,} repeats, one epoch has {samples:,} samples", repeats=most.repeats, samples=samples),
        )
    ]


def scan(
    sources: Iterable[Source],
    observer: Observer = QUIET,
    cache: Path | None = None,
    permit: Permit | None = None,
    frame_step: int = FRAME_STEP,
) -> Dataset:
    """Find and check the items of all sources. Clips get `frame_step * n + 1` frames.

    With a `cache` folder, images that were checked before are not opened again.
    A folder that one source names, for images, masks or controls, is not also a subfolder of another.
    """
    sources = tuple(sources)
    items = list[Item]()
    problems = list[Problem]()
    known = Known()
    passed_over = list[Path]()
    for source in sources:
        every = Finder(source, _left_out(source, sources, cache), permit, problems).pictures()
        found = [one for one in every if _is_taken(source, one)]
        passed_over += (one.path for one in every if not (_is_taken(source, one) or one.has_stills))
        problems += [Problem(source.folder, remark) for remark in source.clips.remarks(frame_step)]
        problems += _shared_captions(found)
        _examine(source, found, known, cache, observer)
        if not every:
            problems.append(
                Problem(
                    source.folder,
                    say("this folder has no images") + (say(" or videos") if source.clips.takes_videos else ""),
                )
            )
        for one in found:
            stop_if_asked(observer)
            its_problems: list[Problem] = []
            try:
                items += _items(source, one, known, its_problems, frame_step)
            except MissingPackage:
                raise
            except AnimaError as error:
                its_problems = [Problem(one.path, skipped(error))]
            problems += its_problems
    problems += [
        Problem(path, _NO_CLIPS if is_video(path) else _NO_STILLS) for path in passed_over if path not in known
    ]
    items, left_out = without_unusable(items)
    problems += left_out
    groups = {}
    if any(source.pictures.duplicates_as_one for source in sources):
        groups = near_duplicates(items, cache, observer)
        items, copies = with_duplicates_as_one(items, groups)
        problems += copies
    elif any(source.group_duplicates and source.validation_split for source in sources):
        groups = near_duplicates(items, cache, observer)
        problems += problems_of(items, groups)
    unsplit = tuple(items) if groups else ()
    items, unneeded = balanced(with_held_out(items, groups))
    problems += _check_amounts(items)
    return Dataset(sources, tuple(items), tuple(dict.fromkeys([*problems, *unneeded, *_duplicates(items)])), unsplit)
