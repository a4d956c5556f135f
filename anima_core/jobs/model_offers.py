"""The published model files that a workflow offers to download."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import PurePosixPath

from .download import PUBLISHED, REPOSITORY


def _offered(repository: str, paths: Iterable[str]) -> dict[str, dict[str, str]]:
    return {
        path.name: {
            "name": path.name,
            "url": f"https://huggingface.co/{repository}/resolve/main/split_files/{path}",
            "directory": path.parent.name,
        }
        for path in map(PurePosixPath, paths)
    }


DOWNLOADS = _offered(REPOSITORY, (file.path for file in PUBLISHED))
"""Model files, in the format that makes the frontend offer to download a missing one."""
WAN_DOWNLOADS = _offered(
    "Comfy-Org/Wan_2.1_ComfyUI_repackaged",
    (
        "diffusion_models/wan2.1_t2v_1.3B_fp16.safetensors",
        "diffusion_models/wan2.1_i2v_480p_14B_fp8_e4m3fn.safetensors",
        "text_encoders/umt5_xxl_fp8_e4m3fn_scaled.safetensors",
        "vae/wan_2.1_vae.safetensors",
        "clip_vision/clip_vision_h.safetensors",
    ),
)
WAN_22_DOWNLOADS = _offered(
    "Comfy-Org/Wan_2.2_ComfyUI_Repackaged",
    (
        "diffusion_models/wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors",
        "diffusion_models/wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors",
        "diffusion_models/wan2.2_ti2v_5B_fp16.safetensors",
        "vae/wan2.2_vae.safetensors",
    ),
)
