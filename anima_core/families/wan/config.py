"""A Wan network's sizes, and detection of unsupported variants. The defaults are the 1.3B model's."""

from __future__ import annotations

from dataclasses import dataclass

from ...base.errors import AnimaError, require
from ...weights.lazy import Weights
from ..tokens import PATCH
from ..wan_vae.network import LATENT_CHANNELS, TIME_FACTOR

HEAD_WIDTH = 128
TIME_WIDTH = 256
START_CHANNELS = TIME_FACTOR + LATENT_CHANNELS
"""The channels that image-to-video appends to the latents: a mask, and the start image's latents."""
PUBLISHED_SIZES = {1536: "1.3B", 3072: "5B", 5120: "14B"}
PUBLISHED_DEPTHS = (30, 40)

_BY_KEY = {
    "vace_": "Wan VACE",
    "control_adapter.": "Wan Fun Camera",
    "casual_audio_encoder.": "Wan 2.2 S2V",
    "audio_proj.": "a Wan model that is driven by sound, such as HuMo or MultiTalk",
    "face_adapter.": "Wan 2.2 Animate",
    "patch_embedding_": "a Wan model that is driven by poses, such as SCAIL",
    "img_emb.emb_pos": "Wan 2.1 FLF2V (first and last frame)",
    "ref_conv.": "Wan Fun Control",
}


@dataclass(frozen=True)
class WanConfig:
    width: int = 1536
    mlp_width: int = 8960
    depth: int = 30
    text_width: int = 4096
    image_width: int = 0
    """The width of the CLIP features, or 0 for a model that reads none."""
    channels: int = LATENT_CHANNELS
    has_start_channels: bool = False
    """Wan 2.2's image-to-video experts have `START_CHANNELS` too, although they read no CLIP features."""

    @property
    def takes_start_image(self) -> bool:
        return self.has_start_channels or bool(self.image_width)

    @classmethod
    def of(cls, weights: Weights) -> WanConfig:
        """Read every size from the shapes of weights that have the module's own names."""
        require_supported(weights)
        has_more_channels = weights.shape("patch_embedding.weight", 5)[1] > latent_channels(weights)
        config = cls(
            width=weights.shape("patch_embedding.weight", 5)[0],
            mlp_width=weights.shape("blocks.0.ffn.0.weight")[0],
            depth=weights.depth("blocks."),
            text_width=weights.shape("text_embedding.0.weight")[1],
            image_width=weights.shape("img_emb.proj.1.weight")[1] if _has(weights, "img_emb.") else 0,
            channels=latent_channels(weights),
            has_start_channels=has_more_channels and not _has(weights, "img_emb."),
        )
        whole_heads = config.width % HEAD_WIDTH == 0
        require(whole_heads, f"{weights.name} has a width that is not a whole number of attention heads.")
        return config


def _has(weights: Weights, start: str) -> bool:
    return any(key.startswith(start) for key in weights.entries)


def latent_channels(weights: Weights) -> int:
    return weights.shape("head.head.weight")[0] // PATCH**2


def _variant(weights: Weights) -> str | None:
    if named := next((name for start, name in _BY_KEY.items() if _has(weights, start)), None):
        return named
    appended = weights.shape("patch_embedding.weight", 5)[1] - latent_channels(weights)
    is_plain = appended == 0 and not _has(weights, "img_emb.")
    return (
        None
        if is_plain or (appended, latent_channels(weights)) == (START_CHANNELS, LATENT_CHANNELS)
        else "Wan Fun Control"
    )


def require_supported(weights: Weights) -> None:
    if variant := _variant(weights):
        raise AnimaError(
            f"{weights.name} is {variant}. Only the text-to-video and image-to-video models of Wan 2.1 and 2.2 are "
            "supported."
        )
