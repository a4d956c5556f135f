"""The `Family` of Wan 2.1."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...base.callbacks import Observer
from ...base.encoders import Control, EncodedText, ImageEncoder, TextEncoder, VideoCodec
from ...base.errors import AnimaError, require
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
from ..token_limit import TokenLimit
from ..tokens import stream_dtype
from ..wan_vae.latents import denormalise
from . import names
from .clip_vision import ClipVision
from .config import PUBLISHED_DEPTHS, PUBLISHED_SIZES, WanConfig
from .dit import WanDiT
from .run_file import FAMILY, TASKS, UNSUPPORTED_TASKS, is_musubi_run, with_musubi_defaults
from .start_image import FEATURES, LATENTS, StartImageEncoder, with_mask
from .text_encoder import HIDDEN, Umt5Encoder

NEGATIVE = (
    "frozen frame, slideshow, flicker, jitter, washed out, oversaturated, out of focus, compression artifacts, "
    "watermark, on-screen text, warped anatomy, melting limbs, low quality"
)
_ANCHOR, _DIFFUSERS_ANCHOR = "head.modulation", "condition_embedder.time_proj.weight"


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
    frame_rate = 16
    keeps_stored_weights = True
    run_file_keys: ClassVar[Mapping[str, str]] = {"pretrained_model_name_or_path": "dit", "qwen3": "t5"}
    tasks = TASKS
    comfyui_tokenizers = frozenset({"umt5xxl"})
    model_card = ModelCard(
        "Wan 2.1", license="apache-2.0", terms="Wan 2.1 is under the Apache License 2.0.", pipeline_tag="text-to-video"
    )

    def recognises(self, stored: Weights) -> bool:
        return bool(WAN_DIT.prefixes(stored))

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

    def recognises_run(self, values: Mapping[str, Any]) -> bool:
        return is_musubi_run(values)

    def with_run_defaults(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """A run file in sd-scripts' own keys keeps sd-scripts' defaults."""
        return with_musubi_defaults(values) if is_musubi_run(values) else values

    def parse_task(self, task: str) -> str:
        other = next((name for mark, name in UNSUPPORTED_TASKS.items() if mark in task.lower()), None)
        require(not other, f"task {task!r} is {other}, which is not supported. The tasks are {', '.join(TASKS)}.")
        return super().parse_task(task)

    def require_task(self, model: WanDiT, task: str) -> None:
        kind, _, size = task.partition("-")
        own_size = PUBLISHED_SIZES.get(model.config.width, size)
        own = f"{'i2v' if self.takes_control(model) else 't2v'}-{own_size}"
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
        return {"concat_latent_image": raw, "concat_mask": mask, "clip_vision_output": control[FEATURES][None].float()}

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
        return bool(model.config.image_width)

    def load_image_encoder(self, path: Path, device: torch.device, observer: Observer) -> ClipVision:
        return ClipVision.load(path, device, observer)

    def control_encoder(self, codec: VideoCodec, image_encoder: ImageEncoder | None) -> StartImageEncoder:
        if image_encoder is None:
            raise AnimaError(
                "An image-to-video model needs CLIP vision, such as clip_vision_h.safetensors. Give it as clip in a "
                "run file, as --clip to `anima sample`, or as a node's clip_vision."
            )
        return StartImageEncoder(codec, image_encoder)

    def controlled(
        self, model: WanDiT, condition: Condition, controls: Sequence[Control], device: torch.device, dtype: torch.dtype
    ) -> Condition:
        features, latents = (
            send(torch.stack([c[key] for c in controls]), device, dtype) for key in (FEATURES, LATENTS)
        )
        _require_width("CLIP vision encoder", features, model.config.image_width)
        return condition._replace(image=model.img_emb(features), start=with_mask(latents))

    def velocity(self, model: WanDiT, noisy: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        text, mask, image, start = condition
        return model(noisy if start is None else torch.cat([noisy, start], dim=1), sigma, text, mask, image)

    def sampling_memory(self, model: WanDiT, tokens: int, dtype: torch.dtype) -> tuple[int, int]:
        c, stream = model.config, stream_dtype(dtype).itemsize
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


WAN = Wan()
