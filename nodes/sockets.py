"""The pack's own socket types, and the inputs that several nodes share."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

TextEncoder = io.Custom("ANIMA_TEXT_ENCODER")
Vae = io.Custom("WAN_VAE")
Dataset = io.Custom("ANIMA_DATASET")
Cache = io.Custom("ANIMA_CACHE")
AdapterOptions = io.Custom("ANIMA_ADAPTER_SETTINGS")
OptimizerOptions = io.Custom("ANIMA_OPTIMIZER_SETTINGS")
NoiseOptions = io.Custom("ANIMA_NOISE_SETTINGS")
MemoryOptions = io.Custom("ANIMA_MEMORY_SETTINGS")


def model_input() -> Any:
    return io.Model.Input("model", tooltip="An Anima model from either loader, with or without LoRAs.")


def text_encoder_input() -> Any:
    tooltip = "The Anima loader's text encoder, or Qwen3 0.6B from the stock CLIP loader."
    return io.MultiType.Input("text_encoder", [TextEncoder, io.Clip], tooltip=tooltip)


def vae_input() -> Any:
    tooltip = "The Anima loader's VAE, or the Qwen-Image or Wan 2.1 VAE from the stock loader."
    return io.MultiType.Input("vae", [Vae, io.Vae], tooltip=tooltip)


def chunk_size_input() -> Any:
    tooltip = "To save memory, work on strips of this many pixel rows. They leave no seams. 0 takes whole pictures."
    return io.Int.Input("chunk_size", default=0, min=0, max=8192, step=64, tooltip=tooltip)


def seed_input(tooltip: str, after_run: Any) -> Any:
    return io.Int.Input("seed", default=0, min=0, max=2**64 - 1, control_after_generate=after_run, tooltip=tooltip)
