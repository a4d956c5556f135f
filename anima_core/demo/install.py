"""Copies the toy model and the demo's dataset into a ComfyUI, so that any workflow can be tried on them."""

from __future__ import annotations

from pathlib import Path

from ..base.errors import require
from ..base.files import write_if_missing
from . import miniature
from .dataset import draw_dataset

DATASET_NAME = "anima_demo"
_MODEL_FOLDERS = {"diffusion_models": miniature.MODEL, "text_encoders": miniature.TEXT_ENCODER, "vae": miniature.VAE}


def install_demo(comfyui: Path) -> str:
    """Copy the files, and return a message for the user."""
    require((comfyui / "models").is_dir(), f"{comfyui} is not a ComfyUI folder: it has no folder called models.")
    for kind, file in _MODEL_FOLDERS.items():
        write_if_missing(comfyui / "models" / kind / file.name, file.read_bytes())
    draw_dataset(comfyui / "input" / DATASET_NAME)
    return (
        f"The toy model is in {comfyui}. Reload ComfyUI's page, choose the anima_miniature files in a workflow's "
        f"loader, and set its dataset to {DATASET_NAME} at a resolution of 64."
    )
