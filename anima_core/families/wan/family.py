"""The `Family` of Wan 2.1 and of Wan 2.2's A14B experts, and that of TI2V-5B, which has another latent space."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...base.callbacks import Observer
from ...base.encoders import Control, ControlEncoder, EncodedText, ImageEncoder, TextEncoder, VideoCodec
from ...base.errors import require
from ...runtime.transfer import send
from ...sampling.euler import Sampler, SampleSettings
from ...sampling.unipc import unipc, unipc_sigmas
from ...weights.all_in_one import WAN_DIT, component_of
from ...weights.lazy import Weights
from ...weights.metadata import DEPTH_KEY
from ..contract import Family
from ..layer_paths import layer_paths
from ..model_card import ModelCard
from ..padding import CONTEXT_ROWS, batch_context
from ..profile import Profile
from ..prompt_style import PromptStyle
from ..token_limit import TokenLimit
from ..tokens import PATCH, stream_dtype
from ..wan_vae.latents import denormalise
from ..wan_vae.wan22 import WAN22_VAE
from . import names
from .clip_vision import ClipVision
from .config import PUBLISHED_DEPTHS, PUBLISHED_SIZES, WanConfig
from .dit import WanDiT
from .model_cards import wan_card
from .run_file import FAMILY, TASK_5B, TASKS, UNSUPPORTED_TASKS, is_musubi_run, with_musubi_defaults
from .start_image import FEATURES, LATENTS, FirstFrameEncoder, StartImageEncoder, with_mask
from .text_encoder import HIDDEN, Umt5Encoder

NEGATIVE = (
    "frozen frame, slideshow, flicker, jitter, washed out, oversaturated, out of focus, compression artifacts, "
    "watermark, on-screen text, warped anatomy, melting limbs, low quality"
)
_ANCHOR, _DIFFUSERS_ANCHOR = "head.modulation", "condition_embedder.time_proj.weight"
_HEAD = "head.head.weight"
_MIN_SIGMA = 1e-3


class Condition(NamedTuple):
    text: Tensor
    mask: Tensor | None
    image: Tensor | None = None
    start: Tensor | None = None
    """The channels that are appended to the latents."""


def _require_width(what: str, given: Tensor, wanted: int) -> None:
    require(
        given.shape[-1] == wanted,
        f"The {what} does not belong to this model: its states are {given.shape[-1]} wide, and not {wanted}.",
    )


class Wan(Family[WanDiT]):
    name = FAMILY
    size_multiple = 16
    checkpoint_prefix = ""
    checkpoint_metadata: ClassVar[Mapping[str, str]] = {
        "ss_base_model_version": "wan",
        "modelspec.architecture": "wan2.1",
        "modelspec.implementation": "https://github.com/Wan-Video/Wan2.1",
    }
    adapter_metadata: ClassVar[Mapping[str, str]] = {
        **checkpoint_metadata,
        "ss_network_module": "networks.lora_wan",
        "modelspec.architecture": "wan2.1/lora",
    }
    sampler = Sampler(unipc_sigmas, unipc, SampleSettings(30, cfg=5.0, shift=5.0), NEGATIVE, (832, 480), frames=33)
    prompts = PromptStyle(faults=NEGATIVE)
    frame_rate = 16
    keeps_stored_weights = True
    run_file_keys: ClassVar[Mapping[str, str]] = {"pretrained_model_name_or_path": "dit", "qwen3": "t5"}
    tasks: ClassVar[tuple[str, ...]] = TASKS
    comfyui_tokenizers = frozenset({"umt5xxl"})

    def model_card_for(self, metadata: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> ModelCard:
        return wan_card(metadata, shapes)

    def recognises(self, stored: Weights) -> bool:
        head = stored.entries.get(f"{stored.prefix_of(_HEAD)}{_HEAD}")
        is_5b = head is not None and head.shape[:1] == (PATCH**2 * WAN22_VAE.channels,)
        return bool(WAN_DIT.prefixes(stored)) and is_5b == (self.latent_space == WAN22_VAE)

    def own_weights(self, stored: Weights, extra: Weights | None = None) -> Weights:
        require(extra is None, f"{stored.name} is a Wan model, which has no LLM adapter.")
        require(
            stored.prefix_of(_DIFFUSERS_ANCHOR) is None,
            f"{stored.name} is a Wan model with diffusers' names. Use ComfyUI's repackaged file, or Wan's own.",
        )
        stored = component_of(stored, WAN_DIT)
        prefix = stored.prefix_of(_ANCHOR) or stored.prefix_of("patch_embedding.weight") or ""
        return stored.renamed(lambda key: key.removeprefix(prefix))

    def build(self, weights: Weights) -> WanDiT:
        return WanDiT(WanConfig.of(weights))

    def profile(self, model: WanDiT | None = None) -> Profile:
        """Other trainers' examples go up to 1e-4."""
        return Profile(self.prompts, rates=(2e-5, 1e-4))

    def recognises_run(self, values: Mapping[str, Any]) -> bool:
        return is_musubi_run(values) and (str(values.get("task")).lower() == TASK_5B.lower()) == (TASK_5B in self.tasks)

    def with_run_defaults(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """A run file in sd-scripts' own keys keeps sd-scripts' defaults."""
        return with_musubi_defaults(values) if is_musubi_run(values) else values

    def parse_task(self, task: str) -> str:
        other = next((name for mark, name in UNSUPPORTED_TASKS.items() if mark in task.lower()), None)
        require(not other, f"task {task!r} is {other}, which is not supported. The tasks are {', '.join(self.tasks)}.")
        return super().parse_task(task)

    def require_task(self, model: WanDiT, task: str) -> None:
        kind, _, size = task.partition("-")
        own_size = PUBLISHED_SIZES.get(model.config.width, size)
        own = f"{'i2v' if self.takes_control(model) else 't2v'}-{own_size}"
        if kind == "t2v" or not model.config.image_width:  # only Wan 2.1's image-to-video layers differ from 2.2's
            own = own.replace("-A", "-")
            size = size.removeprefix("A")
        require(
            own == f"{kind.replace('t2i', 't2v')}-{size}",
            f"task is {task!r}, but the model's file is for {own}. Correct one of them; task can be left out.",
        )

    def load_text_encoder(
        self, path: Path, device: torch.device, tokenizers: Mapping[str, Path | None], observer: Observer
    ) -> Umt5Encoder:
        return Umt5Encoder.load(path, device, tokenizers.get("t5"), observer)

    def quantized_text_encoder(
        self, encoder: TextEncoder, kind: str, device: torch.device, observer: Observer
    ) -> Umt5Encoder:
        assert isinstance(encoder, Umt5Encoder)
        return encoder.quantized(kind, device, observer)

    def text_from_comfyui(self, rows: Tensor, extras: Mapping[str, Any]) -> EncodedText:
        """Strip ComfyUI's zero padding, which `condition` adds again."""
        length = int((rows.any(dim=-1) * torch.arange(1, len(rows) + 1)).max())
        return {HIDDEN: rows[: max(length, 1)].clone()}

    def control_to_comfyui(self, control: Control) -> dict[str, Any]:
        """Give what the stock WanImageToVideo node does. Its mask is 0 on the given frame."""
        raw = denormalise(control[LATENTS][None])
        mask = torch.ones_like(raw[:, :1])
        mask[:, :, 0] = 0
        features = {"clip_vision_output": control[FEATURES][None].float()} if FEATURES in control else {}
        return {"concat_latent_image": raw, "concat_mask": mask, **features}

    def token_limits(self, counts: Mapping[str, int]) -> list[TokenLimit]:
        require("qwen3" not in counts, "Wan has no Qwen3, so its only token limit is T5's.")
        return [TokenLimit("UMT5", count, (HIDDEN,), keep_last=True) for count in counts.values()]

    def condition(
        self, model: WanDiT, texts: Sequence[EncodedText], device: torch.device, dtype: torch.dtype
    ) -> Condition:
        """Pad and embed the texts. The padding goes through `text_embedding` too."""
        rows = pad_sequence([text[HIDDEN] for text in texts], batch_first=True)
        _require_width("text encoder", rows, model.config.text_width)
        rows, mask = batch_context(send(rows, device, dtype), [len(text[HIDDEN]) for text in texts])
        return Condition(model.text_embedding(rows), mask)

    def takes_control(self, model: WanDiT) -> bool:
        return model.config.takes_start_image

    def require_image_encoder(self, model: WanDiT, is_given: bool) -> None:
        require(
            is_given or not model.config.image_width,
            "An image-to-video model needs CLIP vision, such as clip_vision_h.safetensors. Give it as clip in a run "
            "file, as --clip to `anima sample`, or as a node's clip_vision.",
        )

    def expert_boundary(self, model: WanDiT) -> float:
        require(not model.config.image_width, "Wan 2.1 has one model, and no high-noise expert.")
        return 0.9 if self.takes_control(model) else 0.875

    def load_image_encoder(self, path: Path, device: torch.device, observer: Observer) -> ClipVision:
        return ClipVision.load(path, device, observer)

    def control_encoder(self, codec: VideoCodec, image_encoder: ImageEncoder | None) -> ControlEncoder:
        return StartImageEncoder(codec, image_encoder)

    def controlled(
        self, model: WanDiT, condition: Condition, controls: Sequence[Control], device: torch.device, dtype: torch.dtype
    ) -> Condition:
        self.require_image_encoder(model, FEATURES in controls[0])
        condition = condition._replace(
            start=with_mask(send(torch.stack([c[LATENTS] for c in controls]), device, dtype))
        )
        if not model.config.image_width:
            return condition
        features = send(torch.stack([control[FEATURES] for control in controls]), device, dtype)
        _require_width("CLIP vision encoder", features, model.config.image_width)
        return condition._replace(image=model.img_emb(features))

    def velocity(self, model: WanDiT, noisy: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        text, mask, image, start = condition
        return model(noisy if start is None else torch.cat([noisy, start], dim=1), sigma, text, mask, image)

    def sampling_memory(self, model: WanDiT, tokens: int, dtype: torch.dtype) -> tuple[int, int]:
        c = model.config
        stream = stream_dtype(dtype).itemsize
        at_the_mlp = tokens * ((2 * c.mlp_width + c.width) * dtype.itemsize + 3 * c.width * stream)
        return at_the_mlp + c.mlp_width * c.width * dtype.itemsize, 2 * CONTEXT_ROWS * c.width * dtype.itemsize

    def blocks(self, model: WanDiT) -> Sequence[nn.Module]:
        return list(model.blocks)

    def default_targets(self, model: WanDiT) -> list[str]:
        return [f"blocks.{path}" for path, layer in model.blocks.named_modules() if isinstance(layer, nn.Linear)]

    def group_of(self, path: str) -> str:
        return names.group_of(path)

    def layer_paths(self, depth: int) -> list[str]:
        return layer_paths(WanDiT, WanConfig(depth=1, image_width=1), depth)

    def other_names(self, path: str) -> list[str]:
        return [name] if (name := names.diffusers_name(path)) else []

    def adapter_depth(self, paths: Sequence[str], metadata: Mapping[str, str], depth: int) -> int:
        """Guess the depth only without a model. Wan's sizes differ in width too, so with one the shapes decide."""
        reach = 1 + max((block for path in paths if (block := self.block_of(path)) is not None), default=-1)
        if depth or not reach:
            return depth
        if re.fullmatch(r"[0-9]{1,3}", stated := metadata.get(DEPTH_KEY, "")):
            return int(stated)
        return min((known for known in PUBLISHED_DEPTHS if known >= reach), default=reach)


class Wan5B(Wan):
    name = "wan5b"
    size_multiple = 32
    latent_space = WAN22_VAE
    checkpoint_metadata: ClassVar[Mapping[str, str]] = {
        "ss_base_model_version": "wan",
        "modelspec.architecture": "wan2.2-ti2v-5b",
        "modelspec.implementation": "https://github.com/Wan-Video/Wan2.2",
    }
    adapter_metadata: ClassVar[Mapping[str, str]] = {
        **Wan.adapter_metadata,
        **checkpoint_metadata,
        "modelspec.architecture": "wan2.2-ti2v-5b/lora",
    }
    sampler = replace(Wan.sampler, size=(1280, 704))
    frame_rate = 24
    tasks = (TASK_5B,)
    may_take_start_image = True

    def with_run_defaults(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"bucket_reso_steps": self.size_multiple, **super().with_run_defaults(values)}

    def require_task(self, model: WanDiT, task: str) -> None:
        Family.require_task(self, model, task)

    def expert_boundary(self, model: WanDiT) -> float:
        return Family.expert_boundary(self, model)

    def control_encoder(self, codec: VideoCodec, image_encoder: ImageEncoder | None) -> ControlEncoder:
        return FirstFrameEncoder(codec)

    def controlled(
        self, model: WanDiT, condition: Condition, controls: Sequence[Control], device: torch.device, dtype: torch.dtype
    ) -> Condition:
        starts = [control[LATENTS] for control in controls if LATENTS in control]  # a slider's pairs have none
        return condition._replace(start=send(torch.stack(starts), device, dtype)) if starts else condition

    def velocity(self, model: WanDiT, noisy: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        """The model sees a start image as a first frame with no noise. That frame's velocity leads straight to it."""
        text, mask, _, start = condition
        if start is None or noisy.shape[2] == 1:
            return model(noisy, sigma, text, mask)
        by_frame = sigma[:, None] * (torch.arange(noisy.shape[2], device=sigma.device) > 0)
        velocity = model(torch.cat([start, noisy[:, :, 1:]], dim=2), by_frame, text, mask)
        to_start = (noisy[:, :, :1] - start) / sigma.clamp(min=_MIN_SIGMA).view(-1, 1, 1, 1, 1)
        return torch.cat([to_start.to(velocity.dtype), velocity[:, :, 1:]], dim=2)


WAN = Wan()
WAN_5B = Wan5B()
