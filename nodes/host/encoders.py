"""Our text encoder and VAE under ComfyUI's memory management, and stock ones behind the library's protocols."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor, nn

from ...anima_core.base.callbacks import QUIET, Observer
from ...anima_core.base.encoders import EncodedText, Tokenize
from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.hashing import key_of
from ...anima_core.families import known_families
from ...anima_core.families.anima.context import HIDDEN, HOST_IDS, HOST_WEIGHTS, IDS, WEIGHTS
from ...anima_core.families.anima.family import ANIMA
from ...anima_core.families.anima.text_encoder import Qwen3Encoder
from ...anima_core.families.contract import DEFAULT_SPACE, Family
from ...anima_core.families.latent_space import Codec, LatentSpace
from ...anima_core.runtime.quantizing import OFF, require_quantization
from ...anima_core.weights.lazy import Weights
from ...anima_core.weights.pretrained import open_file
from . import age
from .paths import tokenizer_folders
from .weights import ANY_PARAMETER, patched_weights, source_files

Conditioning = list[list[Any]]


class AnimaEncoder(nn.Module):
    """A wrapper that ComfyUI can assign `.device` to. It logs this class's name when it loads one."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network


def _managed(network: nn.Module, device: torch.device, offload: torch.device) -> Any:
    return comfy.model_patcher.ModelPatcher(AnimaEncoder(network), load_device=device, offload_device=offload)


def _make_ready(patcher: Any, working_memory: int = 0) -> None:
    """Load a model fully, since plain PyTorch layers break under ComfyUI's partial loading."""
    comfy.model_management.load_models_gpu([patcher], memory_required=working_memory, force_full_load=True)


class OwnTextEncoder:
    family = ANIMA

    def __init__(self, path: Path, observer: Observer, quantize: str = OFF) -> None:
        age.OWN_ENCODERS.require()
        offload = comfy.model_management.text_encoder_offload_device()
        require_quantization(quantize, comfy.model_management.text_encoder_device())
        self.path: Path | None = path
        self.core = Qwen3Encoder.load(path, offload, fallbacks=tokenizer_folders(), observer=observer)
        if quantize != OFF:
            self.core = self.core.quantized(quantize, offload, observer)
        self.tokenizers = self.core.tokenizers
        self.patcher = _managed(self.core.model, comfy.model_management.text_encoder_device(), offload)

    @property
    def identity(self) -> str:
        return self.core.identity

    @property
    def quantization(self) -> str | None:
        return None if self.core.quantization == OFF else self.core.quantization

    def trainable(self) -> tuple[nn.Module, Tokenize]:
        return ANIMA.trainable_text_encoder(self.core)

    def changed(self, change: Callable[[Weights], Weights]) -> OwnTextEncoder:
        """Return a copy with changed weights, and so with no path."""
        other = copy.copy(self)
        offload = self.patcher.offload_device
        other.path = None
        other.core = self.core.changed(change)
        other.patcher = _managed(other.core.model.to(offload), self.patcher.load_device, offload)
        return other

    def encode(self, texts: Sequence[str], *, literal: bool) -> list[EncodedText]:
        _make_ready(self.patcher)
        return self.core.encode(texts, literal=literal)

    def conditioning(self, prompt: str) -> Conditioning:
        (text,) = self.encode([prompt], literal=False)
        return [[text[HIDDEN][None], {"pooled_output": None, HOST_IDS: text[IDS], HOST_WEIGHTS: text[WEIGHTS]}]]


_digests: weakref.WeakKeyDictionary[Any, tuple[object, str]] = weakref.WeakKeyDictionary()


def _digest_of(patcher: Any, name: str) -> str:
    """Hash a model's patched weights. The result is cached, since reading UMT5 takes many seconds."""
    age.WEIGHTS.require()
    if _digests.get(patcher, (None,))[0] != patcher.patches_uuid:
        _digests[patcher] = patcher.patches_uuid, patched_weights(patcher, "", name).digest()
    return _digests[patcher][1]


class StockTextEncoder:
    quantization = None

    def __init__(self, clip: Any) -> None:
        age.STOCK_CLIP.require()
        tokenizers = clip.tokenize("").keys()
        family = next((family for family in known_families() if family.comfyui_tokenizers == tokenizers), None)
        if family is None:
            raise AnimaError(
                f"This CLIP is not Anima's text encoder or Wan's, but a {type(clip.cond_stage_model).__name__}. Load "
                "Qwen3 0.6B for Anima, or UMT5 with the type wan."
            )
        self.clip = clip
        self.family = family
        self.path = None if clip.patcher.patches else next(iter(source_files(clip.patcher)), None)

    @cached_property
    def identity(self) -> str:
        digest = _digest_of(self.clip.patcher, "The text encoder")
        return key_of("stock", digest, self.clip.layer_idx, self.clip.tokenizer_options)

    def encode(self, texts: Sequence[str], *, literal: bool) -> list[EncodedText]:
        results = (self.conditioning(text, literal)[0] for text in texts)
        return [self.family.text_from_comfyui(rows[0].float().cpu(), extras) for rows, extras in results]

    def trainable(self) -> tuple[nn.Module, Tokenize]:
        """Load the CLIP's file into our own network, since ComfyUI's cannot be trained."""
        if not (self.path and self.family is ANIMA):
            raise AnimaError(
                "Only Qwen3 can be trained, as Load Anima or the stock loader gives it, with no LoRA on it."
            )
        return ANIMA.trainable_text_encoder(Qwen3Encoder.load(self.path, fallbacks=tokenizer_folders()))

    def conditioning(self, prompt: str, literal: bool = False) -> Conditioning:
        return self.clip.encode_from_tokens_scheduled(self.clip.tokenize(prompt, disable_weights=literal))


def text_encoder_of(handle: Any, family: Family[Any] | None = None) -> OwnTextEncoder | StockTextEncoder:
    """Wrap either kind of text encoder. With a `family`, refuse that of any other."""
    encoder = handle if isinstance(handle, OwnTextEncoder) else StockTextEncoder(handle)
    if family and not family.reads_texts_of(encoder.family):
        own = encoder.family.name.capitalize()
        wanted = family.name.capitalize()
        raise AnimaError(f"This is {own}'s text encoder, and this node needs {wanted}'s.")
    return encoder


class StockImageEncoder:
    def __init__(self, clip_vision: Any) -> None:
        age.WAN_MODELS.require()
        self.clip_vision = clip_vision

    @cached_property
    def identity(self) -> str:
        return key_of("stock-clip-vision", _digest_of(self.clip_vision.patcher, "CLIP vision"))

    def encode(self, pixels: Tensor) -> Tensor:
        image = (pixels.permute(1, 2, 0)[None] + 1) / 2
        return self.clip_vision.encode_image(image, crop=False).penultimate_hidden_states[0].float().cpu()


class OwnVae:
    def __init__(
        self,
        weights: Weights | None,
        path: Path | None,
        observer: Observer,
        dtype: torch.dtype | None = None,
        space: LatentSpace = DEFAULT_SPACE,
    ) -> None:
        """Without `weights`, `path` is opened and let go again: a `.pth` stays mapped while its weights are kept."""
        age.OWN_ENCODERS.require()
        device = comfy.model_management.vae_device()
        offload = comfy.model_management.vae_offload_device()
        self.weights = weights
        self.path = path
        self.space = space
        self.dtype = dtype or space.vae_dtype(device)
        if weights is None:
            assert path is not None
            weights = open_file(path)
        self.network = space.load_vae(weights, offload, self.dtype, observer)
        self.patcher = _managed(self.network, device, offload)

    @cached_property
    def in_fp32(self) -> OwnVae:
        return OwnVae(self.weights, self.path, QUIET, torch.float32, self.space)


def _from_stock(vae: Any, observer: Observer) -> OwnVae:
    """Load a stock VAE's weights in the first latent space that takes them."""
    weights = patched_weights(vae.patcher, "", "The connected VAE", names=ANY_PARAMETER)
    path = next(iter(source_files(vae.patcher)), None)
    for space in (family.latent_space for family in known_families() if family.latent_space != DEFAULT_SPACE):
        with suppress(AnimaError):
            return OwnVae(weights, path, observer, space=space)
    return OwnVae(weights, path, observer)


_bridged: weakref.WeakKeyDictionary[Any, OwnVae] = weakref.WeakKeyDictionary()


def vae_of(handle: Any, observer: Observer = QUIET) -> OwnVae:
    """A stock VAE's weights run in our network, because the stock encoder treats a batch of images as one clip."""
    if isinstance(handle, OwnVae):
        return handle
    if handle not in _bridged:
        _bridged[handle] = _from_stock(handle, observer)
    return _bridged[handle]


def codec_of(
    handle: Any, chunk_size: int, observer: Observer, no_half: bool = False, space: LatentSpace | None = None
) -> Codec:
    """Wrap either kind of VAE in its codec. With a `space`, refuse the VAE of any other."""
    vae = vae_of(handle, observer)
    require(space in (None, vae.space), "The connected VAE belongs to another model family.")
    vae = vae.in_fp32 if no_half and vae.dtype != torch.float32 else vae
    codec = vae.space.codec(vae.network, chunk_size, observer)
    codec.make_room = partial(_make_ready, vae.patcher)
    return codec
