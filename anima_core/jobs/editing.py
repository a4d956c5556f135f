"""The dataset editor, without its page: what it lists, and the changes that it makes."""

from __future__ import annotations

import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.callbacks import QUIET, Observer
from ..base.errors import AnimaError, amount_of, require
from ..base.paths import readable
from ..data.duplicates.groups import near_duplicates
from ..data.editing import tags as tag_edits
from ..data.editing.entries import Entry, entries_of
from ..data.editing.history import Conflict, History, Write
from ..data.media.digests import digest_of
from ..data.media.rendering import render_small
from ..data.sources.captions import tidy
from ..data.sources.dataset import Source
from ..data.sources.finding import Permit
from ..data.sources.scan import MAX_CAPTION_BYTES, scan
from ..families.padding import CONTEXT_ROWS
from ..training.checkpoints.image_losses import RunLosses, latest_losses

Json = dict[str, Any]
Seen = Mapping[str, str]
"""The ids of some images, each with the version that the user was looking at."""


def _several(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


@dataclass
class DatasetEditor:
    """Every change raises `Conflict`, and changes nothing, if a file is not as the user saw it."""

    sources: Sequence[Source]
    count_tokens: Callable[[str], int]
    cache: Path | None = None
    may_read: Permit | None = None
    may_write: Permit = lambda path: None
    output_folders: Sequence[Path] = ()
    """Where the runs are whose losses it shows."""
    entries: dict[str, Entry] = field(default_factory=dict)
    _largest: dict[str, str] = field(default_factory=dict)
    _compared: set[str] = field(default_factory=set)
    _losses: RunLosses | None = None
    _sent: dict[str, Json] = field(default_factory=dict)

    @property
    def history(self) -> History:
        return History([source.folder for source in self.sources], self.may_write)

    def load(self, observer: Observer = QUIET) -> None:
        dataset = scan(self.sources, observer, self.cache, self.may_read)
        self.entries, digests = entries_of(dataset, self.cache, self.may_read), {i.digest for i in dataset.items}
        if not digests <= self._compared:
            self._largest, self._compared = near_duplicates(dataset.items, self.cache, observer), digests
            self._losses = latest_losses(self.output_folders, digests)

    def _group(self, entry: Entry) -> str:
        return self._largest.get(entry.item.digest, entry.item.digest) if entry.item else entry.id

    def _row(self, entry: Entry, group_size: int) -> Json:
        item, tokens = entry.item, self.count_tokens(entry.trained)
        warnings = [
            *entry.caption_warnings,
            *entry.image_warnings,
            *["a duplicate or near-duplicate"] * (group_size > 1),
        ]
        warnings += [f"its caption is over {CONTEXT_ROWS} tokens"] * (tokens > CONTEXT_ROWS)
        row = {name: getattr(entry, name) for name in "id name version caption trained tags crops read_only".split()}
        row |= {"tokens": tokens, "warnings": list(map(readable, warnings)), "has_file": entry.content is not None}
        row |= {"group": self._group(entry)[:16] if group_size > 1 else ""}
        if item:
            row |= {"digest": item.digest[:16], "size": item.size, "bucket": item.bucket, "held_out": item.held_out}
            row |= {"is_video": bool(item.clip), "loss": self._losses and self._losses.by_digest.get(item.digest)}
        return row

    def _shared(self) -> list[str]:
        by_trigger = defaultdict[str, list[list[str]]](list)
        for entry in (entry for entry in self.entries.values() if not entry.source.is_reg):
            by_trigger[entry.source.wording.trigger].append(entry.tags)
        return list(dict.fromkeys(t for word, own in by_trigger.items() for t in tag_edits.shared_tags(own, word)))

    def news(self) -> Json:
        """Describe the dataset, with the rows that have changed since the last call."""
        sizes = Counter(map(self._group, self.entries.values()))
        earlier, self._sent = self._sent, {id: self._row(e, sizes[self._group(e)]) for id, e in self.entries.items()}
        return {
            "rows": [row for id, row in self._sent.items() if earlier.get(id) != row],
            "order": None if list(earlier) == list(self._sent) else list(self._sent),
            "shared": self._shared(),
            "loss_run": self._losses.run if self._losses else "",
            "edit": self.history.last_edit,
            "undo": self.history.label(undo=True),
            "redo": self.history.label(undo=False),
        }

    def _entry(self, id: str) -> Entry:
        require(id in self.entries, "That image is no longer in the dataset.")
        return self.entries[id]

    def thumbnail(self, id: str, side: int) -> bytes:
        if not (item := self._entry(id).item):
            raise AnimaError("That image is skipped.")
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

    def _rewrite(self, seen: Seen, label: Callable[[int], str], change: Callable[[Entry], str | None]) -> None:
        """`change` gives an entry's new caption, or None to delete the file."""
        writes = {}
        for entry in self._as_seen(seen):
            require(not entry.read_only, f"The captions of {entry.read_only} cannot be edited here.")
            caption = change(entry)
            data = None if caption is None else f"{caption}\n".encode(errors="replace")
            require(not re.search(r"[\0-\x08\x0e-\x1f]", caption or ""), "A caption cannot hold control characters.")
            require(len(data or b"") <= MAX_CAPTION_BYTES, f"A caption is at most {amount_of(MAX_CAPTION_BYTES)} long.")
            if caption != entry.caption and data != entry.content:
                writes[entry.file] = Write(entry.file, entry.content, data)
        try:
            self.history.apply(label(len(writes)), list(writes.values()))
        finally:
            touched = [entry for entry in self.entries.values() if entry.file in writes]
            self.entries |= {entry.id: entry.reread() for entry in touched}
        if not all(entry.item for entry in touched):  # its caption may have been why it was skipped
            self.load()

    def set_caption(self, seen: Seen, caption: str) -> None:
        names = ", ".join(self._entry(id).name for id in seen)
        self._rewrite(seen, lambda count: f"editing the caption of {names}", lambda entry: tidy(caption))

    def delete_captions(self, seen: Seen) -> None:
        self._rewrite(seen, lambda count: f"deleting {_several(count, 'caption')}", lambda entry: None)

    def add_tags(self, seen: Seen, typed: str, first: bool) -> None:
        def change(entry: Entry) -> str:
            require(bool(entry.item), f"{entry.name} is skipped. Leave it out of the selection.")
            wording = entry.source.wording
            return tag_edits.with_tags(entry.caption, wording.tags(tidy(typed)), wording, first)

        self._rewrite(seen, lambda count: f"adding {typed.strip()} to {_several(count, 'caption')}", change)

    def remove_tags(self, seen: Seen, tags: Sequence[str]) -> None:
        self._rewrite(
            seen,
            lambda count: f"removing {', '.join(tags)} from {_several(count, 'caption')}",
            lambda entry: tag_edits.without_tags(entry.caption, tags, entry.source.wording),
        )

    def rename_tag(self, seen: Seen, old: str, new: str) -> None:
        require(bool(old and tidy(new)), "Renaming needs both the old tag and the new one.")
        self._rewrite(
            seen,
            lambda count: f"renaming {old} in {_several(count, 'caption')}",
            lambda entry: tag_edits.renamed(entry.caption, old, tidy(new), entry.source.wording),
        )

    def remove(self, seen: Seen) -> None:
        """Move images to the trash, with the captions and `-masklabel` files that no other image uses."""

        def files_of(entries: Iterable[Entry]) -> dict[Path, None]:
            files = (
                (e.found.path, e.found.caption, None if e.source.pictures.mask_folder else e.found.mask)
                for e in entries
            )
            return dict.fromkeys(file for own in files for file in own if isinstance(file, Path))

        gone = self._as_seen(seen)
        if changed := [e.found.path for e in gone if e.item and not _has_digest(e.found.path, e.item.digest)]:
            self.load()
            raise Conflict(changed)
        staying = {id: entry for id, entry in self.entries.items() if id not in seen}
        needed, label = files_of(staying.values()), gone[0].name if len(gone) == 1 else _several(len(gone), "image")
        try:
            self.history.apply(f"removing {label}", removed=[file for file in files_of(gone) if file not in needed])
        finally:
            self.entries = {id: e for id, e in self.entries.items() if id in staying or e.found.path.exists()}

    def step(self, undo: bool, force: bool) -> None:
        """Undo or redo."""
        try:
            self.history.step(undo, force)
        finally:
            self.load()


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and digest_of(path, QUIET) == digest
