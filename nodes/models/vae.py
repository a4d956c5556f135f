"""Converting between IMAGE, which is `[B, H, W, C]` in 0..1, and LATENT, which is raw `[B, C, T, h, w]`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ...anima_core.data.media.images import batch_to_pixels
from ...anima_core.families.latent_space import LatentSpace
from ...anima_core.families.wan_vae.codec import encodable
from ...anima_core.families.wan_vae.loading import WAN_VAE
from ...anima_core.families.wan_vae.wan22 import WAN22_VAE
from .. import sockets
from ..host.encoders import codec_of, vae_of
from ..host.progress import NodeObserver


def _space_of(vae: Any) -> LatentSpace:
    return WAN22_VAE if vae_of(vae).space == WAN22_VAE else WAN_VAE


def _one_by_one(work: Callable[[Tensor], Tensor], batch: Tensor, stage: str, observer: NodeObserver) -> Tensor:
    results = []
    for item in batch:
        results.append(work(item[None]))
        observer.progress(stage, len(results), len(batch))
    return torch.cat(results)


class WanVAEEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanVAEEncode",
            display_name="Wan VAE Encode",
            category="Anima",
            search_aliases=["qwen image vae", "image to latent", "img2img"],
            description="Encodes images, or the frames of one clip, with the VAE of Anima or Wan.",
            inputs=[
                sockets.vae_input(),
                io.Image.Input(
                    "images", tooltip="Sides are cropped to multiples of 8, or 16 for TI2V-5B, around the middle."
                ),
                io.Combo.Input(
                    "mode",
                    ["images", "video"],
                    tooltip="images gives a latent for each image. video takes them as frames of one clip, and "
                    "repeats the last one to reach 4n + 1.",
                ),
                sockets.chunk_size_input(),
            ],
            outputs=[io.Latent.Output(tooltip="For any sampler.")],
        )

    @classmethod
    def execute(cls, vae: Any, images: Tensor, mode: str, chunk_size: int) -> io.NodeOutput:
        observer = NodeObserver()
        pixels = batch_to_pixels(images)
        space = _space_of(vae)
        pixels = encodable(pixels.transpose(0, 2) if mode == "video" else pixels, observer, space.space_factor)
        encode = codec_of(vae, chunk_size, observer, space=space).encode_raw
        return io.NodeOutput({"samples": _one_by_one(encode, pixels, "Encoding", observer)})


class WanVAEDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanVAEDecode",
            display_name="Wan VAE Decode",
            category="Anima",
            search_aliases=["qwen image vae", "latent to image"],
            description="Decodes latents to images or frames with the VAE of Anima or Wan.",
            inputs=[
                sockets.vae_input(),
                io.Latent.Input("latent", tooltip="From any sampler, or from Wan VAE Encode."),
                sockets.chunk_size_input(),
            ],
            outputs=[io.Image.Output(tooltip="Every image, or every frame of every clip, in order.")],
        )

    @classmethod
    def execute(cls, vae: Any, latent: dict[str, Any], chunk_size: int) -> io.NodeOutput:
        observer = NodeObserver()
        raw = latent["samples"]
        decode = codec_of(vae, chunk_size, observer, space=_space_of(vae)).decode_raw
        pixels = _one_by_one(decode, raw.unsqueeze(2) if raw.ndim == 4 else raw, "Decoding", observer)
        return io.NodeOutput((pixels.permute(0, 2, 3, 4, 1).flatten(0, 1) + 1) / 2)
