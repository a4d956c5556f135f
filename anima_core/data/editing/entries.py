"""One image in the editor: its caption file as it was last read, and how it will be trained."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...base.errors import AnimaError
from ...base.hashing import key_of
from ...base.messages import say
from ...base.text_file import read_text
from ..curation.tag_groups import group_of
from ..media.views import HEAVY_CROP, crop_loss, scale_of
from ..sources.captions import tidy
from ..sources.dataset import Dataset, Item, Problem, Source, skipped
from ..sources.finding import Found, Permit
from ..sources.report import UPSCALED, short_name
from ..sources.scan import MAX_CAPTION_BYTES, caption_of, found_in
from .history import content_of
from .places import caption_file, why_read_only
from .tags import tags_of


@dataclass(frozen=True)
class Entry:
    source: Source
    found: Found
    name: str
    item: Item | None
    """None if it is skipped. Of several resolutions, it is the largest."""
    image_warnings: tuple[str, ...] = ()
    caption_warnings: tuple[str, ...] = ()
    content: bytes | None = None
    caption: str = ""
    """As it is written."""
    trained: str = ""
    """With the trigger word, and before any shuffling."""

    @cached_property
    def id(self) -> str:
        return key_of(str(self.found.path))[:16]

    @cached_property
    def file(self) -> Path:
        return caption_file(self.source, self.found)

    @cached_property
    def read_only(self) -> str:
        return why_read_only(self.source, self.found)

    @cached_property
    def version(self) -> str:
        """Changes with the caption file, the image and its mask."""
        caption = None if self.content is None else hashlib.sha256(self.content).hexdigest()
        return key_of(caption, self.item and (self.item.digest, self.item.mask and self.item.mask.digest))[:16]

    @cached_property
    def tags(self) -> list[str]:
        return tags_of(self.caption, self.source.wording)

    @cached_property
    def tag_groups(self) -> list[str]:
        return list(map(group_of, self.tags))

    @cached_property
    def crops(self) -> list[list[float]]:
        """Each as left, top, width and height, in shares of the image."""
        if not (item := self.item):
            return []
        scale = scale_of(item.size, item.bucket)
        width, height = (min(side / (own * scale), 1) for side, own in zip(item.bucket, item.size, strict=True))
        places = dict.fromkeys(view.position for view in item.views())
        return [[round(x, 4) for x in ((1 - width) * at, (1 - height) * at, width, height)] for at in places]

    def reread(self) -> Entry:
        """Read its caption again."""
        source = self.source
        found = self.found
        content = None
        problems = list[Problem]()
        caption = ""
        trained = ""
        try:
            if not self.read_only:
                content = content_of(self.file)
                found = replace(found, caption=None if content is None else self.file)
            text = caption_of(source, found, problems)
            trained = source.wording.plain_text(text)
            caption = text if self.read_only else ""
            if content:
                caption = tidy(read_text(self.file, source.caption_encoding or None, MAX_CAPTION_BYTES).text)
        except AnimaError as error:
            problems = [Problem(found.path, skipped(error))]
        warnings = tuple(problem.message for problem in problems)
        return replace(self, found=found, content=content, caption=caption, trained=trained, caption_warnings=warnings)


def _size_warnings(item: Item) -> Iterator[str]:
    if crop_loss(item.size, item.bucket) > HEAVY_CROP:
        yield say("cropped by over {heavy_crop:.0%}", heavy_crop=HEAVY_CROP)
    if scale_of(item.size, item.bucket) > UPSCALED:
        yield say("upscaled, being smaller than its bucket")


def entries_of(dataset: Dataset, cache: Path | None, permit: Permit | None) -> dict[str, Entry]:
    """List each image once, by its id. Duplicates are left to the editor, since removing one changes the others."""
    items = {item.path: item for item in sorted(dataset.items, key=lambda item: item.volume)}
    messages = defaultdict[Path, list[str]](list)
    entries = dict[Path, Entry]()
    for problem in (problem for problem in dataset.problems if not (problem.same_as or problem.like)):
        messages[problem.path].append(problem.message)
    for source, found in found_in(dataset.sources, cache, permit):
        if found.path not in entries:
            item = items.get(found.path)
            entry = Entry(item.source if item else source, found, short_name(dataset, found.path), item).reread()
            own = [message for message in messages[found.path] if message not in entry.caption_warnings]
            entries[found.path] = replace(entry, image_warnings=(*own, *(_size_warnings(item) if item else ())))
    return {entry.id: entry for entry in entries.values()}
