"""Sampling."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ...anima_core import SampleSettings
from ...anima_core.families.anima.family import ANIMA
from ...anima_core.families.wan.family import WAN
from .. import sockets
from ..host.anima import require_anima_inputs
from ..host.encoders import Conditioning
from ..host.sampling import sample
from ..host.wan import checked_wan_family
from ..widgets import float_input, int_input


def _settings_inputs(usual: SampleSettings) -> list[Any]:
    return [
        sockets.seed_input("The same seed and settings give the same image.", True),
        int_input("steps", usual.steps, 1, 1000, "More steps are slower and cleaner."),
        io.Float.Input(
            "cfg", default=usual.cfg, min=0, max=100, step=0.1, round=0.01, tooltip="How strongly to follow the prompt."
        ),
        float_input(
            "shift", usual.shift, 0.01, 100, "Higher values spend more steps on composition, lower ones on detail."
        ),
        float_input("denoise", 1.0, 0, 1, "Below 1, part of the input image stays."),
    ]


class AnimaEulerSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaEulerSampler",
            display_name="Anima Euler Sampler",
            category="Anima",
            search_aliases=["ksampler", "generate", "text to image", "flow shift"],
            description="Euler sampling with a flow shift. At shift 3 it equals KSampler with euler and simple.",
            inputs=[
                sockets.model_input(or_wan=False),
                io.Conditioning.Input("positive", tooltip="What to draw, before or after the LLM adapter."),
                io.Conditioning.Input("negative", tooltip="What to avoid. It is not used at CFG 1."),
                io.Latent.Input("latent", tooltip="An empty latent for the size and batch, or an encoded image."),
                *_settings_inputs(ANIMA.sampler.usual),
            ],
            outputs=[io.Latent.Output(tooltip="For Wan VAE Decode, or the stock VAE Decode.")],
        )

    @classmethod
    def execute(
        cls, model: Any, positive: Conditioning, negative: Conditioning, latent: dict[str, Any], **settings: Any
    ) -> io.NodeOutput:
        require_anima_inputs(model, positive=positive, negative=negative)
        return io.NodeOutput(sample(model, positive, negative, latent, SampleSettings(**settings), family=ANIMA))


class WanUniPCSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanUniPCSampler",
            display_name="Wan UniPC Sampler",
            category="Anima/Wan",
            search_aliases=["ksampler", "text to video", "image to video", "uni_pc"],
            description="Samples a Wan video with UniPC, on Wan's own schedule. Training previews use it too.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model from the stock loader, with or without LoRAs."),
                io.Conditioning.Input("positive", tooltip="From Wan Video Prompt, or from the stock nodes."),
                io.Conditioning.Input("negative", tooltip="What to avoid. It is not used at CFG 1."),
                io.Latent.Input("latent", tooltip="An empty one for the size and the frames, or an encoded clip."),
                *_settings_inputs(WAN.sampler.usual),
            ],
            outputs=[io.Latent.Output(tooltip="For Wan VAE Decode, or the stock VAE Decode.")],
        )

    @classmethod
    def execute(
        cls, model: Any, positive: Conditioning, negative: Conditioning, latent: dict[str, Any], **settings: Any
    ) -> io.NodeOutput:
        family = checked_wan_family(model, positive=positive, negative=negative)
        return io.NodeOutput(sample(model, positive, negative, latent, SampleSettings(**settings), family=family))
