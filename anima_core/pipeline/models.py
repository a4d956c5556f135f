"""A family's diffusion model or experts, its text encoder and its VAE. No job knows where they come from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer
from ..base.encoders import ControlEncoder, EncodedText, ImageEncoder, TextEncoder, Tokenize
from ..base.errors import cleaning_up
from ..base.hashing import key_of
from ..families.contract import Family
from ..families.latent_space import Codec
from ..families.profile import Profile
from ..methods.contract import Adapters
from ..runtime.memory import claimed
from ..weights.lazy import Weights
from .model_files import ModelFiles
from .prompts import Prompt, texts_of


@contextmanager
def _moved(vae: nn.Module, device: torch.device) -> Iterator[None]:
    try:
        vae.to(device)
        yield
    finally:
        with cleaning_up("Moving the VAE back to RAM"):
            vae.cpu()


class Decoder:
    """Decodes latents with a VAE that is on the device only meanwhile."""

    def __init__(self, codec: Codec, device: torch.device) -> None:
        self.codec = codec
        self.device = device

    def __call__(self, latents: Tensor, observer: Observer = QUIET) -> Tensor:
        """Return the first item's `[3, frames, H, W]` pixels."""
        self.codec.observer = observer
        with self._on_device():
            return self.codec.decode(latents)[0]

    def round_trip(self, pixels: Tensor) -> Tensor:
        with self._on_device():
            return self.codec.decode(self.codec.encode(pixels[None]))[0]

    def _on_device(self) -> AbstractContextManager[None]:
        return _moved(self.codec.network, self.device)


class Models(ABC):
    captioner_folders: Sequence[Path] = ()
    """Where a listed tagger or captioner may lie already, in a folder of its name."""

    def __init__(self, family: Family[Any], files: ModelFiles, device: torch.device) -> None:
        self.family = family
        self.files = files
        self.device = device
        self.known_texts: dict[str, EncodedText] = {}
        """The prompts that the text encoder has encoded with no adapter."""

    @abstractmethod
    def denoisers(self) -> list[Weights]:
        """The diffusion model, or the low-noise and then the high-noise expert. Do not keep the result."""

    @abstractmethod
    def text_encoder(self, adapters: Adapters = ()) -> TextEncoder:
        """With the text encoder layers of these adapters."""

    @abstractmethod
    def codec(self) -> Codec:
        """The VAE that encodes the dataset."""

    def image_encoder(self) -> ImageEncoder | None:
        return None

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.codec(), self.device)

    @cached_property
    def skeleton(self) -> nn.Module:
        """The diffusion model on the meta device."""
        return self.family.skeleton(self.denoisers()[0])

    @cached_property
    def profile(self) -> Profile:
        return self.family.profile(self.skeleton)

    @cached_property
    def name(self) -> str:
        return self.denoisers()[0].name

    @property
    def has_experts(self) -> bool:
        return len(self.denoisers()) > 1

    @property
    def takes_control(self) -> bool:
        """Whether the model needs a start image."""
        return self.family.takes_control(self.skeleton)

    def digest(self, observer: Observer = QUIET) -> str:
        digests = [weights.digest(observer) for weights in self.denoisers()]
        return key_of(*digests) if self.has_experts else digests[0]

    def control_encoder(self) -> ControlEncoder:
        return self.family.control_encoder(self.codec(), self.image_encoder())

    def trainable_text_encoder(self) -> tuple[nn.Module, Tokenize]:
        return self.family.trainable_text_encoder(self.text_encoder())

    def encode_prompts(self, prompts: Sequence[Prompt], adapters: Adapters = ()) -> dict[str, EncodedText]:
        """Encode the prompts and their negatives one at a time, as a sampling workflow does."""
        adapters = [(file, strengths) for file, strengths in adapters if file.text_layers and strengths.for_text]
        known = {} if adapters else self.known_texts
        texts = texts_of(prompts)
        if missing := [text for text in texts if text not in known]:
            encoder = self.text_encoder(adapters)
            known.update((text, encoder.encode([text], literal=False)[0]) for text in missing)
        return {text: known[text] for text in texts}

    def encoding(self, limit: float | None = None) -> AbstractContextManager[None]:
        """Surrounds the use of the encoders, which may be freed afterwards. `limit` is in bytes of VRAM."""
        return nullcontext()

    def encoding_between_steps(self) -> AbstractContextManager[None]:
        """The same, while a run has the device."""
        return self.encoding()

    def denoising(self, limit: float | None, note: Callable[[str], None]) -> AbstractContextManager[None]:
        """Surrounds the use of the diffusion model, which has the device to itself."""
        return claimed(self.device, limit)
