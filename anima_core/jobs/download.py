"""Fetches the published model files into a ComfyUI-style models folder, and the image encoder that scores."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.checksums import sha256_of
from ..base.errors import AnimaError, Cancelled, amount_of, first_line, require
from ..base.files import replace
from ..base.locks import locked

REPOSITORY = "circlestone-labs/Anima"
_CHUNK_BYTES = 32 << 20


class Published(NamedTuple):
    path: str
    size: int
    sha256: str


PUBLISHED = (
    Published(
        "diffusion_models/anima-base-v1.0.safetensors",
        4182218328,
        "bd43b7cffe1ed1153d9c41e7beb2f18cb1273eafbaa3af3edd6a173dc90a006e",
    ),
    Published(
        "text_encoders/qwen_3_06b_base.safetensors",
        1192135096,
        "cd2a512003e2f9f3cd3c32a9c3573f820bb28c940f73c57b1ddaa983d9223eba",
    ),
    Published(
        "vae/qwen_image_vae.safetensors",
        253806246,
        "a70580f0213e67967ee9c95f05bb400e8fb08307e017a924bf3441223e023d1f",
    ),
)

EMBEDDER_REPOSITORY = "facebook/dinov2-small"
EMBEDDER = (
    Published("config.json", 547, "1809f83e3bdb1609a501a610ad4a742f4fd8ae44d72ca4aa0df52d1f2ac8628d"),
    Published("model.safetensors", 88249960, "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"),
)


def _matches(path: Path, file: Published, observer: Observer) -> bool:
    return path.stat().st_size == file.size and sha256_of(path, observer) == file.sha256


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


def _download(file: Published, place: str, folder: Path, endpoint: str | None, observer: Observer) -> None:
    """Fetch a file from its place on the hub. It gets its name once its checksum is right."""
    target = folder / file.path
    part, chunk_bytes = target.with_suffix(".part"), min(_CHUNK_BYTES, max(file.size // 20, 1 << 20))
    _fetch(file, f"{place}/{file.path}", part, endpoint, observer, chunk_bytes)
    if not _matches(part, file, observer):
        part.unlink()
        raise AnimaError(f"{file.path} arrived with the wrong checksum, and was deleted. Try again.")
    replace(part, target)


def download_embedder(
    observer: Observer = QUIET, files: Sequence[Published] = EMBEDDER, endpoint: str | None = None
) -> Path:
    """Return the image encoder's folder. With a copy in the hub's cache or from an earlier call, it works offline."""
    from huggingface_hub import cached_assets_path, try_to_load_from_cache

    cached = [try_to_load_from_cache(EMBEDDER_REPOSITORY, file.path) for file in files]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    try:
        folder = cached_assets_path("anima_nodes", *EMBEDDER_REPOSITORY.split("/"))
        with locked(folder / ".lock", observer, f"downloading {EMBEDDER_REPOSITORY}"):
            if missing := [file for file in files if not (folder / file.path).exists()]:
                size = amount_of(sum(file.size for file in missing))
                observer.note(f"Downloading {EMBEDDER_REPOSITORY} ({size}, Apache 2.0) for scoring, into {folder}.")
            for file in missing:
                _download(file, EMBEDDER_REPOSITORY, folder, endpoint, observer)
    except (AnimaError, OSError) as error:
        raise AnimaError(
            f"Scoring needs {EMBEDDER_REPOSITORY}, and this machine has no copy. {str(error).rstrip('.')}. Or put its "
            f"{' and '.join(file.path for file in files)} from https://huggingface.co/{EMBEDDER_REPOSITORY} into a "
            "folder, and name that as evaluation_encoder."
        ) from error
    return folder


def download_models(
    folder: Path, observer: Observer = QUIET, files: Sequence[Published] = PUBLISHED, endpoint: str | None = None
) -> list[Path]:
    """Download or resume each file. It gets its name once its checksum is right, and never replaces another."""
    observer.note(f"The weights have a non-commercial licence: see https://huggingface.co/{REPOSITORY}.")
    for file in files:
        target = folder / file.path
        if target.exists():
            require(_matches(target, file, observer), f"{target} is not the published file. Move it away first.")
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(target.with_name(f".{target.name}.lock"), timeout=0):
                _download(file, f"{REPOSITORY}/split_files", folder, endpoint, observer)
        except Timeout:
            raise AnimaError(f"Another process is downloading {target}.") from None
    return [folder / file.path for file in files]
