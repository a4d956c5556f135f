"""Downloading files from the Hugging Face hub, with progress, cancelling and resuming."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..base.callbacks import Observer, stop_if_asked
from ..base.checksums import sha256_of
from ..base.errors import AnimaError, Cancelled, amount_of, first_line, require
from ..base.files import atomic, link_or_copy, replace, require_file_name, sweep
from ..base.locks import locked
from ..base.messages import say

CONFIG = "config.json"
_CHUNK_BYTES = 32 << 20
_COMPARED_BYTES = 1 << 20


class Published(NamedTuple):
    path: str
    size: int
    sha256: str
    """Empty for a small file, of which the hub states none."""


def matches(path: Path, file: Published, observer: Observer) -> bool:
    return path.stat().st_size == file.size and (not file.sha256 or sha256_of(path, observer) == file.sha256)


def _reason(error: Exception) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return say("it answers with error {status}", status=status)
    return first_line(error).rstrip(".")


@contextmanager
def _opened(source: str, endpoint: str | None) -> Iterator[Any]:
    from huggingface_hub import HfFileSystem

    try:
        with HfFileSystem(endpoint=endpoint).open(source, cache_type="none") as remote:
            yield remote
    except Cancelled:
        raise
    except Exception as error:  # the hub's HTTP library, and so its exceptions, differ between versions
        raise AnimaError(
            say(
                "Cannot download {source} ({reason}). Run the command again to continue.",
                source=source,
                reason=_reason(error),
            )
        ) from error


def _fetch(
    file: Published, source: str, part: Path, endpoint: str | None, observer: Observer, chunk_bytes: int
) -> None:
    """Append the missing bytes to `part`. `hf_hub_download` would start from nothing in each new process."""
    have = part.stat().st_size if part.exists() else 0
    if have >= file.size:
        return
    free = shutil.disk_usage(part.parent).free
    require(
        free > file.size - have,
        say(
            "{path} needs {size:,} more bytes, and {free:,} are free.", path=file.path, size=file.size - have, free=free
        ),
    )
    with _opened(source, endpoint) as remote, part.open("ab") as local:
        remote.seek(have)
        while have < file.size and (chunk := remote.read(chunk_bytes)):
            if len(chunk) == file.size:  # a mirror may ignore the range, and send the whole file
                have = local.truncate(0)
            have += local.write(chunk)
            observer.progress(say("Downloading"), have, file.size, file.path)
            stop_if_asked(observer)


def is_cut_off(path: Path, file: Published, place: str, endpoint: str | None) -> bool:
    """Whether this is shorter than the published file and starts like it, as a stopped download does."""
    if path.stat().st_size >= file.size:
        return False
    with path.open("rb") as local:
        start = local.read(_COMPARED_BYTES)
    with _opened(f"{place}/{file.path}", endpoint) as remote:
        return bool(remote.read(len(start)).startswith(start))


def download_file(file: Published, place: str, folder: Path, endpoint: str | None, observer: Observer) -> None:
    """Fetch a file from its place on the hub. It gets its name once its checksum is right.

    A file that has the name already is taken for its start, and is replaced only if that turns out to be so.
    """
    target = folder / file.path
    part = target.with_suffix(".part")
    chunk_bytes = min(_CHUNK_BYTES, max(file.size // 20, 1 << 20))
    if target.exists() and not part.exists():
        with atomic(part, overwrite=False) as copy, target.open("rb") as start:
            shutil.copyfileobj(start, copy, _CHUNK_BYTES)
    _fetch(file, f"{place}/{file.path}", part, endpoint, observer, chunk_bytes)
    if not matches(part, file, observer):
        part.unlink()
        raise AnimaError(say("{path} arrived with the wrong checksum, and was deleted. Try again.", path=file.path))
    replace(part, target)


def _listed(repository: str, choose: Callable[[list[str]], Sequence[str]]) -> list[Published]:
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

    try:
        names = choose([name for name in HfApi().list_repo_files(repository) if "/" not in name])
        found = {name: get_hf_file_metadata(hf_hub_url(repository, name)) for name in names}
    except AnimaError:
        raise
    except Exception as error:  # as in `_opened`
        raise AnimaError(
            say(
                "Cannot reach {repository} on the Hugging Face hub ({reason}).",
                repository=repository,
                reason=_reason(error),
            )
        ) from error
    sums = {name: re.fullmatch("[0-9a-f]{64}", about.etag or "") for name, about in found.items()}
    return [
        Published(name, about.size or 0, match[0] if (match := sums[name]) else "") for name, about in found.items()
    ]


def _reuse(file: Published, copies: Sequence[Path], folder: Path, observer: Observer) -> None:
    """Take a file from another copy of its repository, if a checksum shows that it is the same."""
    for path in (copy / file.path for copy in copies):
        if file.sha256 and not (folder / file.path).exists() and path.is_file() and matches(path, file, observer):
            link_or_copy(path.resolve(), folder / file.path)


def download_repository(
    repository: str,
    choose: Callable[[list[str]], Sequence[str]],
    is_complete: Callable[[Path], bool],
    observer: Observer,
    copies: Sequence[Path] = (),
) -> Path:
    """Return a folder with the files that `choose` picks from a list of names. It raises if some are lacking.

    With a complete copy among `copies`, in the hub's cache or from an earlier call, it works offline. Of an incomplete
    one, the files with the right checksum are used, and only the rest is fetched. Its folder is not changed.
    """
    from huggingface_hub import cached_assets_path, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, CONFIG), str):
        copies = [*copies, Path(cached).parent]
    if complete := next(filter(is_complete, copies), None):
        return complete
    folder = cached_assets_path("anima_nodes", *repository.split("/"))
    with locked(folder / ".lock", observer, say("downloading {repository}", repository=repository)):
        if is_complete(folder):
            return folder
        sweep(folder)
        files = sorted(_listed(repository, choose), key=lambda file: file.path == CONFIG)  # it comes last
        for file in files:
            require_file_name("The file", file.path)
            _reuse(file, copies, folder, observer)
        if missing := [file for file in files if file.size and not (folder / file.path).exists()]:
            observer.note(
                say(
                    "Downloading {repository} ({size}) into {folder}.",
                    repository=repository,
                    size=amount_of(sum(file.size for file in missing)),
                    folder=folder,
                )
            )
        for file in missing:
            download_file(file, repository, folder, None, observer)
    return folder
