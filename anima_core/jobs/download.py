"""Fetches the published model files into a ComfyUI-style models folder, and the image encoder that scores."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from ..base.callbacks import QUIET, Observer
from ..base.errors import AnimaError, amount_of, require
from ..base.locks import locked
from ..base.messages import say
from .hub import Published, download_file, is_cut_off, matches

REPOSITORY = "circlestone-labs/Anima"
_PLACE = f"{REPOSITORY}/split_files"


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
        with locked(
            folder / ".lock",
            observer,
            say("downloading {model}", model=EMBEDDER_REPOSITORY),
        ):
            if missing := [file for file in files if not (folder / file.path).exists()]:
                size = amount_of(sum(file.size for file in missing))
                observer.note(
                    say(
                        "Downloading {model} ({size}, Apache 2.0) for scoring, into {folder}.",
                        model=EMBEDDER_REPOSITORY,
                        size=size,
                        folder=folder,
                    )
                )
            for file in missing:
                download_file(file, EMBEDDER_REPOSITORY, folder, endpoint, observer)
    except (AnimaError, OSError) as error:
        raise AnimaError(
            say(
                "Scoring needs {model}, and this machine has no copy. {cause}. Or put its "
                "{names} from https://huggingface.co/{model} into a folder, and name that as "
                "evaluation_encoder. In ComfyUI, make that folder models/clip_vision/dinov2-small, press R, "
                "and choose it as the encoder of Anima Evaluation Settings.",
                model=EMBEDDER_REPOSITORY,
                cause=str(error).rstrip("."),
                names=" and ".join(file.path for file in files),
            )
        ) from error
    return folder


def download_models(
    folder: Path, observer: Observer = QUIET, files: Sequence[Published] = PUBLISHED, endpoint: str | None = None
) -> list[Path]:
    """Download or resume each file. It gets its name once its checksum is right, and never replaces another.

    One that another program has left cut off is completed.
    """
    observer.note(f"The weights have a non-commercial licence: see https://huggingface.co/{REPOSITORY}.")
    for file in files:
        target = folder / file.path
        if target.exists() and not is_cut_off(target, file, _PLACE, endpoint):
            require(matches(target, file, observer), f"{target} is not the published file. Move it away first.")
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(target.with_name(f".{target.name}.lock"), timeout=0):
                download_file(file, _PLACE, folder, endpoint, observer)
        except Timeout:
            raise AnimaError(f"Another process is downloading {target}.") from None
    return [folder / file.path for file in files]
