"""A Wan video's prompts, size, length and start image."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ...anima_core.base.errors import require
from ...anima_core.data.media.clips import MAX_FRAMES
from ...anima_core.families.generate import empty_latents
from ...anima_core.families.wan.family import WAN
from ...anima_core.pipeline.controls import encode_control, first_image
from ...anima_core.pipeline.prompts import LONGEST_SIDE
from .. import sockets
from ..host.encoders import StockImageEncoder, codec_of, text_encoder_of, vae_of
from ..host.progress import NodeObserver
from ..host.queueing import Queued, validate_or_raise
from ..host.sampling import with_control
from ..widgets import text_input

_NO_VAE = "A start image needs vae connected, and for Wan 2.1 clip_vision too."


def _check(node: Queued) -> None:
    require("start_image" not in node.inputs or "vae" in node.inputs, _NO_VAE)
    empty_latents(WAN, node.value("width"), node.value("height"), 0, node.value("frames"))


class WanVideoPrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        usual = WAN.sampler
        side = WAN.size_multiple
        sizes = (
            io.Int.Input(name, default=default, min=side, max=LONGEST_SIDE, step=side, tooltip="In pixels.")
            for name, default in zip(("width", "height"), usual.size, strict=True)
        )
        return io.Schema(
            node_id="WanVideoPrompt",
            display_name="Wan Video Prompt",
            category="Anima/Wan",
            search_aliases=["text to video", "image to video", "start image", "empty latent video", "umt5"],
            description="Encodes a video's prompts, and its start image if it has one, and makes its empty latent.",
            inputs=[
                io.Clip.Input("text_encoder", tooltip="UMT5, from the stock CLIP loader with the type wan."),
                text_input("prompt", "What happens, in sentences. (text:1.3) sets a weight.", multiline=True),
                text_input("negative", "What to avoid. It starts as a list of common faults.", usual.negative, True),
                *sizes,
                io.Int.Input(
                    "frames",
                    default=usual.frames,
                    min=1,
                    max=MAX_FRAMES,
                    step=WAN.latent_space.time_factor,
                    tooltip=f"4n + 1, at {WAN.frame_rate} fps. Wan was trained on up to 81.",
                ),
                io.Image.Input(
                    "start_image", optional=True, tooltip="For an image-to-video model. It is cropped to the size."
                ),
                sockets.vae_input(optional=True),
                sockets.clip_vision_input(),
            ],
            outputs=[
                io.Conditioning.Output(display_name="positive", tooltip="For Wan UniPC Sampler, or any other."),
                io.Conditioning.Output(display_name="negative", tooltip="For the same sampler."),
                io.Latent.Output(display_name="latent", tooltip="Empty, with the video's size and length."),
            ],
        )

    @classmethod
    def validate_inputs(cls) -> bool:
        return validate_or_raise(_check)

    @classmethod
    def execute(
        cls,
        text_encoder: Any,
        prompt: str,
        negative: str,
        width: int,
        height: int,
        frames: int,
        start_image: Tensor | None = None,
        vae: Any = None,
        clip_vision: Any = None,
    ) -> io.NodeOutput:
        observer = NodeObserver()
        empty = empty_latents(WAN, width, height, frames=frames)
        latent = {"samples": empty, "downscale_ratio_spacial": WAN.latent_space.space_factor}  # resized for TI2V-5B
        with observer.one_step("Encoding"):
            texts = [text_encoder_of(text_encoder, WAN).conditioning(text) for text in (prompt, negative)]
            if start_image is not None:
                require(vae is not None, _NO_VAE)
                require(
                    vae_of(vae).space == WAN.latent_space,
                    "This is not Wan 2.1's VAE. TI2V-5B gets its start image from the stock Wan22ImageToVideoLatent.",
                )
                codec = codec_of(vae, 0, observer)
                encoder = WAN.control_encoder(codec, clip_vision and StockImageEncoder(clip_vision))
                control = encode_control(encoder, first_image(start_image), (width, height), frames)
                texts = [with_control(WAN, text, control) for text in texts]
        return io.NodeOutput(*texts, latent)
