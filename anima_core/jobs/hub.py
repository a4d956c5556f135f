"""Downloading files from the Hugging Face hub, with progress, cancelling and resuming."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..base.callbacks import Observer, stop_if_asked
from ..base.checksums import sha256_of
from ..base.errors import AnimaError, Cancelled, amount_of, first_line, require
from ..base.files import replace, require_file_name
from ..base.locks import locked

CONFIG = "config.json"
_CHUNK_BYTES = 32 << 20


class Published(NamedTuple):
    path: str
    size: int
    sha256: str
    """Empty for a small file, of which the hub states none."""


def matches(path: Path, file: Published, observer: Observer) -> bool:
    return path.stat().st_size == file.size and (not file.sha256 or sha256_of(path, observer) == file.sha256)


def _fetch(
    file: Published, source: str, part: Path, endpoint: str | None, observer: Observer, chunk_bytes: int
) -> None:
    """Append the missing bytes to `part`. `hf_hub_download` would start from nothing in each new process."""
    from huggingface_hub import HfFileSystem

    have = part.stat().st_size if part.exists() else 0
    if have >= file.size:
        return
    free = shutil.disk_usage(part.parent).free
    require(free > file.size - have, f"{file.path} needs {file.size - have:,} more bytes, and {free:,} are free.")
    try:
        with HfFileSystem(endpoint=endpoint).open(source, cache_type="none") as remote, part.open("ab") as local:
            remote.seek(have)
            while have < file.size and (chunk := remote.read(chunk_bytes)):
                if len(chunk) == file.size:  # a mirror may ignore the range, and send the whole file
                    have = local.truncate(0)
                have += local.write(chunk)
                observer.progress("Downloading", have, file.size, file.path)
                stop_if_asked(observer)
    except Cancelled:
        raise
    except Exception as error:  # the hub's HTTP library, and so its exceptions, differ between versions
        raise AnimaError(
            f"Cannot download {source} ({first_line(error)}). Run the command again to continue."
        ) from error


def download_file(file: Published, place: str, folder: Path, endpoint: str | None, observer: Observer) -> None:
    """Fetch a file from its place on the hub. It gets its name once its checksum is right."""
    target = folder / file.path
    part, chunk_bytes = target.with_suffix(".part"), min(_CHUNK_BYTES, max(file.size // 20, 1 << 20))
    _fetch(file, f"{place}/{file.path}", part, endpoint, observer, chunk_bytes)
    if not matches(part, file, observer):
        part.unlink()
        raise AnimaError(f"{file.path} arrived with the wrong checksum, and was deleted. Try again.")
    replace(part, target)


def _listed(repository: str, choose: Callable[[list[str]], Sequence[str]]) -> list[Published]:
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

    try:
        names = choose([name for name in HfApi().list_repo_files(repository) if "/" not in name])
        found = {name: get_hf_file_metadata(hf_hub_url(repository, name)) for name in names}
    except AnimaError:
        raise
    except Exception as error:  # as in `_fetch`
        raise AnimaError(f"Cannot reach {repository} on the Hugging Face hub ({first_line(error)}).") from error
    sums = {name: re.fullmatch("[0-9a-f]{64}", about.etag or "") for name, about in found.items()}
    return [
        Published(name, about.size or 0, match[0] if (match := sums[name]) else "") for name, about in found.items()
    ]


def download_repository(repository: str, choose: Callable[[list[str]], Sequence[str]], observer: Observer) -> Path:
    """Return a folder with the files that `choose` picks from a list of names. It raises if some are lacking.

    With a copy in the hub's cache or from an earlier call, it works offline.
    """
    from huggingface_hub import cached_assets_path, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, CONFIG), str):
        with suppress(AnimaError):
            choose(os.listdir(Path(cached).parent))
            return Path(cached).parent
    folder = cached_assets_path("anima_nodes", *repository.split("/"))
    with locked(folder / ".lock", observer, f"downloading {repository}"):
        if not (folder / CONFIG).exists():
            files = sorted(_listed(repository, choose), key=lambda file: file.path == CONFIG)  # it comes last
            observer.note(f"Downloading {repository} ({amount_of(sum(file.size for file in files))}) into {folder}.")
            for file in (file for file in files if not (folder / file.path).exists()):
                require_file_name("The file", file.path)
                if file.size:
                    download_file(file, repository, folder, None, observer)
    return folder
