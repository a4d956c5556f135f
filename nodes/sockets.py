"""The pack's own socket types, and the inputs that several nodes share."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

TextEncoder = io.Custom("ANIMA_TEXT_ENCODER")
EitherTextEncoder = io.Custom("ANIMA_TEXT_ENCODER,CLIP")
Vae = io.Custom("WAN_VAE")
Dataset = io.Custom("ANIMA_DATASET")
Cache = io.Custom("ANIMA_CACHE")
CaptionOptions = io.Custom("ANIMA_CAPTION_SETTINGS")
PictureOptions = io.Custom("ANIMA_PICTURE_SETTINGS")
VideoOptions = io.Custom("ANIMA_VIDEO_SETTINGS")
AdapterOptions = io.Custom("ANIMA_ADAPTER_SETTINGS")
OptimizerOptions = io.Custom("ANIMA_OPTIMIZER_SETTINGS")
NoiseOptions = io.Custom("ANIMA_NOISE_SETTINGS")
PreservationOptions = io.Custom("ANIMA_PRESERVATION_SETTINGS")
MemoryOptions = io.Custom("ANIMA_MEMORY_SETTINGS")
LayerOptions = io.Custom("ANIMA_LAYER_SETTINGS")
SaveOptions = io.Custom("ANIMA_SAVE_SETTINGS")
PreviewOptions = io.Custom("ANIMA_PREVIEW_SETTINGS")
ValidationOptions = io.Custom("ANIMA_VALIDATION_SETTINGS")
EvaluationOptions = io.Custom("ANIMA_EVALUATION_SETTINGS")
TrackerOptions = io.Custom("ANIMA_TRACKER_SETTINGS")
SweepOptions = io.Custom("ANIMA_SWEEP_SETTINGS")
TextTraining = io.Custom("ANIMA_TEXT_ENCODER_SETTINGS")
SliderOptions = io.Custom("ANIMA_SLIDER_SETTINGS")
FastPreviews = io.Custom("ANIMA_FAST_PREVIEW_SETTINGS")
ExportOptions = io.Custom("ANIMA_EXPORT_SETTINGS")


def model_input(or_wan: bool = True) -> Any:
    tooltip = f"An Anima model from either loader{', or a Wan model' * or_wan}, with or without LoRAs."
    return io.Model.Input("model", tooltip=tooltip)


def text_encoder_input(optional: bool = False, or_wan: bool = False) -> Any:
    tooltip = "The Anima loader's text encoder, or Qwen3 0.6B from the stock CLIP loader." + " For Wan, UMT5." * or_wan
    return io.MultiType.Input("text_encoder", [TextEncoder, io.Clip], optional=optional, tooltip=tooltip)


def vae_input(optional: bool = False) -> Any:
    tooltip = "The Anima loader's VAE, or the Qwen-Image or Wan VAE from the stock loader."
    return io.MultiType.Input("vae", [Vae, io.Vae], optional=optional, tooltip=tooltip)


def base_model_inputs(tooltip: str) -> list[Any]:
    """The three models of a node that samples with and without LoRAs."""
    return [io.Model.Input("model", tooltip=tooltip), text_encoder_input(or_wan=True), vae_input()]


def clip_vision_input() -> Any:
    return io.ClipVision.Input("clip_vision", optional=True, tooltip="CLIP ViT-H, for a Wan image-to-video model.")


def chunk_size_input(optional: bool = False) -> Any:
    tooltip = "Run the VAE on strips of this many pixel rows, without seams. 0 does so only when memory is short."
    return io.Int.Input("chunk_size", default=0, min=0, max=8192, step=64, optional=optional, tooltip=tooltip)


def seed_input(tooltip: str, after_run: Any) -> Any:
    return io.Int.Input("seed", default=0, min=0, max=2**64 - 1, control_after_generate=after_run, tooltip=tooltip)
