"""Loading a job's encoders from their files."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..base.callbacks import QUIET, Observer
from ..base.encoders import ControlEncoder, TextEncoder, VideoCodec
from ..base.errors import AnimaError
from ..families.contract import DEFAULT_SPACE, Family
from ..families.latent_space import Codec, LatentSpace
from ..methods.lora.keys import AdapterFile
from ..methods.lora.strengths import Strengths
from ..runtime.memory import free_device_memory
from ..runtime.quantizing import OFF, require_quantization
from ..training.run import ModelFiles
from ..weights.pretrained import open_file
from .lora import text_with_adapter


def needed(path: Path | None, key: str) -> Path:
    if path is None:
        raise AnimaError(f"The run file needs {key}.")
    return path


def release() -> None:
    gc.collect()
    free_device_memory()


def load_codec(
    path: Path,
    device: torch.device,
    chunk_size: int = 0,
    observer: Observer = QUIET,
    no_half: bool = False,
    history_in_ram: bool = False,
    space: LatentSpace = DEFAULT_SPACE,
) -> Codec:
    dtype = torch.float32 if no_half else space.vae_dtype(device)
    return space.codec(space.load_vae(open_file(path), device, dtype, observer), chunk_size, observer, history_in_ram)


def load_text_encoder(
    family: Family[Any],
    files: ModelFiles,
    adapters: Sequence[tuple[AdapterFile, Strengths]],
    device: torch.device,
    observer: Observer,
) -> TextEncoder:
    """Load the text encoder and merge adapters into it. One to be quantized is loaded into RAM first."""
    kind = files.text_quantization or OFF
    require_quantization(kind, device)
    home = device if kind == OFF else torch.device("cpu")
    encoder = family.load_text_encoder(needed(files.text_encoder, "a text encoder"), home, files.tokenizers, observer)
    for file, strengths in adapters:
        if file.text_layers and strengths.for_text:
            change = partial(text_with_adapter, file=file, strengths=strengths, dtype=torch.float32)
            encoder = family.adapted_text_encoder(encoder, change)
    return encoder if kind == OFF else family.quantized_text_encoder(encoder, kind, device, observer)


def load_control_encoder(
    family: Family[Any], files: ModelFiles, is_taken: bool, codec: VideoCodec, device: torch.device, observer: Observer
) -> ControlEncoder | None:
    """Load the encoder of start images or control images. `is_taken` says whether the model uses them."""
    path = files.image_encoder
    if not is_taken:
        if path:
            observer.note(f"No effect from {path.name}: this model takes no start image.")
        return None
    return family.control_encoder(codec, family.load_image_encoder(path, device, observer) if path else None)
