"""Fetches the published model files into a ComfyUI-style models folder."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.checksums import sha256_of
from ..base.errors import AnimaError, Cancelled, first_line, require
from ..base.files import replace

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


def _matches(path: Path, file: Published, observer: Observer) -> bool:
    return path.stat().st_size == file.size and sha256_of(path, observer) == file.sha256


def _fetch(file: Published, part: Path, endpoint: str | None, observer: Observer) -> None:
    """Append the missing bytes to `part`. `hf_hub_download` would start from nothing in each new process."""
    from huggingface_hub import HfFileSystem

    have = part.stat().st_size if part.exists() else 0
    if have >= file.size:
        return
    free = shutil.disk_usage(part.parent).free
    require(free > file.size - have, f"{file.path} needs {file.size - have:,} more bytes, and {free:,} are free.")
    source = f"{REPOSITORY}/split_files/{file.path}"
    try:
        with HfFileSystem(endpoint=endpoint).open(source, cache_type="none") as remote, part.open("ab") as local:
            remote.seek(have)
            while have < file.size and (chunk := remote.read(_CHUNK_BYTES)):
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


def download_embedder(observer: Observer = QUIET) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("facebook/dinov2-small", allow_patterns=["config.json", "model.safetensors"]))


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
        part = target.with_suffix(".part")
        try:
            with FileLock(target.with_name(f".{target.name}.lock"), timeout=0):
                _fetch(file, part, endpoint, observer)
                if not _matches(part, file, observer):
                    part.unlink()
                    raise AnimaError(f"{file.path} arrived with the wrong checksum, and was deleted. Try again.")
                replace(part, target)
        except Timeout:
            raise AnimaError(f"Another process is downloading {target}.") from None
    return [folder / file.path for file in files]
