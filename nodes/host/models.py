"""`Models` from a workflow's sockets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from ...anima_core.base.callbacks import QUIET, Observer
from ...anima_core.base.encoders import EncodedText, ImageEncoder, Tokenize
from ...anima_core.base.errors import AnimaError
from ...anima_core.families import family_of_encoders
from ...anima_core.families.latent_space import Codec
from ...anima_core.methods.contract import Adapters
from ...anima_core.pipeline.model_files import ModelFiles, VaeOptions
from ...anima_core.pipeline.models import Decoder, Models
from ...anima_core.pipeline.prompts import Prompt, texts_of
from ...anima_core.weights.lazy import Weights
from . import captioners
from .device import empty_gpu, host_device, training_device
from .encoders import OwnTextEncoder, StockImageEncoder, StockTextEncoder, codec_of, text_encoder_of, vae_of
from .loras import text_encoder_with_adapter
from .weights import opened_model, source_files

_PATCHED = "The graph had applied LoRAs or merges to this model. Save it as a checkpoint to repeat the run."


@contextmanager
def _on_the_hosts_terms() -> Iterator[None]:
    """Its models were made in inference mode, and ComfyUI loads each when it is used."""
    try:
        with torch.inference_mode():
            yield
    finally:
        empty_gpu(collect=False)  # scoring decodes many images in a row


class _HostDecoder(Decoder):
    def _on_device(self) -> AbstractContextManager[None]:
        return _on_the_hosts_terms()


class Sockets(NamedTuple):
    model: Any = None
    text_encoder: Any = None
    vae: Any = None
    high_noise_model: Any = None
    clip_vision: Any = None
    preview_vae: Any = None
    """Decodes in the place of `vae`."""

    @classmethod
    def among(cls, inputs: Mapping[str, Any]) -> Sockets:
        """Pick them from a node's inputs, which have the same names."""
        return cls(*map(inputs.get, cls._fields))

    @property
    def denoisers(self) -> list[Any]:
        return [model for model in (self.model, self.high_noise_model) if model is not None]


def _files(sockets: Sockets, encoders: ModelFiles) -> ModelFiles:
    files = encoders
    if sockets.text_encoder is not None:
        encoder = text_encoder_of(sockets.text_encoder)
        files = replace(files, text_encoder=encoder.path, text_quantization=encoder.quantization)
    if sockets.model is not None:
        model, llm_adapter, *_ = *source_files(sockets.model), None, None
        files = replace(files, model=model, llm_adapter=llm_adapter)
    if sockets.high_noise_model is not None:
        files = replace(files, high_noise_model=next(iter(source_files(sockets.high_noise_model)), None))
    is_patched = any(model.patches for model in sockets.denoisers)
    return replace(files, vae=vae_of(sockets.vae).path, remark=_PATCHED if is_patched else "")


class HostModels(Models):
    def __init__(
        self,
        sockets: Sockets,
        observer: Observer = QUIET,
        vae: VaeOptions = VaeOptions(),  # noqa: B008
        encoders: ModelFiles = ModelFiles(),  # noqa: B008
    ) -> None:
        """`encoders` has the files that the sockets do not tell. Without a model, the encoders say the family."""
        if sockets.model is None:
            family = family_of_encoders(text_encoder_of(sockets.text_encoder).family, vae_of(sockets.vae).space)
        else:
            family = opened_model(sockets.model)[0]
        super().__init__(family, _files(sockets, encoders), host_device())
        self.captioner_folders = captioners.roots()
        self.sockets = sockets
        self.observer = observer
        self.vae = vae
        self.preview_texts: Mapping[str, EncodedText] = {}
        """The preview node encodes its own prompts, so that a plain run needs no text encoder."""

    def denoisers(self) -> list[Weights]:
        return [opened_model(model)[1] for model in self.sockets.denoisers]

    @property
    def has_experts(self) -> bool:
        return self.sockets.high_noise_model is not None

    def text_encoder(self, adapters: Adapters = ()) -> OwnTextEncoder | StockTextEncoder:
        handle = self.sockets.text_encoder or self._text_encoder_from_file()
        for file, strengths in adapters:
            handle = text_encoder_with_adapter(handle, file, strengths)
        return text_encoder_of(handle, self.family)

    def _text_encoder_from_file(self) -> OwnTextEncoder:
        """The cache node hands on no text encoder, which would then stay in RAM throughout every run."""
        if not (self.files.text_encoder and self.family is OwnTextEncoder.family):
            raise AnimaError("This needs the text encoder. Connect Anima Evaluation Settings, which hands it on.")
        return OwnTextEncoder(self.files.text_encoder, self.observer)

    def trainable_text_encoder(self) -> tuple[nn.Module, Tokenize]:
        with torch.inference_mode(False):
            return self.text_encoder().trainable()

    def encode_prompts(self, prompts: Sequence[Prompt], adapters: Adapters = ()) -> dict[str, EncodedText]:
        if not adapters and set(texts_of(prompts)) <= self.preview_texts.keys():
            return dict(self.preview_texts)
        return super().encode_prompts(prompts, adapters)

    def codec(self) -> Codec:
        return codec_of(
            self.sockets.vae, self.vae.chunk_size, self.observer, self.vae.no_half, self.family.latent_space
        )

    @cached_property
    def decoder(self) -> Decoder:
        vae = self.sockets.preview_vae or self.sockets.vae
        return _HostDecoder(codec_of(vae, 0, QUIET, space=self.family.latent_space), self.device)

    def image_encoder(self) -> ImageEncoder | None:
        clip_vision = self.sockets.clip_vision
        if self.sockets.model is not None:
            self.family.require_image_encoder(self.skeleton, clip_vision is not None)
        return None if clip_vision is None else StockImageEncoder(clip_vision)

    def encoding_between_steps(self) -> AbstractContextManager[None]:
        return _on_the_hosts_terms()

    @contextmanager
    def denoising(self, limit: float | None, note: Callable[[str], None]) -> Iterator[None]:
        with training_device(note), super().denoising(limit, note):
            yield
