"""The toy model that ships with the library: Anima's architecture in miniature, for 64-pixel drawings."""

from __future__ import annotations

from pathlib import Path

from ..pipeline.model_files import ModelFiles

FOLDER = Path(__file__).with_name("weights")
MODEL = FOLDER / "anima_miniature.safetensors"
TEXT_ENCODER = FOLDER / "anima_miniature_qwen3.safetensors"
VAE = FOLDER / "anima_miniature_vae.safetensors"
WEIGHTS = MODEL, TEXT_ENCODER, VAE
FILES = ModelFiles(model=MODEL, text_encoder=TEXT_ENCODER, vae=VAE)
