"""The pack's own socket types, and the inputs that several nodes share."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

TextEncoder = io.Custom("ANIMA_TEXT_ENCODER")
EitherTextEncoder = io.Custom("ANIMA_TEXT_ENCODER,CLIP")
Vae = io.Custom("WAN_VAE")
Dataset = io.Custom("ANIMA_DATASET")
Cache = io.Custom("ANIMA_CACHE")


def settings(title: str) -> Any:
    """The socket of the node Anima `title` Settings."""
    return io.Custom(f"ANIMA_{title.upper().replace(' ', '_')}_SETTINGS")


def model_input(or_wan: bool = True) -> Any:
    tooltip = f"An Anima model from either loader{(', or a Wan model' if or_wan else '')}, with or without LoRAs."
    return io.Model.Input("model", tooltip=tooltip)


def text_encoder_input(optional: bool = False, or_wan: bool = False) -> Any:
    tooltip = "The Anima loader's text encoder, or Qwen3 0.6B from the stock CLIP loader." + (
        " For Wan, UMT5." if or_wan else ""
    )
    return io.MultiType.Input("text_encoder", [TextEncoder, io.Clip], optional=optional, tooltip=tooltip)


def vae_input(optional: bool = False) -> Any:
    tooltip = "The Anima loader's VAE, or the Qwen-Image or Wan VAE from the stock loader."
    return io.MultiType.Input("vae", [Vae, io.Vae], optional=optional, tooltip=tooltip)


def base_model_inputs(tooltip: str) -> list[Any]:
    """The three models of a node that samples with and without LoRAs."""
    return [io.Model.Input("model", tooltip=tooltip), text_encoder_input(or_wan=True), vae_input()]


def clip_vision_input() -> Any:
    return io.ClipVision.Input("clip_vision", optional=True, tooltip="CLIP ViT-H, for a Wan image-to-video model.")


def high_noise_input(tooltip: str = "Wan 2.2's high-noise expert, for a LoRA that was trained on both.") -> Any:
    return io.Model.Input("high_noise_model", optional=True, tooltip=f"{tooltip} model is then the low-noise one.")


def file_name_output(tooltip: str = "The file's name, as text. It also connects to a loader.") -> Any:
    return io.AnyType.Output(display_name="file_name", tooltip=tooltip)


def chunk_size_input(optional: bool = False) -> Any:
    tooltip = "Run the VAE on strips of this many pixel rows, without seams. 0 does so only when memory is short."
    return io.Int.Input("chunk_size", default=0, min=0, max=8192, step=64, optional=optional, tooltip=tooltip)


def seed_input(tooltip: str, after_run: Any) -> Any:
    return io.Int.Input("seed", default=0, min=0, max=2**64 - 1, control_after_generate=after_run, tooltip=tooltip)
