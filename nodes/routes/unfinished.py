"""The uploads that have begun and not ended. The list is on disk, so neither time nor a restart ends one."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Literal

import pydantic

from ...anima_core.base.files import write_bytes
from ..host import paths


class Upload(pydantic.BaseModel, frozen=True):
    folder: Path
    id: str
    title: str
    content: str
    """Equal for two drops of the same files. It is empty while the browser still lists them."""

    def repeats(self, earlier: Upload) -> bool:
        if self.folder != earlier.folder or not self.content:
            return False
        return self.content == earlier.content if earlier.content else self.title == earlier.title


class _Record(pydantic.BaseModel):
    anima_uploads: Literal[1] = 1
    uploads: list[Upload]


def records_folder() -> Path:
    return paths.cache_folder().with_name("uploads")


def _load() -> dict[tuple[Path, str], Upload]:
    """By folder and id, in the order in which they began."""
    with suppress(OSError, ValueError):
        record = _Record.model_validate_json((records_folder() / "unfinished.json").read_bytes())
        return {(upload.folder, upload.id): upload for upload in record.uploads}
    return {}


def _save(uploads: list[Upload]) -> None:
    write_bytes(
        records_folder() / "unfinished.json", _Record(uploads=uploads).model_dump_json().encode(), overwrite=True
    )


def folders_at(path: Path) -> list[Path]:
    """List the folders with an unfinished upload that hold `path`, or lie in it."""
    folders = (folder for folder, _ in _load() if folder.is_relative_to(paths.input_folder()))
    return [folder for folder in folders if folder.is_relative_to(path) or path.is_relative_to(folder)]


def begin(upload: Upload) -> None:
    uploads = _load()
    if uploads.get((upload.folder, upload.id)) != upload:
        uploads[upload.folder, upload.id] = upload
        _save(list(uploads.values()))


def end(upload: Upload) -> None:
    """End an upload, and the earlier ones of the same files that were cut off."""
    uploads = list(_load().values())
    if upload in uploads:
        at = uploads.index(upload)
        _save([one for one in uploads[:at] if not upload.repeats(one)] + uploads[at + 1 :])


def accept(path: Path) -> None:
    """Take the files that have arrived for the whole dataset."""
    folders = folders_at(path)
    _save([upload for upload in _load().values() if upload.folder not in folders])
