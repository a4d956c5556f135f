"""`Models` that are loaded from files, with only those in memory that are in use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ..base.callbacks import QUIET, NotingOnce, Observer
from ..base.encoders import ImageEncoder, TextEncoder
from ..base.errors import AnimaError
from ..families import open_model
from ..families.contract import DEFAULT_SPACE, Family
from ..families.latent_space import Codec, LatentSpace
from ..methods.contract import Adapters
from ..methods.lora.applying import text_with_adapter, with_adapter
from ..methods.lora.files import open_adapter
from ..methods.lora.strengths import Strengths
from ..runtime.devices import pick_device
from ..runtime.memory import claimed
from ..runtime.quantizing import OFF, require_quantization
from ..weights.lazy import Weights
from ..weights.pretrained import open_file
from .model_files import ModelFiles, VaeOptions
from .models import Decoder, Models


def _needed(path: Path | None, key: str) -> Path:
    if path is None:
        raise AnimaError(f"The run file needs {key}.")
    return path


def load_codec(
    path: Path,
    device: torch.device,
    options: VaeOptions = VaeOptions(),  # noqa: B008
    observer: Observer = QUIET,
    space: LatentSpace = DEFAULT_SPACE,
) -> Codec:
    dtype = torch.float32 if options.no_half else space.vae_dtype(device)
    network = space.load_vae(open_file(path), device, dtype, observer)
    return space.codec(network, options.chunk_size, observer, options.history_in_ram)


class FileModels(Models):
    def __init__(
        self,
        files: ModelFiles,
        device: str = "auto",
        observer: Observer = QUIET,
        vae: VaeOptions = VaeOptions(),  # noqa: B008
    ) -> None:
        """Check the diffusion model's file. Only headers are read."""
        self.observer = observer
        self.vae = vae
        self._text_encoder: TextEncoder | None = None
        self._codec: Codec | None = None
        self._image_encoder: ImageEncoder | None = None
        self._denoisers: list[Weights] = []
        super().__init__(self._open(files), files, pick_device(device))

    def _open(self, files: ModelFiles) -> Family[Any]:
        family, base = open_model(_needed(files.model, "pretrained_model_name_or_path, or dit"), files.llm_adapter)
        self.skeleton = family.skeleton(base)
        if files.task:
            family.require_task(self.skeleton, files.task)
        family.require_image_encoder(self.skeleton, files.image_encoder is not None)
        self._denoisers = [base]
        if files.high_noise_model:
            family.expert_boundary(self.skeleton)
            self._denoisers.append(open_model(files.high_noise_model, files.llm_adapter)[1])
        note = NotingOnce(self.observer).note
        for path, strength in files.merged:
            file = open_adapter(path, family, self.skeleton)
            self._denoisers = [with_adapter(family, one, file, Strengths(strength), note) for one in self._denoisers]
        return family

    def denoisers(self) -> list[Weights]:
        return self._denoisers

    def text_encoder(self, adapters: Adapters = ()) -> TextEncoder:
        if adapters:
            self._text_encoder = None
            return self._load_text_encoder(adapters)
        self._text_encoder = self._text_encoder or self._load_text_encoder(())
        return self._text_encoder

    def _load_text_encoder(self, adapters: Adapters) -> TextEncoder:
        """One to be quantized is loaded into RAM first."""
        family = self.family
        kind = self.files.text_quantization or OFF
        require_quantization(kind, self.device)
        path = _needed(self.files.text_encoder, "a text encoder")
        home = self.device if kind == OFF else torch.device("cpu")
        encoder = family.load_text_encoder(path, home, self.files.tokenizers, self.observer)
        merged = [(open_adapter(path, family), Strengths(strength)) for path, strength in self.files.merged]
        for file, strengths in (*merged, *adapters):
            if file.text_layers and strengths.for_text:
                change = partial(text_with_adapter, file=file, strengths=strengths, dtype=torch.float32)
                encoder = family.adapted_text_encoder(encoder, change)
        return encoder if kind == OFF else family.quantized_text_encoder(encoder, kind, self.device, self.observer)

    def _load_codec(self, observer: Observer) -> Codec:
        return load_codec(_needed(self.files.vae, "vae"), self.device, self.vae, observer, self.family.latent_space)

    def codec(self) -> Codec:
        self._codec = self._codec or self._load_codec(self.observer)
        return self._codec

    @cached_property
    def decoder(self) -> Decoder:
        """It has a copy of its own, which waits in RAM."""
        codec = self._load_codec(QUIET)
        codec.network.cpu()
        return Decoder(codec, self.device)

    def image_encoder(self) -> ImageEncoder | None:
        if self.files.image_encoder and not self._image_encoder:
            self._image_encoder = self.family.load_image_encoder(self.files.image_encoder, self.device, self.observer)
        return self._image_encoder

    @contextmanager
    def encoding(self, limit: float | None = None) -> Iterator[None]:
        with claimed(self.device, limit):
            try:
                yield
            finally:
                self._text_encoder = self._codec = self._image_encoder = None
