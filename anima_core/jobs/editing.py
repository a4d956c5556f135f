"""The dataset editor, without its page: what it lists, and the changes that it makes."""

from __future__ import annotations

import base64
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.callbacks import QUIET, Observer
from ..base.errors import AnimaError, amount_of, require
from ..base.messages import joined, say
from ..base.paths import readable
from ..data.curation.fixes import VIDEOS, Tagged, fixes_for, flagged_tags, respellings, videos_in
from ..data.duplicates.groups import near_duplicates
from ..data.editing import pixels
from ..data.editing import tags as tag_edits
from ..data.editing.entries import Entry, entries_of
from ..data.editing.history import Conflict, History, Label, Write, content_of
from ..data.editing.places import own_caption
from ..data.editing.sidecars import sidecars
from ..data.media.digests import digest_of
from ..data.media.images import png_bytes
from ..data.media.looks import scaled_down
from ..data.media.rendering import mask_of, render_small
from ..data.sources.captions import tidy
from ..data.sources.dataset import Item, Source
from ..data.sources.finding import Permit
from ..data.sources.scan import MAX_CAPTION_BYTES, scan
from ..data.sources.weights import without_weights
from ..families.padding import CONTEXT_ROWS
from ..runs.image_losses import RunLosses, latest_losses
from .stills import add_stills
from .subjects import find_outliers, suggest_crop

Json = dict[str, Any]
Seen = Mapping[str, str]
"""The ids of some images, each with the version that the user was looking at."""


@dataclass
class DatasetEditor:
    """Every change raises `Conflict`, and changes nothing, if a file is not as the user saw it.

    It returns what was done, such as "removing 2 images", or nothing if nothing has changed.
    """

    sources: Sequence[Source]
    count_tokens: Callable[[str], int]
    cache: Path | None = None
    may_read: Permit | None = None
    may_write: Permit | None = None
    output_folders: Sequence[Path] = ()
    """Where the runs are whose losses it shows."""
    entries: dict[str, Entry] = field(default_factory=dict)
    _largest: dict[str, str] = field(default_factory=dict)
    _compared: set[str] = field(default_factory=set)
    _losses: RunLosses | None = None
    _videos: Sequence[Path] = ()
    _kind: str = ""
    _outliers: Sequence[Path] = ()
    _sent: dict[str, Json] = field(default_factory=dict)

    @property
    def history(self) -> History:
        return History([source.folder for source in self.sources], self.may_write)

    def load(self, observer: Observer = QUIET) -> None:
        dataset = scan(self.sources, observer, self.cache, self.may_read)
        self.entries = entries_of(dataset, self.cache, self.may_read)
        self._videos = videos_in(dataset)
        digests = {i.digest for i in dataset.items}
        if not digests <= self._compared:
            self._largest = near_duplicates(dataset.items, self.cache, observer)
            self._compared = digests
            self._losses = latest_losses(self.output_folders, digests)

    def _group(self, entry: Entry) -> str:
        return self._largest.get(entry.item.digest, entry.item.digest) if entry.item else entry.id

    def _row(self, entry: Entry, group_size: int) -> Json:
        item = entry.item
        tokens = self.count_tokens(entry.trained)
        warnings = [
            *entry.caption_warnings,
            *entry.image_warnings,
            *([say("a duplicate or near-duplicate")] if group_size > 1 else []),
        ]
        if tokens > CONTEXT_ROWS:
            warnings.append(say("its caption is over {limit} tokens", limit=CONTEXT_ROWS))
        row = {name: getattr(entry, name) for name in "id name version caption trained tags crops read_only".split()}
        row |= {"tokens": tokens, "warnings": list(map(readable, warnings)), "has_file": entry.content is not None}
        row |= {"tag_groups": entry.tag_groups}
        row |= {"group": self._group(entry)[:16] if group_size > 1 else ""}
        if item:
            row |= {"digest": item.digest[:16], "size": item.size, "bucket": item.bucket, "held_out": item.held_out}
            row |= {"is_video": bool(item.clip), "is_masked": bool(item.mask)}
            row |= {"loss": self._losses and self._losses.by_digest.get(item.digest)}
        return row

    def _shared(self) -> list[str]:
        by_trigger = defaultdict[str, list[list[str]]](list)
        for entry in (entry for entry in self.entries.values() if not entry.source.is_reg):
            by_trigger[entry.source.wording.trigger].append(entry.tags)
        return list(dict.fromkeys(t for word, own in by_trigger.items() for t in tag_edits.shared_tags(own, word)))

    @property
    def _items(self) -> list[Item]:
        return [entry.item for entry in self.entries.values() if entry.item]

    def _fixes(self) -> Iterator[Json]:
        images = [Tagged(entry.item, entry.caption, entry.tags) for entry in self.entries.values() if entry.item]
        ids = {entry.found.path: id for id, entry in self.entries.items()}
        videos = list(filter(Path.exists, self._videos))
        for fix in fixes_for(images, self._largest, videos, self._outliers, self._kind):
            shown = {"ids": [ids[path] for path in fix.paths if path in ids], "kept": [ids[path] for path in fix.kept]}
            names = [readable(path.name) for path in fix.paths] if fix.kind == VIDEOS else []
            yield {"kind": fix.kind, "title": fix.title, "action": fix.action, "names": names, **shown}

    def news(self) -> Json:
        """Describe the dataset, with the rows that have changed since the last call."""
        sizes = Counter(map(self._group, self.entries.values()))
        earlier = self._sent
        self._sent = {id: self._row(e, sizes[self._group(e)]) for id, e in self.entries.items()}
        return {
            "rows": [row for id, row in self._sent.items() if earlier.get(id) != row],
            "order": None if list(earlier) == list(self._sent) else list(self._sent),
            "shared": self._shared(),
            "fixes": list(self._fixes()),
            "loss_run": self._losses.run if self._losses else "",
            "undo": self.history.label(undo=True),
            "redo": self.history.label(undo=False),
        }

    def _entry(self, id: str) -> Entry:
        require(id in self.entries, say("That image is no longer in the dataset."))
        return self.entries[id]

    def thumbnail(self, id: str, side: int) -> bytes:
        if not (item := self._entry(id).item):
            raise AnimaError(say("That image is skipped."))
        render_small(item, side).save(buffer := io.BytesIO(), "JPEG", quality=88)
        return buffer.getvalue()

    def tokens_of(self, id: str, caption: str) -> Json:
        """Count the tokens of a caption that is still being typed."""
        trained = self._entry(id).source.wording.plain_text(tidy(caption))
        return {"trained": trained, "tokens": self.count_tokens(trained)}

    def _as_seen(self, seen: Seen) -> list[Entry]:
        self.entries |= {id: self._entry(id).reread() for id in seen}
        if changed := [self.entries[id].file for id in seen if self.entries[id].version != seen[id]]:
            raise Conflict(changed)
        return [self.entries[id] for id in seen]

    def _rewrite(self, seen: Seen, label: Label, change: Callable[[Entry], str | None]) -> str:
        """`change` gives an entry's new caption, or None to delete the file."""
        splits = dict[Path, Write]()
        own = dict[Path, Write]()
        changed = list[Entry]()
        for entry in self._as_seen(seen):
            require(
                not entry.read_only,
                say(
                    "The captions of {read_only} cannot be edited here: {name}.",
                    read_only=entry.read_only,
                    name=entry.name,
                ),
            )
            caption = change(entry)
            data = None if caption is None else f"{caption}\n".encode(errors="replace")
            require(
                not re.search(r"[\0-\x08\x0e-\x1f]", caption or ""), say("A caption cannot hold control characters.")
            )
            require(
                len(data or b"") <= MAX_CAPTION_BYTES,
                say("A caption is at most {size} long.", size=amount_of(MAX_CAPTION_BYTES)),
            )
            if caption != entry.caption and data != entry.content:
                file, split = own_caption(entry.source, entry.found)
                splits |= {write.path: write for write in split}
                own[file] = Write(file, entry.content if file == entry.file else content_of(file), data)
                changed.append(entry)
        writes = list((splits | own).values())
        try:
            return self.history.apply(label._replace(counted=list(own)), writes)
        finally:
            self.entries |= {entry.id: entry.reread() for entry in changed}
            # Another file may stand in for one that is gone, and a caption may have been why an image was skipped.
            if any(write.after is None for write in writes) or not all(entry.item for entry in changed):
                self.load()

    def set_caption(self, seen: Seen, caption: str) -> str:
        label = Label(say("editing"), "caption")
        if len(seen) == 1:
            label = Label(say("editing the caption of {name}", name=self._entry(*seen).name))
        return self._rewrite(seen, label, lambda entry: tidy(caption))

    def delete_captions(self, seen: Seen) -> str:
        return self._rewrite(seen, Label(say("deleting"), "caption"), lambda entry: None)

    def add_tags(self, seen: Seen, typed: str, first: bool) -> str:
        def change(entry: Entry) -> str:
            require(bool(entry.item), say("{name} is skipped. Leave it out of the selection.", name=entry.name))
            wording = entry.source.wording
            return tag_edits.with_tags(entry.caption, wording.tags(tidy(typed)), wording, first)

        return self._rewrite(seen, Label(say("adding {tags} to", tags=typed.strip()), "caption"), change)

    def remove_tags(self, seen: Seen, tags: Sequence[str]) -> str:
        return self._rewrite(
            seen,
            Label(say("removing {names} from", names=", ".join(tags)), "caption"),
            lambda entry: tag_edits.without_tags(entry.caption, tags, entry.source.wording),
        )

    def rename_tag(self, seen: Seen, old: str, new: str) -> str:
        require(bool(old and tidy(new)), say("Renaming needs both the old tag and the new one."))
        return self._rewrite(
            seen,
            Label(say("renaming {old} in", old=old), "caption"),
            lambda entry: tag_edits.renamed(entry.caption, old, tidy(new), entry.source.wording),
        )

    def strip_weights(self, seen: Seen) -> str:
        return self._rewrite(
            seen, Label(say("stripping weights from"), "caption"), lambda e: without_weights(e.caption)
        )

    def unify_spellings(self, seen: Seen) -> str:
        usual = respellings(entry.tags for entry in self.entries.values())

        def change(entry: Entry) -> str:
            caption = entry.caption
            for tag in filter(usual.__contains__, entry.tags):
                caption = tag_edits.renamed(caption, tag, usual[tag], entry.source.wording)
            return caption

        return self._rewrite(seen, Label(say("unifying spellings in"), "caption"), change)

    def _unchanged(self, seen: Seen) -> list[Entry]:
        """Check the images too, and not only their captions."""
        entries = self._as_seen(seen)
        if changed := [e.found.path for e in entries if e.item and not _has_digest(e.found.path, e.item.digest)]:
            self.load()
            raise Conflict(changed)
        return entries

    def _own_files(self, gone: Sequence[Entry]) -> list[Path]:
        """List some images, with all of their files in the dataset's folder that no other image uses."""
        ids = {entry.id for entry in gone}
        staying = (entry for id, entry in self.entries.items() if id not in ids)
        needed = {file for e in staying for file in (e.found.path, e.file, e.found.mask, e.found.control)}
        images = (entry.found.path for entry in gone)
        return list(dict.fromkeys([*images, *(file for file in _files_of(gone) if file not in needed)]))

    def remove(self, seen: Seen) -> str:
        """Move images to the trash."""
        gone = self._unchanged(seen)
        images = [entry.found.path for entry in gone]
        label = (
            Label(say("removing {name}", name=gone[0].name))
            if len(gone) == 1
            else Label(say("removing"), "image", images)
        )
        try:
            return self.history.apply(label, removed=self._own_files(gone))
        finally:
            self.entries = {id: e for id, e in self.entries.items() if id not in seen or e.found.path.exists()}
            if any(entry.found.shares_with for entry in gone):  # the other image has its caption to itself now
                self.load()

    def retouchable(self, id: str) -> Json:
        """Give an image's mask as a PNG in base64, and the tags that a crop may make untrue."""
        entry = self._entry(id)
        mask = mask_of(pixels.image_of(entry))
        encoded = base64.b64encode(png_bytes(scaled_down(mask, pixels.MASK_SIDE))).decode() if mask else ""
        return {"mask": encoded, "flagged": flagged_tags(entry.tags)}

    def retouch(self, seen: Seen, boxes: Sequence[pixels.Box], turns: int, mask: str, without: Sequence[str]) -> str:
        """Mask an image, or replace it by its boxes. `mask` is a PNG in base64 whose alpha is what to hide."""
        require(len(seen) == 1, say("Crop one image at a time."))
        (entry,) = self._unchanged(seen)
        painted = pixels.decode_mask(mask) if mask else None
        try:
            if not (boxes or turns % 4):
                writes = [pixels.masking(entry, painted)] if painted else []
                return self.history.apply(Label(say("masking {name}", name=entry.name)), writes)
            added, writes = pixels.cropping(entry, boxes, turns, painted, without)
            labels = {0: say("rotating {name}", name=entry.name), 1: say("cropping {name}", name=entry.name)}
            label = Label(labels.get(len(boxes), say("splitting {name}", name=entry.name)))
            return self.history.apply(label, writes, self._own_files([entry]), added=added)
        finally:
            self.load()

    def take_stills(self) -> str:
        try:
            added, failures = add_stills(list(filter(Path.exists, self._videos)), self.history)
        finally:
            self.load()
        require(not failures, joined(" ", failures))
        require(bool(added), say("Each shot is blank, or repeats a still that is there already."))
        return self.history.label(undo=True)

    def suggest_crop(self, id: str) -> Json:
        return {"box": suggest_crop(pixels.image_of(self._entry(id)), self._items)}

    def look_for_outliers(self, kind: str, observer: Observer = QUIET) -> None:
        """It may take minutes, and other calls may come meanwhile. The next news have the result."""
        self._kind = kind
        self._outliers = ()
        found = find_outliers(self._items, self._largest, kind, self.cache, observer) if kind else []
        if self._kind == kind:
            self._outliers = found

    def step(self, undo: bool, force: bool) -> str:
        """Undo or redo."""
        try:
            return self.history.step(undo, force)
        finally:
            self.load()


def _files_of(entries: Sequence[Entry]) -> Iterator[Path]:
    """List the files that belong to these images. Masks and controls outside the dataset may serve another one."""
    by_folder = defaultdict[Path, dict[str, Source]](dict)
    for entry in entries:
        found = entry.found
        by_folder[found.path.parent][found.path.name] = entry.source
        yield from (file for file in (found.mask, found.control) if file and file.is_relative_to(entry.source.folder))
    for folder, sources in by_folder.items():
        yield from sidecars(next(iter(sources.values())), folder, sources.keys())


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and digest_of(path, QUIET) == digest
