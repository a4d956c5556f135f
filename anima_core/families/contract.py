"""What the cache, the training loop and the samplers need to know about a kind of model."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer
from ..base.encoders import Control, ControlEncoder, EncodedText, ImageEncoder, TextEncoder, Tokenize, VideoCodec
from ..base.errors import AnimaError, require
from ..runtime.quantizing import OFF, fill_quantized
from ..runtime.storing import stored_for
from ..sampling.euler import Sampler
from ..weights.lazy import Weights
from .latent_space import LatentSpace
from .model_card import ModelCard
from .profile import Profile
from .prompt_style import PromptStyle
from .token_limit import TokenLimit
from .wan_vae.loading import WAN_VAE

Model = TypeVar("Model", bound=nn.Module)
GROUPS = ("llm_adapter", "self_attn", "cross_attn", "mlp", "modulation", "base")
"""The groups of layers that presets, learning rates and strengths can name."""
DEFAULT_SPACE = WAN_VAE
TEXT_ENCODER, CONTROL_NET = "trained_text_encoder", "control_net"
"""The names under which a run adds these modules to its model."""


class Family(ABC, Generic[Model]):
    """A kind of diffusion model. Latents are normalised `[B, C, T, H, W]`, and sigma is fp32 `[B]` in 0..1."""

    name: ClassVar[str]
    size_multiple: ClassVar[int]
    """An image's sides must be multiples of this many pixels, which is also the side of one token."""
    checkpoint_prefix: ClassVar[str]
    """The prefix of each parameter's name in full checkpoints."""
    adapter_metadata: ClassVar[Mapping[str, str]]
    """The metadata that tells LoRA managers which model an adapter is for."""
    checkpoint_metadata: ClassVar[Mapping[str, str]] = {}
    text_prefix: ClassVar[str] = "text_encoders."
    """The prefix of the text encoder's layers in ComfyUI's adapter files."""
    latent_space: ClassVar[LatentSpace] = DEFAULT_SPACE
    sampler: ClassVar[Sampler] = Sampler()
    frame_rate: ClassVar[int] = 0
    """The frames per second of its videos, or 0 for an image model."""
    keeps_stored_weights: ClassVar[bool] = False
    """Keep frozen 16-bit and 8-bit weights in their stored dtype, so that a large model is shared, not copied."""
    run_file_keys: ClassVar[Mapping[str, str]] = {"qwen3": "text_encoder"}
    """Maps sd-scripts' keys for the model files to the keys that this family's run files are written with."""
    tasks: ClassVar[tuple[str, ...]] = ()
    """The values that a run file's `task` may have."""
    has_sd_scripts_cache: ClassVar[bool] = False
    """Whether sd-scripts' `_anima.npz` cache files hold this family's latents and texts."""
    download_command: ClassVar[str] = ""
    """The command that fetches its published models, for the instructions of an exported run."""
    comfyui_tokenizers: ClassVar[frozenset[str]] = frozenset()
    """The names of the tokenizers in ComfyUI's CLIP for this family, by which nodes recognise it."""
    model_card: ClassVar[ModelCard | None] = None
    """What a published LoRA says about its base model."""
    prompts: ClassVar[PromptStyle] = PromptStyle()
    """The safety tags and the negative of the prompts for scoring, preservation and published samples."""
    may_take_start_image: ClassVar[bool] = False
    """Whether its models work both with and without a start image. `takes_control` is then false."""
    lllite_layers: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """A block's layers for each of ControlNet-LLLite's targets. With any, `controlled` must call `CONTROL_NET`, and
    `velocity` must give each block the result as a last argument."""

    @abstractmethod
    def recognises(self, stored: Weights) -> bool:
        """Whether a file holds one of this family's diffusion models."""

    @abstractmethod
    def own_weights(self, stored: Weights, extra: Weights | None = None) -> Weights:
        """Give a file's weights the module's names. `extra` is a second file that holds a part of the model."""

    @abstractmethod
    def build(self, weights: Weights) -> Model:
        """Construct the module that these weights fit. Called on the meta device."""

    @abstractmethod
    def load_text_encoder(
        self, path: Path, device: torch.device, tokenizers: Mapping[str, Path | None], observer: Observer
    ) -> TextEncoder: ...

    @abstractmethod
    def condition(self, model: Model, texts: Sequence[EncodedText], device: torch.device, dtype: torch.dtype) -> Any:
        """Batch texts into whatever `velocity` wants. Samplers call this once for all their steps."""

    @abstractmethod
    def velocity(self, model: Model, noisy: Tensor, sigma: Tensor, condition: Any) -> Tensor:
        """Predict `noise - latents`, computing in the dtype of `noisy`."""

    @abstractmethod
    def blocks(self, model: Model) -> Sequence[nn.Module]:
        """List the transformer blocks, for memory plans. Each takes the tokens first, and returns them."""

    @abstractmethod
    def default_targets(self, model: Model) -> list[str]:
        """The paths of the linear layers that an adapter trains."""

    def profile(self, model: Model | None = None) -> Profile:
        """The model's prompts, range of learning rates and recipes. Without a model, those of the published one."""
        return Profile(self.prompts)

    def takes_control(self, model: Model) -> bool:
        """Whether each item comes with an image that conditions it: a start image, or a control image."""
        return False

    def load_image_encoder(self, path: Path, device: torch.device, observer: Observer) -> ImageEncoder:
        raise AnimaError(f"The {self.name} family has no image encoder, so it cannot use {path.name}.")

    def require_image_encoder(self, model: Model, is_given: bool) -> None:
        """Refuse to go on without an image encoder, if the model reads one's features."""
        return None

    def model_card_for(self, metadata: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> ModelCard:
        """Choose the card for a LoRA, by its metadata and its layers' shapes, if the family's models differ in that."""
        return self.model_card or ModelCard(self.name.capitalize())

    def expert_boundary(self, model: Model) -> float:
        """The sigma from which a second model of the same shape runs in this one's place."""
        raise AnimaError(f"The {self.name} family has no high-noise expert. Remove dit_high_noise.")

    def control_encoder(self, codec: VideoCodec, image_encoder: ImageEncoder | None) -> ControlEncoder:
        """Make the encoder that turns that image into a `Control`, for the cache and for sampling."""
        raise AnimaError(f"The {self.name} family's models take no start image or control image.")

    def controlled(
        self, model: Model, condition: Any, controls: Sequence[Control], device: torch.device, dtype: torch.dtype
    ) -> Any:
        """Add one control for each text to the result of `condition`."""
        raise AnimaError(f"The {self.name} family's models take no start image or control image.")

    def recognises_run(self, values: Mapping[str, Any]) -> bool:
        """Whether a run file's keys and values are this family's. It is asked only if the model's file is missing."""
        return str(values.get("task")).lower() in map(str.lower, self.tasks)

    def with_run_defaults(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add this family's defaults to a run file's keys and values, where they differ from sd-scripts'."""
        return values

    def parse_task(self, task: str) -> str:
        """Find a run file's `task` among `tasks`, in any letter case."""
        known = {name.lower(): name for name in self.tasks}
        require(not known or task.lower() in known, f"task is {task!r}, but must be one of: {', '.join(self.tasks)}.")
        return known.get(task.lower(), task)

    def require_task(self, model: Model, task: str) -> None:
        """Refuse a run file whose `task` is not what the model does."""
        require(task in self.tasks, f"task is {task!r}, but the model is of the {self.name} family. Remove it.")

    def control_to_comfyui(self, control: Control) -> dict[str, Any]:
        """Turn a `Control` into the extras of ComfyUI's conditioning. `clip_vision_output` is the features' tensor."""
        raise AnimaError(f"The {self.name} family cannot give ComfyUI's sampler a start image or control image.")

    def text_from_comfyui(self, rows: Tensor, extras: Mapping[str, Any]) -> EncodedText:
        """Convert one entry of ComfyUI's conditioning. `rows` is `[tokens, width]`, in fp32 on the CPU."""
        raise AnimaError(f"The {self.name} family cannot use ComfyUI's text encoders.")

    def reads_texts_of(self, other: Family[Any]) -> bool:
        """Whether both families use the same text encoder, and so can share cached texts."""
        return (self.comfyui_tokenizers or self.name) == (other.comfyui_tokenizers or other.name)

    def require_adapter_depth(self, paths: Sequence[str], metadata: Mapping[str, str], depth: int, name: str) -> None:
        """Refuse an adapter for another depth, whose block numbers mean other layers in a model of `depth` blocks."""
        return None

    def text_parts(self, model: Model) -> Sequence[nn.Module]:
        """The modules that only `condition` runs."""
        return []

    def prepare_text(self, model: Model, text: EncodedText, device: torch.device, dtype: torch.dtype) -> EncodedText:
        """Run `text_parts` on one text. `condition` takes the result in its place, from any device."""
        return text

    def reused(self, condition: Any) -> Any:
        """Wrap a condition for many passes with unchanged weights, so that it may cache keys and values."""
        return condition

    def sampling_memory(self, model: Model, tokens: int, dtype: torch.dtype) -> tuple[int, int]:
        """Estimate one item's bytes: the activations of a pass without gradients, and its `reused` condition."""
        widest = max((layer.out_features for layer in model.modules() if isinstance(layer, nn.Linear)), default=0)
        return 4 * tokens * widest * dtype.itemsize, 0

    def quantizable(self, model: Model) -> list[str]:
        """List the linear layers to quantize. The first and the last block are left out, as errors there cost most."""
        inner = range(1, len(self.blocks(model)) - 1)
        return [path for path in self.default_targets(model) if self.block_of(path) in inner]

    def quantized_text_encoder(
        self, encoder: TextEncoder, kind: str, device: torch.device, observer: Observer
    ) -> TextEncoder:
        """Return a copy of the encoder on `device`, with 8-bit weights."""
        raise AnimaError(f"The {self.name} family's text encoder has no 8-bit form.")

    def group_of(self, path: str) -> str:
        """Which of `GROUPS` a layer or parameter belongs to."""
        return "base"

    def block_of(self, path: str) -> int | None:
        """The index into `blocks`, which must be the first number in the path."""
        return int(match[1]) if (match := re.match(r"blocks\.(\d+)\.", path)) else None

    def layer_paths(self, depth: int) -> list[str]:
        """List the layers with weights in a model of this depth, so that adapter files can be read without one."""
        return []

    def text_paths(self, depth: int) -> list[str]:
        """List the text encoder's layers in the same way."""
        return []

    def other_names(self, path: str) -> list[str]:
        """List the names that other libraries give a layer."""
        return []

    def adapter_depth(self, paths: Sequence[str], metadata: Mapping[str, str], depth: int) -> int:
        """How many blocks an adapter was made for. `depth` is that of the model at hand, or 0."""
        return depth

    def block_places(self, made_for: int, depth: int) -> list[int] | None:
        """Map a shallower model's blocks to their indices in a deeper one grown from it, if that is known."""
        return None

    def block_map(self, made_for: int, depth: int, name: str, may_drop: bool = False) -> dict[int, int]:
        """Map a file's block numbers to a model's. `may_drop` allows a shallower model, which lacks some of them."""
        if places := list(range(depth)) if made_for == depth else self.block_places(made_for, depth):
            return dict(enumerate(places))
        kept = self.block_places(depth, made_for)
        if kept and may_drop:
            return {place: index for index, place in enumerate(kept)}
        remedy = "Remap it, which drops its other blocks, or use" if kept else "It cannot be remapped. Use"
        raise AnimaError(
            f"{name} is for a model of {made_for} blocks, and this one has {depth}, so it would land on the wrong "
            f"layers. {remedy} it with the model that it was trained on."
        )

    def trainable_text_encoder(self, encoder: TextEncoder) -> tuple[nn.Module, Tokenize]:
        """Copy the frozen network into RAM. `condition` must run it, once it is the model's `TEXT_ENCODER`."""
        raise AnimaError(f"The {self.name} family's text encoder cannot be trained. Turn train_text_encoder off.")

    def adapted_text_encoder(self, encoder: TextEncoder, change: Callable[[Weights], Weights]) -> TextEncoder:
        """Return a copy of the encoder with changed weights, which are named as in `text_paths`."""
        raise AnimaError(f"The {self.name} family's text encoder takes no adapters.")

    def token_limits(self, counts: Mapping[str, int]) -> list[TokenLimit]:
        """Say how to truncate an encoded text, given a token count for each named tokenizer."""
        require(not counts, f"The {self.name} family takes no token limits.")
        return []

    def stored_for(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> Weights:
        """Cast frozen weights to the dtypes to store them in, for computing in `dtype` on `device`."""
        return stored_for(weights, dtype, device, self.keeps_stored_weights)

    def skeleton(self, weights: Weights) -> Model:
        """Build the module on the meta device, and check it key by key against the result of `own_weights`."""
        with torch.device("meta"):
            model = self.build(weights)
        weights.require_fit(model)
        return model

    def load(self, weights: Weights, device: torch.device | str = "cpu", observer: Observer = QUIET) -> Model:
        """Load a frozen model. Tensors that are already on the device are shared with `weights`, not copied."""
        model = self.skeleton(weights)
        weights.fill(model, device, observer)
        return model

    def load_quantized(
        self, weights: Weights, kind: str, device: torch.device | str = "cpu", observer: Observer = QUIET
    ) -> Model:
        """Load a frozen model with the `quantizable` layers in 8 bits, unless `kind` is off."""
        if kind == OFF and not (self.keeps_stored_weights and weights.packed):
            return self.load(weights, device, observer)
        model = self.skeleton(weights)
        fill_quantized(model, weights, self.quantizable(model), kind, device, observer, self.keeps_stored_weights)
        return model
