"""CLIP's vision tower, through `transformers`: from ComfyUI's file, a Hugging Face folder, or Wan's own `.pth`."""

from __future__ import annotations

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.callbacks import QUIET, Observer
from ...base.errors import require
from ...base.hashing import key_of
from ...runtime.layers import Linear, use_own_linears
from ...weights.all_in_one import CLIP_VISION, component_of
from ...weights.lazy import Weights
from ...weights.pretrained import open_pretrained
from ...weights.scaled import unpacked

_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_HEAD_WIDTH = 80
"""ViT-H's head width, which cannot be read from the weights' shapes."""
_FROM_WAN = (
    (r"^cls_embedding$", "embeddings.class_embedding"),
    (r"^pos_embedding$", "embeddings.position_embedding.weight"),
    (r"^patch_embedding\.", "embeddings.patch_embedding."),
    (r"^pre_norm\.", "pre_layrnorm."),
    (r"^post_norm\.", "post_layernorm."),
    (r"^transformer\.", "encoder.layers."),
    (r"\.norm([12])\.", r".layer_norm\1."),
    (r"\.attn\.proj\.", ".self_attn.out_proj."),
    (r"\.mlp\.0\.", ".mlp.fc1."),
    (r"\.mlp\.2\.", ".mlp.fc2."),
)


def _from_wan(stored: Weights) -> Weights:
    """Convert Wan's own file, which also has a text tower, and fused q, k and v projections."""
    tensors: dict[str, Tensor] = {}
    for key in (key for key in stored.entries if key.startswith("visual.") and key != "visual.head"):
        name = key.removeprefix("visual.")
        tensor = stored.read(key)
        for pattern, replacement in _FROM_WAN:
            name = re.sub(pattern, replacement, name)
        if ".attn.to_qkv." in name:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            tensors |= {name.replace("attn.to_qkv", f"self_attn.{x}_proj"): part for x, part in parts}
        else:
            tensors[name] = tensor.squeeze() if key.endswith("_embedding") else tensor
    return Weights.of(tensors, stored.name)


def _own_weights(stored: Weights) -> Weights:
    """Rename the weights, and drop the last layer: Wan uses the penultimate hidden state."""
    if (outer := stored.prefix_of("visual.cls_embedding")) is not None:
        stored = _from_wan(stored.renamed(lambda key: key.removeprefix(outer)))
    prefix = stored.prefix_of("embeddings.class_embedding")
    if prefix is None:
        stored.refuse("a CLIP vision encoder")
    last = f"encoder.layers.{stored.depth(f'{prefix}encoder.layers.') - 1}."
    wanted = re.compile(rf"{re.escape(prefix)}(?!{re.escape(last)})(embeddings|encoder|pre_|post_)(?!.*position_ids)")
    return stored.renamed(lambda key: key.removeprefix(prefix) if wanted.match(key) else None)


class ClipVision:
    """Wan's `ImageEncoder`. It computes in fp32."""

    def __init__(self, tower: Any, device: torch.device) -> None:
        self.tower = tower
        self.device = device

    @classmethod
    def load(cls, path: Path, device: torch.device, observer: Observer = QUIET) -> ClipVision:
        from transformers import CLIPVisionConfig, CLIPVisionModel

        stored, config = open_pretrained(path / "image_encoder" if (path / "image_encoder").is_dir() else path)
        weights = _own_weights(unpacked(component_of(stored, CLIP_VISION)))
        config = config.get("vision_config", config)
        width, _, patch, _ = weights.shape("embeddings.patch_embedding.weight", 4)
        heads = config.get("num_attention_heads") or width / _HEAD_WIDTH
        require(
            isinstance(heads, int | float) and heads % 1 == width % heads == 0,
            f"{weights.name} is a CLIP that is {width} wide. Wan needs ViT-H, such as clip_vision_h.safetensors.",
        )
        sizes = {
            "hidden_size": width,
            "intermediate_size": weights.shape("encoder.layers.0.mlp.fc1.weight")[0],
            "num_hidden_layers": weights.depth("encoder.layers."),
            "num_attention_heads": int(heads),
            "patch_size": patch,
            "image_size": patch * math.isqrt(weights.shape("embeddings.position_embedding.weight")[0] - 1),
        }
        with torch.device("meta"):
            model = CLIPVisionModel(CLIPVisionConfig(**sizes, hidden_act="gelu"))
            tower = getattr(model, "vision_model", model)  # transformers 5 has dropped that level
            use_own_linears(tower)
        weights.require_fit(tower)
        weights.fill(tower, "cpu", observer)
        tower.embeddings.position_ids = torch.arange(tower.embeddings.num_positions)[None]  # it is in no file
        for layer in (layer for layer in tower.modules() if not isinstance(layer, Linear)):
            for parameter in layer.parameters(recurse=False):
                parameter.data = parameter.data.float()
        return cls(tower, device)

    @cached_property
    def identity(self) -> str:
        weights = Weights.of(dict(self.tower.named_parameters()))
        return key_of("clip-vision", weights.digest(), self.tower.config.num_attention_heads)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Encode an image, resized to a square without cropping. The model is on the device only while it runs."""
        size = (self.tower.config.image_size,) * 2
        square = F.interpolate((pixels[None].float() + 1) / 2, size, mode="bicubic", antialias=True)
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (_MEAN, _STD))
        normalised = ((square * 255).clamp(0, 255).round() / 255 - mean) / std
        try:
            return self.tower.to(self.device)(pixel_values=normalised.to(self.device))[0][0].cpu()
        finally:
            self.tower.cpu()
